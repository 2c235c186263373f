"""A transform's steps, split into native runs and the user code between them."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.ops.base import Form, Kind
from preprocessors.ops.convert import Become
from preprocessors.ops.lower import Call, Native, Step
from preprocessors.ops.presets import PRESETS
from preprocessors.pipeline.fuse import Fused, Placed, fuse

_FROM_PIL_V1 = (v1.ToTensor, v1.PILToTensor)
_FROM_PIL = (*_FROM_PIL_V1, v2.ToTensor, v2.PILToTensor)
_FROM_ANY = (v2.ToImage, *PRESETS)
_TO_PIL = (v1.ToPILImage, v2.ToPILImage)
_AS_TENSOR = Placed(Native("", (Become(Kind.TENSOR, (Kind.PIL,)),), lambda image: image), 0)


class Plan:
    """`runs[i]` comes before `calls[i]`, and the last run after the last call. A run may be empty."""

    def __init__(self, steps: tuple[Step, ...]) -> None:
        self.steps = steps
        self.calls = [step for step in steps if isinstance(step, Call)]
        self.runs: list[tuple[Placed, ...]] = [()]
        seen: Counter[str] = Counter()
        for step in steps:
            if isinstance(step, Call):
                self.runs.append(())
            else:  # counted by name, so that adding another kind of step changes no draw
                self.runs[-1] += (Placed(step, seen[step.name]),)
                seen[step.name] += 1
        self.conversion = _first_conversion(step.transform for step in steps)
        self.from_pil = isinstance(self.conversion, _FROM_PIL)
        if self.calls and not isinstance(self.conversion, _FROM_PIL + _FROM_ANY):
            self.runs[0] += (_AS_TENSOR,)
        self._fused: dict[tuple[int, Form, bool], Fused] = {}

    @functools.cached_property
    def after_first_step(self) -> "Plan":
        return Plan(self.steps[1:])

    def fused(self, run: int, form: Form, kernels: bool) -> Fused:
        key = run, form, kernels
        if key not in self._fused:
            self._fused[key] = fuse(self.runs[run], form, kernels)
        return self._fused[key]

    def opening_form(self, form: Form, encoded: bool) -> Form:
        """The form in which torchvision would have had this source. The conversion that follows tells."""
        expects_pil = self.from_pil if form.kind is Kind.ARRAY else isinstance(self.conversion, _FROM_PIL_V1)
        if encoded:
            expects_pil = isinstance(self.conversion, _FROM_PIL + _FROM_ANY)
        if expects_pil and form.dtype == torch.uint8 and form.channels <= 4:
            return replace(form, kind=Kind.PIL)
        return form


def _first_conversion(transforms: Iterable[Any]) -> Any:
    for transform in transforms:
        if isinstance(transform, _FROM_PIL + _FROM_ANY + _TO_PIL):
            return transform
        members = getattr(transform, "transforms", None)
        if isinstance(members, list | tuple | torch.nn.ModuleList) and (found := _first_conversion(members)):
            return found
    return None
