"""The twin of `cpu/blur.py`: down the columns into float32, then along the lines."""

import numpy as np
import torch
import triton
import triton.language as tl

from preprocessors.gpu.queue import Queue
from preprocessors.gpu.table import SOURCE, TARGET
from preprocessors.gpu.tiles import TYPES, cover, offset, plane, sizes_of, tile, write
from preprocessors.images import ADDRESS
from preprocessors.ops.filters import gaussian_taps
from preprocessors.ops.pixels import Work


def launch(work: Work, queue: Queue) -> None:
    op, form, sources, targets, sigmas = work
    blur(sources, targets, gaussian_taps(sigmas, op.radii, form.dtype), form.channels, form.dtype, queue)


def blur(
    sources: np.ndarray, targets: np.ndarray, taps: np.ndarray, channels: int, dtype: torch.dtype, queue: Queue
) -> None:
    """`taps` is as `gaussian_taps` makes it, and must reach less far than an image's side."""
    weights, sizes, between = queue.upload(taps), sizes_of(sources), sources.copy()
    counts = sizes.prod(axis=1) * channels
    between[:, ADDRESS] = queue.allocate(4 * int(counts.sum())) + 4 * (counts.cumsum() - counts)
    table = queue.upload(np.concatenate([sources, between, targets], axis=1))
    cover(queue, blur_axis, table, sizes, channels, weights, taps.shape[2], 0, TYPES[dtype], tl.float32)
    cover(queue, blur_axis, table, sizes, channels, weights, taps.shape[2], 1, tl.float32, TYPES[dtype])


@triton.jit(do_not_specialize=["across", "taps"])
def blur_axis(
    table: tl.tensor,
    across: tl.tensor,
    weights: tl.tensor,
    taps: tl.tensor,
    AXIS: tl.constexpr,
    SOURCE_TYPE: tl.constexpr,
    TARGET_TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A row of `table` is three views, and each axis goes from one to the next."""
    row, channel, y, x = tile(across, TILE)
    views, weights = table + (3 * row + AXIS) * TARGET, weights + (2 * row + AXIS) * taps
    source, height, width = plane(views + SOURCE, channel, SOURCE_TYPE)
    target, _, _ = plane(views + TARGET, channel, TARGET_TYPE)
    inside = (y < height) & (x < width)
    total = tl.load(weights) * tl.load(source + offset(y, x, width), inside, 0).to(tl.float32)
    k, weight = tl.full((), 1, tl.int32), tl.load(weights + 1)
    while weight > 0:
        if AXIS == 0:
            before, after = offset(tl.abs(y - k), x, width), offset(_mirror(y + k, height), x, width)
        else:
            before, after = offset(y, tl.abs(x - k), width), offset(y, _mirror(x + k, width), width)
        pair = tl.load(source + before, inside, 0).to(tl.float32) + tl.load(source + after, inside, 0).to(tl.float32)
        total = tl.fma(weight, pair, total)
        k += 1
        weight = tl.load(weights + k)
    write(target + offset(y, x, width), total + 0.5 if TARGET_TYPE.is_int() else total, inside)


@triton.jit
def _mirror(i: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.minimum(i, 2 * size - 2 - i)
