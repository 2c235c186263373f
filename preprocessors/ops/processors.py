"""Where Hugging Face's image processors and open_clip round or convert otherwise than torchvision."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2 import functional as F

from preprocessors.ops.base import Form, Kind, Op, refuse
from preprocessors.ops.convert import ExpectPIL, ToRGB
from preprocessors.ops.geometry import Crop, Pad, Resample
from preprocessors.ops.resize import scaled, with_pixels
from preprocessors.ops.rng import RowRng


class ReadAs(ExpectPIL):
    """Opens a processor, which treats any image as of this kind. Files come to it as 8-bit pictures."""

    kind: Kind

    def on(self, form: Form) -> tuple[None, Form]:
        return None, replace(form, kind=self.kind)


class OnWhite(Op):
    """To RGB, with a white ground behind what is transparent."""

    def on(self, form: Form) -> tuple[Op | None, Form]:
        return (self, replace(form, channels=3)) if form.channels in (2, 4) else ToRGB().on(form)

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        colours, alpha = F.to_dtype(image, torch.float32, scale=True).split([image.shape[-3] - 1, 1], dim=-3)
        mixed = (colours * alpha + 1 - alpha).expand(*image.shape[:-3], 3, -1, -1)
        return (mixed * 255).round().byte() if image.dtype == torch.uint8 else F.to_dtype(mixed, image.dtype, True)


class PILToRGB(ToRGB):
    def on(self, form: Form) -> tuple[Op | None, Form]:
        return ToRGB().on(form) if form.kind is Kind.PIL else (None, form)


class ResizeWithin(Resample):
    """DETR's: set the short side, unless the long one would then pass its limit. The order of the floats shows."""

    short: int
    longest: int

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        short, long = sizes.min(axis=1), sizes.max(axis=1)
        exact = np.where(long / short * self.short > self.longest, self.longest * short / long, self.short)
        sides = np.stack([np.rint(exact), exact * long / short], axis=1).astype(np.int64)
        sides = np.where(sizes[:, 1:] < sizes[:, :1], sides[:, ::-1], sides)
        return with_pixels(np.where((np.rint(exact) == short)[:, None], sizes, sides), sizes)


class ResizeInto(Resample):
    box: tuple[int, int]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return scaled(sizes, (self.box / sizes).min(axis=1))


class CropMiddle(Crop):
    """The odd pixel goes from the bottom or right."""

    sets_size = True
    size: tuple[int, int]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return np.concatenate([(sizes - self.size) // 2, np.full_like(sizes, self.size)], axis=1)


class PadAround(Pad):
    """Centre an image that is smaller than `size`."""

    size: tuple[int, int]
    odd_first: bool  # whether the odd pixel is at the top or left

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        missing = np.maximum(self.size - sizes, 0)
        before = (missing + self.odd_first) // 2
        return np.concatenate([before, missing - before], axis=1)


class PadAtEnd(Pad):
    sets_size = True
    size: tuple[int, int]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        refuse(sizes > self.size, sizes, lambda size: f"at {size} it does not fit in {self.size}. Raise pad_size.")
        return np.concatenate([np.zeros_like(sizes), self.size - sizes], axis=1)
