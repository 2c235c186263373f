"""Steps that were written for uint8 images, done on floats from 0 to 1. That is how a file keeps over 8 bits."""

from dataclasses import replace
from typing import Any

import torch

from preprocessors.ops.base import ByType, Form, Kind, Op
from preprocessors.ops.blends import Enhancement
from preprocessors.ops.convert import Become, Broadcast, Cast, ExpectPIL, Normalize, ToRGB
from preprocessors.ops.erase import Erase, Paint
from preprocessors.ops.filters import Blur
from preprocessors.ops.geometry import Filter, Geometry, Pad, Resample
from preprocessors.ops.multicrop import Crops
from preprocessors.ops.noise import Noise
from preprocessors.ops.pixels import Choose
from preprocessors.ops.tones import SolarizeFrom, Tone
from preprocessors.ops.warp import Warp
from preprocessors.ops.weighted_sum import WeightedSum

_ALIKE_ON_FLOATS = Geometry, Warp, Enhancement, Tone, Blur, Noise, Broadcast, ToRGB, Choose, WeightedSum


class Clamp(Op):
    """What uint8 does to a filter that overshoots."""

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return image.clamp(0, 1)


class ToUint16(Op):
    """Unlike torchvision's conversion, it gives back the very numbers that the floats were made from."""

    def on(self, form: Form) -> tuple[Op, Form]:
        return self, replace(form, dtype=torch.uint16)

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return (image * 65535).round_().to(torch.uint16)


def on_unit_floats(general: Op, form: Form) -> tuple[Op, ...] | None:
    """Ops that do to floats what `general` does to the uint8 `form`, with the same draw. None if there are none."""
    op, after = general.on(form)
    if isinstance(general, ExpectPIL):
        return None
    if isinstance(op, Warp) and op.filter is Filter.BICUBIC:  # No kernel does that for floats.
        return None
    if op is None:
        return (Become(after.kind, (form.kind,)),)
    if isinstance(op, Cast):
        if op.dtype.is_floating_point:
            return (op,) if op.scale else (Normalize((0.0,), (1 / 255,)), op)
        return (Become(after.kind, (form.kind,)), ToUint16()) if op == Cast(torch.uint16, scale=True) else None
    if isinstance(op, Pad | Warp) and op.fill:
        return (replace(op, fills=ByType.of([level / 255 for level in op.fill])),)
    if isinstance(op, Erase) and op.paint is Paint.VALUE:
        return (replace(op, value=tuple(level / 255 for level in op.value)),)
    if isinstance(op, Enhancement) and op.by_pillow:
        return None
    if isinstance(op, SolarizeFrom):
        return (SolarizeFrom(op.threshold / 255),)
    if isinstance(op, Resample) and op.filter.overshoots:
        return general, Clamp()
    is_alike = isinstance(op, _ALIKE_ON_FLOATS) or (isinstance(op, Crops) and form.kind is not Kind.PIL)
    return (general,) if is_alike else None
