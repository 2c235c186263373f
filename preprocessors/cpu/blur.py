"""A symmetric, separable filter with mirrored edges.

Four lines are filtered at a time: down the columns into a strip that stays in the L1 cache, then along it.
Going down, the four share their reads, so that each further pair of taps costs two loads and not eight.
Loops over taps stop at a zero weight: given a count, LLVM unrolls them and runs out of registers.
"""

import functools
from typing import Any

import numpy as np

from preprocessors import simd
from preprocessors.cpu.memory import keep, resolve
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import helper, kernel
from preprocessors.ops.filters import gaussian_taps
from preprocessors.ops.pixels import Kernel, Work
from preprocessors.simd import BYTES, FLOAT, LANES, TAGS


def bind(work: Work) -> Kernel:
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
                _down(source + plane, lines + 8 * y, width, vertical, strip, pitch, tag)
                _mirror(strip, pitch, width, horizontal)
                _across(strip, pitch, width, horizontal, target + plane + y * width * size, height - y, tag)
        keep(memory)


@helper
def _radius(weights: int) -> int:
    radius = 0
    while simd.peek_float(weights + 4 * radius + 4) > 0:
        radius += 1
    return radius


@helper
def _down(plane: int, lines: int, width: int, weights: int, strip: int, pitch: int, tag: Any) -> None:
    """`lines` lists the offset of each line in `plane`, and points at the first of the four."""
    for x in range(0, width, LANES):
        column, count = plane + x * simd.itemsize(tag), width - x
        up0 = simd.load_some(column + simd.peek(lines), count, tag)
        up1 = down1 = simd.load_some(column + simd.peek(lines + 8), count, tag)
        up2 = down2 = simd.load_some(column + simd.peek(lines + 16), count, tag)
        down3 = simd.load_some(column + simd.peek(lines + 24), count, tag)
        weight = simd.splat(simd.peek_float(weights))
        a, b, c, d = weight * up0, weight * up1, weight * up2, weight * down3
        k = 1
        while simd.peek_float(weights + 4 * k) > 0:
            above = simd.load_some(column + simd.peek(lines - 8 * k), count, tag)
            below = simd.load_some(column + simd.peek(lines + 24 + 8 * k), count, tag)
            weight = simd.splat(simd.peek_float(weights + 4 * k))
            a, b = simd.fma(weight, above + down1, a), simd.fma(weight, up0 + down2, b)
            c, d = simd.fma(weight, up1 + down3, c), simd.fma(weight, up2 + below, d)
            up0, up1, up2, down1, down2, down3 = above, up0, up1, down2, down3, below
            k += 1
        at = strip + 4 * x
        simd.store(at, a, FLOAT)
        simd.store(at + pitch, b, FLOAT)
        simd.store(at + 2 * pitch, c, FLOAT)
        simd.store(at + 3 * pitch, d, FLOAT)


@helper
def _mirror(strip: int, pitch: int, width: int, weights: int) -> None:
    k = 4
    while simd.peek_float(weights + k) > 0:
        for line in range(4):
            first = strip + line * pitch
            last = first + 4 * (width - 1)
            simd.poke(first - k, simd.peek_float(first + k))
            simd.poke(last + k, simd.peek_float(last - k))
        k += 4


@helper
def _across(strip: int, pitch: int, width: int, weights: int, out: int, lines: int, tag: Any) -> None:
    """Where fewer than four `lines` remain, the spare ones are written first, where the last belongs."""
    size = simd.itemsize(tag)
    half = simd.splat(np.float32(0.5 if simd.is_uint8(tag) else 0))
    stride, last = width * size, (lines - 1) * width * size
    for x in range(0, width, LANES):
        first = strip + 4 * x
        second, third, fourth = first + pitch, first + 2 * pitch, first + 3 * pitch
        left0, left1 = right0, right1 = simd.load(first, FLOAT), simd.load(second, FLOAT)
        left2, left3 = right2, right3 = simd.load(third, FLOAT), simd.load(fourth, FLOAT)
        weight = simd.splat(simd.peek_float(weights))
        a, b = simd.fma(weight, left0, half), simd.fma(weight, left1, half)
        c, d = simd.fma(weight, left2, half), simd.fma(weight, left3, half)
        k = 4
        while simd.peek_float(weights + k) > 0:
            weight = simd.splat(simd.peek_float(weights + k))
            left0, right0 = simd.step_back(first - k, left0), simd.step_on(first + k, right0)
            left1, right1 = simd.step_back(second - k, left1), simd.step_on(second + k, right1)
            left2, right2 = simd.step_back(third - k, left2), simd.step_on(third + k, right2)
            left3, right3 = simd.step_back(fourth - k, left3), simd.step_on(fourth + k, right3)
            a, b = simd.fma(weight, left0 + right0, a), simd.fma(weight, left1 + right1, b)
            c, d = simd.fma(weight, left2 + right2, c), simd.fma(weight, left3 + right3, d)
            k += 4
        at, count = out + x * size, width - x
        simd.store_some(at + min(3 * stride, last), d, count, tag)
        simd.store_some(at + min(2 * stride, last), c, count, tag)
        simd.store_some(at + min(stride, last), b, count, tag)
        simd.store_some(at, a, count, tag)
