"""The twin of `cpu/warp.py`: affine, perspective and elastic warps, nearest or bilinear.

A program writes one square tile of one image, whose sources lie close together at any angle.
"""

from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl

from preprocessors import images
from preprocessors.gpu.table import ADDRESS, HEIGHT, WIDTH
from preprocessors.ops import warp_table
from preprocessors.ops.pixels import Work

OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}  # positions round after each product, as in torch

# A row of the table is int64: two views, the address of a displacement, and the bits of a row of `warp_table`.
_TARGET, _FIELD, _MATRIX, _COLUMNS = map(tl.constexpr, (6, 12, 13, 13 + warp_table.COLUMNS))
_FIRST_X, _FIRST_Y, _MODE = map(tl.constexpr, (warp_table.FIRST_X, warp_table.FIRST_Y, warp_table.MODE))
_BILINEAR = tl.constexpr(warp_table.BILINEAR)


def launch(work: Work, upload: Callable[[np.ndarray], torch.Tensor], fields: np.ndarray | None = None) -> None:
    """`fields` has the address of each row's displacement, float32 (2, H, W)."""
    op, count, (table, fill) = work.op, len(work.targets), warp_table.build_table(work)
    fields = np.zeros(count, np.int64) if fields is None else fields
    rows = np.concatenate([work.sources, work.targets, fields[:, None], table.view(np.int64)], axis=1)
    down, across = (-(-work.targets[:, [images.HEIGHT, images.WIDTH]].max(axis=0) // TILE)).tolist()
    settings = count, work.form.channels, down, across, int(op.projective), int(op.fill is not None)
    variant = tl.uint8 if work.form.dtype == torch.uint8 else tl.float32, op.as_pil, TILE
    warp[(count * down * across,)](upload(np.append(rows, fill.view(np.int32))), *settings, *variant, **OPTIONS)


@triton.jit(do_not_specialize=["rows", "channels", "down", "across", "projective", "fades"])
def warp(
    table: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    projective: tl.tensor,
    fades: tl.tensor,
    TYPE: tl.constexpr,
    AS_PIL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is `rows` × `down` × `across` tiles. The bits of each channel's float32 fill end the table."""
    tile = tl.program_id(0)
    row = table + (tile // across // down).to(tl.int64) * _COLUMNS
    top, left = tile // across % down * TILE, tile % across * TILE
    new_height, new_width = tl.load(row + _TARGET + HEIGHT), tl.load(row + _TARGET + WIDTH)
    if (top < new_height) & (left < new_width):
        lanes = tl.arange(0, TILE * TILE)
        j, i = top + lanes // TILE, left + lanes % TILE
        at, inside, plane = j * new_width + i, (j < new_height) & (i < new_width), new_height * new_width
        height, width = tl.load(row + HEIGHT).to(tl.int32), tl.load(row + WIDTH).to(tl.int32)
        if AS_PIL:
            x, y = _project(row, i, j, projective, 0.0, tl.float64)
            x, y = tl.floor(x).to(tl.float32), tl.floor(y).to(tl.float32)
        else:
            x, y = _project(row, i, j, projective, 1.0, tl.float32)
            if tl.load(row + _FIELD) != 0:
                field = tl.load(row + _FIELD).to(tl.pointer_type(tl.float32)) + at
                x += tl.load(field, inside, 0.0)
                y += tl.load(field + plane, inside, 0.0)
            x, y = _in_pixels(x, width), _in_pixels(y, height)
        x, y = _clamp(x, -2.0, width.to(tl.float32)), _clamp(y, -2.0, height.to(tl.float32))
        source = tl.load(row + ADDRESS).to(tl.pointer_type(TYPE)), height, width
        target = tl.load(row + _TARGET + ADDRESS).to(tl.pointer_type(TYPE)) + at, plane, inside
        fills = table + rows.to(tl.int64) * _COLUMNS
        if not AS_PIL and _entry(row, _MODE, tl.float32) == _BILINEAR:
            _bilinear(source, target, x, y, fills, channels, fades)
        else:
            _nearest(source, target, x, y, fills, channels)


@triton.jit
def _entry(row: tl.tensor, column: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load(row + _MATRIX + column).to(tl.float64, bitcast=True).to(TYPE)


@triton.jit
def _project(
    row: tl.tensor, i: tl.tensor, j: tl.tensor, projective: tl.tensor, LESS: tl.constexpr, TYPE: tl.constexpr
) -> tl.tuple:
    u, v = i.to(TYPE) + _entry(row, _FIRST_X, TYPE), j.to(TYPE) + _entry(row, _FIRST_Y, TYPE)
    x, y = _line(row, 0, u, v), _line(row, 3, u, v)
    if projective != 0:
        depth = _line(row, 6, u, v)
        if tl.float32 == TYPE:  # where `/` is approximate
            x, y = tl.div_rn(x, depth) - LESS, tl.div_rn(y, depth) - LESS
        else:
            x, y = x / depth - LESS, y / depth - LESS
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
def _fill(fills: tl.tensor) -> tl.tensor:
    return tl.load(fills).to(tl.int32).to(tl.float32, bitcast=True)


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
    out, plane, inside = target
    i, j = _rounded(x), _rounded(y)
    at, found = j * width + i, (i >= 0) & (i < width) & (j >= 0) & (j < height)
    c = tl.zeros((), tl.int64)
    while c < channels:
        fill = _narrowed(_fill(fills + c), out.dtype.element_ty)
        tl.store(out + c * plane, tl.load(pixels + c * (height * width) + at, found, fill), inside)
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
    out, plane, inside = target
    i, east, has_west, has_east, across = _neighbours(x, width)
    j, south, has_north, has_south, down = _neighbours(y, height)
    c = tl.zeros((), tl.int64)
    while c < channels:
        at = pixels + c * (height * width) + (j * width + i)
        total = tl.load(at, has_north & has_west, 0).to(tl.float32) * ((1 - south) * (1 - east))
        total = tl.fma(tl.load(at + 1, has_north & has_east, 0).to(tl.float32), (1 - south) * east, total)
        total = tl.fma(tl.load(at + width, has_south & has_west, 0).to(tl.float32), south * (1 - east), total)
        total = tl.fma(tl.load(at + width + 1, has_south & has_east, 0).to(tl.float32), south * east, total)
        fill = _fill(fills + c)
        total = tl.where(fades != 0, (total - fill) * (across * down) + fill, total)
        tl.store(out + c * plane, _narrowed(total, out.dtype.element_ty), inside)
        c += 1


@triton.jit
def _neighbours(position: tl.tensor, side: tl.tensor) -> tl.tuple:
    """On one axis: the pixel before, the next one's weight, whether each exists, and the share on the image."""
    floor = tl.floor(position)
    first, share = floor.to(tl.int32), _clamp(tl.minimum(position + 1, side.to(tl.float32) - position), 0.0, 1.0)
    return first, position - floor, (first >= 0) & (first < side), (first >= -1) & (first < side - 1), share


TILE = 32 if isinstance(warp, triton.JITFunction) else 64  # the interpreter takes its time for each program
