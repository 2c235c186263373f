"""Ops that change targets and no pixel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torchvision import tv_tensors

from preprocessors.ops.base import Form, Op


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
