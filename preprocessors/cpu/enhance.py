"""What `cpu/blend.py` does, with Pillow's arithmetic, for uint8 images that torchvision would have left to it."""

from typing import Any

import numpy as np

from preprocessors.cpu.hues import channels_at, sector
from preprocessors.cpu.levels import fit, to_bytes
from preprocessors.cpu.memory import resolve
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import kernel
from preprocessors.ops.blends import PIL_GREY_WEIGHTS, Adjustment
from preprocessors.simd import copy_bytes
from preprocessors.simd.lanes import F32, F64, I8, I32, Lanes, floor, maximum, minimum, where
from preprocessors.simd.sweeps import fold, sweep

_, _BRIGHTNESS, _CONTRAST, _SATURATION, _HUE, _GREY = map(int, Adjustment)


@kernel
def enhance(
    sources: np.ndarray,
    targets: np.ndarray,
    turns: np.ndarray,
    channels: int,
    channels_after: int,
    tag: Any,
    bias: float,
    scratch: int,
    start: int,
    stop: int,
) -> None:
    for row in range(start, stop):
        source, target = resolve(sources[row, ADDRESS], scratch), resolve(targets[row, ADDRESS], scratch)
        count = sources[row, HEIGHT] * sources[row, WIDTH]
        apart = count if channels_after == 3 else 0
        writes = target, target + apart, target + 2 * apart
        for turn in range(turns.shape[1]):
            adjustment, factor = turns[row, turn, 0], turns[row, turn, 1]
            blend = np.float32(factor), np.float32(bias)
            reads = source, source + count, source + 2 * count
            if _BRIGHTNESS <= adjustment <= _CONTRAST:
                mean = 0.0
                if adjustment == _CONTRAST:
                    mean = (_sum_of_greys(reads, count, tag) if channels == 3 else _sum((source,), count, tag)) / count
                _away((source,), (target,), count * channels, (np.float32(int(mean + 0.5)), blend[0], blend[1]), tag)
            elif adjustment == _SATURATION and channels == 3:
                _saturate(reads, writes, count, blend, tag)
            elif adjustment == _HUE and channels == 3:
                _turn_hue(reads, writes, count, (np.float32(int(factor * 255)),), tag)
            elif adjustment == _GREY:
                _to_grey(reads, writes, count, (), tag)
            else:
                continue
            source = target
        if source != target:
            copy_bytes(target, source, count * channels)


def _grey(*rgb: Lanes) -> Lanes:
    r, g, b = (x.to(I32) * weight for x, weight in zip(rgb, PIL_GREY_WEIGHTS, strict=True))
    return (r + g + b + 2**15) >> 16


def _blended(x: Lanes, base: Lanes, factor: Lanes, bias: Lanes) -> Lanes:
    return fit(base + factor * (x.to(F32) - base) + bias, x)


_sum = fold(lambda x: x.to(F32).to(F64), Lanes.__add__, vectors=2, sums=True)
_sum_of_greys = fold(lambda *rgb: _grey(*rgb).to(F64), Lanes.__add__, vectors=2, sums=True)
_away = sweep(vectors=2)(_blended)


@sweep(vectors=2)
def _saturate(r: Lanes, g: Lanes, b: Lanes, *blend: Lanes) -> list[Lanes]:
    grey = _grey(r, g, b).to(F32)
    return [_blended(x, grey, *blend) for x in (r, g, b)]


@sweep(vectors=2)
def _to_grey(r: Lanes, g: Lanes, b: Lanes) -> list[Lanes]:
    return [_grey(r, g, b).to(I8)] * 3


@sweep(vectors=2)
def _turn_hue(red: Lanes, green: Lanes, blue: Lanes, shift: Lanes) -> list[Lanes]:
    """Through 8-bit HSV. A hue that is a whole number may be truncated to either, so each rounding is Pillow's."""
    r, g, b = (x.to(F32) for x in (red, green, blue))
    value = maximum(maximum(r, g), b)
    spread, (start, *sides) = value - minimum(minimum(r, g), b), sector(r, g, b, value)
    behind, ahead = (((value - x) / maximum(spread, 1)).to(F64) for x in sides)
    sixths = (start.to(F64) + behind - ahead).to(F32)
    circle = sixths.to(F64) * (1 / 6) + 1
    hue = ((_level((circle - floor(circle)).to(F32)) + shift.to(I32)) & 255).to(F32)
    saturation = _level(spread / maximum(value, 1)).to(F32) * (1 / 255)

    sixths = where(hue < 255, hue * 6 / 255, 0)
    part = sixths - floor(sixths)
    low, falling, rising = (value * (1 - saturation * share) + 0.5 for share in (1, part, 1 - part))
    return list(map(to_bytes, channels_at(sixths, value, low, falling, rising)))


def _level(share: Lanes) -> Lanes:
    return (share.to(F64) * 255).to(I32)
