"""One of timm's AugmentOps: a Pillow call, whose argument follows from a magnitude that is drawn for each image."""

import copy
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.transforms.v2 import functional as F

from preprocessors.frontends.registry import NotNative
from preprocessors.ops import blends, filters, tones, warp
from preprocessors.ops.base import ByType, Form, Kind, Op
from preprocessors.ops.containers import OneOf, branch
from preprocessors.ops.geometry import FILTERS_BY_MODE
from preprocessors.ops.values import OutOfRange, Value

_LEVELS = 10  # the magnitude at which an operation has its full strength
_PROBES = 3, 9
_SPLIT = 2**26  # A roll has the bits for two.


@dataclass(frozen=True)
class Magnitude(Value):
    """offset ± gain × the magnitude's share of `_LEVELS`, within limits."""

    gain: float
    offset: float = 0
    limits: tuple[float, float] = -math.inf, math.inf
    signed: bool = False
    whole: bool = False  # whether the product is truncated
    least: float | None = None  # where the value is drawn between this and that one
    mean: float = 0
    deviation: float = 0  # infinite for any magnitude up to the mean
    most: float = _LEVELS

    @property
    def extremes(self) -> tuple[float, ...]:
        return tuple(self._of(np.array([0, self.most, self.most]), np.array([0, 0, 1 - 1 / _SPLIT])).tolist())

    def at(self, rolls: np.ndarray) -> np.ndarray:
        first, second = np.divmod(rolls * _SPLIT, 1)
        first = (first + 0.5) / _SPLIT
        if math.isinf(self.deviation):
            return self._of(self.mean * first, second)
        return self._of(self.mean + self.deviation * torch.special.ndtri(torch.from_numpy(first)).numpy(), second)

    def _of(self, magnitudes: np.ndarray, rolls: np.ndarray) -> np.ndarray:
        change = magnitudes.clip(0, self.most) / _LEVELS * self.gain
        change = np.trunc(change) if self.whole else np.where(self.signed & (rolls > 0.5), -change, change)
        values = (self.offset + change).clip(*self.limits)
        return values if self.least is None else self.least + (values - self.least) * rolls


class _Settings(NamedTuple):
    """All of an AugmentOp's but its chance, by which the lowering of one is kept."""

    name: str
    functions: tuple[Any, Any]
    magnitude: tuple[float, float, float]
    filters: tuple[Any, ...]
    fill: Any
    shifts: tuple[Any, Any]  # in pixels, and as a share


_STRONGER = Magnitude(0.9, 1, (0.1, math.inf), signed=True)
_FACTORS = {
    "Brightness": blends.Brightness,
    "Color": blends.Saturation,
    "Contrast": blends.Contrast,
    "Sharpness": filters.Sharpness,
}
_PLAIN: dict[str, Op] = {"AutoContrast": tones.Autocontrast(), "Equalize": tones.Equalize(), "Invert": tones.Invert()}
_BY_VALUE: dict[str, tuple[Callable[[Value], Op], Magnitude]] = {
    **{name: (kind, Magnitude(1.8, 0.1)) for name, kind in _FACTORS.items()},
    **{f"{name}Increasing": (kind, _STRONGER) for name, kind in _FACTORS.items()},
    "Desaturate": (blends.Saturation, Magnitude(-0.5, 0.5, (0, 0.5))),
    "GaussianBlur": (filters.BoxBlur, Magnitude(1.9, 0.1, (0.1, 2))),
    "GaussianBlurRand": (filters.BoxBlur, Magnitude(2, 0, (0, 2), least=0.1)),
    "Posterize": (tones.Posterize, Magnitude(4, 0, (0, 8), whole=True)),
    "PosterizeIncreasing": (tones.Posterize, Magnitude(-4, 4, (0, 8), whole=True)),
    "PosterizeOriginal": (tones.Posterize, Magnitude(4, 4, (0, 8), whole=True)),
    "Solarize": (tones.SolarizeLevel, Magnitude(256, 0, (0, 256), whole=True)),
    "SolarizeAdd": (tones.SolarizeAdd, Magnitude(110, 0, (0, 128), whole=True)),
    "SolarizeIncreasing": (tones.SolarizeLevel, Magnitude(-256, 256, (0, 256), whole=True)),
}
_known: dict[_Settings, Op | str] = {}  # or why it is not native
_checked: set[_Settings] = set()


def operation(own: Any) -> Op:
    """What it does when it acts. A transform is lowered for each batch, so this has to be quick."""
    try:
        settings = _settings_of(own)
        found = _known.get(settings)
    except (AttributeError, KeyError, TypeError):
        raise NotNative("one of its operations is not timm's own") from None
    if found is None:
        if len(_known) > 4096:  # as when a schedule changes the magnitude at every step
            _known.clear()
        try:
            _check(own, settings._replace(magnitude=(0, 0, _LEVELS)))
            found = _lowered(settings)
        except (NotNative, OutOfRange) as reason:
            found = str(reason)
        _known[settings] = found
    if isinstance(found, str):
        raise NotNative(found)
    return found


