"""The twin of `cpu/taps.py`: which source pixels each output pixel reads, and with what weights.

torchvision's fixed-point weights depend on the largest one along the whole axis, and others can leave a
result two levels away. So they are worked out once for each image, in float64, and not in every tile.
"""

import math

import triton
import triton.language as tl

from preprocessors.gpu.table import BAND, BITS, COLUMNS, COUNT, FIRSTS, ORIGIN, PICKS, SHRINK, SOURCE, TAPS, WINDOW
from preprocessors.gpu.tiles import HEIGHT
from preprocessors.ops import window as planes
from preprocessors.ops.geometry import COSINE, Border, Filter

START, LENGTH, MIRROR, RESIZED = map(tl.constexpr, (planes.START, planes.LENGTH, planes.MIRROR, planes.RESIZED))
OFFSET, STEP, LOW, HIGH, SIZE = map(tl.constexpr, (planes.OFFSET, planes.STEP, planes.LOW, planes.HIGH, planes.SIZE))
NEAREST_EXACT, BICUBIC = tl.constexpr(Filter.NEAREST_EXACT.value), tl.constexpr(Filter.BICUBIC.value)
LANCZOS, BOX, HAMMING = (tl.constexpr(each.value) for each in (Filter.LANCZOS, Filter.BOX, Filter.HAMMING))
CONSTANT, REFLECT, SYMMETRIC = (tl.constexpr(b.value) for b in (Border.CONSTANT, Border.REFLECT, Border.SYMMETRIC))
TIES, SHIFTED, SUMMED = map(tl.constexpr, (planes.TIES, planes.Ties.SHIFTED.value, planes.Ties.SUMMED.value))
_PLANES = tl.constexpr(planes.PLANES)
_BLOCK, _PI, _COSINE, _TERMS = map(tl.constexpr, (256, math.pi, COSINE, len(COSINE)))

# A fused multiply-add would move weights that are on a tie. Without a limit of its own, the assembler may spill.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False, "maxnreg": 128}


@triton.jit(do_not_specialize=["memory", "filter", "antialias", "border", "rounds"])
def fill_taps(
    table: tl.tensor, memory: tl.int64, filter: tl.tensor, antialias: tl.tensor, border: tl.tensor, rounds: tl.tensor
) -> None:
    """One program for each row and axis. With `rounds` the weights are fixed-point, otherwise float32 bits."""
    row, axis = table + tl.program_id(0).to(tl.int64) * COLUMNS, tl.program_id(1)
    window, out = row + WINDOW + axis * _PLANES, memory.to(tl.pointer_type(tl.int32)) + tl.load(row + TAPS + axis)
    start, length, shrink = _int(window + START), _int(window + LENGTH), _int(row + SHRINK)
    resized, size, mirror = _int(window + RESIZED), _int(window + SIZE), _int(window + MIRROR) != 0
    origin = start // shrink
    count = (start + length + shrink - 1) // shrink - origin
    scale = _double(length) / _double(resized) / _double(shrink)
    before, after = _double(start) / _double(shrink), _double(start + length) / _double(shrink)
    shift = tl.where(mirror, _double(origin + count) - after, before - _double(origin))
    stretch = tl.where((antialias != 0) & (scale > 1), scale, 1.0)
    picks = (filter <= NEAREST_EXACT) | ((length == resized) & (shrink == 1))
    ties, summed = _int(window + TIES), table + tl.load(row + PICKS + axis)
    grid = (count, resized, scale, shift, stretch, filter, picks, ties, summed)
    shape = (count, 1.0 / stretch, filter, antialias)
    lanes = tl.arange(0, _BLOCK)

    bits = tl.zeros((), tl.int32)
    if rounds != 0:
        bits = _precision(grid, shape, resized)

    taps, limit, at = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    while at < size:
        index, _ = _unpadded(tl.minimum(at + lanes, size - 1), window, border)
        _, first, end = _span(index, grid)
        taps, limit = tl.maximum(taps, tl.max(end - _shared_first(first, axis))), tl.maximum(limit, tl.max(end))
        at += _BLOCK
    held = _int(row + SOURCE + HEIGHT + axis)
    taps = tl.minimum(taps, held)  # with the clamp below, no table can make a read leave its source
    tl.store(out + COUNT, taps)

    at = tl.zeros((), tl.int32)
    while at < size:
        i = at + lanes
        index, padding = _unpadded(tl.minimum(i, size - 1), window, border)
        centre, first, end = _span(index, grid)
        total, _ = _total(centre, first, end, shape)
        lowest = tl.minimum(_shared_first(first, axis), limit - taps)  # spare taps weigh 0 and stay in bounds
        place = origin + tl.where(mirror, count - taps - lowest, lowest) - _int(row + ORIGIN + axis)
        place = tl.minimum(tl.maximum(place, 0), held - taps)
        line = out + FIRSTS + i
        tl.store(line, tl.where(padding, -1 - place, place), i < pitch(size))
        k = tl.zeros((), tl.int32)
        while k < taps:
            weight = _weight(lowest + tl.where(mirror, taps - 1 - k, k), centre, first, end, shape) / total
            fixed = (weight * _double(1 << bits) + tl.where(weight < 0, -0.5, 0.5)).to(tl.int32) << (BITS - bits)
            line += pitch(size)
            stored = tl.where(rounds != 0, fixed, weight.to(tl.float32).to(tl.int32, bitcast=True))
            tl.store(line, stored, i < pitch(size))
            k += 1
        at += _BLOCK


