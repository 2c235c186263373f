"""Add normal noise to every value."""

import functools
from typing import Any

import numpy as np

from preprocessors import simd
from preprocessors.cpu.memory import resolve
from preprocessors.cpu.normals import normals
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import kernel
from preprocessors.ops.normals import quantiles
from preprocessors.ops.pixels import Kernel, Work
from preprocessors.simd import LANES, TAGS


def bind(work: Work) -> Kernel:
    op, form, sources, targets, params = work
    settings = quantiles().ctypes.data, form.channels, *op.levels(form.dtype), TAGS[form.dtype]
    return functools.partial(add_noise, sources, targets, params, *settings)


@kernel
def add_noise(
    sources: np.ndarray,
    targets: np.ndarray,
    params: np.ndarray,
    table: int,
    channels: int,
    mean: float,
    sigma: float,
    low: float,
    high: float,
    tag: Any,
    scratch: int,
    start: int,
    stop: int,
) -> None:
    size, means, sigmas = simd.itemsize(tag), simd.splat(np.float32(mean)), simd.splat(np.float32(sigma))
    lows, highs = simd.splat(np.float32(low)), simd.splat(np.float32(high))
    for row in range(start, stop):
        source, target = resolve(sources[row, ADDRESS], scratch), resolve(targets[row, ADDRESS], scratch)
        count = channels * sources[row, HEIGHT] * sources[row, WIDTH]
        first_key, second_key, first = params[row, 0], params[row, 1], params[row, 2] * count
        for i in range(0, count, LANES):
            noise = normals(table, first_key, second_key, first + i, 1) * sigmas + means
            if simd.is_uint8(tag):
                noise = simd.trunc(noise)
            value = simd.load_some(source + i * size, count - i, tag) + noise
            simd.store_some(target + i * size, simd.clamp(value, lows, highs), count - i, tag)
