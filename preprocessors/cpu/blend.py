"""Brightness, contrast, saturation, hue and grey, with torchvision's arithmetic in torchvision's order.

Each turn is one sweep. The first reads the source, and the others work on the target while it is in cache.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from preprocessors.cpu.enhance import enhance
from preprocessors.cpu.hues import channels_at, sector
from preprocessors.cpu.levels import fit, to_bytes
from preprocessors.cpu.memory import resolve
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import kernel
from preprocessors.ops.alpha import BLEND_BIAS
from preprocessors.ops.blends import GREY_WEIGHTS, TO_BYTE, Adjustment
from preprocessors.ops.pixels import Kernel, Work
from preprocessors.simd import TAGS, copy_bytes, itemsize
from preprocessors.simd.lanes import F32, F64, Lanes, clamp, floor, fma, maximum, minimum, where
from preprocessors.simd.sweeps import fold, sweep

_, _BRIGHTNESS, _CONTRAST, _SATURATION, _HUE, _GREY = map(int, Adjustment)


def bind(work: Work) -> Kernel:
    channels = work.form.channels, work.op.on(work.form)[1].channels
    arguments = work.sources, work.targets, work.op.turns(work.params), *channels, TAGS[work.form.dtype]
    return (
        functools.partial(enhance, *arguments, BLEND_BIAS) if work.op.as_pil else functools.partial(_blend, *arguments)
    )


@kernel
def _blend(
    sources: np.ndarray,
    targets: np.ndarray,
    turns: np.ndarray,
    channels: int,
    channels_after: int,
    tag: Any,
    scratch: int,
    start: int,
    stop: int,
) -> None:
    for row in range(start, stop):
        source, target = resolve(sources[row, ADDRESS], scratch), resolve(targets[row, ADDRESS], scratch)
        count = sources[row, HEIGHT] * sources[row, WIDTH]
        plane = count * itemsize(tag)
        apart = plane if channels_after == 3 else 0
        writes = target, target + apart, target + 2 * apart
        for turn in range(turns.shape[1]):
            adjustment, factor = turns[row, turn, 0], turns[row, turn, 1]
            reads, shares = (source, source + plane, source + 2 * plane), (np.float32(factor), np.float32(1 - factor))
            if adjustment == _BRIGHTNESS:
                _scale((source,), (target,), count * channels, (shares[0],), tag)
            elif adjustment == _CONTRAST:
                total = _sum_of_greys(reads, count, tag) if channels == 3 else _sum((source,), count, tag)
                mean = np.float32(total) / np.float32(count)
                _contrast((source,), (target,), count * channels, (mean, shares[0], shares[1]), tag)
            elif adjustment == _SATURATION and channels == 3:
                _saturate(reads, writes, count, shares, tag)
            elif adjustment == _HUE and channels == 3:
                _turn_hue(reads, writes, count, (shares[0],), tag)
            elif adjustment == _GREY:
                _to_grey(reads, writes, count, (), tag)
            else:
                continue
            source = target
        if source != target:
            copy_bytes(target, source, plane * channels)


def _luma(r: Lanes, g: Lanes, b: Lanes) -> Lanes:
    return fma(b.to(F32), GREY_WEIGHTS[2], fma(g.to(F32), GREY_WEIGHTS[1], r.to(F32) * GREY_WEIGHTS[0]))


def _grey(r: Lanes, g: Lanes, b: Lanes) -> Lanes:
    return floor(_luma(r, g, b)) if r.are_bytes else _luma(r, g, b)


def _mix(x: Lanes, other: Lanes, share: Lanes, others_share: Lanes) -> Lanes:
    return fit(fma(other, others_share, x.to(F32) * share), x)


_sum = fold(lambda x: x.to(F32).to(F64), Lanes.__add__, vectors=2, sums=True)
_sum_of_greys = fold(lambda *rgb: _grey(*rgb).to(F64), Lanes.__add__, vectors=2, sums=True)
_contrast = sweep(vectors=2)(_mix)


@sweep(vectors=2)
def _scale(x: Lanes, factor: Lanes) -> Lanes:
    return fit(x.to(F32) * factor, x)


@sweep(vectors=2)
def _saturate(r: Lanes, g: Lanes, b: Lanes, *shares: Lanes) -> list[Lanes]:
    grey = _grey(r, g, b)
    return [_mix(x, grey, *shares) for x in (r, g, b)]


@sweep(vectors=2)
def _to_grey(r: Lanes, g: Lanes, b: Lanes) -> list[Lanes]:
    return [to_bytes(_luma(r, g, b)) if r.are_bytes else _luma(r, g, b)] * 3


@sweep(vectors=4)  # each step waits for the one before, so more pixels are kept in flight
def _turn_hue(r: Lanes, g: Lanes, b: Lanes, shift: Lanes) -> list[Lanes]:
    if not r.are_bytes:
        return _from_hsv(*_to_hsv(r, g, b, shift), limit=lambda x: clamp(x, 0, 1))
    hsv = _to_hsv(r.to(F32) * (1 / 255), g.to(F32) * (1 / 255), b.to(F32) * (1 / 255), shift)
    return [to_bytes(x * TO_BYTE) for x in _from_hsv(*hsv, limit=lambda x: x)]


def _to_hsv(r: Lanes, g: Lanes, b: Lanes, shift: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    value = maximum(maximum(r, g), b)
    spread = value - minimum(minimum(r, g), b)
    neutral, one, (start, behind, ahead) = spread.equals(0), r.like(1), sector(r, g, b, value)
    divisor = where(neutral, one, spread)
    sixths = (value - behind) / divisor + start - (value - ahead) / divisor
    return _fraction(_fraction(sixths * (1 / 6) + 1) + shift), spread / where(neutral, one, value), value


def _from_hsv(hue: Lanes, saturation: Lanes, value: Lanes, limit: Callable[[Lanes], Lanes]) -> list[Lanes]:
    sixths = where(hue < 1, hue * 6, 0)
    swing, paleness = saturation * _fraction(sixths), 1 - saturation
    low, falling, rising = limit(paleness * value), limit((1 - swing) * value), limit((swing + paleness) * value)
    return channels_at(sixths, value, low, falling, rising)


def _fraction(x: Lanes) -> Lanes:
    return x - floor(x)
