"""Transforms that change only targets, or mix them with those of other rows."""

from typing import Any

from torchvision.transforms import v2

from preprocessors.frontends.registry import lowers
from preprocessors.ops.base import Op
from preprocessors.ops.cleanup import (
    ClampBoxes,
    ClampPoints,
    ConvertBoxes,
    SanitizeBoxes,
    SanitizePoints,
    SetClamping,
    box_format,
)
from preprocessors.ops.mixing import CutMix, MixUp


@lowers(v2.SanitizeBoundingBoxes)
def _sanitize_boxes(transform: Any) -> tuple[Op, ...]:
    return (SanitizeBoxes(transform._labels_getter, transform.min_size, transform.min_area),)


@lowers(v2.SanitizeKeyPoints)
def _sanitize_points(transform: Any) -> tuple[Op, ...]:
    return (SanitizePoints(transform._labels_getter),)


@lowers(v2.ClampBoundingBoxes)
def _clamp_boxes(transform: Any) -> tuple[Op, ...]:
    return (ClampBoxes(transform.clamping_mode),)


@lowers(v2.ClampKeyPoints)
def _clamp_points(transform: Any) -> tuple[Op, ...]:
    return (ClampPoints(),)


@lowers(v2.SetClampingMode)
def _set_clamping(transform: Any) -> tuple[Op, ...]:
    return (SetClamping(transform.clamping_mode),)


@lowers(v2.ConvertBoundingBoxFormat)
def _convert_boxes(transform: Any) -> tuple[Op, ...]:
    return (ConvertBoxes(box_format(transform.format)),)


@lowers(v2.MixUp, v2.CutMix)
def _mix(transform: Any) -> tuple[Op, ...]:
    return ((MixUp if type(transform) is v2.MixUp else CutMix)(transform.alpha, transform.num_classes),)
