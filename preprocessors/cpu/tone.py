"""Curves that each channel goes through alone: solarize, invert, posterize, autocontrast and equalize."""

import functools
from typing import Any

import numpy as np

from preprocessors.cpu.histogram import fill_equalizer, fill_stretcher, table_room
from preprocessors.cpu.levels import fit, to_bytes, white_of
from preprocessors.cpu.memory import resolve
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import kernel
from preprocessors.ops.blends import TO_BYTE
from preprocessors.ops.pixels import Kernel, Work
from preprocessors.ops.tones import Curve
from preprocessors.simd import TAGS, copy_bytes, is_uint8, itemsize
from preprocessors.simd.lanes import F32, I8, I64, Lanes, assemble, clamp, floor, maximum, minimum, where
from preprocessors.simd.memory import gather, read
from preprocessors.simd.processor import PERMUTES_BYTES
from preprocessors.simd.sweeps import fold, sweep

_SOLARIZE, _POSTERIZE, _AUTOCONTRAST, _EQUALIZE, _PERMUTE, _PIL_AUTOCONTRAST, _BRIGHTEN_DARKS = map(int, Curve)


def bind(work: Work) -> Kernel:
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
            if curve == _SOLARIZE and setting > 255:
                copy_bytes(target, source, plane)
            elif curve == _SOLARIZE:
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
            elif curve == _PIL_AUTOCONTRAST:
                fill_stretcher(table, _least((source,), count, tag), _most((source,), count, tag), setting)
                _look_up((source,), (target,), count, (table,), np.uint8(0))
            elif curve == _BRIGHTEN_DARKS:
                _brighten_darks((source,), (target,), count, (setting,), np.uint8(0))
            elif curve == _PERMUTE:
                copy_bytes(target, first + np.int64(setting) * plane, plane)


_least = fold(lambda x: x, minimum, vectors=4, sums=False)
_most = fold(lambda x: x, maximum, vectors=4, sums=False)


@sweep(vectors=4)
def _solarize(x: Lanes, threshold: Lanes) -> Lanes:
    if x.are_bytes:
        return where(x < fit(0 - floor(0 - maximum(threshold, 0)), x), x, x ^ 255)
    return where(x < threshold, x, 1 - x)


@sweep(vectors=4)
def _posterize(x: Lanes, levels: Lanes) -> Lanes:
    if x.are_bytes:
        return x & fit(256 - levels.like(256) / levels, x)
    return clamp(floor(x * levels), 0, levels - 1) * (levels.like(1) / levels)


@sweep(vectors=4)
def _brighten_darks(x: Lanes, amount: Lanes) -> Lanes:
    return where(x < 128, x + to_bytes(amount), x)


@sweep(vectors=2)
def _stretch(x: Lanes, least: Lanes, most: Lanes) -> Lanes:
    varies = least < most
    return fit((x.to(F32) - where(varies, least, 0)) / where(varies, (most - least) * (1 / white_of(x)), 1), x)


@sweep(vectors=4)
def _look_up(x: Lanes, table: Lanes) -> Lanes:
    """Bytes from the 256 at the address `table`."""

    def part(start: int, size: int) -> Lanes:
        if size > len(x):
            half = size // 2
            return where((x & half).equals(0), part(start, half), part(start + half, half))
        entries, places = read(table + start, x.type), x & size - 1
        return assemble(I8, size, (entries.lane(places.lane(lane).to(I64)) for lane in range(size)))

    return part(0, 256) if PERMUTES_BYTES else gather(table, I8, x)  # LLVM makes one instruction of each part


@sweep(vectors=2)
def _to_bytes(x: Lanes) -> Lanes:
    return to_bytes(x * TO_BYTE)


@sweep(vectors=2)
def _to_floats(x: Lanes) -> Lanes:
    return x.to(F32) * (1 / 255)
