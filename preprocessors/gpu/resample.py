"""The twin of `cpu/resample.py`: crop, resize, flip, pad, scale and change layout in one pass.

A program writes one tile of one image, for one or three channels. A warp spans a line of the tile, so its
reads share cache lines and its writes are whole ones. A thread keeps to one column, whose weights stay in registers,
and makes a band of four pixels at a time. It filters each source line under the band once, for all four.

Nothing passes through shared memory, and bytes are filtered as integers, since converting each tap to a float would
cost more than the memory traffic. Taps are read singly, at constant offsets from one address. Aligned words would take
as many instructions to unpack, and could reach past the end of the caller's memory.
"""

# Triton has no lists, so tuples grow.
# mypy: disable-error-code="assignment"

import numpy as np
import torch
import triton
import triton.language as tl

from preprocessors import images
from preprocessors.gpu import taps
from preprocessors.gpu.queue import Queue
from preprocessors.gpu.table import (
    BAND,
    BITS,
    COLUMNS,
    COUNT,
    FIRSTS,
    KEPT,
    SOURCE,
    TAPS,
    TARGET,
    VERTICAL_FIRST,
    build_table,
)
from preprocessors.gpu.taps import fill_taps, pitch
from preprocessors.gpu.tiles import ADDRESS, HEIGHT, INTERPRETED, TYPES, WIDTH, load_float, sizes_of, tiling

ROW_STRIDE, PIXEL_STRIDE, CHANNEL_STRIDE = map(tl.constexpr, range(images.ROW_STRIDE, images.CHANNEL_STRIDE + 1))
_HALF = tl.constexpr(1 << BITS.value - 1)
_WARPS = 2  # so each thread makes four bands, which share the cost of setting up
_OPTIONS = {"num_warps": _WARPS, "maxnreg": 63}  # left to itself, the assembler spends more on reading ahead


def launch(
    views: tuple[np.ndarray, np.ndarray, np.ndarray],
    windows: np.ndarray,
    colours: np.ndarray,
    settings: tuple[int, bool, int],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    queue: Queue,
) -> None:
    """The arguments are those of `cpu.resample`. `views` is its sources, origins and targets."""
    (source, middle, target), rows, channels = dtypes, len(views[2]), colours.shape[1]
    rounds, group = middle == torch.uint8, 1 if channels % 3 else 3
    values, room = build_table(*views, windows, colours.view(np.int32))
    table, memory = queue.upload(values), queue.allocate(4 * room)
    queue.launch(fill_taps, (rows, 2), table, memory, *map(int, (*settings, rounds)), **taps.OPTIONS)
    down, across, side = tiling(sizes_of(views[2]))
    variant = TYPES[source], TYPES[target], rounds, group, side, side // BAND.value if INTERPRETED else _WARPS
    grid = rows * across, down, channels // group
    queue.launch(resample, grid, table, memory, rows, across, 255, *variant, **_OPTIONS)


@triton.jit(do_not_specialize=["memory", "rows", "across", "white"])
def resample(
    table: tl.tensor,
    memory: tl.int64,
    rows: tl.tensor,
    across: tl.tensor,
    white: tl.tensor,
    SOURCE_TYPE: tl.constexpr,
    TARGET_TYPE: tl.constexpr,
    ROUNDS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    BANDS: tl.constexpr,
) -> None:
    """The grid is `rows` × `across` tiles, tiles down, and `channels // GROUP`. `fill_taps` wrote `memory`.

    `white` is 255. Only where it is no constant does the compiler clamp a level in one instruction.
    """
    number = tl.program_id(0).to(tl.uint32) // across.to(tl.uint32)
    row, channel = table + number.to(tl.int64) * COLUMNS, tl.program_id(2) * GROUP
    left, top = (tl.program_id(0) - number.to(tl.int32) * across) * TILE, tl.program_id(1) * TILE
    height, width = tl.load(row + TARGET + HEIGHT).to(tl.int32), tl.load(row + TARGET + WIDTH).to(tl.int32)
    memory = memory.to(tl.pointer_type(tl.int32))
    y_taps, x_taps = memory + tl.load(row + TAPS), memory + tl.load(row + TAPS + 1)
    lines, count = tl.load(y_taps + COUNT), tl.load(x_taps + COUNT)  # 0 for a row that could not be decoded
    if (top < height) & (left < width) & (lines > 0) & (count > 0):
        lanes = tl.arange(0, BANDS * TILE)  # flat: given two axes, some Triton releases run a warp down the columns
        x, y = left + lanes % TILE, top + lanes // TILE * BAND
        x_firsts = x_taps + FIRSTS + tl.minimum(x, width - 1)  # lanes past the image repeat its edge, and need no mask
        x_first = tl.load(x_firsts)
        source = _locate(row + SOURCE, channel, _place(x_first), SOURCE_TYPE)
        target = _locate(row + TARGET, channel, x, TARGET_TYPE)
        views = (source, target, table + rows.to(tl.int64) * COLUMNS + 3 * channel, x_first)
        axes = ((y_taps + FIRSTS, pitch(height), lines), (x_firsts, pitch(width), count))
        turns = tl.cdiv(tl.minimum(height - top, TILE), BANDS * BAND)
        bands = (y, tl.where(x < width, height, 0), turns)
        if ROUNDS and tl.load(row + VERTICAL_FIRST) != 0:  # out here, the two orders need not share the registers
            _write_bands(views, axes, bands, white, True, ROUNDS, GROUP, BANDS * BAND)
        else:
            _write_bands(views, axes, bands, white, False, ROUNDS, GROUP, BANDS * BAND)