@triton.jit
def pitch(size: tl.tensor) -> tl.tensor:
    """The length of a line of taps."""
    return (size + (BAND - 1)) & -BAND


@triton.jit
def _shared_first(first: tl.tensor, axis: tl.tensor) -> tl.tensor:
    """Vertically, the least of each band."""
    bands = tl.reshape(first, (_BLOCK // BAND, BAND))
    return tl.where(axis == 0, tl.ravel(tl.broadcast_to(tl.min(bands, 1, keep_dims=True), bands.shape)), first)


@triton.jit
def _int(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.int32)


@triton.jit
def _double(value: tl.tensor) -> tl.tensor:
    return value.to(tl.float64)


@triton.jit
def _unpadded(i: tl.tensor, window: tl.tensor, border: tl.tensor) -> tl.tuple:
    """The resampled pixel that output pixel `i` shows (the nearest one, for padding), and whether it is padding."""
    low, high = _int(window + LOW), _int(window + HIGH)
    index = _int(window + OFFSET) + _int(window + STEP) * i
    doubled = (border == SYMMETRIC).to(tl.int32)  # whether the edge pixel appears twice
    period = tl.maximum(2 * (high - low - 1 + doubled), 1)
    phase = ((index - low) % period + period) % period  # Triton's remainder keeps the sign
    mirrored = low + tl.where(phase < high - low, phase, period - doubled - phase)
    nearest = tl.minimum(tl.maximum(index, low), high - 1)
    return tl.where(border >= REFLECT, mirrored, nearest), (border == CONSTANT) & (nearest != index)


@triton.jit
def _span(index: tl.tensor, grid: tl.tuple) -> tl.tuple:
    """The centre of a resampled pixel in the source, and the first and end of the pixels under its filter."""
    count, resized, scale, shift, stretch, filter, picks, ties, summed = grid
    if picks:
        half, back = tl.where(filter == NEAREST_EXACT, 0.5, 0.0), tl.where(ties == SHIFTED, 0.5, 0.0)
        product = ((_double(index) + half) * _double(scale.to(tl.float32)) - back).to(tl.float32) + back
        picked = tl.load(summed + index, ties == SUMMED, 0).to(tl.int32)
        picked = tl.where(ties == SUMMED, picked, product.to(tl.int32))
        first = tl.where(count == resized, index, tl.minimum(picked, count - 1))
        centre, end = _double(first) + 0.5, first + 1
    else:
        support = stretch * tl.where(
            filter == BICUBIC, 2.0, tl.where(filter == LANCZOS, 3.0, tl.where(filter == BOX, 0.5, 1.0))
        )
        centre = shift + scale * (_double(index) + 0.5)
        first = tl.minimum(tl.maximum((centre - support + 0.5).to(tl.int32), 0), count - 1)
        end = tl.minimum((centre + support + 0.5).to(tl.int32), count)
    return centre, first, end


@triton.jit
def _weight(pixel: tl.tensor, centre: tl.tensor, first: tl.tensor, end: tl.tensor, shape: tl.tuple) -> tl.tensor:
    count, _, _, antialias = shape
    weight = _curve(pixel, centre, shape)
    if antialias == 0:  # taps beyond the edge land on the edge pixel; antialiasing drops them
        weight += tl.where(pixel == 0, _curve(pixel - 2, centre, shape) + _curve(pixel - 1, centre, shape), 0.0)
        weight += tl.where(pixel == count - 1, _curve(pixel + 1, centre, shape) + _curve(pixel + 2, centre, shape), 0.0)
    return tl.where((first <= pixel) & (pixel < end), weight, 0.0)


@triton.jit
def _curve(pixel: tl.tensor, centre: tl.tensor, shape: tl.tuple) -> tl.tensor:
    _, per_pixel, filter, antialias = shape
    distance = (_double(pixel) - centre + 0.5) * per_pixel
    x = tl.abs(distance)
    if filter == BOX:
        weight = _double((distance > -0.5) & (distance <= 0.5))
    elif filter >= LANCZOS:
        x = tl.maximum(x, 1e-4)
        sine = _cosine(tl.where(filter == HAMMING, x, x / 3) - 0.5)
        angle, half = x * tl.full((), _PI, tl.float64), _cosine(x / 2)
        hamming = tl.where(x < 1, sine / angle * (0.08 + 0.92 * half * half), 0.0)
        lanczos = tl.where(x < 3, sine * sine * (9 - 12 * sine * sine) / (angle * angle), 0.0)
        weight = tl.where(filter == HAMMING, hamming, lanczos)
    elif filter == BICUBIC:
        a = _double(tl.where(antialias != 0, -0.5, -0.75))
        outer = tl.where(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0.0)
        weight = tl.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, outer)
    else:
        weight = tl.where(x < 1, 1 - x, 0.0)
    return weight


@triton.jit
def _cosine(turns: tl.tensor) -> tl.tensor:
    """Of that many half turns. libdevice's would need a stack."""
    total = tl.zeros(turns.shape, tl.float64)
    for k in tl.static_range(_TERMS):
        total = total * (turns * turns) + tl.full((), _COSINE[k], tl.float64)
    return total


@triton.jit
def _total(centre: tl.tensor, first: tl.tensor, end: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """The sum of each pixel's weights, and the largest of them."""
    total, peak = tl.zeros((_BLOCK,), tl.float64), tl.zeros((_BLOCK,), tl.float64)
    k, most = tl.zeros((), tl.int32), tl.max(end - first)
    while k < most:
        weight = _weight(first + k, centre, first, end, shape)
        total, peak = total + weight, tl.maximum(peak, weight)
        k += 1
    return total, peak


@triton.jit
def _precision(grid: tl.tuple, shape: tl.tuple, resized: tl.tensor) -> tl.tensor:
    """The most fractional bits, up to BITS, that leave every weight within an int16."""
    largest, at = tl.zeros((), tl.float64), tl.zeros((), tl.int32)
    while at < resized:
        centre, first, end = _span(tl.minimum(at + tl.arange(0, _BLOCK), resized - 1), grid)
        total, peak = _total(centre, first, end, shape)
        largest = tl.maximum(largest, tl.max(peak / total))
        at += _BLOCK
    bits = tl.minimum(tl.arange(0, 32), BITS)
    return tl.sum(((bits < BITS) & (0.5 + largest * _double(2 << bits) < 32768)).to(tl.int32))
