"""Transforms that change colours and move no pixel. They share two kernels, `blend` and `tone`."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from preprocessors.errors import BadImage
from preprocessors.ops.base import Form, Kind, Op
from preprocessors.ops.containers import maybe
from preprocessors.ops.convert import Broadcast
from preprocessors.ops.dice import Dice
from preprocessors.ops.lower import lowers
from preprocessors.ops.pixels import PixelOp
from preprocessors.ops.values import AnyOf, Between, Value

GREY_WEIGHTS = 0.2989, 0.587, 0.114
TO_BYTE = 255.999  # torchvision truncates this multiple of a float to get a uint8
_LARGEST_FACTOR = 10**6  # the CPU kernel clamps as int32, which is faster


class Adjustment(IntEnum):
    """What the `blend` kernel does in one turn. The first four are numbered as in ColorJitter."""

    NOTHING = -1
    BRIGHTNESS = 0
    CONTRAST = 1
    SATURATION = 2
    HUE = 3
    GREY = 4


class Curve(IntEnum):
    """What the `tone` kernel does to each channel."""

    SOLARIZE = 0
    POSTERIZE = 1
    AUTOCONTRAST = 2
    EQUALIZE = 3
    PERMUTE = 4


_ADJUST = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue


@dataclass(frozen=True)
class Blend(PixelOp):
    """Adjustments of a grey or RGB image, one after another. Contrast comes at most once."""

    kernel: ClassVar[str] = "blend"

    def on(self, form: Form) -> tuple[Op | None, Form]:
        _need_grey_or_rgb(form)
        return self, form

    def turns(self, params: np.ndarray) -> np.ndarray:
        """float64 (N, turns, 2): each `Adjustment` and its factor."""
        return params.reshape(len(params), -1, 2)

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        for adjustment, factor in self.turns(np.array([params], np.float64))[0].tolist():
            if adjustment != Adjustment.NOTHING:
                image = _ADJUST[int(adjustment)](image, factor)
        return image


@dataclass(frozen=True)
class Adjust(Blend):
    """Parameter: the factor."""

    random: ClassVar[bool] = True
    adjustment: ClassVar[Adjustment]
    factor: Value

    def __post_init__(self) -> None:
        limits = (-0.5, 0.5) if self.adjustment is Adjustment.HUE else (0, _LARGEST_FACTOR)
        _need_within(self.factor, *limits, f"A {self.adjustment.name.lower()} factor")

    def draw(self, sizes: np.ndarray, dice: Dice) -> np.ndarray:
        return self.factor.at(dice.uniform(1))

    def turns(self, params: np.ndarray) -> np.ndarray:
        turns = np.empty((len(params), 1, 2))
        turns[..., 0], turns[..., 1] = self.adjustment.value, params
        return turns


@dataclass(frozen=True)
class Brightness(Adjust):
    adjustment = Adjustment.BRIGHTNESS


@dataclass(frozen=True)
class Contrast(Adjust):
    adjustment = Adjustment.CONTRAST


@dataclass(frozen=True)
class Saturation(Adjust):
    adjustment = Adjustment.SATURATION


@dataclass(frozen=True)
class Hue(Adjust):
    adjustment = Adjustment.HUE


@dataclass(frozen=True)
class Jitter(Blend):
    """Every part, in any order. Parameters: for each turn, the `Adjustment` and its factor."""

    random: ClassVar[bool] = True
    parts: tuple[Adjust, ...]

    def draw(self, sizes: np.ndarray, dice: Dice) -> np.ndarray:
        count = len(self.parts)
        rolls, turns = dice.uniform(2 * count + 1), np.empty((len(sizes), count, 2))
        for i, part in enumerate(self.parts):
            turns[:, i, 0], turns[:, i, 1] = part.adjustment.value, part.factor.at(rolls[:, i])
        return self._arranged(turns, rolls[:, count:]).reshape(len(sizes), -1)

    def _arranged(self, turns: np.ndarray, rolls: np.ndarray) -> np.ndarray:
        """There is a roll for each part, and one more."""
        return _picked(turns, rolls[:, :-1].argsort(axis=1))


@dataclass(frozen=True)
class Distort(Jitter):
    """Each of the four parts with probability `p`. Contrast comes second or last."""

    p: float

    def _arranged(self, turns: np.ndarray, rolls: np.ndarray) -> np.ndarray:
        turns[..., 0][rolls[:, :-1] >= self.p] = Adjustment.NOTHING.value
        return _picked(turns, np.where(rolls[:, -1:] < 0.5, (0, 1, 2, 3), (0, 2, 3, 1)))


@dataclass(frozen=True)
class Grey(Blend):
    channels: int | None  # None keeps their number

    def on(self, form: Form) -> tuple[Op | None, Form]:
        _need_grey_or_rgb(form)
        channels = self.channels or form.channels
        if form.channels == 1:
            return (None, form) if channels == 1 else Broadcast(channels).on(form)
        return Grey(channels), replace(form, channels=channels)

    def turns(self, params: np.ndarray) -> np.ndarray:
        return np.full((len(params), 1, 2), float(Adjustment.GREY))

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.rgb_to_grayscale(image, self.channels or image.shape[-3]).contiguous()


@dataclass(frozen=True)
class Tone(PixelOp):
    """A curve that each channel goes through alone."""

    kernel: ClassVar[str] = "tone"
    curve: ClassVar[Curve]

    def settings(self, params: np.ndarray, form: Form) -> np.ndarray:
        """float32 (N, C): the one number that the curve needs for each channel."""
        settings = np.empty((len(params), form.channels), np.float32)
        settings[:] = self._setting(params, form.dtype)
        return settings

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return 0


@dataclass(frozen=True)
class Solarize(Tone):
    """Parameter: the threshold, as a fraction of the dtype's range."""

    random: ClassVar[bool] = True
    curve = Curve.SOLARIZE
    threshold: Value

    def __post_init__(self) -> None:
        _need_within(self.threshold, -np.inf, 1, "A threshold, as a fraction of the range,")

    def draw(self, sizes: np.ndarray, dice: Dice) -> np.ndarray:
        return self.threshold.at(dice.uniform(1))

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return params * _white(dtype)

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.solarize(image, self._setting(params[0], image.dtype))


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Invert(Tone):
    curve = Curve.SOLARIZE

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return -np.inf

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.invert(image)


