"""Boxes. They move in NumPy, but through torchvision's functions where only those round rightly."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import BoundingBoxFormat as Format

from preprocessors.errors import BadImage
from preprocessors.ops.base import Motion, Op
from preprocessors.ops.cleanup import ClampBoxes, ConvertBoxes, SanitizeBoxes, SetClamping
from preprocessors.ops.geometry import Flip, Geometry
from preprocessors.ops.iou_crop import CropByOverlap
from preprocessors.ops.matrices import mapped
from preprocessors.ops.undo import Project
from preprocessors.targets.base import Move, Size, colour_of
from preprocessors.targets.cells import as_array, as_coordinates
from preprocessors.targets.coordinates import Coordinates, floats

_WIDTHS = {Format.XYWHR: 5, Format.CXCYWHR: 5, Format.XYXYXYXY: 8}  # of the rotated formats
_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]  # picks the four corners of an XYXY box


class BoxSet(Coordinates):
    kind = tv_tensors.BoundingBoxes

    def __init__(self, value: Any, format: Format = Format.XYXY, clamping: Any = "soft") -> None:
        self.format, self.clamping = format, clamping
        self.assign(value)

    def assign(self, value: Any) -> None:
        self.stated_size = None
        if isinstance(value, tv_tensors.BoundingBoxes):
            self.format, self.clamping, self.stated_size = value.format, value.clamping_mode, tuple(value.canvas_size)
        coords, width = as_coordinates(value), _WIDTHS.get(self.format, 4)
        if coords.size and (coords.ndim not in (1, 2) or coords.shape[-1] != width):
            raise BadImage(
                f"its shape is {coords.shape}, and {self.format.name} boxes are N×{width}. Check the format."
            )
        self.coords = (floats(coords) if self.format in _WIDTHS else coords).reshape(-1, width)
        if not np.isfinite(self.coords).all():
            box = np.isfinite(self.coords).all(axis=1).argmin()
            raise BadImage(f"box {box} has a NaN or infinite coordinate. Correct it, or remove it with its labels.")

    def value(self, size: Size) -> tv_tensors.BoundingBoxes:
        return self.kind(
            torch.from_numpy(self.coords), format=self.format, canvas_size=size, clamping_mode=self.clamping
        )

    @property
    def is_upright(self) -> bool:
        return self.format not in _WIDTHS

    def corners(self) -> np.ndarray:
        """As XYXY."""
        return _converted(self.coords, self.format, Format.XYXY)

    def follow(self, move: Move) -> None:
        op = move.op
        if isinstance(op, SetClamping):
            self.clamping = op.mode
        elif isinstance(op, ConvertBoxes):
            self.coords, self.format = _converted(self.coords, self.format, op.format), op.format
        elif not isinstance(op, ClampBoxes):
            super().follow(move)
        elif not self.is_upright:
            self.coords = as_array(F.clamp_bounding_boxes(self.value(move.size), clamping_mode=op.mode))
        elif self.clamping if op.mode == "auto" else op.mode:
            self.coords = _clamped(self.coords, self.format, move.size)

    def _move(self, move: Move) -> None:
        op, mode = move.op, self.clamping
        stays = self._are_centred_in(*move.params) if isinstance(op, CropByOverlap) else None
        self.clamping = mode if isinstance(op, Motion) and op.clamps else None
        super()._move(move)
        self.clamping = mode
        if stays is not None:
            self.coords[~stays] = 0

    def _are_centred_in(self, top: int, left: int, height: int, width: int) -> np.ndarray:
        corners = self.corners()
        centres = (corners[:, :2] + corners[:, 2:]) / 2
        return ((centres > (left, top)) & (centres < (left + width, top + height))).all(axis=1)

    def _moves_in_numpy(self, op: Op) -> bool:
        # In any format but XYXY, a warp's last bit decides whether Sanitize finds a clamped box on the canvas.
        stays_xyxy = self.format is Format.XYXY and not self.may_be_converted
        return self.is_upright and (stays_xyxy or isinstance(op, Geometry | Project))

    def _moved(self, move: Move) -> np.ndarray:
        op, format, coords = move.op, self.format, self.coords.copy()
        if isinstance(op, Flip):
            side, ends = move.size[op.axis], coords[:, 1 - op.axis :: 2]
            if format is Format.XYXY:
                ends[:] = side - ends[:, ::-1]
            else:
                ends[:, 0] = side - (ends[:, 0] + ends[:, 1] if format is Format.XYWH else ends[:, 0])
            return coords
        if isinstance(op, Geometry):
            x, y = move.matrix[:2, 2].tolist()
            coords += np.array([x, y, x, y] if format is Format.XYXY else [x, y, 0, 0], coords.dtype)
        else:
            corners = mapped(move.matrix[None], self.corners()[:, _CORNERS]).astype(coords.dtype)
            coords, format = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1), Format.XYXY
        return _converted(_clamped(coords, format, move.new_size) if self.clamping else coords, format, self.format)

    def valid(self, op: SanitizeBoxes, size: Size) -> np.ndarray:
        """Which boxes are large enough and lie on the canvas."""
        if not self.is_upright:
            return F.sanitize_bounding_boxes(self.value(size), min_size=op.min_size, min_area=op.min_area)[1].numpy()
        corners = self.corners()
        sides = corners[:, 2:] - corners[:, :2]
        on_canvas = ((corners >= 0) & (corners <= size[::-1] * 2)).all(axis=1)
        return on_canvas & (sides >= op.min_size).all(axis=1) & (sides[:, 0] * sides[:, 1] >= op.min_area)

    def transpose(self, size: Size) -> None:
        if self.is_upright:
            self.coords = self.coords[:, [1, 0, 3, 2]].copy()
        else:  # the corners keep their sense of rotation
            corners = _converted(self.coords, self.format, Format.XYXYXYXY)[:, [1, 0, 7, 6, 5, 4, 3, 2]].copy()
            self.coords = _converted(corners, Format.XYXYXYXY, self.format)

    def draw(self, picture: PIL.Image.Image, names: Sequence[Any]) -> None:
        pen = PIL.ImageDraw.Draw(picture)
        outlines = (
            self.corners()[:, _CORNERS] if self.is_upright else _converted(self.coords, self.format, Format.XYXYXYXY)
        )
        for number, outline in enumerate(outlines.reshape(-1, 4, 2)):
            pen.polygon(outline.ravel().tolist(), outline=colour_of(number), width=2)
            if len(names) == len(outlines):
                pen.text((outline.min(axis=0) + 3).tolist(), str(names[number]), "white", stroke_width=1, stroke_fill=0)


def _converted(coords: np.ndarray, old: Format, new: Format) -> np.ndarray:
    if {old, new} == {Format.XYWH, Format.XYXY}:  # COCO's boxes take this for each clamp, and torch is slow to call
        combine = np.add if old is Format.XYWH else np.subtract
        return np.concatenate([coords[:, :2], combine(coords[:, 2:], coords[:, :2])], axis=1)
    return coords if old is new else F.convert_bounding_box_format(torch.from_numpy(coords), old, new).numpy()


def _clamped(coords: np.ndarray, format: Format, size: Size) -> np.ndarray:
    corners = _converted(floats(coords), format, Format.XYXY)
    corners = np.minimum(np.maximum(corners, 0), np.array(size[::-1] * 2, corners.dtype))
    return _converted(corners, Format.XYXY, format).astype(coords.dtype, copy=False)
