"""A symmetric, separable filter with mirrored edges.

Four lines are filtered at a time: down the columns into a strip that stays in the L1 cache, then along it.
Going down, the four share their reads, so that each further pair of taps costs two loads and not eight.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from preprocessors.cpu import simd
from preprocessors.cpu.memory import keep, resolve
from preprocessors.cpu.simd import BYTES, LANES, TAGS
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import helper, kernel
from preprocessors.ops.filters import gaussian_taps
from preprocessors.ops.pixels import Work

_FLOAT = np.float32(0)


def bind(work: Work) -> Callable[[int, int, int], None]:
    taps = gaussian_taps(work.params, work.op.radii, work.form.dtype)
    return functools.partial(blur, work.sources, work.targets, taps, work.form.channels, TAGS[work.form.dtype])


@kernel
def blur(
    sources: np.ndarray,
    targets: np.ndarray,
    taps: np.ndarray,
    channels: int,
    tag: Any,
    scratch: int,
    start: int,
    stop: int,
) -> None:
    """`taps` is as `gaussian_taps` makes it, and must reach less far than an image's side."""
    size = simd.itemsize(tag)
    for row in range(start, stop):
        source, target = resolve(sources[row, ADDRESS], scratch), resolve(targets[row, ADDRESS], scratch)
        height, width = sources[row, HEIGHT], sources[row, WIDTH]
        vertical = np.int64(taps.ctypes.data) + row * taps.strides[0]
        horizontal = vertical + taps.strides[1]
        down, across = _radius(vertical), _radius(horizontal)
        margin = -(-across // LANES) * BYTES
        pitch = -(-width // LANES) * BYTES + 2 * margin
        memory = np.zeros((4 * pitch + BYTES) // 8 + height + 2 * down + 3, np.int64)
        lines = np.int64(memory.ctypes.data) + 8 * down
        strip = ((lines + 8 * (height + down + 3) + BYTES - 1) & -BYTES) + margin
        for y in range(-down, height + down + 3):  # the last three only pad the final four
            memory[down + y] = max(min(abs(y), 2 * height - 2 - y), 0) * width * size
        for channel in range(channels):
            plane = channel * height * width * size
            for y in range(0, height, 4):
                _down(source + plane, lines + 8 * y, width, vertical, down, strip, pitch, tag)
                for line in range(strip, strip + 4 * pitch, pitch):
                    end = line + 4 * (width - 1)
                    for k in range(4, 4 * across + 4, 4):
                        simd.poke(line - k, simd.peek_float(line + k))
                        simd.poke(end + k, simd.peek_float(end - k))
                _across(strip, pitch, width, horizontal, across, target + plane + y * width * size, height - y, tag)
        keep(memory)


@helper
def _radius(weights: int) -> int:
    radius = 0
    while simd.peek_float(weights + 4 * radius + 4) > 0:
        radius += 1
    return radius


@helper
def _down(plane: int, lines: int, width: int, weights: int, radius: int, strip: int, pitch: int, tag: Any) -> None:
    """`lines` lists the offset of each line in `plane`, and points at the first of the four."""
    for x in range(0, width, LANES):
        column, count = plane + x * simd.itemsize(tag), width - x
        up0 = simd.load_some(column + simd.peek(lines), count, tag)
        up1 = down1 = simd.load_some(column + simd.peek(lines + 8), count, tag)
        up2 = down2 = simd.load_some(column + simd.peek(lines + 16), count, tag)
        down3 = simd.load_some(column + simd.peek(lines + 24), count, tag)
        weight = simd.splat(simd.peek_float(weights))
        a, b, c, d = simd.mul(weight, up0), simd.mul(weight, up1), simd.mul(weight, up2), simd.mul(weight, down3)
        for k in range(1, radius + 1):
            above = simd.load_some(column + simd.peek(lines - 8 * k), count, tag)
            below = simd.load_some(column + simd.peek(lines + 24 + 8 * k), count, tag)
            weight = simd.splat(simd.peek_float(weights + 4 * k))
            a, b = simd.fma(weight, simd.add(above, down1), a), simd.fma(weight, simd.add(up0, down2), b)
            c, d = simd.fma(weight, simd.add(up1, down3), c), simd.fma(weight, simd.add(up2, below), d)
            up0, up1, up2, down1, down2, down3 = above, up0, up1, down2, down3, below
        at = strip + 4 * x
        simd.store(at, a, _FLOAT)
        simd.store(at + pitch, b, _FLOAT)
        simd.store(at + 2 * pitch, c, _FLOAT)
        simd.store(at + 3 * pitch, d, _FLOAT)


@helper
def _across(strip: int, pitch: int, width: int, weights: int, radius: int, out: int, left: int, tag: Any) -> None:
    """Where fewer than four lines are `left`, the spare ones are written first, where the last belongs."""
    size = simd.itemsize(tag)
    half = simd.splat(np.float32(0.5 if simd.is_uint8(tag) else 0))
    stride, last = width * size, (left - 1) * width * size
    for x in range(0, width, LANES):
        first = strip + 4 * x
        second, third, fourth = first + pitch, first + 2 * pitch, first + 3 * pitch
        weight = simd.splat(simd.peek_float(weights))
        a, b = simd.fma(weight, simd.load(first, _FLOAT), half), simd.fma(weight, simd.load(second, _FLOAT), half)
        c, d = simd.fma(weight, simd.load(third, _FLOAT), half), simd.fma(weight, simd.load(fourth, _FLOAT), half)
        for k in range(4, 4 * radius + 4, 4):
            weight = simd.splat(simd.peek_float(weights + k))
            a, b = simd.fma(weight, _pair(first, k), a), simd.fma(weight, _pair(second, k), b)
            c, d = simd.fma(weight, _pair(third, k), c), simd.fma(weight, _pair(fourth, k), d)
        at, count = out + x * size, width - x
        simd.store_some(at + min(3 * stride, last), d, count, tag)
        simd.store_some(at + min(2 * stride, last), c, count, tag)
        simd.store_some(at + min(stride, last), b, count, tag)
        simd.store_some(at, a, count, tag)


@helper
def _pair(centre: int, distance: int) -> Any:
    return simd.add(simd.load(centre - distance, _FLOAT), simd.load(centre + distance, _FLOAT))
