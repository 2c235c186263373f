"""A weighted sum of images. Every product and sum is rounded to float32, as in torchvision's AugMix."""

import functools
from typing import Any

import numpy as np

from preprocessors import simd
from preprocessors.cpu.memory import resolve
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import helper, kernel
from preprocessors.ops.alpha import BLEND_BIAS
from preprocessors.ops.pixels import Kernel, Work
from preprocessors.ops.weighted_sum import check_sizes
from preprocessors.simd import LANES, TAGS


def bind(work: Work) -> Kernel:
    check_sizes(work.sources)
    weights = work.params.astype(np.float32)
    return functools.partial(
        weighted_sum,
        work.sources,
        work.targets,
        weights,
        work.form.channels,
        work.op.in_turn,
        BLEND_BIAS,
        TAGS[work.form.dtype],
    )


@kernel
def weighted_sum(
    sources: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    channels: int,
    in_turn: bool,
    bias: float,
    tag: Any,
    scratch: int,
    start: int,
    stop: int,
) -> None:
    size = simd.itemsize(tag)
    for row in range(start, stop):
        target = resolve(targets[row, ADDRESS], scratch)
        count = channels * targets[row, HEIGHT] * targets[row, WIDTH]
        for i in range(0, count, 2 * LANES):  # two vectors share the look-up of each source
            first = second = simd.splat(np.float32(0))
            for k in range(weights.shape[1]):
                at, weight = resolve(sources[row, k, ADDRESS], scratch) + i * size, simd.splat(weights[row, k])
                first = _added(first, weight, simd.load_some(at, count - i, tag), in_turn, bias)
                second = _added(
                    second, weight, simd.load_some(at + LANES * size, count - i - LANES, tag), in_turn, bias
                )
            simd.store_some(target + i * size, first, count - i, tag)
            simd.store_some(target + (i + LANES) * size, second, count - i - LANES, tag)


@helper
def _added(total: Any, weight: Any, pixels: Any, in_turn: bool, bias: float) -> Any:
    return (
        simd.floor(total + weight * (pixels - total) + simd.splat(np.float32(bias)))
        if in_turn
        else total + weight * pixels
    )
