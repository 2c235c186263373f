"""The twin of `cpu/weighted_sum.py`."""

import numpy as np
import triton
import triton.language as tl

from preprocessors.gpu.enhance import pil_blend
from preprocessors.gpu.queue import Queue
from preprocessors.gpu.tiles import TYPES, cover, offset, plane, sizes_of, tile, write
from preprocessors.ops.pixels import Work
from preprocessors.ops.weighted_sum import check_sizes

_VIEW = tl.constexpr(6)


def launch(work: Work, queue: Queue) -> None:
    op, form, sources, targets, weights = work
    check_sizes(sources)
    table = queue.upload(np.concatenate([targets[:, None], sources], axis=1))
    settings = queue.upload(weights.astype(np.float32)), weights.shape[1], int(op.in_turn), TYPES[form.dtype]
    cover(queue, weighted_sum, table, sizes_of(targets), form.channels, *settings)


@triton.jit(do_not_specialize=["across", "count", "in_turn"])
def weighted_sum(
    table: tl.tensor,
    across: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    in_turn: tl.tensor,
    TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A row of `table` is the target's view, then those of `count` sources."""
    row, channel, y, x = tile(across, TILE)
    views = table + row * (count + 1) * _VIEW
    target, height, width = plane(views, channel, TYPE)
    inside, at = (y < height) & (x < width), offset(y, x, width)
    total, k = tl.zeros(at.shape, tl.float32), tl.zeros((), tl.int32)
    while k < count:
        source, _, _ = plane(views + (k + 1) * _VIEW, channel, TYPE)
        weight, pixels = tl.load(weights + row * count + k), tl.load(source + at, inside, 0).to(tl.float32)
        total = tl.where(in_turn != 0, tl.floor(pil_blend(pixels, total, weight)), total + weight * pixels)
        k += 1
    write(target + at, total, inside)
