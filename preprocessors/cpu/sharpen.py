"""Blend an image with its 3×3 smoothing, in torchvision's order of operations."""

import functools
from typing import Any

import numpy as np

from preprocessors import simd
from preprocessors.cpu.memory import resolve
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import helper, kernel
from preprocessors.ops.alpha import BLEND_BIAS
from preprocessors.ops.pixels import Kernel, Work
from preprocessors.simd import LANES, TAGS

_BAND = 16  # lines: going down a column reuses each line's sum twice, and a band stays in the L1 cache


def bind(work: Work) -> Kernel:
    return functools.partial(
        sharpen,
        work.sources,
        work.targets,
        work.params,
        work.form.channels,
        work.op.as_pil,
        BLEND_BIAS,
        TAGS[work.form.dtype],
    )


@kernel
def sharpen(
    sources: np.ndarray,
    targets: np.ndarray,
    factors: np.ndarray,
    channels: int,
    as_pil: bool,
    bias: float,
    tag: Any,
    scratch: int,
    start: int,
    stop: int,
) -> None:
    size = simd.itemsize(tag)
    black, white = simd.splat(np.float32(0)), simd.splat(np.float32(255 if simd.is_uint8(tag) else 1))
    for row in range(start, stop):
        source = resolve(sources[row, ADDRESS], scratch)
        shift = resolve(targets[row, ADDRESS], scratch) - source
        height, width = sources[row, HEIGHT], sources[row, WIDTH]
        stride, share = width * size, simd.splat(np.float32(factors[row, 0] if as_pil else 1 - factors[row, 0]))
        if height <= 2 or width <= 2:
            simd.copy_bytes(source + shift, source, channels * height * stride)
            continue
        for channel in range(channels):
            plane = source + channel * height * stride
            for x in range(0, width, LANES):
                _border(plane + x * size, shift, width - x, black, white, tag)
                _border(plane + x * size + (height - 1) * stride, shift, width - x, black, white, tag)
            for top in range(1, height - 1, _BAND):
                lines = min(_BAND, height - 1 - top)
                ahead = plane + (top + lines + 1) * stride  # the processor cannot foresee a walk down the columns
                for at in range(plane + top * stride, plane + (top + lines) * stride, stride):
                    _border(at, shift, 1, black, white, tag)
                    _border(at + stride - size, shift, 1, black, white, tag)
                for x in range(1, width - 1, LANES):
                    at, count = plane + top * stride + x * size, width - 1 - x
                    _, above = _line(at - stride, count, tag)
                    centre, level = _line(at, count, tag)
                    for _line_number in range(lines):
                        simd.prefetch(ahead)
                        simd.prefetch(ahead + shift)
                        ahead += LANES * size
                        next_centre, below = _line(at + stride, count, tag)
                        total = simd.fma(centre, simd.splat(np.float32(4)), above + level + below)
                        smooth = total * simd.splat(np.float32(1 / 13))
                        if simd.is_uint8(tag):
                            smooth = simd.rint(smooth)
                        value = (
                            smooth + share * (centre - smooth) + simd.splat(np.float32(bias))
                            if as_pil
                            else simd.fma(smooth - centre, share, centre)
                        )
                        simd.store_some(at + shift, simd.clamp(value, black, white), count, tag)
                        above, level, centre, at = level, below, next_centre, at + stride


@helper
def _border(at: int, shift: int, count: int, black: Any, white: Any, tag: Any) -> None:
    simd.store_some(at + shift, simd.clamp(simd.load_some(at, count, tag), black, white), count, tag)


@helper
def _line(at: int, count: int, tag: Any) -> tuple[Any, Any]:
    """Some pixels, and the sum of each with its two neighbours in the line."""
    size, centre = simd.itemsize(tag), simd.load_some(at, count, tag)
    sides = simd.load_some(at - size, count, tag) + simd.load_some(at + size, count, tag)
    return centre, centre + sides
