"""Transforms that change targets and no pixel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors.ops.base import Form, Op
from preprocessors.ops.lower import lowers


@dataclass(frozen=True)
class Cleanup(Op):
    def on(self, form: Form) -> tuple[None, Form]:
        return None, form


@dataclass(frozen=True)
class Sanitize(Cleanup):
    """Drop members of the sample's first target of the kind that it `needs`, with their labels."""

    needs: ClassVar[type]
    find_labels: Callable[[Any], Any]


@dataclass(frozen=True)
class SanitizeBoxes(Sanitize):
    needs = tv_tensors.BoundingBoxes
    min_size: float
    min_area: float


@dataclass(frozen=True)
class SanitizePoints(Sanitize):
    needs = tv_tensors.KeyPoints


@dataclass(frozen=True)
class ClampBoxes(Cleanup):
    mode: str | None  # "auto" is the boxes' own


@dataclass(frozen=True)
class ClampPoints(Cleanup):
    pass


@dataclass(frozen=True)
class SetClamping(Cleanup):
    mode: str | None


@dataclass(frozen=True)
class ConvertBoxes(Cleanup):
    format: tv_tensors.BoundingBoxFormat


def box_format(name: Any) -> tv_tensors.BoundingBoxFormat:
    formats = tv_tensors.BoundingBoxFormat.__members__
    if (key := str(getattr(name, "name", name)).upper()) not in formats:
        raise ValueError(f"There is no box format {name!r}. Choose from {', '.join(formats)}.")
    return formats[key]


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
