"""Ops that change targets and no pixel."""

from collections.abc import Callable
from typing import Any, ClassVar

from torchvision import tv_tensors

from preprocessors.ops.base import Form, Op


class Cleanup(Op):
    def on(self, form: Form) -> tuple[None, Form]:
        return None, form


class Sanitize(Cleanup):
    """Drop members of the sample's first target of the kind that it `needs`, with their labels."""

    needs: ClassVar[type]
    find_labels: Callable[[Any], Any]


class SanitizeBoxes(Sanitize):
    needs = tv_tensors.BoundingBoxes
    min_size: float
    min_area: float


class SanitizePoints(Sanitize):
    needs = tv_tensors.KeyPoints


class ClampBoxes(Cleanup):
    mode: str | None  # "auto" is the boxes' own


class ClampPoints(Cleanup):
    """To the canvas."""


class SetClamping(Cleanup):
    mode: str | None


class ConvertBoxes(Cleanup):
    format: tv_tensors.BoundingBoxFormat


def box_format(name: Any) -> tv_tensors.BoundingBoxFormat:
    formats = tv_tensors.BoundingBoxFormat.__members__
    if (key := str(getattr(name, "name", name)).upper()) not in formats:
        raise ValueError(f"There is no box format {name!r}. Choose from {', '.join(formats)}.")
    return formats[key]
