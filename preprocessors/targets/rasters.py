"""Targets made of pixels. They only note the ops that they owe, so that the kernels can do those in one go."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors

from preprocessors import codecs
from preprocessors.codecs.masks import decode_mask, mask_shape, values_of
from preprocessors.errors import BadImage
from preprocessors.files import read_file
from preprocessors.ops.base import Motion, Op
from preprocessors.ops.convert import CastByType
from preprocessors.ops.geometry import Flip
from preprocessors.targets.base import Move, Size, Target, dtype_for, mirrored_order
from preprocessors.targets.declarations import ExtraImage, Mask
from preprocessors.targets.rules import FullImage

_BYTES = (bytes, bytearray, memoryview)


class PendingOp(NamedTuple):
    op: Op
    size: list[int]  # before it
    params: list[Any]


class Raster(Target):
    pending: list[PendingOp]

    @classmethod
    def follow(cls, targets: Sequence[Self], move: Move) -> None:
        for target, size, params in zip(targets, move.sizes.tolist(), move.params.tolist(), strict=True):
            target.pending.append(PendingOp(move.op, size, params))


class PendingRaster(NamedTuple):
    """A raster that the kernels are to make."""

    row: int
    name: str
    target: Any
    size: Size  # that it will have

    @property
    def first_size(self) -> Size:
        return tuple(self.target.pending[0].size) if self.target.pending else self.size


class Planes(Raster):
    """A mask, or a further image that gets only the geometry. Each plane moves alone."""

    def __init__(
        self, value: Any, role: Mask | ExtraImage, decoding: codecs.Decoding, size: Size | None = None
    ) -> None:
        """`size` is the image's, which tells where a further image has its channels."""
        self.role, self.decoding = role, decoding
        self.kind = tv_tensors.Mask if isinstance(role, Mask) else tv_tensors.Image
        if isinstance(role, ExtraImage) and isinstance(value, np.ndarray) and value.ndim == 3 and size:
            value = np.moveaxis(value, 2, 0) if sorted(value.shape[1:]) != sorted(size) else value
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
        """Its values before the ops that it owes. They may be the caller's own."""
        planes = self._decoded(self._source, self._picked)
        return planes if self.stated_size else planes.new_zeros(0, *size)

    @property
    def is_borrowed(self) -> bool:
        return isinstance(self._source, torch.Tensor) and self._picked is None

    def value(self, size: Size) -> Any:
        assert not self.pending
        planes = self.planes(size)
        return self.kind(planes.to(self.dtype) if self.dtype else planes)

    @classmethod
    def follow(cls, targets: Sequence[Self], move: Move) -> None:
        op = move.op
        if isinstance(op, Motion):
            super().follow(targets, move)
        if isinstance(op, Flip):
            for row in move.params[:, 0].nonzero()[0].tolist():
                targets[row]._mirror()
        elif isinstance(op, CastByType):
            for target in targets:
                if target.kind is tv_tensors.Mask:
                    target.dtype = dtype_for(op, target.kind) or target.dtype

    def count(self) -> int | None:
        if len(self._shape) == 2:
            return None
        return self._shape[0] if self._picked is None else len(self._picked)

    def keep(self, wanted: np.ndarray) -> None:
        self._picked = (np.arange(self._shape[0]) if self._picked is None else self._picked)[wanted]

    def transpose(self, size: Size) -> None:
        """At once, since no kernel does it. It may owe flips, and nothing else."""
        axes = tuple(owed.op.axis - 2 for owed in self.pending if isinstance(owed.op, Flip))
        self.assign(np.flip(self.planes(size).numpy(force=True), axes).swapaxes(-1, -2))
        self._mirror()

    def _mirror(self) -> None:
        if isinstance(self.role, ExtraImage) and self.role.flip_pairs:
            self.keep(mirrored_order(self.role.flip_pairs, self.count() or 1))


class PairedImage(Raster):
    """A further image that takes every step, with the first one's draws."""

    kind = FullImage

    def __init__(self, value: Any) -> None:
        self.assign(value)

    def assign(self, value: Any) -> None:
        self.pending, self.content = [], value

    def value(self, size: Size) -> Any:
        assert not self.pending
        return self.content

    def count(self) -> None:
        return None


def _tensor(array: Any) -> torch.Tensor:
    array = np.asarray(array)
    if array.dtype.kind not in "biuf":
        raise BadImage(f"it holds {array.dtype}, not numbers. Give an array, or the bytes of a PNG.")
    return torch.from_dlpack(np.require(array, array.dtype.newbyteorder("="), ["C", "A"]))
