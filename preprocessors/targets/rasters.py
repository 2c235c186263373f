"""Targets made of pixels. They only note their ops, which the image's kernels later run in one go."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from preprocessors import codecs
from preprocessors.codecs.masks import decode_mask, mask_shape, values_of
from preprocessors.errors import BadImage
from preprocessors.files import read_file
from preprocessors.ops.base import Motion
from preprocessors.ops.convert import CastByType
from preprocessors.ops.geometry import Border, Flip
from preprocessors.ops.scaling import ONE, scale_between, scaled_params, scaled_size
from preprocessors.ops.undo import undo_for_pixels
from preprocessors.targets.base import Move, Size, Target, colour_of, dtype_for, mirrored_order
from preprocessors.targets.rules import FullImage
from preprocessors.targets.specs import RasterSpec

_BYTES = (bytes, bytearray, memoryview)
NOT_TO_SHRINK = "max_side would spoil the whole factor between its size and the image's. Leave max_side out."


class Raster(Target):
    pending: list[Move]  # that the image has made, and this has not yet
    may_scale = False

    def follow(self, move: Move) -> None:
        if self.scale is not ONE:
            params = scaled_params(move.op, move.params, self.scale)
            move = Move.of(move.op, scaled_size(move.size, self.scale), params)
        self.pending.append(move)

    def find_scale(self, size: Size) -> None:
        if self.may_scale and size not in (sizes := self._sizes()):
            self.scale = next(filter(None, (scale_between(own, size) for own in sizes)), ONE)

    def _sizes(self) -> list[Any]:
        """Those that it may have."""
        return [self.stated_size] if self.stated_size else []

    def resize(self, size: Size, new_size: Size) -> None:
        if self.scale is not ONE:
            raise BadImage(NOT_TO_SHRINK)


class PendingRaster(NamedTuple):
    """A raster whose pending ops are to run now."""

    row: int
    name: str
    target: Any
    size: Size  # that the image will have

    @property
    def first_size(self) -> Size:
        return self.target.pending[0].size if self.target.pending else scaled_size(self.size, self.target.scale)


class Planes(Raster):
    """A mask, or a further image that gets only the geometry. Each plane moves alone."""

    def __init__(self, value: Any, spec: RasterSpec, decoding: codecs.Decoding) -> None:
        self.spec, self.decoding = spec, decoding
        self.kind, self.flip_pairs, self.instances = spec.kind, spec.flip_pairs, spec.instances
        self.assign(value)

    def assign(self, value: Any) -> None:
        self.pending = []
        self.dtype: torch.dtype | None = None  # what it is still to be cast to
        self._picked: np.ndarray | None = None  # the planes that are left, in order
        self._source, self._shape = self._opened(value)
        if len(self._shape) < 2:
            raise BadImage(f"its shape is {self._shape}. A mask is H×W or N×H×W. Reshape it.")
        self.stated_size = self._shape[-2:] if 0 not in self._shape[-2:] else None  # type: ignore[assignment]

    def _opened(self, value: Any) -> tuple[Any, tuple[int, ...]]:
        """Bytes or a tensor, and its shape. A mask's bytes are decoded only when its planes are known."""
        if isinstance(value, str | os.PathLike):
            value = read_file(value)
        if isinstance(value, _BYTES) and self.kind is tv_tensors.Mask:
            return bytes(value), mask_shape(value, self.decoding)
        if isinstance(value, _BYTES):
            value = decode_mask(value, self.decoding)
        elif isinstance(value, PIL.Image.Image):
            value = self._checked(values_of(value))
        elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OSU"):
            value = self._stacked(list(value))
        elif value is None:
            raise BadImage("it is missing. Fill it in, with an empty array if there is no instance.")
        tensor = value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else _tensor(value)
        return tensor, tuple(tensor.shape)

    def _stacked(self, members: list[Any]) -> Any:
        if not members:
            return np.zeros((0, 0, 0), np.uint8)
        if np.isscalar(members[0]) and not isinstance(members[0], str | bytes):
            return np.array(members)
        planes = [self._decoded(self._opened(member)[0], None) for member in members]
        if len({plane.shape for plane in planes}) > 1:
            raise BadImage("its masks differ in size. Give each the size of the image.")
        return torch.stack(planes)

    def _decoded(self, source: Any, picked: np.ndarray | None) -> torch.Tensor:
        if isinstance(source, torch.Tensor):
            return source if picked is None else source[picked]
        values = decode_mask(source, self.decoding, picked)
        return _tensor(self._checked(values) if len(mask_shape(source, self.decoding)) < values.ndim else values)

    def _checked(self, values: np.ndarray) -> np.ndarray:
        """The values of an image file."""
        if values.ndim == 2 or self.kind is not tv_tensors.Mask:
            return values
        if len(values) > 2 and (values[1:3] != values[0]).any():
            raise BadImage("it is a colour picture, and a mask holds ids. Save it as a palette or grey PNG.")
        return values[0]

    def planes(self, size: Size) -> torch.Tensor:
        """Its values before the pending ops. They may share the caller's memory."""
        planes = self._decoded(self._source, self._picked)
        return planes if self.stated_size else planes.new_zeros(0, *size)

    @property
    def is_borrowed(self) -> bool:
        return isinstance(self._source, torch.Tensor) and self._picked is None

    def value(self, size: Size) -> Any:
        assert not self.pending
        planes = self.planes(size)
        return self.kind(planes.to(self.dtype) if self.dtype else planes)

    def for_user_code(self, size: Size) -> Any:
        return tv_tensors.Mask(self.value(size))  # as an Image, depth would get the colour changes too

    def follow(self, move: Move) -> None:
        op = move.op
        if isinstance(op, Motion):
            super().follow(move)
        if isinstance(op, Flip) and move.acts:
            self._mirror()
        elif isinstance(op, CastByType) and self.kind is tv_tensors.Mask:
            self.dtype = dtype_for(op, self.kind) or self.dtype

    def count(self) -> int | None:
        if len(self._shape) == 2:
            return None
        return self._shape[0] if self._picked is None else len(self._picked)

    def keep(self, wanted: np.ndarray) -> None:
        self._picked = (np.arange(self._shape[0]) if self._picked is None else self._picked)[wanted]

    def transpose(self, size: Size) -> None:
        """At once, since no kernel does it. Only flips may be pending."""
        axes = tuple(each.op.axis - 2 for each in self.pending if isinstance(each.op, Flip))
        self.assign(np.flip(self.planes(size).numpy(force=True), axes).swapaxes(-1, -2))
        self._mirror()

    def _mirror(self) -> None:
        if self.flip_pairs:
            self.keep(mirrored_order(self.flip_pairs, self.count() or 1))

    def resize(self, size: Size, new_size: Size) -> None:
        super().resize(size, new_size)
        planes = self.planes(size).numpy(force=True)
        if self.spec.is_exact:
            # The pixel under each new pixel's centre. Picking by index keeps ids of any type and size exact.
            rows, columns = (
                (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(size, new_size, strict=True)
            )
            self.assign(planes.take(rows, -2).take(columns, -1))
        else:
            smooth = F.resize(torch.from_numpy(planes.astype(np.float64))[None], list(new_size))[0].numpy()
            self.assign((smooth if planes.dtype.kind == "f" else smooth.round()).astype(planes.dtype))

    def draw(self, picture: PIL.Image.Image, names: Sequence[Any]) -> None:
        if self.kind is not tv_tensors.Mask:
            return
        ids = self.planes(picture.size[::-1]).numpy(force=True)
        regions = enumerate(ids != 0) if ids.ndim == 3 else ((id, ids == id) for id in np.unique(ids.astype(int)) if id)
        for number, region in regions:
            picture.paste(colour_of(number), mask=PIL.Image.fromarray(region * np.uint8(128)))

    def undo(self, move: Move) -> None:
        # A heat map must not fade into what was cropped away.
        border = Border.CONSTANT if self.kind is tv_tensors.Mask else Border.EDGE
        opposite, params = undo_for_pixels(move.op, move.size, move.params, border)
        self.follow(Move.of(opposite, move.new_size, params))


class PairedImage(Raster):
    """A further image that takes every step, with the first one's draws."""

    kind = FullImage
    content: Any

    def __init__(self, value: Any, decoding: codecs.Decoding) -> None:
        self.decoding = decoding
        self.assign(value)

    def _sizes(self) -> list[Any]:
        if isinstance(self.content, str | os.PathLike):
            self.content = read_file(self.content)
        if isinstance(self.content, _BYTES):
            header = codecs.read_header(self.content, self.decoding)
            return [tuple(codecs.upright_sizes(np.array([header]), self.decoding)[0].tolist())]
        if isinstance(self.content, PIL.Image.Image):
            return [self.content.size[::-1]]
        shape = tuple(getattr(self.content, "shape", ()))
        return [shape[-2:], shape[:2]] if len(shape) > 1 else []

    def assign(self, value: Any) -> None:
        self.pending, self.content = [], value

    def value(self, size: Size) -> Any:
        assert not self.pending
        return self.content


def _tensor(array: Any) -> torch.Tensor:
    array = np.asarray(array)
    if array.dtype.kind not in "biuf":
        raise BadImage(f"it holds {array.dtype}, not numbers. Give an array, or the bytes of a PNG.")
    return torch.from_dlpack(np.require(array, array.dtype.newbyteorder("="), ["C", "A"]))
