"""Blur, sharpness, noise, erasing, and the transforms that are one library call."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from torchvision.transforms import v2

from preprocessors.frontends.registry import NotNative
from preprocessors.ops.base import Op
from preprocessors.ops.containers import maybe
from preprocessors.ops.erase import Erase, Paint
from preprocessors.ops.filters import Blur, Sharpness
from preprocessors.ops.library import Linear, Recompress
from preprocessors.ops.values import AnyOf, Between


def gaussian_blur(transform: Any) -> Op:
    (width, height), (low, high) = transform.kernel_size, transform.sigma
    if min(width, height) < 1 or not width % 2 == height % 2 == 1 or not 0 < low <= high:
        raise ValueError(f"GaussianBlur needs an odd, positive kernel_size and a positive sigma: {transform}")
    return Blur((int(height) // 2, int(width) // 2), Between(float(low), float(high)))


def adjust_sharpness(transform: Any) -> tuple[Op, ...]:
    return maybe(transform.p, Sharpness(AnyOf((float(transform.sharpness_factor),))))


def random_erasing(transform: Any) -> tuple[Op, ...]:
    scale, ratio = ((float(ends[0]), float(ends[1])) for ends in (transform.scale, transform.ratio))
    if not (0 <= scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1] < math.inf):
        raise NotNative("its scale or ratio is not a range of positive numbers")
    erase = Erase(scale, ratio, takes_pil=isinstance(transform, v2.RandomErasing))
    if transform.value is None or isinstance(transform.value, str):
        return maybe(transform.p, replace(erase, paint=Paint.PIXEL_NOISE))
    return maybe(transform.p, replace(erase, value=tuple(map(float, np.ravel(transform.value)))))


def jpeg(transform: Any) -> Op:
    qualities = np.ravel(transform.quality).tolist()
    return Recompress(Between(qualities[0], qualities[-1] + 1))


def linear(transform: Any) -> Op:
    tensors = transform.transformation_matrix, transform.mean_vector
    versions = (0 if tensor.is_inference() else tensor._version for tensor in tensors)
    return Linear((*map(id, tensors), *versions), *tensors)
