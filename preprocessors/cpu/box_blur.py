"""Pillow's GaussianBlur: three box filters along the lines and three down the columns, each rounded to uint8."""

import functools

import numpy as np

from preprocessors.cpu.memory import keep, resolve
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import bytes_at, helper, kernel
from preprocessors.ops.filters import box_weights
from preprocessors.ops.pixels import Kernel, Work
from preprocessors.simd import copy_bytes


def bind(work: Work) -> Kernel:
    return functools.partial(_blur, work.sources, work.targets, box_weights(work.params), work.form.channels)


@kernel
def _blur(
    sources: np.ndarray, targets: np.ndarray, boxes: np.ndarray, channels: int, scratch: int, start: int, stop: int
) -> None:
    for row in range(start, stop):
        height, width, (reach, inner, outer) = sources[row, HEIGHT], sources[row, WIDTH], boxes[row]
        source, target = resolve(sources[row, ADDRESS], scratch), resolve(targets[row, ADDRESS], scratch)
        one, other = np.empty((height, width), np.uint8), np.empty((height, width), np.uint8)
        padded, totals = np.empty(width + 2 * reach, np.uint8), np.empty(width, np.uint32)
        for plane in range(0, channels * height * width, height * width):
            copy_bytes(np.int64(one.ctypes.data), source + plane, height * width)
            for y in range(3 * height):
                line = one[y // 3]
                padded[:reach], padded[reach + width :] = line[0], line[-1]
                copy_bytes(np.int64(padded.ctypes.data) + reach, np.int64(line.ctypes.data), width)
                _filter(np.int64(padded.ctypes.data), 1, reach, 2 * reach, reach, inner, outer, totals, line)
            for _ in range(3):
                for y in range(height):
                    _filter(np.int64(one.ctypes.data), width, y, height - 1, reach, inner, outer, totals, other[y])
                one, other = other, one
            copy_bytes(target + plane, np.int64(one.ctypes.data), height * width)
        keep(one)
        keep(padded)


@helper
def _filter(
    first: int,
    step: int,
    middle: int,
    last: int,
    reach: int,
    inner: int,
    outer: int,
    totals: np.ndarray,
    out: np.ndarray,
) -> None:
    """Sum the runs of pixels within `reach` of the `middle` one. They start `step` apart, from `first`."""
    totals[:] = 1 << 23
    for k in range(-reach, reach + 1):
        pixels = bytes_at(first + min(max(middle + k, 0), last) * step, len(out))
        weight = np.uint32(outer if abs(k) == reach else inner)
        for i in range(len(out)):
            totals[i] += weight * pixels[i]
    for i in range(len(out)):
        out[i] = totals[i] >> 24