@triton.jit
def _write_bands(
    views: tl.tuple,
    axes: tl.tuple,
    bands: tl.tuple,
    white: tl.tensor,
    COLUMNS_FIRST: tl.constexpr,
    ROUNDS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Each thread writes `turns` bands of its column, from `y` on and STEP lines apart, as far as `bottom`."""
    source, target, colours, x_first = views
    column, line, pixel, apart = source
    out, out_line, _, out_apart = target
    y_firsts, y_pitch, lines = axes[0]
    x_weights, x_pitch, count = axes[1]
    y, bottom, turns = bands
    kept = ()
    for _ in tl.static_range(KEPT):
        x_weights += x_pitch
        kept += (tl.load(x_weights),)
    planar, interleaved = (pixel == 1) & (count <= KEPT), (pixel == 3) & (apart == 1) & (count <= KEPT)
    while turns != 0:
        own = _at(y_firsts, tl.minimum(y, y_pitch - BAND).to(tl.uint32), 1)
        firsts, taps = _band(own), ((own, y_pitch, lines), axes[1], kept, white)
        at, padding = _at(column, _place(firsts[0]), line), x_first >> 31
        for i in tl.static_range(BAND):  # a bit for each pixel, to save registers
            padding |= (firsts[i] >> 31) & (1 << i)
        if COLUMNS_FIRST:
            sums = _filter_columns_first(at, line, pixel, apart, taps, GROUP)
        elif planar:
            sums = _unrolled(at, line, 1, apart, taps, 1, KEPT, ROUNDS, GROUP)
        elif GROUP == 3 and interleaved:
            sums = _unrolled(at, line, 3, 1, taps, 1, KEPT, ROUNDS, GROUP)
        else:
            sums = _filter(at, line, pixel, apart, taps, 0, ROUNDS, GROUP)
        numbers = ()
        for k in tl.static_range(3 * GROUP):
            numbers += (load_float(colours + k),)
        at = _at(out, y.to(tl.uint32), out_line)
        for i in tl.static_range(BAND):
            fills, inside = (padding & (1 << i)) != 0, i < bottom - y
            for c in tl.static_range(GROUP):
                _write(at + c * out_apart, _level(sums[i][c], white, ROUNDS), numbers[3 * c : 3 * c + 3], fills, inside)
            at = _at(at, 1, out_line)
        y, turns = y + STEP, turns - 1


@triton.jit
def _at(pointers: tl.tensor, count: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """`pointers + count * stride`. Seeing that sum, the compiler would keep its parts in registers for every loop."""
    size: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth // 8
    return (pointers.to(tl.int64) + tl.cast(count, tl.int64) * (stride * size)).to(pointers.dtype)


@triton.jit
def _place(first: tl.tensor) -> tl.tensor:
    return tl.maximum(first, -1 - first).to(tl.uint32)


@triton.jit
def _band(pointers: tl.tensor) -> tl.tuple:
    """Four int32 in a line, by two loads."""
    pairs = pointers.to(tl.pointer_type(tl.int64))
    low, high = tl.load(pairs), tl.load(pairs + 1)
    return low.to(tl.int32), (low >> 32).to(tl.int32), high.to(tl.int32), (high >> 32).to(tl.int32)


@triton.jit
def _locate(view: tl.tensor, channel: tl.tensor, x: tl.tensor, TYPE: tl.constexpr) -> tl.tuple:
    """Pointers to some pixels in the first line of a view, and its three strides."""
    line, pixel, apart = tl.load(view + ROW_STRIDE), tl.load(view + PIXEL_STRIDE), tl.load(view + CHANNEL_STRIDE)
    return tl.load(view + ADDRESS).to(tl.pointer_type(TYPE)) + channel * apart + x * pixel, line, pixel, apart


@triton.jit
def _unrolled(
    at: tl.tensor,
    line: tl.tensor,
    PIXEL: tl.constexpr,
    apart: tl.tensor,
    taps: tl.tuple,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    ROUNDS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """`_filter`, with the number of horizontal taps as a constant. A tap's place then is part of its load."""
    MIDDLE: tl.constexpr = (LEAST + MOST) // 2
    if LEAST == MOST:
        sums = _filter(at, line, PIXEL, apart, taps, MOST, ROUNDS, GROUP)
    elif taps[1][2] <= MIDDLE:
        sums = _unrolled(at, line, PIXEL, apart, taps, LEAST, MIDDLE, ROUNDS, GROUP)
    else:
        sums = _unrolled(at, line, PIXEL, apart, taps, MIDDLE + 1, MOST, ROUNDS, GROUP)
    return sums


@triton.jit
def _filter(
    at: tl.tensor,
    line: tl.tensor,
    pixel: tl.tensor,
    apart: tl.tensor,
    taps: tl.tuple,
    UNROLLED: tl.constexpr,
    ROUNDS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """The sums of each pixel of a band, for each channel. UNROLLED is the horizontal taps, or 0 for any number."""
    vertical, horizontal, kept, white = taps
    y_weights, y_pitch, lines = vertical
    x_firsts, x_pitch, count = horizontal
    empty = _empty_sums(at, ROUNDS, GROUP)
    sums = _for_a_band(empty)
    while lines != 0:
        y_weights += y_pitch
        shares, parts = _band(y_weights), empty
        for k in tl.static_range(UNROLLED):
            parts = _add(parts, kept[k], _read(at + k * pixel, apart, GROUP), False)
        if not UNROLLED:
            weights, tap, left = x_firsts, at, count
            while left != 0:
                weights += x_pitch
                parts = _add(parts, tl.load(weights), _read(tap, apart, GROUP), False)
                tap, left = tap + pixel, left - 1
        sums = _spread(sums, shares, [_level(part, white, ROUNDS) for part in parts])
        at, lines = at + line, lines - 1
    return sums


@triton.jit
def _filter_columns_first(
    at: tl.tensor,
    line: tl.tensor,
    pixel: tl.tensor,
    apart: tl.tensor,
    taps: tl.tuple,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """As `_filter`, in the other order of rounding that Pillow has."""
    vertical, horizontal, _, white = taps
    y_firsts, y_pitch, lines = vertical
    x_weights, x_pitch, count = horizontal
    empty = _for_a_band(_empty_sums(at, True, GROUP))
    sums = empty
    tl.assume(y_pitch <= lines * y_pitch)
    while count != 0:
        parts, tap, down = empty, at, y_pitch
        while down <= lines * y_pitch:  # a plain count would be unrolled, for which there are no registers
            parts = _spread(parts, _band(_at(y_firsts, down.to(tl.uint32), 1)), _read(tap, apart, GROUP))
            tap, down = tap + line, down + y_pitch
        x_weights += x_pitch
        weight, added = tl.load(x_weights), ()
        for i in tl.static_range(BAND):
            added += (_add(sums[i], weight, [_level(part, white, True) for part in parts[i]], False),)
        sums, at, count = added, _at(at, 1, pixel), count - 1
    return sums


@triton.jit
def _empty_sums(like: tl.tensor, ROUNDS: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """In fixed point they start at a half, so that `_level` rounds."""
    return (tl.full(like.shape, _HALF, tl.int32) if ROUNDS else tl.zeros(like.shape, tl.float32),) * GROUP


@triton.jit
def _for_a_band(sums: tl.tuple) -> tl.tuple:
    """`(sums,) * BAND`, which Triton 3.6's interpreter cannot assign."""
    band = ()
    for _ in tl.static_range(BAND):
        band += (sums,)
    return band


@triton.jit
def _read(at: tl.tensor, apart: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    channels = ()
    for c in tl.static_range(GROUP):
        channels += (tl.load(at + c * apart),)
    return channels


@triton.jit
def _spread(sums: tl.tuple, shares: tl.tuple, channels: tl.tuple) -> tl.tuple:
    """Add one line to each pixel of a band. Where it is only under the others it weighs 0, and passes on no NaN."""
    added = ()
    for i in tl.static_range(BAND):
        added += (_add(sums[i], shares[i], channels, True),)
    return added


@triton.jit
def _add(sums: tl.tuple, bits: tl.tensor, channels: tl.tuple, SKIPS_ZERO: tl.constexpr) -> tl.tuple:
    """`bits` are those of a weight of the sums' type."""
    weight, added = bits.to(sums[0].dtype, bitcast=True), ()
    for c in tl.static_range(len(sums)):
        total = sums[c] + weight * channels[c].to(weight.dtype)
        added += (tl.where(weight != 0, total, sums[c]) if SKIPS_ZERO and weight.dtype.is_floating() else total,)
    return added


@triton.jit
def _level(total: tl.tensor, white: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.minimum(total >> BITS, white), 0) if ROUNDS else total


@triton.jit
def _write(out: tl.tensor, value: tl.tensor, colour: tl.tuple, padding: tl.tensor, inside: tl.tensor) -> None:
    TYPE: tl.constexpr = out.dtype.element_ty
    if TYPE.is_uint8() and value.dtype.is_floating():  # adding 2²³ rounds, with halves to even
        value = (tl.minimum(tl.maximum(value, 0.0), 255.0) + 8388608.0).to(tl.int32) - 8388608
    gain, bias, fill = colour
    value = tl.where(padding, fill, value.to(tl.float32) * gain + bias)
    if TYPE.is_bf16():  # rounded to even by hand, because Triton's interpreter truncates
        bits = value.to(tl.int32, bitcast=True)
        upper = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        value = upper.to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(out, value.to(TYPE), inside)
