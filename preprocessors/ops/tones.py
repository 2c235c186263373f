"""Curves that each channel goes through alone: the ops of the `tone` kernel."""

from dataclasses import replace
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np
import torch
from torchvision.transforms.v2 import functional as F

from preprocessors.ops.alpha import STRETCH_BIAS, in_pillow, is_pillows
from preprocessors.ops.base import LARGEST_FACTOR, Form, Kind, Op, within
from preprocessors.ops.blends import need_grey_or_rgb
from preprocessors.ops.pixels import PixelOp
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import OneValue


class Curve(IntEnum):
    """What the `tone` kernel does to each channel."""

    SOLARIZE = 0
    POSTERIZE = 1
    AUTOCONTRAST = 2
    EQUALIZE = 3
    PERMUTE = 4
    PIL_AUTOCONTRAST = 5
    BRIGHTEN_DARKS = 6


class Tone(PixelOp):
    """A curve that each channel goes through alone."""

    kernel = "tone"
    curve: ClassVar[Curve]

    def settings(self, params: np.ndarray, form: Form) -> np.ndarray:
        """float32 (N, C): the one number that the curve needs for each channel."""
        settings = np.empty((len(params), form.channels), np.float32)
        settings[:] = self._setting(params, form.dtype)
        return settings

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return 0


class Solarize(OneValue, Tone):
    """The threshold is a fraction of the dtype's range."""

    param_names = ("threshold",)
    param_limits = -LARGEST_FACTOR, 1
    curve = Curve.SOLARIZE

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return params * _white(dtype)

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.solarize(image, self._setting(params[0], image.dtype))


class SolarizeFrom(Tone):
    """The threshold is in the image's own range."""

    curve = Curve.SOLARIZE
    threshold: float

    def on(self, form: Form) -> tuple[Op | None, Form]:
        if self.threshold <= _white(form.dtype):
            return self, form
        if form.kind is Kind.PIL:
            return None, form
        raise ValueError(f"the threshold {self.threshold} is above {_white(form.dtype)}, white in {form.dtype}.")

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return self.threshold

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.solarize(image, self.threshold)


class SolarizeLevel(OneValue, Tone):
    """For uint8. The threshold is a level, or 256 for none."""

    param_names = ("threshold",)
    param_limits = -LARGEST_FACTOR, 256
    curve = Curve.SOLARIZE

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return params

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return image.where(image.float() < params[0], 255 - image)


class SolarizeAdd(OneValue, Tone):
    """For uint8. Add to the levels below 128."""

    param_names = ("amount",)
    param_limits = 0, 128
    curve = Curve.BRIGHTEN_DARKS

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return params

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return image.where(image >= 128, image + int(params[0]))


class Invert(Tone):
    curve = Curve.SOLARIZE

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return -np.inf

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.invert(image)


class Posterize(OneValue, Tone):
    """Keep so many bits. A value that is not whole is rounded."""

    param_names = ("bits",)
    param_limits = 0, 8
    curve = Curve.POSTERIZE

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return super().draw(sizes, rng).round().astype(np.int64)

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return 2**params

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.posterize(image, int(params[0]))


class Autocontrast(Tone):
    as_pil: bool = False

    @property
    def curve(self) -> Curve:  # type: ignore[override]
        return Curve.PIL_AUTOCONTRAST if self.as_pil else Curve.AUTOCONTRAST

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return STRETCH_BIAS

    def on(self, form: Form) -> tuple[Op, Form]:
        need_grey_or_rgb(form)
        return replace(self, as_pil=is_pillows(form)), form

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return in_pillow(lambda own, _: F.autocontrast(own), image, params) if self.as_pil else F.autocontrast(image)


class Equalize(Tone):
    curve = Curve.EQUALIZE

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.equalize(image)


class PermuteChannels(Tone):
    """Parameters: the source of each channel."""

    random = True
    curve = Curve.PERMUTE
    param_names = "channels"
    channels: int = 0  # once the form is known

    def on(self, form: Form) -> tuple[Op, Form]:
        return replace(self, channels=form.channels), form

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return rng.uniform(self.channels).argsort(axis=1)

    def allows(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return within(params, 0, self.channels - 1)

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return params

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.permute_channels(image, [int(channel) for channel in params])


class AsV1(Op):
    """Refuse what only v2 takes."""

    needs_uint8: bool = False

    def on(self, form: Form) -> tuple[None, Form]:
        need_grey_or_rgb(form)
        if self.needs_uint8 and form.dtype != torch.uint8:
            raise TypeError(f"it needs uint8 and gets {form.dtype}. Move it before the conversion, or use v2's class.")
        return None, form


def _white(dtype: torch.dtype) -> int:
    return 1 if dtype.is_floating_point else torch.iinfo(dtype).max
