"""GaussianNoise."""

import math
from typing import Any

import numpy as np
import torch

from preprocessors.ops.base import Form, Kind, Op
from preprocessors.ops.normals import KEY_LIMITS, KEY_NAMES, draw_keys, normals
from preprocessors.ops.pixels import PixelOp
from preprocessors.ops.rng import RowRng


class Noise(PixelOp):
    """Add noise to every value, on a scale of 0 to 1."""

    param_names = *KEY_NAMES, "frame"
    param_limits = KEY_LIMITS
    kernel = "noise"
    random = True
    mean: float
    sigma: float
    clip: bool

    def on(self, form: Form) -> tuple[Op | None, Form]:
        if self.sigma < 0:
            raise ValueError(f"sigma must be at least 0, not {self.sigma}.")
        if form.kind is Kind.PIL:
            raise ValueError("torchvision adds no noise to PIL images. Put v2.ToImage() before it.")
        if form.dtype != torch.uint8 and not form.dtype.is_floating_point:
            raise ValueError(f"it is {form.dtype}, not uint8 or float. Put v2.ToDtype before it.")
        return self, form

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return np.column_stack([draw_keys(rng), np.zeros(len(sizes), np.int64)])

    def for_frames(self, params: np.ndarray, frames: np.ndarray) -> np.ndarray:
        return np.column_stack([params[:, :2], frames])

    def levels(self, dtype: torch.dtype) -> tuple[float, float, float, float]:
        """The mean, the sigma, and the lowest and highest result, on the scale of `dtype`."""
        white = 255.0 if dtype == torch.uint8 else 1.0
        return self.mean * white, self.sigma * white, *((0.0, white) if self.clip else (-math.inf, math.inf))

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        # torchvision's function draws for itself, so it cannot be given our noise.
        mean, sigma, low, high = self.levels(image.dtype)
        noise = normals(params, image.shape, int(params[2]) * image.shape[-3:].numel()).to(image.device)
        if image.is_floating_point():
            noisy = image + (noise.to(image.dtype) * sigma + mean)
        else:
            noisy = image + (noise * sigma + mean).int()
        return (noisy.clamp(int(low), int(high)) if self.clip else noisy).to(image.dtype)
