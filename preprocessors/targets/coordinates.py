"""What boxes and keypoints share. The arithmetic rounds as torchvision's does, so that the same ones survive."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torchvision.transforms.v2 import functional as F

from preprocessors.ops.base import Motion
from preprocessors.ops.convert import CastByType
from preprocessors.ops.geometry import Flip, Geometry, Pad
from preprocessors.targets.base import Move, Target, as_array, dtype_for


class Coordinates(Target):
    coords: np.ndarray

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
        if matrices is not None and exact and targets[0].moves_in_bulk:
            owners, joined = cls.joined(targets)
            cls.share_out(targets, targets[0].moved(joined, move.take(owners), matrices[owners]))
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

    @property
    def moves_in_bulk(self) -> bool:
        return True

    def moved(self, coords: np.ndarray, move: Move, matrices: np.ndarray) -> np.ndarray:
        """Entries of targets like this one, each with its own row of `move` and `matrices`."""
        raise NotImplementedError

    @staticmethod
    def joined(targets: Sequence["Coordinates"]) -> tuple[np.ndarray, np.ndarray]:
        """The number of each entry's target, and a copy of all entries."""
        parts = [target.coords.reshape(-1, target.coords.shape[-1]) for target in targets]
        return np.repeat(np.arange(len(parts)), [len(part) for part in parts]), np.concatenate(parts)

    @staticmethod
    def share_out(targets: Sequence["Coordinates"], entries: np.ndarray) -> None:
        flat, start = entries.reshape(-1), 0
        for target in targets:
            target.coords = flat[start : start + target.coords.size].reshape(target.coords.shape)
            start += target.coords.size

    def count(self) -> int:
        return len(self.coords)

    def keep(self, wanted: np.ndarray) -> None:
        self.coords = self.coords[wanted]


def floats(coords: np.ndarray) -> np.ndarray:
    return coords if coords.dtype.kind == "f" else coords.astype(np.float32)


def scaled(coords: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """`coords` are (N, 2k), with x and y in turn."""
    ratios = np.tile(matrices[:, [0, 1], [0, 1]].astype(np.float32), coords.shape[1] // 2)
    return (floats(coords) * ratios).astype(coords.dtype)
