"""The twin of `cpu/warp.py`: affine, perspective and elastic warps, nearest or bilinear.

A program writes every channel of one square tile, whose sources lie close together at any angle.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from preprocessors.gpu.queue import Queue
from preprocessors.gpu.table import SOURCE, TARGET
from preprocessors.gpu.tiles import TYPES, cover, load_float, offset, plane, sizes_of, tile
from preprocessors.ops import warp_table
from preprocessors.ops.pixels import Work

# A row of the table is int64: two views, the address of a displacement, and the bits of a row of `warp_table`.
_FIELD, _MATRIX, _COLUMNS = map(tl.constexpr, (12, 13, 13 + warp_table.COLUMNS))
_FIRST_X, _FIRST_Y, _MODE = map(tl.constexpr, (warp_table.FIRST_X, warp_table.FIRST_Y, warp_table.MODE))
_BILINEAR = tl.constexpr(warp_table.BILINEAR)


def variant(work: Work) -> tuple[Any, ...]:
    return work.form.dtype, work.form.channels, work.op.as_pil, work.op.projective, work.op.fill


def launch_together(works: list[Work], queue: Queue, fields: np.ndarray | None = None) -> None:
    """`fields` has the address of each row's displacement, float32 (2, H, W)."""
    (dtype, channels, as_pil, projective, fill), (table, fills) = variant(works[0]), warp_table.build_table(*works)
    values = np.zeros(len(table) * _COLUMNS.value + channels, np.int64)
    rows, values[-channels:] = values[:-channels].reshape(len(table), -1), fills.view(np.int32)
    np.concatenate([work.sources for work in works], out=rows[:, : TARGET.value])
    targets = np.concatenate([work.targets for work in works], out=rows[:, TARGET.value : _FIELD.value])
    rows[:, _MATRIX.value :] = table.view(np.int64)
    if fields is not None:
        rows[:, _FIELD.value] = fields
    settings = len(rows), channels, int(projective), int(fill is not None), TYPES[dtype], as_pil
    cover(queue, warp, queue.upload(values), sizes_of(targets), 1, *settings)


