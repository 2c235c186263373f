"""Keypoints, with the pairs that swap in a mirror and the flags that say which are visible."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch
from torchvision import tv_tensors

from preprocessors.errors import BadImage
from preprocessors.ops.cleanup import ClampPoints, SanitizePoints
from preprocessors.ops.geometry import Flip, Geometry, Pad, Resample
from preprocessors.ops.matrices import mapped
from preprocessors.targets.base import Move, Pairs, Plain, Size, mirrored_order
from preprocessors.targets.cells import as_array, as_coordinates
from preprocessors.targets.coordinates import Coordinates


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

    def follow(self, move: Move) -> None:
        if isinstance(move.op, ClampPoints):
            self.coords = self.coords.clip(0, np.array(move.size[::-1]) - 1).astype(self.coords.dtype)
        else:
            super().follow(move)

    def _move(self, move: Move) -> None:
        if self.flags and not isinstance(move.op, Flip | Pad | Resample):
            # A flip puts a point of the last column at up to -1, which is no reason to lose it in the next crop.
            probe = PointSet(np.nan_to_num(self.coords).clip(0))
            probe.follow(move)
            self._edit_flags(keep=probe._are_inside(move.new_size))
        super()._move(move)
        if isinstance(move.op, Flip):
            self._mirror()

    def _moved(self, move: Move) -> np.ndarray:
        op, coords = move.op, self.coords.copy()
        if isinstance(op, Flip):  # torchvision flips points as the numbers of pixels
            coords[..., 1 - op.axis] = move.size[op.axis] - 1 - coords[..., 1 - op.axis]
            return coords
        if isinstance(op, Geometry):
            return coords + move.matrix[:2, 2].astype(coords.dtype)
        return mapped(move.matrix[None], coords).reshape(coords.shape).astype(coords.dtype)

    def valid(self, op: SanitizePoints, size: Size) -> np.ndarray:
        """Which groups lie wholly on the canvas."""
        return self._are_inside(size).all(axis=tuple(range(1, self.coords.ndim - 1)))

    def _are_inside(self, size: Size) -> Any:
        return ((self.coords >= 0) & (self.coords < size[::-1])).all(axis=-1)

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
