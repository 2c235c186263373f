"""What boxes and keypoints share. The arithmetic rounds as torchvision's does, so that the same ones survive."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from preprocessors.errors import BadImage
from preprocessors.ops import undo
from preprocessors.ops.base import Motion
from preprocessors.ops.convert import CastByType
from preprocessors.ops.geometry import Flip, Geometry, Pad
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

    @classmethod
    def follow(cls, targets: Sequence[Self], move: Move) -> None:
        op = move.op
        if isinstance(op, CastByType) and (dtype := dtype_for(op, cls.kind)):
            for target in targets:
                target.coords = as_array(torch.from_numpy(target.coords).to(dtype))
        if not isinstance(op, Motion):
            return
        rows = [i for i in op.acts(move.sizes, move.params).nonzero()[0].tolist() if targets[i].coords.size]
        if rows:
            cls._move([targets[i] for i in rows], move.take(rows), op)

    @classmethod
    def _move(cls, targets: Sequence[Self], move: Move, op: Motion) -> None:
        matrices, dtype = op.forward(move.sizes, move.params), targets[0].coords.dtype
        # Integers are truncated, so after a warp only torchvision's own rounding gives its results.
        exact = dtype in (np.float32, np.float64) or (dtype.kind == "i" and isinstance(op, Geometry))
        if matrices is not None and exact and targets[0].follows_in_bulk(op):
            owners, joined = cls.joined(targets)
            cls.split_among(targets, targets[0].moved(joined, move.take(owners), matrices[owners]))
            return
        for row, target in enumerate(targets):
            (height, width), params = move.sizes[row].tolist(), move.params[row].tolist()
            value = target.value((height, width))
            if isinstance(op, Flip):
                value = F.horizontal_flip(value) if op.axis else F.vertical_flip(value)
            elif isinstance(op, Pad) and matrices is not None:
                left, top = matrices[row, :2, 2].astype(int).tolist()
                value = F.pad(value, [left, top, params[1] + params[3] - left, params[0] + params[2] - top])
            else:
                value = op.reference(value, params)
            target.coords = as_array(value)

    def follows_in_bulk(self, op: Motion) -> bool:
        """Whether `moved` gives torchvision's result. If not, torchvision's functions take one row at a time."""
        return True

    def moved(self, coords: np.ndarray, move: Move, matrices: np.ndarray) -> np.ndarray:
        """Entries of targets like this one, each with its own row of `move` and `matrices`."""
        raise NotImplementedError

    @staticmethod
    def joined(targets: Sequence["Coordinates"]) -> tuple[np.ndarray, np.ndarray]:
        """For each box or point the index of its target, and a copy of them all in one array."""
        parts = [target.coords.reshape(-1, target.coords.shape[-1]) for target in targets]
        return np.repeat(np.arange(len(parts)), [len(part) for part in parts]), np.concatenate(parts)

    @staticmethod
    def split_among(targets: Sequence["Coordinates"], entries: np.ndarray) -> None:
        """The opposite of `joined`."""
        flat, start = entries.reshape(-1), 0
        for target in targets:
            target.coords = flat[start : start + target.coords.size].reshape(target.coords.shape)
            start += target.coords.size

    def resize(self, size: Size, new_size: Size) -> None:
        value = self.value(size)
        self.assign(F.resize(tv_tensors.wrap(value.float(), like=value), list(new_size)))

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

    def undo(self, op: Motion, move: Move) -> None:
        opposite, params = undo.undo_for_points(op, move.sizes, move.params)
        self.follow([self], Move.of(opposite, move.new_sizes, params))

    def count(self) -> int:
        return len(self.coords)

    def keep(self, wanted: np.ndarray) -> None:
        self.coords = self.coords[wanted]


def floats(coords: np.ndarray) -> np.ndarray:
    return coords if coords.dtype.kind == "f" else coords.astype(np.float32)


def sides_of(count: int, size: Size) -> np.ndarray:
    """The width or height that each of an entry's numbers is measured along, and 1 for a last angle or flag."""
    return np.array([size[1], size[0]] * (count // 2) + [1] * (count % 2), np.float32)


def scaled(coords: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """`coords` are (N, 2k), with x and y in turn."""
    ratios = np.tile(matrices[:, [0, 1], [0, 1]].astype(np.float32), coords.shape[1] // 2)
    return (floats(coords) * ratios).astype(coords.dtype)