def _settings_of(own: Any) -> _Settings:
    kind, resample, fill = type(own), own.kwargs["resample"], own.kwargs["fillcolor"]
    if (kind.__module__, kind.__name__, len(own.kwargs)) != ("timm.data.auto_augment", "AugmentOp", 2):
        raise TypeError
    return _Settings(
        own.name,
        (own.aug_fn, own.level_fn),
        (own.magnitude, max(own.magnitude_std, 0), own.magnitude_max or _LEVELS),
        tuple(resample) if isinstance(resample, list | tuple) else (resample,),
        tuple(fill) if isinstance(fill, list) else fill,
        (own.hparams.get("translate_const", 0), own.hparams.get("translate_pct", 0.45)),
    )


def _lowered(settings: _Settings) -> Op:
    name, (mean, deviation, most) = settings.name, settings.magnitude

    def drawn(value: Magnitude) -> Magnitude:
        return replace(value, mean=mean, deviation=deviation, most=most)

    if name in _PLAIN:
        return _PLAIN[name]
    if name in _BY_VALUE:
        kind, value = _BY_VALUE[name]
        return kind(drawn(value))
    axis, is_relative = int("X" in name), name.endswith("Rel")
    warps: list[Op] = []
    for mode in settings.filters:
        if FILTERS_BY_MODE.get(mode) not in warp.WARP_FILTERS or not isinstance(settings.fill, tuple | int | None):
            raise NotNative(f"no kernel warps with the interpolation {mode!r} and the fill {settings.fill!r}")
        options: dict[str, Any] = {"filter": FILTERS_BY_MODE[mode], "fills": ByType.of(settings.fill)}
        if name == "Rotate":
            warps.append(warp.Rotate(drawn(Magnitude(30, signed=True)), **options))
        elif name in ("ShearX", "ShearY"):
            warps.append(warp.Shear(axis, drawn(Magnitude(0.3, signed=True)), **options))
        elif name.removesuffix("Rel") in ("TranslateX", "TranslateY"):
            amount = drawn(Magnitude(-settings.shifts[is_relative], signed=True))
            warps.append(warp.Slide(axis, amount, is_relative, **options))
        else:
            raise NotNative(f"no op does its {name!r}")
    return warps[0] if len(warps) == 1 else OneOf(tuple(branch("", each) for each in warps), (1.0,) * len(warps))


def _check(own: Any, settings: _Settings) -> None:
    """Try it, since another release of timm, or a user, may mean something else by its name."""
    if settings in _checked:
        return
    probe = copy.copy(own)
    probe.prob, probe.magnitude_std, probe.magnitude_max = 1, 0, None
    probe.kwargs = own.kwargs | {"resample": settings.filters[0]}
    for probe.magnitude in _PROBES:
        probe.aug_fn, probe.level_fn = (_drawing_from(random.Random(0), each) for each in settings.functions)
        op = _lowered(settings._replace(magnitude=(probe.magnitude, 0, _LEVELS), filters=settings.filters[:1]))
        if not _does_the_same(probe, op, 1 if isinstance(settings.fill, tuple) and len(settings.fill) == 1 else 3):
            raise NotNative(f"its {settings.name!r} does not do what ours does")
    _checked.add(settings)


def _drawing_from(generator: random.Random, function: Any) -> Any:
    """A copy that has `generator` for the module `random`, which other threads may be drawing from."""
    if not isinstance(function, FunctionType) or function.__globals__.get("random") is not random:
        return function
    names = function.__globals__ | {"random": generator}

    def rebound(own: FunctionType) -> FunctionType:
        twin = FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
        twin.__kwdefaults__ = own.__kwdefaults__
        return twin

    for name, value in names.items():
        if isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
            names[name] = rebound(value)
    return rebound(function)


def _does_the_same(probe: Any, general: Op, channels: int) -> bool:
    image = torch.from_numpy(np.random.default_rng(0).integers(20, 230, (channels, 24, 32), np.uint8))
    op = general.on(Form(Kind.PIL, torch.uint8, channels))[0] or general
    roll = random.Random(0).random()  # the only one that it takes: for the sign, or for a blur's radius
    rng: Any = SimpleNamespace(uniform=lambda count: np.full((1, count), roll / _SPLIT))
    params = op.draw(np.array([image.shape[1:]]), rng)
    try:
        theirs = F.pil_to_tensor(probe(F.to_pil_image(image)))
    except Exception:  # which it will raise again, as written
        return False
    ours = op.reference(image, params[0].tolist())
    return ours.shape == theirs.shape and ((ours.int() - theirs).abs() > 1).float().mean().item() < 0.01
