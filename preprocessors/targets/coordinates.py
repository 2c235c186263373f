"""What boxes and keypoints share. The arithmetic rounds as torchvision's does, so that the same ones survive."""

from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from preprocessors.errors import BadImage
from preprocessors.ops.base import Motion, Op
from preprocessors.ops.convert import CastByType
from preprocessors.ops.geometry import Flip, Geometry, Pad, Resample
from preprocessors.ops.undo import PROJECT, RESIZE
from preprocessors.targets.base import Move, Size, Target, dtype_for
from preprocessors.targets.cells import as_array

UNIT = 1, 1  # the canvas of normalised coordinates


class Coordinates(Target):
    coords: np.ndarray  # in pixels, after `fit`
    normalized: bool | None = False  # as declared

    def fit(self, size: Size) -> None:
        if self.normalized:
            if self.stated_size not in (None, UNIT):
                raise BadImage("it is declared as normalized, and its canvas size says pixels. Make them agree.")
            if self.stated_size is None and (self.coords[..., :4] > 2).any():
                raise BadImage("it is declared as normalized, and has values far above 1. Declare it in pixels.")
            coords = floats(self.coords)
            self.coords, self.stated_size = coords * sides_of(coords.shape[-1], size), None
        elif self.normalized is None and self.stated_size is None and size != UNIT:
            lengths = np.abs(self.coords[..., :4])
            if not (lengths > 1).any() and ((lengths > 0) & (lengths < 1)).any():
                raise BadImage(
                    "all its coordinates lie between 0 and 1. Declare it with normalized=True if they are fractions "
                    "of the image's sides, or normalized=False if they are pixels."
                )

    def result(self, size: Size) -> Any:
        value = self.value(size)
        if not self.normalized:
            return value
        coords = floats(self.coords)
        fractions = tv_tensors.wrap(torch.from_numpy(coords / sides_of(coords.shape[-1], size)), like=value)
        fractions.canvas_size = UNIT
        return fractions

    def follow(self, move: Move) -> None:
        if isinstance(move.op, CastByType) and (dtype := dtype_for(move.op, self.kind)):
            self.coords = as_array(torch.from_numpy(self.coords).to(dtype))
        elif isinstance(move.op, Motion) and move.acts and self.coords.size:
            self._move(move)

    def _move(self, move: Move) -> None:
        # Integers are truncated, so after a warp only torchvision's own rounding gives its results.
        dtype = self.coords.dtype
        exact = dtype in (np.float32, np.float64) or (dtype.kind == "i" and isinstance(move.op, Geometry))
        if move.matrix is None or not exact or not self._moves_in_numpy(move.op):
            self.coords = as_array(_by_torchvision(self.value(move.size), move))
        elif isinstance(move.op, Resample):
            ratios = move.matrix.diagonal()[:2].astype(np.float32)
            self.coords = (floats(self.coords).reshape(-1, 2) * ratios).astype(dtype).reshape(self.coords.shape)
        else:
            self.coords = self._moved(move)

    def _moves_in_numpy(self, op: Op) -> bool:
        """Whether `_moved` gives torchvision's result. Its own functions take several times as long."""
        return True

    def _moved(self, move: Move) -> np.ndarray:
        """`coords` after a flip, a shift or a warp."""
        raise NotImplementedError

    def resize(self, size: Size, new_size: Size) -> None:
        self.coords = floats(self.coords)
        self.follow(Move.of(RESIZE, size, new_size))

    def unpad(self, size: Size, padded: Size) -> None:
        self.coords = floats(self.coords)
        if self.normalized:  # of the image without its padding, which `fit` has scaled them to
            self.normalized = False
        elif self.stated_size == UNIT and padded != size:
            raise BadImage(
                "its canvas of (1, 1) may mean the image, as DETR's does, or the padded batch. Declare it in targets= "
                f"with normalized=True for the image, or scale it to a canvas of {padded} for the batch."
            )
        else:
            super().unpad(size, padded)

    def undo(self, move: Move) -> None:
        is_flip = isinstance(move.op, Flip)
        self.follow(move if is_flip else Move.of(PROJECT, move.new_size, [*move.matrix.flat, *move.size]))

    def count(self) -> int:
        return len(self.coords)

    def keep(self, wanted: np.ndarray) -> None:
        self.coords = self.coords[wanted]


def floats(coords: np.ndarray) -> np.ndarray:
    return coords if coords.dtype.kind == "f" else coords.astype(np.float32)


def sides_of(count: int, size: Size) -> np.ndarray:
    """The width or height that each of an entry's numbers is measured along, and 1 for a last angle or flag."""
    return np.array([size[1], size[0]] * (count // 2) + [1] * (count % 2), np.float32)


def _by_torchvision(value: Any, move: Move) -> Any:
    if isinstance(move.op, Flip):
        return F.horizontal_flip(value) if move.op.axis else F.vertical_flip(value)
    if isinstance(move.op, Pad):  # for coordinates, a margin may round otherwise than for pixels
        left, top = move.matrix[:2, 2].astype(int).tolist()
        rows, columns = np.subtract(move.new_size, move.size).tolist()
        return F.pad(value, [left, top, columns - left, rows - top])
    return move.op.reference(value, move.params)