@dataclass(frozen=True)
class Posterize(Tone):
    """Parameter: how many bits are kept. A value that is not whole is rounded."""

    random: ClassVar[bool] = True
    curve = Curve.POSTERIZE
    bits: Value

    def __post_init__(self) -> None:
        _need_within(self.bits, 0, 8, "The number of bits to posterize to")

    def draw(self, sizes: np.ndarray, dice: Dice) -> np.ndarray:
        return self.bits.at(dice.uniform(1)).round().astype(np.int64)

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return 2**params

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.posterize(image, int(params[0]))


@dataclass(frozen=True)
class Autocontrast(Tone):
    curve = Curve.AUTOCONTRAST

    def on(self, form: Form) -> tuple[Op, Form]:
        _need_grey_or_rgb(form)
        return self, form

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.autocontrast(image)


@dataclass(frozen=True)
class Equalize(Tone):
    curve = Curve.EQUALIZE

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.equalize(image)


@dataclass(frozen=True)
class PermuteChannels(Tone):
    """Parameters: the source of each channel."""

    random: ClassVar[bool] = True
    curve = Curve.PERMUTE
    channels: int = 0  # once the form is known

    def on(self, form: Form) -> tuple[Op, Form]:
        return PermuteChannels(form.channels), form

    def draw(self, sizes: np.ndarray, dice: Dice) -> np.ndarray:
        return dice.uniform(self.channels).argsort(axis=1)

    def _setting(self, params: Any, dtype: torch.dtype) -> Any:
        return params

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.permute_channels(image, [int(channel) for channel in params])


@dataclass(frozen=True)
class AsV1(Op):
    """Refuse what only v2 takes."""

    needs_uint8: bool = False

    def on(self, form: Form) -> tuple[None, Form]:
        _need_grey_or_rgb(form)
        if self.needs_uint8 and form.dtype != torch.uint8:
            raise TypeError(f"it needs uint8 and gets {form.dtype}. Move it before the conversion, or use v2's class.")
        return None, form


