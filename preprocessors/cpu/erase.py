"""Paint over a box of each target, which already holds its image."""

import functools
from typing import Any

import numpy as np

from preprocessors import simd
from preprocessors.cpu.memory import resolve
from preprocessors.cpu.normals import normals
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import kernel
from preprocessors.ops.erase import Paint
from preprocessors.ops.normals import quantiles
from preprocessors.ops.pixels import Kernel, Work
from preprocessors.simd import LANES, TAGS


def bind(work: Work) -> Kernel:
    values, paint = np.array(work.op.value, np.float32), work.op.paint
    settings = quantiles().ctypes.data, paint is Paint.CHANNEL_NOISE, paint is Paint.PIXEL_NOISE
    return functools.partial(erase, work.targets, work.params, values, *settings, TAGS[work.form.dtype])


@kernel
def erase(
    targets: np.ndarray,
    params: np.ndarray,
    values: np.ndarray,
    table: int,
    per_channel: bool,
    per_pixel: bool,
    tag: Any,
    scratch: int,
    start: int,
    stop: int,
) -> None:
    size = simd.itemsize(tag)
    for row in range(start, stop):
        top, left, height, width = params[row, 0], params[row, 1], params[row, 2], params[row, 3]
        first_key, second_key = params[row, 4], params[row, 5]
        corner, stride = resolve(targets[row, ADDRESS], scratch) + left * size, targets[row, WIDTH] * size
        for channel in range(len(values)):
            paint = normals(table, first_key, second_key, channel, 0) if per_channel else simd.splat(values[channel])
            for y in range(height):
                line = corner + (channel * targets[row, HEIGHT] + top + y) * stride
                for x in range(0, width, LANES):
                    if per_pixel:
                        paint = normals(table, first_key, second_key, (channel * height + y) * width + x, 1)
                    simd.store_some(line + x * size, paint, width - x, tag)
