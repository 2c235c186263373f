"""Boxes. They move a batch at a time, but through torchvision's functions where only those round rightly."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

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
from preprocessors.ops.geometry import Flip, Geometry, Resample
from preprocessors.ops.iou_crop import CropByOverlap
from preprocessors.ops.matrices import mapped
from preprocessors.ops.undo import Project
from preprocessors.targets.base import Move, Size, Target, colour_of
from preprocessors.targets.cells import as_array, as_coordinates
from preprocessors.targets.coordinates import Coordinates, floats, scaled

_WIDTHS = {Format.XYWHR: 5, Format.CXCYWHR: 5, Format.XYXYXYXY: 8}  # of the rotated formats
_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]  # picks the four corners of an XYXY box


class BoxSet(Coordinates):
    kind = tv_tensors.BoundingBoxes
    may_be_converted = True  # whether they may leave XYXY before a Sanitize step; see `follows_in_bulk`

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
    def batch_key(self) -> Hashable:
        return self.format, self.clamping, self.coords.dtype

    @property
    def is_upright(self) -> bool:
        return self.format not in _WIDTHS

    def follows_in_bulk(self, op: Motion) -> bool:
        # In any format but XYXY, a warp's last bit decides whether Sanitize finds a clamped box on the canvas.
        is_judged_as_xyxy = self.format is Format.XYXY and not self.may_be_converted
        return self.is_upright and (is_judged_as_xyxy or isinstance(op, Geometry | Project))

    def corners(self) -> np.ndarray:
        """As XYXY."""
        return _converted(self.coords, self.format, Format.XYXY)

    @classmethod
    def follow(cls, targets: Sequence[Self], move: Move) -> None:
        op, first = move.op, targets[0]
        if isinstance(op, SetClamping):
            _set_clamping(targets, op.mode)
        elif isinstance(op, ConvertBoxes):
            for target in targets:
                target.coords, target.format = _converted(target.coords, target.format, op.format), op.format
        elif isinstance(op, ClampBoxes) and first.is_upright:
            owners, coords = cls.joined(targets)
            if first.clamping if op.mode == "auto" else op.mode:
                cls.split_among(targets, _clamped(coords, first.format, move.sizes[owners]))
        elif isinstance(op, ClampBoxes):
            for target, size in zip(targets, move.sizes.tolist(), strict=True):
                target.coords = as_array(F.clamp_bounding_boxes(target.value(size), clamping_mode=op.mode))
        else:
            super().follow(targets, move)

    @classmethod
    def _move(cls, targets: Sequence[Self], move: Move, op: Motion) -> None:
        if not op.clamps:
            mode = targets[0].clamping
            _set_clamping(targets, None)
            super()._move(targets, move, op)
            return _set_clamping(targets, mode)
        if not isinstance(op, CropByOverlap):
            return super()._move(targets, move, op)
        owners, coords = cls.joined(targets)
        corners, crops = _converted(coords, targets[0].format, Format.XYXY), move.params[owners]
        centres = (corners[:, [1, 0]] + corners[:, [3, 2]]) / 2
        inside = ((crops[:, :2] < centres) & (centres < crops[:, :2] + crops[:, 2:])).all(axis=1, keepdims=True)
        super()._move(targets, move, op)
        cls.split_among(targets, np.where(inside, cls.joined(targets)[1], 0))

    def moved(self, coords: np.ndarray, move: Move, matrices: np.ndarray) -> np.ndarray:
        op, format = move.op, self.format
        if isinstance(op, Resample):
            return scaled(coords, matrices)
        if isinstance(op, Flip):
            side, ends = move.sizes[:, op.axis, None].astype(coords.dtype), coords[:, 1 - op.axis :: 2]
            if format is Format.XYXY:
                ends[:] = side - ends[:, ::-1]
            else:
                ends[:, :1] = side - (ends[:, :1] + ends[:, 1:] if format is Format.XYWH else ends[:, :1])
            return coords
        if isinstance(op, Geometry):
            points = 2 if format is Format.XYXY else 1
            coords[:, : 2 * points] += np.tile(matrices[:, :2, 2].astype(coords.dtype), points)
        else:
            corners = mapped(matrices, _converted(coords, format, Format.XYXY)[:, _CORNERS]).astype(coords.dtype)
            coords, format = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1), Format.XYXY
        return _converted(_clamped(coords, format, move.new_sizes) if self.clamping else coords, format, self.format)

    @classmethod
    def valid(cls, targets: Sequence[Self], op: SanitizeBoxes, sizes: np.ndarray) -> list[np.ndarray]:
        """Which boxes of each target are large enough and lie on the canvas."""
        if not targets[0].is_upright:
            values = map(cls.value, targets, sizes.tolist())
            return [F.sanitize_bounding_boxes(v, min_size=op.min_size, min_area=op.min_area)[1].numpy() for v in values]
        owners, coords = cls.joined(targets)
        corners = _converted(coords, targets[0].format, Format.XYXY)
        sides = corners[:, 2:] - corners[:, :2]
        valid = ((corners >= 0) & (corners <= sizes[owners][:, [1, 0, 1, 0]])).all(axis=1)
        valid &= (sides >= op.min_size).all(axis=1) & (sides[:, 0] * sides[:, 1] >= op.min_area)
        ends = np.cumsum([len(target.coords) for target in targets]).tolist()
        return [valid[start:end] for start, end in zip([0, *ends], ends, strict=False)]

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


def note_format_changes(targets: Iterable[Target], ops: Sequence[Op]) -> None:
    """Set `may_be_converted` for the boxes among `targets`, from the ops of their transform."""
    last = max((i for i, op in enumerate(ops) if isinstance(op, SanitizeBoxes)), default=0)
    converts = any(isinstance(op, ConvertBoxes) and op.format is not Format.XYXY for op in ops[:last])
    for target in targets:
        if isinstance(target, BoxSet):
            target.may_be_converted = converts


def _set_clamping(targets: Sequence[BoxSet], mode: str | None) -> None:
    for target in targets:
        target.clamping = mode


def _converted(coords: np.ndarray, old: Format, new: Format) -> np.ndarray:
    return coords if old is new else F.convert_bounding_box_format(torch.from_numpy(coords), old, new).numpy()


def _clamped(coords: np.ndarray, format: Format, sizes: np.ndarray) -> np.ndarray:
    corners = _converted(floats(coords), format, Format.XYXY)
    corners = np.minimum(np.maximum(corners, 0), sizes[:, [1, 0, 1, 0]].astype(corners.dtype))
    return _converted(corners, Format.XYXY, format).astype(coords.dtype, copy=False)
