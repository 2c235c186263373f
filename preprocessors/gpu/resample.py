"""The twin of `cpu/resample.py`: crop, resize, flip, pad, scale and change layout in one pass.

A program writes one tile of one image, for one or three channels. A warp spans a line of the tile, so its
reads share cache lines and its writes are whole ones. Nothing passes through shared memory, and bytes are
filtered as integers, since converting each tap to a float would cost more than the memory traffic.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from preprocessors import images
from preprocessors.gpu.table import BITS, COLUMNS, COUNT, FIRSTS, SOURCE, TAPS, TARGET, VERTICAL_FIRST, build_table
from preprocessors.gpu.taps import OPTIONS, fill_taps
from preprocessors.gpu.tiles import ADDRESS, HEIGHT, TYPES, WIDTH, load_float, sizes_of, tiling
from preprocessors.ops.pixels import Upload

ROW_STRIDE, PIXEL_STRIDE, CHANNEL_STRIDE = map(tl.constexpr, range(images.ROW_STRIDE, images.CHANNEL_STRIDE + 1))


def launch(
    views: tuple[np.ndarray, np.ndarray, np.ndarray],
    windows: np.ndarray,
    colours: np.ndarray,
    settings: tuple[int, bool, int],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    upload: Upload,
) -> None:
    """The arguments are those of `cpu.resample`. `views` is its sources, origins and targets."""
    (source, middle, target), rows, channels = dtypes, len(views[2]), colours.shape[1]
    values, room = build_table(*views, windows, colours)
    table, rounds, group = upload(values), middle == torch.uint8, 1 if channels % 3 else 3
    memory = torch.empty(room, dtype=torch.int32, device=table.device)
    fill_taps[rows, 2](table, memory, *map(int, (*settings, rounds)), **OPTIONS)
    down, across, side = tiling(sizes_of(views[2]))
    variant = TYPES[source], TYPES[target], rounds, group, side
    resample[rows * across, down, channels // group](table, memory, rows, channels, across, *variant, num_warps=8)


@triton.jit(do_not_specialize=["rows", "channels", "across"])
def resample(
    table: tl.tensor,
    memory: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    across: tl.tensor,
    SOURCE_TYPE: tl.constexpr,
    TARGET_TYPE: tl.constexpr,
    ROUNDS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is `rows` × `across` tiles, tiles down, and `channels // GROUP`. `fill_taps` wrote `memory`."""
    row = table + (tl.program_id(0) // across).to(tl.int64) * COLUMNS
    left, top, channel = tl.program_id(0) % across * TILE, tl.program_id(1) * TILE, tl.program_id(2) * GROUP
    height, width = tl.load(row + TARGET + HEIGHT).to(tl.int32), tl.load(row + TARGET + WIDTH).to(tl.int32)
    if (top < height) & (left < width):
        y, x = top + tl.arange(0, TILE)[:, None], left + tl.arange(0, TILE)[None, :]
        vertical, ys, y_padding = _taps(memory + tl.load(row + TAPS), y, height)
        horizontal, xs, x_padding = _taps(memory + tl.load(row + TAPS + 1), x, width)
        corners, line, pixel, apart = _locate(row + SOURCE, channel, ys, xs, SOURCE_TYPE)
        if ROUNDS and tl.load(row + VERTICAL_FIRST) != 0:
            a, b, c = _filter(corners, pixel, line, apart, horizontal, vertical, ROUNDS, GROUP)
        elif GROUP == 3 and apart == 1:  # as a constant, it lets one address serve all three channels
            a, b, c = _filter(corners, line, pixel, 1, vertical, horizontal, ROUNDS, GROUP)
        else:
            a, b, c = _filter(corners, line, pixel, apart, vertical, horizontal, ROUNDS, GROUP)

        out, _, _, step = _locate(row + TARGET, channel, y, x, TARGET_TYPE)
        colours = table + rows.to(tl.int64) * COLUMNS + channel
        padding, inside = y_padding | x_padding, (y < height) & (x < width)
        _write(out, a, colours, channels, padding, inside, TARGET_TYPE)
        if GROUP == 3:
            _write(out + step, b, colours + 1, channels, padding, inside, TARGET_TYPE)
            _write(out + 2 * step, c, colours + 2, channels, padding, inside, TARGET_TYPE)


@triton.jit
def _taps(taps: tl.tensor, i: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Lanes past the image repeat its last pixel, so that no read needs a mask."""
    firsts = taps + FIRSTS + tl.minimum(i, size - 1)
    first = tl.load(firsts)
    axis = (firsts + size, size, tl.load(taps + COUNT), tl.load(taps + BITS))
    return axis, tl.where(first < 0, -1 - first, first), first < 0


@triton.jit
def _locate(view: tl.tensor, channel: tl.tensor, y: tl.tensor, x: tl.tensor, TYPE: tl.constexpr) -> tl.tuple:
    """Pointers to some pixels of a view, and its three strides."""
    line, pixel, apart = tl.load(view + ROW_STRIDE), tl.load(view + PIXEL_STRIDE), tl.load(view + CHANNEL_STRIDE)
    first = tl.load(view + ADDRESS).to(tl.pointer_type(TYPE)) + channel * apart
    return first + y * line + x * pixel, line, pixel, apart


@triton.jit
def _filter(
    corners: tl.tensor,
    line: tl.tensor,
    pixel: tl.tensor,
    apart: tl.tensor,
    vertical: tl.tuple,
    horizontal: tl.tuple,
    ROUNDS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    y_weights, height, y_taps, y_bits = vertical
    x_weights, width, x_taps, x_bits = horizontal
    a = _empty_sum(corners, y_bits, ROUNDS)
    b, c = a, a
    j = tl.zeros((), tl.int32)
    while j < y_taps:
        line_a = _empty_sum(corners, x_bits, ROUNDS)
        line_b, line_c = line_a, line_a
        k = tl.zeros((), tl.int32)
        while k < x_taps:
            at, weight = corners + (j * line + k * pixel), _weight(x_weights + k * width, ROUNDS)
            line_a += weight * _read(at).to(weight.dtype)
            if GROUP == 3:
                line_b += weight * _read(at + apart).to(weight.dtype)
                line_c += weight * _read(at + 2 * apart).to(weight.dtype)
            k += 1
        share = _weight(y_weights + j * height, ROUNDS)
        a += share * _level(line_a, x_bits, ROUNDS)
        b += share * _level(line_b, x_bits, ROUNDS)
        c += share * _level(line_c, x_bits, ROUNDS)
        j += 1
    return _level(a, y_bits, ROUNDS), _level(b, y_bits, ROUNDS), _level(c, y_bits, ROUNDS)


@triton.jit
def _read(pointers: tl.tensor) -> tl.tensor:
    """Flat, as is the store: given two axes, some Triton releases run a warp down the columns."""
    return tl.reshape(tl.load(tl.ravel(pointers)), pointers.shape)


@triton.jit
def _empty_sum(like: tl.tensor, bits: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    """In fixed point it starts at a half, so that `_level` rounds."""
    return tl.zeros(like.shape, tl.int32) + ((1 << bits) >> 1) if ROUNDS else tl.zeros(like.shape, tl.float32)


@triton.jit
def _weight(pointer: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    return tl.load(pointer) if ROUNDS else tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _level(total: tl.tensor, bits: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(total >> bits, 0), 255) if ROUNDS else total


@triton.jit
def _write(
    out: tl.tensor,
    value: tl.tensor,
    colours: tl.tensor,
    channels: tl.tensor,
    padding: tl.tensor,
    inside: tl.tensor,
    TYPE: tl.constexpr,
) -> None:
    if TYPE.is_uint8() and value.dtype.is_floating():  # adding 2²³ rounds, with halves to even
        value = (tl.minimum(tl.maximum(value, 0.0), 255.0) + 8388608.0).to(tl.int32) - 8388608
    gain, bias, fill = load_float(colours), load_float(colours + channels), load_float(colours + 2 * channels)
    value = tl.where(padding, fill, value.to(tl.float32) * gain + bias)
    if TYPE.is_bf16():  # rounded to even by hand, because Triton's interpreter truncates
        bits = value.to(tl.int32, bitcast=True)
        upper = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        value = upper.to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(tl.ravel(out), tl.ravel(value.to(TYPE)), tl.ravel(inside))
