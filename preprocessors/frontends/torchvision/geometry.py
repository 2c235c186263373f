"""Flips, crops and padding."""

import math
from typing import Any

from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.frontends.registry import NotNative
from preprocessors.frontends.torchvision.resize import pair, resize_op, sampling
from preprocessors.ops.base import ByType, Op
from preprocessors.ops.containers import branch
from preprocessors.ops.crop import CropAnywhere, CropArea, CropCenter
from preprocessors.ops.geometry import Border, Flip
from preprocessors.ops.iou_crop import CropByOverlap
from preprocessors.ops.multicrop import CropCorner, Crops
from preprocessors.ops.pad import Margins, PadBy, PadToFit, Trim, ZoomOut
from preprocessors.ops.values import Between


def random_crop(transform: Any) -> tuple[Op, ...]:
    size = _crop_size(transform.size)
    padding: Any = transform.padding or 0
    at_least = size if transform.pad_if_needed else None
    if isinstance(transform, v2.RandomCrop) and hasattr(padding, "__len__") and len(padding) == 4:
        padding = [padding[i] for i in (0, 2, 1, 3)]  # v2 keeps left, right, top, bottom
    if isinstance(transform, v1.RandomCrop) and transform.padding_mode in ("reflect", "symmetric"):
        # v1 pads twice, so its second mirror sees the first.
        return *pad_ops(transform, padding), *pad_ops(transform, 0, at_least), CropAnywhere(size)
    return *pad_ops(transform, padding, at_least), CropAnywhere(size)


def random_resized_crop(transform: Any) -> tuple[Op, ...]:
    return crop_area(transform), resize_op(pair(transform.size), None, filters_masks=False, **sampling(transform))


def random_iou_crop(transform: Any) -> Op:
    scale = float(transform.min_scale), float(transform.max_scale)
    if not (min(scale) >= 0 and max(scale) <= 1 and len(transform.options)):
        raise NotNative("its crops may reach past the image")
    ratio = float(transform.min_aspect_ratio), float(transform.max_aspect_ratio)
    return CropByOverlap(scale, ratio, tuple(map(float, transform.options)), int(transform.trials))


def five_crop(transform: Any) -> Op:
    size = pair(transform.size)
    return Crops(tuple(branch("", crop) for crop in _five(size)), size)


def ten_crop(transform: Any) -> Op:
    size, flip = pair(transform.size), Flip(axis=0 if transform.vertical_flip else 1, p=1.0)
    return Crops(tuple(branch("", *first, crop) for first in ((), (flip,)) for crop in _five(size)), size)


def random_zoom_out(transform: Any) -> Op:
    if min(transform.side_range) < 1:
        raise ValueError(f"RandomZoomOut needs a side_range of at least 1, not {transform.side_range}.")
    return ZoomOut(Between(*transform.side_range), float(transform.p), fills=fills_of(transform))


def crop_area(transform: Any) -> CropArea:
    (least, most), (narrow, wide) = map(float, transform.scale), map(float, transform.ratio)
    if not (min(least, most) >= 0 and min(narrow, wide) > 0 and math.isfinite(least + most + narrow + wide)):
        raise ValueError(f"A random crop needs a positive scale and ratio: {transform!r}.")
    return CropArea((least, most), (narrow, wide))


def center_crop(size: Any) -> tuple[PadToFit, CropCenter]:
    return PadToFit(_crop_size(size)), CropCenter(_crop_size(size))


def fills_of(transform: Any) -> ByType:
    """v2 keeps `fill` only to show it, and works from `_fill`."""
    return ByType.of(transform._fill if isinstance(transform, v2.Transform) else transform.fill)


def _crop_size(size: Any) -> tuple[int, int]:
    sides = pair(size)
    if min(sides) < 1:
        raise ValueError(f"A crop needs a positive size, not {size}.")
    return sides


def _five(size: tuple[int, int]) -> list[Op]:
    return [*(CropCorner(size, (bottom, right)) for bottom in (0, 1) for right in (0, 1)), CropCenter(size)]


def _margins(padding: Any) -> Margins:
    """From torchvision's one, two or four values, which start at the left."""
    values = [int(value) for value in (padding if hasattr(padding, "__len__") else [padding])]
    if len(values) not in (1, 2, 4):
        raise ValueError(f"Padding takes 1, 2 or 4 values, not {padding}.")
    left, top, right, bottom = values * (4 // len(values))
    return top, left, bottom, right


def pad_ops(transform: Any, padding: Any, at_least: tuple[int, int] | None = None) -> tuple[Op, ...]:
    margins = _margins(padding)
    ops: list[Op] = []
    if min(margins) < 0:
        ops.append(Trim(tuple(max(-margin, 0) for margin in margins), max(margins) > 0))
    if max(margins) > 0 or at_least:
        border, fills = Border[transform.padding_mode.upper()], fills_of(transform)
        ops.append(PadBy(tuple(max(margin, 0) for margin in margins), at_least, border=border, fills=fills))
    return tuple(ops)
