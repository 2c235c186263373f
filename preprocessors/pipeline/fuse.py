"""Rewrite a run of native steps into as few passes over the pixels as the pixel contract allows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from preprocessors.errors import BadImage
from preprocessors.ops.base import Form, Op
from preprocessors.ops.convert import Cast, Normalize
from preprocessors.ops.dice import Dice, digest
from preprocessors.ops.geometry import Border, Filter, Geometry, Pad, Resample
from preprocessors.ops.lower import Native
from preprocessors.ops.window import Window

READABLE = (torch.uint8, torch.float32)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Placed(NamedTuple):
    """A native step, and how many steps of its name come before it."""

    step: Native
    place: int


class Pass:
    """One call of the resample kernel: a `Window`, then a gain and bias for each channel."""

    def __init__(self, source: torch.dtype, dtype: torch.dtype, channels: int) -> None:
        self.source, self.dtype = source, dtype
        self.steps: list[Placed] = []
        self.geometry: list[tuple[Geometry, int]] = []
        self.resample: Resample | None = None
        self.pad: Pad | None = None
        self.middle = source  # between the two filters, and so whether they round
        self._colours = np.array([[1.0], [0.0], [0.0]]).repeat(channels, axis=1)

    def absorb(self, op: Op, salt: int) -> bool:
        """Take `op` into this pass if the pixels stay the same."""
        if isinstance(op, Resample):
            # Filtering commutes with a gain and bias, but not with another filter or a border.
            if self.resample or self.pad:
                return False
            self.resample = op
            if op.filter >= Filter.BILINEAR and self.dtype != torch.uint8:
                self.middle = torch.float32
        elif isinstance(op, Pad):
            if self.pad:
                return False
            self.pad, self._colours[2] = op, op.fill
        elif isinstance(op, Cast) and op.dtype in _FLOATS:
            self._colours *= 1 / 255 if op.scale and self.dtype == torch.uint8 else 1
            self.dtype = op.dtype
        elif isinstance(op, Normalize):
            self._colours = (self._colours - np.outer([0, 1, 1], op.mean)) / op.std
        elif not isinstance(op, Geometry):
            return False
        if isinstance(op, Geometry):
            self.geometry.append((op, salt))
        return True

    def seal(self) -> None:
        """Put the settings in the form that kernels take."""
        self.channels = self._colours.shape[1]
        self.colours = self._colours.astype(np.float32)  # gain, bias and fill
        self.filter = self.resample.filter if self.resample else Filter.NEAREST
        self.antialias = bool(self.resample and self.resample.antialias)
        self.border = self.pad.border if self.pad else Border.CONSTANT
        self.settings = int(self.filter), self.antialias, int(self.border)

    def draw(self, sizes: np.ndarray, keys: np.ndarray) -> "Launch":
        window = Window(sizes)
        for op, salt in self.geometry:
            op.fold(window, op.draw(window.sizes, Dice(keys, salt)))
        return Launch(self, window)


class Launch(NamedTuple):
    """A pass, drawn for a batch."""

    fused: Pass
    window: Window


@dataclass(frozen=True)
class Unfused:
    """An op on a dtype that no kernel has. It is drawn as usual, and applied by its reference."""

    op: Op
    salt: int
    steps: list[Placed]


class Fused(NamedTuple):
    stages: list[list[Pass] | Unfused]
    form: Form  # of the result


def fuse(steps: tuple[Placed, ...], form: Form, kernels: bool = True) -> Fused:
    """Without `kernels`, every op is left to its reference. With them, the source is always copied by one."""
    stages: list[list[Pass] | Unfused] = []
    if kernels and form.dtype in READABLE:
        stages.append([Pass(form.dtype, form.dtype, form.channels)])
    for placed in steps:
        for general in placed.step.ops:
            before = form
            op, form = _specialise(general, form, placed.step.name)
            if op is not None:
                salt = digest(placed.step.name, placed.place, type(op).__name__)
                if not (kernels and _join(stages, op, salt, before)):
                    stages.append(Unfused(op, salt, []))
            if stages:
                holder = stages[-1] if isinstance(stages[-1], Unfused) else stages[-1][-1]
                if not (holder.steps and holder.steps[-1] is placed):
                    holder.steps.append(placed)
    for stage in stages:
        for fused in stage if isinstance(stage, list) else ():
            fused.seal()
    return Fused(stages, form)


def _specialise(op: Op, form: Form, name: str) -> tuple[Op | None, Form]:
    try:
        return op.on(form)
    except (BadImage, TypeError, ValueError) as error:
        raise type(error)(f"{name} cannot take the image: {error}") from None


def _join(stages: list[list[Pass] | Unfused], op: Op, salt: int, form: Form) -> bool:
    """Put `op` in the last pass, or else in a new one."""
    passes = stages[-1] if stages and isinstance(stages[-1], list) else []
    if passes and passes[-1].absorb(op, salt):
        return True
    # Kernels read no 16-bit floats, so between passes those stay float32.
    source = torch.float32 if passes and form.dtype in _FLOATS else form.dtype
    fresh = Pass(source, form.dtype, form.channels)
    if source not in READABLE or not fresh.absorb(op, salt):
        return False
    if passes:
        passes[-1].dtype = source
        passes.append(fresh)
    else:
        stages.append([fresh])
    return True
