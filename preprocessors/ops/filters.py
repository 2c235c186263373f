"""Blurring and sharpening."""

import math
from typing import Any

import numpy as np
import torch
from PIL import ImageFilter
from torchvision.transforms.v2 import functional as F

from preprocessors.ops.alpha import in_pillow
from preprocessors.ops.base import LARGEST_FACTOR, refuse
from preprocessors.ops.blends import Enhancement
from preprocessors.ops.pixels import PixelOp
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import OneValue, Value

# The share of a filter's weight that may be left out: a 64th of a level, or float32's last bit.
_NEGLIGIBLE = {torch.uint8: 2.0**-14, torch.float32: 2.0**-24}


class Blur(PixelOp):
    """A Gaussian that reaches `radii` pixels down and across, with mirrored edges."""

    param_names = ("sigma",)
    param_limits = math.ulp(0), math.inf
    kernel = "blur"
    random = True
    radii: tuple[int, int]
    sigma: Value

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        down, across = self.radii
        remedy = f"the blur needs at least {down + 1}×{across + 1}. Use a smaller kernel_size, or resize first."
        refuse(sizes <= self.radii, sizes, lambda size: f"it is {size}, and {remedy}")
        return self.sigma.at(rng.uniform(1))

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.gaussian_blur(image, [2 * radius + 1 for radius in reversed(self.radii)], params)


def gaussian_taps(sigmas: np.ndarray, radii: tuple[int, int], dtype: torch.dtype) -> np.ndarray:
    """float32 (N, 2, taps): each axis's weights from the centre outwards, always ending in a zero.

    `sigmas` is (N, 1) or (N, 2). Taps too faint to matter in `dtype` are zero, and kernels stop at the first.
    """
    distances = np.arange(max(radii) + 2)
    reached = distances <= np.array(radii)[:, None]
    sides = np.where(distances, 2.0, 1.0)
    weights = np.exp(-0.5 * np.minimum(distances / sigmas[:, :, None], 10) ** 2) * reached
    tails = (weights * sides)[:, :, ::-1].cumsum(axis=2)[:, :, ::-1]
    weights *= tails > tails[:, :, :1] * _NEGLIGIBLE[dtype]
    return (weights / (weights @ sides)[:, :, None]).astype(np.float32)


class BoxBlur(OneValue, PixelOp):
    """Pillow's GaussianBlur of a uint8 image."""

    param_names = ("radius",)
    param_limits = 0, 100
    kernel = "box_blur"

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return in_pillow(lambda own, _: own.filter(ImageFilter.GaussianBlur(params[0])), image, params)


def box_weights(radii: np.ndarray) -> np.ndarray:
    """int64 (N, 3), as `box_of`."""
    return np.stack(box_of(radii[:, 0].astype(np.float32)), axis=1)


def box_of(radius: Any) -> tuple[Any, Any, Any]:
    """How far each of three equal boxes reaches, and in 24 bits the weight within it and at its ends.

    They are Gwosdek's extended boxes, whose variances add up to the Gaussian's, in Pillow's float32.
    """
    variance = radius * radius / 3
    whole = (np.float32(np.sqrt(12 * np.float64(variance) + 1)) - 1) // 2
    part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1) * (whole + 1)))
    reach, inner = np.int64(whole + part), np.int64(2**24 / ((whole + part) * 2 + 1))
    return reach + 1, inner, (2**24 - (2 * reach + 1) * inner) // 2


class Sharpness(OneValue, Enhancement):
    """Move away from a 3×3 smoothing by a factor: 0 smooths and 1 changes nothing."""

    param_names = ("factor",)
    param_limits = 0, LARGEST_FACTOR
    kernel = "sharpen"

    def _call(self, image: Any, params: list[Any]) -> Any:
        return F.adjust_sharpness(image, params[0])
