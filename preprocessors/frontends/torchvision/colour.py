"""The transforms that change colours and move no pixel."""

from typing import Any

import numpy as np
from torchvision.transforms import v2

from preprocessors.ops.base import Op
from preprocessors.ops.blends import Adjust, Brightness, Contrast, Distort, Grey, Hue, Jitter, Saturation
from preprocessors.ops.containers import maybe
from preprocessors.ops.tones import AsV1, PermuteChannels, Posterize
from preprocessors.ops.values import AnyOf, Between


def _parts(transform: Any) -> tuple[Adjust, ...]:
    """torchvision draws factors in float32, which shows where a range is a single number."""
    ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue
    kinds = zip((Brightness, Contrast, Saturation, Hue), ranges, strict=True)
    return tuple(kind(Between(*np.array(ends, np.float32).tolist())) for kind, ends in kinds if ends is not None)


def sometimes(transform: Any, op: Op, needs_uint8: bool = False) -> tuple[Op, ...]:
    checks = () if isinstance(transform, v2.Transform) else (AsV1(needs_uint8),)
    return maybe(transform.p, *checks, op)


def color_jitter(transform: Any) -> tuple[Op, ...]:
    parts = _parts(transform)
    return (Jitter(parts),) if len(parts) > 1 else parts


def photometric_distort(transform: Any) -> tuple[Op, ...]:
    if len(parts := _parts(transform)) < 4:
        raise TypeError("RandomPhotometricDistort needs a range for each of its four factors, not None.")
    return Distort(parts, float(transform.p)), *maybe(transform.p, PermuteChannels())


def grayscale(transform: Any) -> Op:
    if transform.num_output_channels not in (1, 3):
        raise ValueError(f"Grayscale makes 1 or 3 channels, not {transform.num_output_channels}.")
    return Grey(int(transform.num_output_channels))


def posterize(transform: Any) -> tuple[Op, ...]:
    if transform.bits not in range(9):
        raise ValueError(f"RandomPosterize keeps a whole number of bits from 0 to 8, not {transform.bits}.")
    return sometimes(transform, Posterize(AnyOf((transform.bits,))), needs_uint8=True)
