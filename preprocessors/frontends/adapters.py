"""Objects that are not called as `transform(image)`, behind a call that is."""

import functools
import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision.transforms.v2 import functional as F

from preprocessors.ops.base import Op
from preprocessors.ops.cleanup import Sanitize, SanitizeBoxes, SanitizePoints

_locks: "weakref.WeakKeyDictionary[Adapter, Any]" = weakref.WeakKeyDictionary()  # apart, so that adapters pickle
os.register_at_fork(after_in_child=_locks.clear)


class NotNative(Exception):
    """Why a transform of a known class has to run as written."""


@dataclass
class Parts:
    """One row as plain tensors, whatever its targets are called and however they are nested."""

    image: Any
    images: dict[str, Any] = field(default_factory=dict)  # that take every step, with the first one's draws
    masks: dict[str, torch.Tensor] = field(default_factory=dict)  # (..., H, W)
    boxes: torch.Tensor | None = None  # float32 (N, 4), XYXY
    points: torch.Tensor | None = None  # float32 (K, 2)
    # In a result that may lack or repeat some: the place that each box or point had before.
    box_places: np.ndarray | None = None
    point_places: np.ndarray | None = None


class Adapter(torch.nn.Module):
    """Calls `transform` in its library's way. It is a module so that one inside it can be moved to a GPU."""

    draws = False  # whether it wants a seed for each row
    takes_pil = False  # or else a picture reaches it as a CHW tensor, which saves two copies

    def __init__(self, transform: Any, batched: bool = False) -> None:
        super().__init__()
        self.transform, self.batched = transform, batched

    def ops(self) -> tuple[Op, ...]:
        raise NotNative("it has code of its own library")

    def forward(self, image: Any, seed: int | None = None) -> Any:
        """On one image, or on a batch if it is `batched`."""
        raise NotImplementedError

    def on_parts(self, parts: Parts, seed: int) -> Parts:
        raise NotImplementedError

    @property
    def turn(self) -> Any:
        """A lock to hold around a call, for a library that keeps the draws of a call in the transform."""
        return _locks.get(self) or _locks.setdefault(self, threading.RLock())

    @property
    def sanitizers(self) -> list[Sanitize]:
        """Where it may drop boxes or points: ops that are never run, and find the labels that go with those."""
        return []

    @property
    def mirrors(self) -> bool:
        """Whether it may flip an image."""
        return False

    def __repr__(self) -> str:
        return repr(self.transform)


def dropping(box_labels: list[str], point_labels: list[str]) -> list[Sanitize]:
    """`Adapter.sanitizers`, from the names of labels."""
    boxes = SanitizeBoxes(functools.partial(_labels_in, ["labels", *box_labels]), 0, 0)
    return [boxes, SanitizePoints(functools.partial(_labels_in, point_labels))]


def _labels_in(names: list[str], sample: Any) -> list[Any]:
    """As a labels_getter. A tuple has no names, so there a plain vector counts, as in (image, boxes, labels)."""
    if isinstance(sample, Mapping):
        nested = (value for name, value in sample.items() if name not in names and isinstance(value, Mapping))
        return [sample[name] for name in names if name in sample] + _labels_in(names, tuple(nested))
    vectors = [each for each in sample if "labels" in names and type(each) is torch.Tensor and each.ndim == 1]
    return vectors + [found for each in sample if isinstance(each, Mapping) for found in _labels_in(names, each)]


def as_tensor(image: Any) -> torch.Tensor:
    """(..., C, H, W), from that, a PIL image or an HWC array."""
    if isinstance(image, PIL.Image.Image):
        return F.pil_to_tensor(image)
    if isinstance(image, np.ndarray):
        return torch.from_numpy(np.require(np.atleast_3d(image), requirements=["C", "W"])).movedim(-1, -3)
    if not isinstance(image, torch.Tensor):
        raise TypeError(f"It takes an image, not a {type(image).__name__}.")
    return image.as_subclass(torch.Tensor)


def full_name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__name__}"