@triton.jit(do_not_specialize=["across", "rows", "channels", "projective", "fades"])
def warp(
    table: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    projective: tl.tensor,
    fades: tl.tensor,
    TYPE: tl.constexpr,
    AS_PIL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The bits of each channel's float32 fill end the table."""
    number, _, j, i = tile(across, TILE)
    row, fills = table + number * _COLUMNS, table + rows.to(tl.int64) * _COLUMNS
    pixels, height, width = plane(row + SOURCE, 0, TYPE)
    out, new_height, new_width = plane(row + TARGET, 0, TYPE)
    at, inside, area = offset(j, i, new_width), (j < new_height) & (i < new_width), new_height.to(tl.int64) * new_width
    if AS_PIL:
        x, y = _project(row, i, j, projective, tl.float64)
        x, y = tl.floor(x).to(tl.float32), tl.floor(y).to(tl.float32)
    else:
        x, y = _project(row, i, j, projective, tl.float32)
        if tl.load(row + _FIELD) != 0:
            field = tl.load(row + _FIELD).to(tl.pointer_type(tl.float32)) + at
            x += tl.load(field, inside, 0.0)
            y += tl.load(field + area, inside, 0.0)
        x, y = _in_pixels(x, width), _in_pixels(y, height)
    # Lanes past the result go off the source, and so read nothing.
    x, y = _clamp(tl.where(inside, x, -2.0), -2.0, width.to(tl.float32)), _clamp(y, -2.0, height.to(tl.float32))
    source, target = (pixels, height, width), (out + at, area, inside)
    if not AS_PIL and _entry(row, _MODE, tl.float32) == _BILINEAR:
        _bilinear(source, target, x, y, fills, channels, fades)
    else:
        _nearest(source, target, x, y, fills, channels)


@triton.jit
def _entry(row: tl.tensor, column: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load(row + _MATRIX + column).to(tl.float64, bitcast=True).to(TYPE)


@triton.jit
def _project(row: tl.tensor, i: tl.tensor, j: tl.tensor, projective: tl.tensor, TYPE: tl.constexpr) -> tl.tuple:
    u, v = i.to(TYPE) + _entry(row, _FIRST_X, TYPE), j.to(TYPE) + _entry(row, _FIRST_Y, TYPE)
    x, y = _line(row, 0, u, v), _line(row, 3, u, v)
    if projective != 0:
        depth = _line(row, 6, u, v)
        if tl.float32 == TYPE:  # where `/` is approximate
            x, y = tl.div_rn(x, depth) - 1.0, tl.div_rn(y, depth) - 1.0
        else:
            x, y = x / depth, y / depth
    return x, y


@triton.jit
def _line(row: tl.tensor, FIRST: tl.constexpr, u: tl.tensor, v: tl.tensor) -> tl.tensor:
    return _entry(row, FIRST, u.dtype) * u + _entry(row, FIRST + 1, u.dtype) * v + _entry(row, FIRST + 2, u.dtype)


@triton.jit
def _in_pixels(position: tl.tensor, side: tl.tensor) -> tl.tensor:
    return tl.fma(position + 1.0, side.to(tl.float32) * 0.5, -0.5)


@triton.jit
def _clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A NaN becomes `low`."""
    return tl.minimum(tl.where(value > low, value, low), high)


@triton.jit
def _rounded(value: tl.tensor) -> tl.tensor:
    """To even, as an int32. From 2**23 on, float32 has no fractions."""
    return tl.where(value < 0, (value - 8388608.0) + 8388608.0, (value + 8388608.0) - 8388608.0).to(tl.int32)


@triton.jit
def _narrowed(value: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if tl.uint8 == TYPE:
        value = (value + 8388608.0).to(tl.int32, bitcast=True)  # rounds to even, into the lowest byte
    return value.to(TYPE)


@triton.jit
def _nearest(
    source: tl.tuple, target: tl.tuple, x: tl.tensor, y: tl.tensor, fills: tl.tensor, channels: tl.tensor
) -> None:
    pixels, height, width = source
    out, area, inside = target
    i, j = _rounded(x), _rounded(y)
    at, found = j * width + i, (i >= 0) & (i < width) & (j >= 0) & (j < height)
    c = tl.zeros((), tl.int64)
    while c < channels:
        fill = _narrowed(load_float(fills + c), out.dtype.element_ty)
        tl.store(out + c * area, tl.load(pixels + c * (height * width) + at, found, fill), inside)
        c += 1


@triton.jit
def _bilinear(
    source: tl.tuple,
    target: tl.tuple,
    x: tl.tensor,
    y: tl.tensor,
    fills: tl.tensor,
    channels: tl.tensor,
    fades: tl.tensor,
) -> None:
    pixels, height, width = source
    out, area, inside = target
    i, east, has_west, has_east, across = _neighbours(x, width)
    j, south, has_north, has_south, down = _neighbours(y, height)
    c = tl.zeros((), tl.int64)
    while c < channels:
        at = pixels + c * (height * width) + (j * width + i)
        total = tl.load(at, has_north & has_west, 0).to(tl.float32) * ((1 - south) * (1 - east))
        total = tl.fma(tl.load(at + 1, has_north & has_east, 0).to(tl.float32), (1 - south) * east, total)
        total = tl.fma(tl.load(at + width, has_south & has_west, 0).to(tl.float32), south * (1 - east), total)
        total = tl.fma(tl.load(at + width + 1, has_south & has_east, 0).to(tl.float32), south * east, total)
        fill = load_float(fills + c)
        total = tl.where(fades != 0, (total - fill) * (across * down) + fill, total)
        tl.store(out + c * area, _narrowed(total, out.dtype.element_ty), inside)
        c += 1


@triton.jit
def _neighbours(position: tl.tensor, side: tl.tensor) -> tl.tuple:
    """On one axis: the pixel before, the next one's weight, whether each exists, and the share on the image."""
    floor = tl.floor(position)
    first, share = floor.to(tl.int32), _clamp(tl.minimum(position + 1, side.to(tl.float32) - position), 0.0, 1.0)
    return first, position - floor, (first >= 0) & (first < side), (first >= -1) & (first < side - 1), share
