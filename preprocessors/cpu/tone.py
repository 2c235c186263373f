"""Curves that each channel goes through alone: solarize, invert, posterize, autocontrast and equalize."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from preprocessors.cpu.histogram import fill_equalizer, table_room
from preprocessors.cpu.lanes import Lanes, clamp, floor, look_up, maximum, minimum, where
from preprocessors.cpu.memory import resolve
from preprocessors.cpu.simd import TAGS, copy_bytes, is_uint8, itemsize
from preprocessors.cpu.sweeps import fold, sweep
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import kernel
from preprocessors.ops.blends import TO_BYTE
from preprocessors.ops.pixels import Work
from preprocessors.ops.tones import Curve

_SOLARIZE, _POSTERIZE, _AUTOCONTRAST, _EQUALIZE, _PERMUTE = map(int, Curve)


def bind(work: Work) -> Callable[[int, int, int], None]:
    settings = work.op.settings(work.params, work.form)
    return functools.partial(_tone, work.sources, work.targets, settings, int(work.op.curve), TAGS[work.form.dtype])


@kernel
def _tone(
    sources: np.ndarray,
    targets: np.ndarray,
    settings: np.ndarray,
    curve: int,
    tag: Any,
    scratch: int,
    start: int,
    stop: int,
) -> None:
    table = table_room()
    for row in range(start, stop):
        first, made = resolve(sources[row, ADDRESS], scratch), resolve(targets[row, ADDRESS], scratch)
        count = sources[row, HEIGHT] * sources[row, WIDTH]
        plane = count * itemsize(tag)
        for channel in range(settings.shape[1]):
            source, target, setting = first + channel * plane, made + channel * plane, settings[row, channel]
            if curve == _SOLARIZE:
                _solarize((source,), (target,), count, (setting,), tag)
            elif curve == _POSTERIZE:
                _posterize((source,), (target,), count, (setting,), tag)
            elif curve == _AUTOCONTRAST:
                ends = np.float32(_least((source,), count, tag)), np.float32(_most((source,), count, tag))
                _stretch((source,), (target,), count, ends, tag)
            elif curve == _EQUALIZE:
                levels = target + plane - count  # floats become bytes at the end of their target, and grow back
                if not is_uint8(tag):
                    _to_bytes((source,), (levels,), count, (), np.float32(0))
                    source = levels
                fill_equalizer(table, source, count)
                _look_up((source,), (levels,), count, (table,), np.uint8(0))
                if not is_uint8(tag):
                    _to_floats((levels,), (target,), count, (), np.uint8(0))
            elif curve == _PERMUTE:
                copy_bytes(target, first + np.int64(setting) * plane, plane)


_least = fold(lambda x: x, minimum, vectors=4, sums=False)
_most = fold(lambda x: x, maximum, vectors=4, sums=False)


@sweep(vectors=4)
def _solarize(x: Lanes, threshold: Lanes) -> Lanes:
    if x.are_bytes:
        return where(x < x.holding(0 - floor(0 - maximum(threshold, 0))), x, x ^ 255)
    return where(x < threshold, x, 1 - x)


@sweep(vectors=4)
def _posterize(x: Lanes, levels: Lanes) -> Lanes:
    if x.are_bytes:
        return x & x.holding(256 - levels.like(256) / levels)
    return clamp(floor(x * levels), levels - 1) * (levels.like(1) / levels)


@sweep(vectors=2)
def _stretch(x: Lanes, least: Lanes, most: Lanes) -> Lanes:
    varies = least < most
    return x.holding((x.floats() - where(varies, least, 0)) / where(varies, (most - least) * (1 / x.white), 1))


@sweep(vectors=4)
def _look_up(x: Lanes, table: Any) -> Lanes:
    return look_up(table, x)


@sweep(vectors=2)
def _to_bytes(x: Lanes) -> Lanes:
    return (x * TO_BYTE).bytes()


@sweep(vectors=2)
def _to_floats(x: Lanes) -> Lanes:
    return x.floats() * (1 / 255)
