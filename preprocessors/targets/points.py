"""Keypoints, with the pairs that swap in a mirror and the flags that say which are visible."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch
from torchvision import tv_tensors

from preprocessors.errors import BadImage
from preprocessors.ops.base import Motion
from preprocessors.ops.cleanup import ClampPoints, SanitizePoints
from preprocessors.ops.geometry import Flip, Geometry, Pad, Resample
from preprocessors.ops.matrices import mapped
from preprocessors.targets.base import Move, Pairs, Plain, Size, mirrored_order
from preprocessors.targets.cells import as_array, as_coordinates
from preprocessors.targets.coordinates import Coordinates, scaled


class PointSet(Coordinates):
    kind = tv_tensors.KeyPoints

    def __init__(self, value: Any, pairs: Pairs = (), flags: Plain | None = None) -> None:
        self.flip_pairs, self.flags = pairs, flags
        self.assign(value)

    def assign(self, value: Any) -> None:
        self.stated_size = tuple(value.canvas_size) if isinstance(value, tv_tensors.KeyPoints) else None
        coords = as_coordinates(value)
        if coords.ndim < 2 and coords.size in (0, 2):
            coords = coords.reshape(-1, 2)
        if coords.shape[-1:] != (2,):
            raise BadImage(
                f"its shape is {coords.shape}. Keypoints are K×2 or N×K×2, or 3 with visibility. Reshape it."
            )
        visible: Any = True
        if self.flags and coords.size:
            visible = as_array(self.flags.content) != 0
            if visible.shape != coords.shape[:-1]:
                raise BadImage(f"it has {coords.shape[:-1]} points and {visible.shape} flags. Give a flag for each.")
        if (visible & ~np.isfinite(coords).all(axis=-1)).any():
            raise BadImage("a point has a NaN or infinite coordinate. Correct it, or give it the visibility 0.")
        if self.flip_pairs and coords.size:
            self._order = mirrored_order(self.flip_pairs, coords.shape[-2])
        self.coords = coords

    def value(self, size: Size) -> tv_tensors.KeyPoints:
        return self.kind(torch.from_numpy(self.coords), canvas_size=size)

    @property
    def batch_key(self) -> Hashable:
        return PointSet, self.coords.dtype

    @classmethod
    def follow(cls, targets: Sequence[Self], move: Move) -> None:
        if isinstance(move.op, ClampPoints):
            owners, coords = cls.joined(targets)
            cls.split_among(targets, coords.clip(0, move.sizes[owners, ::-1] - 1).astype(coords.dtype))
        else:
            super().follow(targets, move)

    @classmethod
    def _move(cls, targets: Sequence[Self], move: Move, op: Motion) -> None:
        flagged = [] if isinstance(op, Flip | Pad | Resample) else [i for i, each in enumerate(targets) if each.flags]
        if flagged:
            # A flip puts a point of the last column at up to -1, which is no reason to lose it in the next crop.
            probes = [PointSet(np.nan_to_num(targets[i].coords).clip(0)) for i in flagged]
            super()._move(probes, move.take(flagged), op)  # type: ignore[arg-type]
            for i, probe in zip(flagged, probes, strict=True):
                targets[i]._edit_flags(keep=_inside(probe.coords, move.new_sizes[i]))
        super()._move(targets, move, op)
        if isinstance(op, Flip):
            for target in targets:
                target._mirror()

    def moved(self, coords: np.ndarray, move: Move, matrices: np.ndarray) -> np.ndarray:
        op = move.op
        if isinstance(op, Resample):
            return scaled(coords, matrices)
        if isinstance(op, Flip):  # torchvision flips points as the numbers of pixels
            coords[:, 1 - op.axis] = (move.sizes[:, op.axis] - 1).astype(coords.dtype) - coords[:, 1 - op.axis]
            return coords
        if isinstance(op, Geometry):
            return coords + matrices[:, :2, 2].astype(coords.dtype)
        return mapped(matrices, coords[:, None])[:, 0].astype(coords.dtype)

    @classmethod
    def valid(cls, targets: Sequence[Self], op: SanitizePoints, sizes: np.ndarray) -> list[np.ndarray]:
        """Which groups of each target lie wholly on the canvas."""
        insides = (_inside(target.coords, size) for target, size in zip(targets, sizes, strict=True))
        return [inside.all(axis=tuple(range(1, inside.ndim))) for inside in insides]

    def transpose(self, size: Size) -> None:
        self.coords = self.coords[..., ::-1].copy()
        self._mirror()

    def draw(self, picture: PIL.Image.Image, names: Sequence[Any]) -> None:
        visible = self.coords[as_array(self.flags.content) != 0] if self.flags and self.coords.size else self.coords
        for point in visible.reshape(-1, 2).tolist():
            PIL.ImageDraw.Draw(picture).circle(point, 2, "yellow", "black")

    def _mirror(self) -> None:
        if self.flip_pairs and self.coords.size:
            self.coords = self.coords.take(self._order, axis=-2)
            self._edit_flags(order=self._order)

    def _edit_flags(self, keep: Any = True, order: Any = slice(None)) -> None:
        if self.flags:
            self.flags.content = torch.from_numpy(
                np.ascontiguousarray((as_array(self.flags.content) * keep)[..., order])
            )


def _inside(coords: np.ndarray, size: np.ndarray) -> Any:
    return ((coords >= 0) & (coords < size[::-1])).all(axis=-1)
