"""The twin of `cpu/box_blur.py`. Its six filters go back and forth between the target and spare memory."""

import numpy as np
import triton
import triton.language as tl

from preprocessors.gpu.queue import Queue
from preprocessors.gpu.tiles import cover, offset, plane, sizes_of, tile
from preprocessors.images import ADDRESS
from preprocessors.ops.filters import box_weights
from preprocessors.ops.pixels import Work

_VIEW, _BOX, _COLUMNS = map(tl.constexpr, (6, 18, 21))


def launch(work: Work, queue: Queue) -> None:
    _, form, sources, targets, radii = work
    sizes, spare = sizes_of(sources), sources.copy()
    counts = sizes.prod(axis=1) * form.channels
    spare[:, ADDRESS] = queue.allocate(int(counts.sum())) + counts.cumsum() - counts
    table = queue.upload(np.concatenate([sources, spare, targets, box_weights(radii)], axis=1))
    for turn, (read, written) in enumerate([(0, 1), (1, 2), (2, 1), (1, 2), (2, 1), (1, 2)]):
        cover(queue, box_blur, table, sizes, form.channels, read, written, turn // 3)


@triton.jit(do_not_specialize=["across", "read", "written", "down"])
def box_blur(
    table: tl.tensor, across: tl.tensor, read: tl.tensor, written: tl.tensor, down: tl.tensor, TILE: tl.constexpr
) -> None:
    """A row of `table` is three views, and then one of `box_weights`."""
    number, channel, y, x = tile(across, TILE)
    row = table + number * _COLUMNS
    source, height, width = plane(row + read * _VIEW, channel, tl.uint8)
    target, _, _ = plane(row + written * _VIEW, channel, tl.uint8)
    reach, inner, outer = tl.load(row + _BOX).to(tl.int32), tl.load(row + _BOX + 1), tl.load(row + _BOX + 2)
    total, k = tl.full(x.shape, 1 << 23, tl.int64), -reach
    while k <= reach:
        j, i = tl.maximum(y + k * down, 0), tl.maximum(x + k * (1 - down), 0)
        pixels = tl.load(source + offset(tl.minimum(j, height - 1), tl.minimum(i, width - 1), width))
        total += tl.where(tl.abs(k) == reach, outer, inner) * pixels.to(tl.int64)
        k += 1
    tl.store(target + offset(y, x, width), (total >> 24).to(tl.uint8), (y < height) & (x < width))