def _white(dtype: torch.dtype) -> int:
    return 1 if dtype.is_floating_point else torch.iinfo(dtype).max


def _picked(turns: np.ndarray, order: np.ndarray) -> np.ndarray:
    """`np.take_along_axis` takes several times as long."""
    return turns.reshape(-1, 2).take(order + np.arange(0, order.size, order.shape[1])[:, None], axis=0)


def _need_grey_or_rgb(form: Form) -> None:
    if form.channels not in (1, 3):
        raise BadImage(f"it has {form.channels} channels, not 1 or 3. Convert the image, or set mode= or layout=.")


def _need_within(value: Value, least: float, most: float, name: str) -> None:
    for end in value.values if isinstance(value, AnyOf) else (value.low, value.high):
        if not (least <= end <= most and abs(end) < np.inf):
            raise ValueError(f"{name} must be finite and from {least} to {most}, not {end}.")


def _parts(transform: Any) -> tuple[Adjust, ...]:
    """torchvision draws factors in float32, which shows where a range is a single number."""
    ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue
    kinds = zip((Brightness, Contrast, Saturation, Hue), ranges, strict=True)
    try:
        return tuple(kind(Between(*np.array(ends, np.float32).tolist())) for kind, ends in kinds if ends is not None)
    except ValueError as error:
        raise ValueError(f"{type(transform).__name__} has a bad range. {error}") from None


def _sometimes(transform: Any, op: Op, needs_uint8: bool = False) -> tuple[Op, ...]:
    checks = () if isinstance(transform, v2.Transform) else (AsV1(needs_uint8),)
    return maybe(transform.p, *checks, op)


@lowers(v1.ColorJitter, v2.ColorJitter)
def _color_jitter(transform: Any) -> tuple[Op, ...]:
    parts = _parts(transform)
    return (Jitter(parts),) if len(parts) > 1 else parts


@lowers(v2.RandomPhotometricDistort)
def _photometric_distort(transform: Any) -> tuple[Op, ...]:
    if len(parts := _parts(transform)) < 4:
        raise TypeError("RandomPhotometricDistort needs a range for each of its four factors, not None.")
    return Distort(parts, float(transform.p)), *maybe(transform.p, PermuteChannels())


@lowers(v1.Grayscale, v2.Grayscale)
def _grayscale(transform: Any) -> tuple[Op, ...]:
    if transform.num_output_channels not in (1, 3):
        raise ValueError(f"Grayscale makes 1 or 3 channels, not {transform.num_output_channels}.")
    return (Grey(int(transform.num_output_channels)),)


@lowers(v1.RandomGrayscale, v2.RandomGrayscale)
def _random_grayscale(transform: Any) -> tuple[Op, ...]:
    return maybe(transform.p, Grey(None))


@lowers(v1.RandomInvert, v2.RandomInvert)
def _invert(transform: Any) -> tuple[Op, ...]:
    return _sometimes(transform, Invert())


@lowers(v1.RandomPosterize, v2.RandomPosterize)
def _posterize(transform: Any) -> tuple[Op, ...]:
    if transform.bits not in range(9):
        raise ValueError(f"RandomPosterize keeps a whole number of bits from 0 to 8, not {transform.bits}.")
    return _sometimes(transform, Posterize(AnyOf((transform.bits,))), needs_uint8=True)


@lowers(v1.RandomSolarize, v2.RandomSolarize)
def _solarize(transform: Any) -> tuple[Op, ...]:
    return _sometimes(transform, SolarizeFrom(float(transform.threshold)))


@lowers(v1.RandomAutocontrast, v2.RandomAutocontrast)
def _autocontrast(transform: Any) -> tuple[Op, ...]:
    return maybe(transform.p, Autocontrast())


@lowers(v1.RandomEqualize, v2.RandomEqualize)
def _equalize(transform: Any) -> tuple[Op, ...]:
    return _sometimes(transform, Equalize(), needs_uint8=True)


@lowers(v2.RandomChannelPermutation)
def _channel_permutation(transform: Any) -> tuple[Op, ...]:
    return (PermuteChannels(),)
