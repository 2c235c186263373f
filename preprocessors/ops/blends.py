"""Brightness, contrast, saturation, hue and grey: the ops of the `blend` kernel."""

from dataclasses import field, replace
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np
import torch
from torchvision.transforms.v2 import functional as F

from preprocessors.errors import BadImage
from preprocessors.ops.alpha import has_alpha, in_pillow, is_pillows
from preprocessors.ops.base import LARGEST_FACTOR, Form, Op
from preprocessors.ops.convert import Broadcast
from preprocessors.ops.pixels import PixelOp
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import OneValue

GREY_WEIGHTS = 0.2989, 0.587, 0.114
PIL_GREY_WEIGHTS = 19595, 38470, 7471  # of 2**16
TO_BYTE = 255.999  # torchvision truncates this multiple of a float to get a uint8


class Adjustment(IntEnum):
    """What the `blend` kernel does in one turn. The first four are numbered as in ColorJitter."""

    NOTHING = -1
    BRIGHTNESS = 0
    CONTRAST = 1
    SATURATION = 2
    HUE = 3
    GREY = 4


_ADJUST = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue


class Enhancement(PixelOp):
    """An op on a grey or RGB image. Pillow does it for a PIL image with alpha, which the tensor functions refuse."""

    by_pillow: bool = field(default=False, kw_only=True)
    as_pil: bool = field(default=False, kw_only=True)  # whether the kernel follows Pillow

    def on(self, form: Form) -> tuple[Op | None, Form]:
        if has_alpha(form):
            return replace(self, by_pillow=True), form
        need_grey_or_rgb(form)
        return replace(self, as_pil=is_pillows(form)), form

    def runs_on(self, form: Form) -> bool:
        return not self.by_pillow and super().runs_on(form)

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        if self.by_pillow or self.as_pil:
            return in_pillow(self._call, image, params)
        return self._call(image, params).contiguous()

    def _call(self, image: Any, params: list[Any]) -> Any:
        """torchvision's function, on a tensor or a PIL image."""
        raise NotImplementedError


class Blend(Enhancement):
    """Adjustments, one after another. Contrast comes at most once."""

    kernel = "blend"

    def turns(self, params: np.ndarray) -> np.ndarray:
        """float64 (N, turns, 2): each `Adjustment` and its factor."""
        return params.reshape(len(params), -1, 2)

    def _call(self, image: Any, params: list[Any]) -> Any:
        for adjustment, factor in self.turns(np.array([params], np.float64))[0].tolist():
            if adjustment != Adjustment.NOTHING:
                image = _ADJUST[int(adjustment)](image, factor)
        return image


class Adjust(OneValue, Blend):
    param_names = ("factor",)
    param_limits = 0.0, float(LARGEST_FACTOR)
    adjustment: ClassVar[Adjustment]

    def turns(self, params: np.ndarray) -> np.ndarray:
        turns = np.empty((len(params), 1, 2))
        turns[..., 0], turns[..., 1] = self.adjustment.value, params
        return turns


class Brightness(Adjust):
    adjustment = Adjustment.BRIGHTNESS


class Contrast(Adjust):
    adjustment = Adjustment.CONTRAST


class Saturation(Adjust):
    adjustment = Adjustment.SATURATION


class Hue(Adjust):
    adjustment = Adjustment.HUE
    param_limits = -0.5, 0.5


class Jitter(Blend):
    """Every part, in any order. Parameters: for each turn, the `Adjustment` and its factor."""

    random = True
    param_names = "turns"
    parts: tuple[Adjust, ...]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        count = len(self.parts)
        rolls, turns = rng.uniform(2 * count + 1), np.empty((len(sizes), count, 2))
        for i, part in enumerate(self.parts):
            turns[:, i, 0], turns[:, i, 1] = part.adjustment.value, part.value.at(rolls[:, i])
        return self._arranged(turns, rolls[:, count:]).reshape(len(sizes), -1)

    def allows(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        adjustments, factors = np.moveaxis(self.turns(params), 2, 0)
        valid = adjustments == Adjustment.NOTHING
        for part in (Brightness, Contrast, Saturation, Hue):
            least, most = part.param_limits
            valid |= (adjustments == part.adjustment) & (least <= factors) & (factors <= most)
        return valid.all(axis=1) & ((adjustments == Adjustment.CONTRAST).sum(axis=1) <= 1)

    def _arranged(self, turns: np.ndarray, rolls: np.ndarray) -> np.ndarray:
        """There is a roll for each part, and one more."""
        return _picked(turns, rolls[:, :-1].argsort(axis=1))


class Distort(Jitter):
    """Each of the four parts with probability `p`. Contrast comes second or last."""

    p: float

    def _arranged(self, turns: np.ndarray, rolls: np.ndarray) -> np.ndarray:
        turns[..., 0][rolls[:, :-1] >= self.p] = Adjustment.NOTHING.value
        return _picked(turns, np.where(rolls[:, -1:] < 0.5, (0, 1, 2, 3), (0, 2, 3, 1)))


class Grey(Blend):
    channels: int | None  # None keeps their number

    def on(self, form: Form) -> tuple[Op | None, Form]:
        if self.channels and has_alpha(form):
            return replace(self, by_pillow=True), replace(form, channels=self.channels)
        need_grey_or_rgb(form)
        channels = self.channels or form.channels
        if form.channels == 1:
            return (None, form) if channels == 1 else Broadcast(channels).on(form)
        return replace(self, channels=channels, as_pil=is_pillows(form)), replace(form, channels=channels)

    def turns(self, params: np.ndarray) -> np.ndarray:
        return np.full((len(params), 1, 2), float(Adjustment.GREY))

    def _call(self, image: Any, params: list[Any]) -> Any:
        return F.rgb_to_grayscale(image, self.channels or F.get_num_channels(image))


def need_grey_or_rgb(form: Form) -> None:
    if form.channels not in (1, 3):
        raise BadImage(f"it has {form.channels} channels, not 1 or 3. Convert the image, or set mode= or layout=.")


def _picked(turns: np.ndarray, order: np.ndarray) -> np.ndarray:
    """`np.take_along_axis` takes several times as long."""
    return turns.reshape(-1, 2).take(order + np.arange(0, order.size, order.shape[1])[:, None], axis=0)
