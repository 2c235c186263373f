"""The twin of `cpu/smooth_warp.py`: Pillow's bilinear and bicubic warps of uint8 images."""

import numpy as np
import triton
import triton.language as tl

from preprocessors.gpu.queue import Queue
from preprocessors.gpu.table import SOURCE, TARGET
from preprocessors.gpu.tiles import cover, limit, offset, plane, sizes_of, tile, write
from preprocessors.ops import warp
from preprocessors.ops.geometry import Filter
from preprocessors.ops.pixels import Work

# A row of the table is int64: two views, the bits of a matrix, and three fills.
_MATRIX, _FILLS, _COLUMNS = map(tl.constexpr, (12, 21, 24))
_NUDGE = tl.constexpr(warp.PIL_NUDGE)


def variant(work: Work) -> tuple[int, ...]:
    """The channels, whether it is projective, and the taps."""
    return work.form.channels, int(work.op.projective), 2 + 2 * (work.op.filter is Filter.BICUBIC)


def launch_together(works: list[Work], queue: Queue) -> None:
    table = np.concatenate([_rows(work) for work in works])
    cover(queue, smooth_warp, queue.upload(table), sizes_of(table[:, TARGET.value :]), *variant(works[0]))


def _rows(work: Work) -> np.ndarray:
    op, _, sources, targets, params = work
    matrices = np.ascontiguousarray(op.matrices(sizes_of(sources), params)).reshape(-1, 9)
    fills = np.full((len(sources), 3), op.fill or 0).astype(np.int64)
    return np.concatenate([sources, targets, matrices.view(np.int64), fills], axis=1)


@triton.jit(do_not_specialize=["across", "projective"])
def smooth_warp(
    table: tl.tensor, across: tl.tensor, projective: tl.tensor, TAPS: tl.constexpr, TILE: tl.constexpr
) -> None:
    number, channel, j, i = tile(across, TILE)
    row = table + number * _COLUMNS
    pixels, height, width = plane(row + SOURCE, channel, tl.uint8)
    out, new_height, new_width = plane(row + TARGET, channel, tl.uint8)
    x, y = _line(row + _MATRIX, i, j), _line(row + _MATRIX + 3, i, j)
    if projective != 0:
        depth = _line(row + _MATRIX + 6, i, j)
        x, y = x / depth, y / depth
    found = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    left, east = _split(x, found)
    top, south = _split(y, found)
    total = tl.full(east.shape, _NUDGE, tl.float32)
    for down in tl.static_range(TAPS):
        line, part = pixels + _tap(top, down, height, TAPS) * width, tl.zeros(east.shape, tl.float32)
        for k in tl.static_range(TAPS):
            part += tl.load(line + _tap(left, k, width, TAPS)).to(tl.float32) * _weight(east, k, TAPS)
        total += part * _weight(south, down, TAPS)
    value = tl.where(found, limit(total, 0.0, 255.0), tl.load(row + _FILLS + channel).to(tl.float32))
    write(out + offset(j, i, new_width), value, (j < new_height) & (i < new_width))


@triton.jit
def _line(entries: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    across, down = tl.load(entries).to(tl.float64, bitcast=True), tl.load(entries + 1).to(tl.float64, bitcast=True)
    shift = tl.load(entries + 2).to(tl.float64, bitcast=True)
    return across * (i.to(tl.float64) + 0.5) + down * (j.to(tl.float64) + 0.5) + shift


@triton.jit
def _split(position: tl.tensor, found: tl.tensor) -> tl.tuple:
    """The pixel before it, and how far it is from that one's centre."""
    position = tl.where(found, position - 0.5, 0.0)
    return tl.floor(position).to(tl.int32), (position - tl.floor(position)).to(tl.float32)


@triton.jit
def _tap(before: tl.tensor, K: tl.constexpr, side: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(before + (K + 1 - TAPS // 2), 0), side - 1)


@triton.jit
def _weight(t: tl.tensor, K: tl.constexpr, TAPS: tl.constexpr) -> tl.tensor:
    near = t if K >= TAPS // 2 else 1 - t
    if TAPS == 4:
        near *= t * (1 - t) + 1 if K == 1 or K == 2 else -t * (1 - t)
    return near
