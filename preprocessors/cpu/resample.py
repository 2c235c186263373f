"""Crop, resize, flip, pad, scale and change layout in one pass.

Source rows are taken LANES at a time and transposed, so that the horizontal filter is plain vector
arithmetic whatever the layout and the number of taps. The filtered strip is transposed back into a
small cache, and the vertical filter writes finished lines from there. All of it fits the L1 cache.
"""

from typing import Any, NamedTuple

import numpy as np

from preprocessors import simd
from preprocessors.cpu import sums
from preprocessors.cpu.memory import keep, resolve
from preprocessors.cpu.taps import PADDING, axis_taps
from preprocessors.cpu.transpose import to_columns, to_rows
from preprocessors.images import ADDRESS, CHANNEL_STRIDE, HEIGHT, PIXEL_STRIDE, ROW_STRIDE, WIDTH
from preprocessors.jit import bytes_at, helper, kernel, subroutine
from preprocessors.ops.window import FIRST
from preprocessors.simd import BYTES, FLOAT, LANES


class _Source(NamedTuple):
    """The part of an image that is read. An interleaved image is one plane of long lines."""

    corner: int
    height: int
    span: int  # elements in a line
    planes: int
    row_bytes: int
    plane_bytes: int
    pixel_stride: int


@kernel
def resample(
    sources: np.ndarray,
    origins: np.ndarray,
    targets: np.ndarray,
    windows: np.ndarray,
    colours: np.ndarray,
    filter: int,
    antialias: bool,
    border: int,
    source_tag: Any,
    middle_tag: Any,
    target_tag: Any,
    streams: bool,
    scratch: int,
    start: int,
    stop: int,
) -> None:
    """Write rows `start` to `stop` of `targets`, which are dense views, from those of `sources`.

    A source may be part of its image: `origins` (N, 3) has its top and left, and how many times it was
    reduced. An address of zero or less counts from `scratch`. `colours` (3, C) has the gain, bias and fill
    of each channel. Where the middle dtype is uint8, both filters round, as torchvision's do.
    """
    channels, rounds = colours.shape[1], simd.is_uint8(middle_tag)
    source_size, middle_size = simd.itemsize(source_tag), simd.itemsize(middle_tag)
    target_size = simd.itemsize(target_tag)
    for row in range(start, stop):
        view, target, shrink = sources[row], targets[row], origins[row, 2]
        ys, y_weights, y_taps, y_bits, top, bottom = axis_taps(
            windows[:, row, 0], shrink, filter, antialias, border, rounds
        )
        xs, x_weights, x_taps, x_bits, left, right = axis_taps(
            windows[:, row, 1], shrink, filter, antialias, border, rounds
        )
        box = top - origins[row, 0], left - origins[row, 1], bottom - top, right - left
        source = _source(view, box, channels, scratch, source_size)
        held = y_weights.view(np.uint8)  # stands in until there are filtered lines to keep alive
        if rounds and windows[FIRST, row, 0] and source.height:
            source, held = _filter_vertically(source, ys, y_weights, y_taps, y_bits)
            y_taps, y_bits = 1, 0

        planes = channels if target[PIXEL_STRIDE] == 1 else 1
        length = len(xs) * channels // planes
        pitch = _aligned(planes * length * middle_size + BYTES) | 64  # odd, to spread lines over the cache's sets
        slots = (y_taps + 2 * LANES - 2) // LANES
        paint_bytes = _aligned(4 * channels * len(xs))
        sizes = (
            4 * paint_bytes,
            LANES * (source.planes * source.span * source_size + BYTES),
            LANES * max(pitch, BYTES),
            LANES * pitch * slots,
            8 * (LANES + y_taps + slots),
        )
        memory = np.empty(sizes[0] + sizes[1] + sizes[2] + sizes[3] + sizes[4] + 3 * 64, np.uint8)
        paint = _aligned(np.int64(memory.ctypes.data))
        columns = paint + sizes[0]
        filtered = _aligned(columns + sizes[1])
        cache = filtered + sizes[2]
        rows = cache + sizes[3]
        lines, cached = rows + 8 * LANES, rows + 8 * (LANES + y_taps)
        for slot in range(slots):
            simd.poke(cached + 8 * slot, -1)
        _spread_colours(xs, colours, planes, paint, paint_bytes)

        out = resolve(target[ADDRESS], scratch)
        aligned = streams and target_size > 1 and length % LANES == 0 and out % (LANES * target_size) == 0
        # Where nothing moves sideways, the vertical filter reads the source's own lines.
        direct = source_size == middle_size and source.planes == planes and source.span == length >= LANES
        direct = direct and x_taps == 1 and xs[0] == 0 and xs[-1] == len(xs) - 1
        plane_bytes = source.plane_bytes if direct else length * middle_size
        fetched = LANES
        for y in range(len(ys)):
            fetched = _prefetch(source, fetched, ys[y] + y_taps + LANES, source_size)
            taps = y_taps if ys[y] != PADDING and source.height else 0
            for k in range(taps if direct else 0):
                simd.poke(lines + 8 * k, source.corner + (ys[y] + k) * source.row_bytes)
            for k in range(0 if direct else taps):
                strip, lane = (ys[y] + k) // LANES, (ys[y] + k) % LANES
                slot = strip & 1 if slots == 2 else strip % slots
                simd.poke(lines + 8 * k, cache + (slot * LANES + lane) * pitch)
                if simd.peek(cached + 8 * slot) != strip:
                    simd.poke(cached + 8 * slot, strip)
                    _transpose_strip(source, strip, rows, filtered, columns, source_tag)
                    x_filter = xs, x_weights, x_taps, x_bits
                    _filter_strip(source, columns, x_filter, channels, planes, filtered, source_tag, middle_tag)
                    for at in range(0, planes * length * middle_size, BYTES):
                        to_rows(filtered + at * LANES, cache + slot * LANES * pitch + at, pitch, middle_tag)
            for plane in range(planes):
                line = out + (plane * target[CHANNEL_STRIDE] + y * target[ROW_STRIDE]) * target_size
                gains = paint + 4 * plane * length + (0 if taps else 2 * paint_bytes)
                inputs = lines, plane * plane_bytes, np.int64(y_weights.ctypes.data) + y * y_weights.strides[0], y_bits
                output = gains, gains + paint_bytes, line if length >= LANES else filtered, max(length, LANES), aligned
                _filter_line(inputs, taps, output, middle_tag, target_tag)
                if length < LANES:
                    simd.copy_bytes(line, filtered, length * target_size)
        keep(memory)
        keep(y_weights)
        keep(held)
    simd.fence()


@helper
def _source(view: np.ndarray, box: tuple[int, int, int, int], channels: int, scratch: int, size: int) -> Any:
    top, left, height, width = box
    if height <= 0 or width <= 0:  # the output is all padding
        return _Source(0, 0, 0, 0, 0, 0, 0)
    if top < 0 or left < 0 or top + height > view[HEIGHT] or left + width > view[WIDTH]:
        raise AssertionError("The window reaches outside its source.")
    stride = view[PIXEL_STRIDE]
    corner = resolve(view[ADDRESS], scratch) + (top * view[ROW_STRIDE] + left * stride) * size
    planes = channels if stride == 1 else 1
    span = (width - 1) * stride + channels // planes
    return _Source(corner, height, span, planes, view[ROW_STRIDE] * size, view[CHANNEL_STRIDE] * size, stride)


@subroutine
def _filter_vertically(source: Any, ys: np.ndarray, weights: np.ndarray, taps: int, bits: int) -> Any:
    """A uint8 source with a filtered line for each of `ys`, and its memory. `ys` and `weights` then only pick those."""
    count, span, fixed = len(ys), source.span, weights.view(np.int16)
    lines, totals = np.empty((source.planes * count, span), np.uint8), np.empty(span, np.int32)
    for y in range(count):
        for plane in range(source.planes):
            first = source.corner + plane * source.plane_bytes + max(ys[y], 0) * source.row_bytes
            totals[:] = (1 << bits) >> 1
            for k in range(taps):
                line, weight = bytes_at(first + k * source.row_bytes, span), np.int32(fixed[y, k])
                for i in range(span):
                    totals[i] += weight * np.int32(line[i])
            out = lines[plane * count + y]
            for i in range(span):
                out[i] = min(max(np.int32(totals[i] >> (bits & 31)), np.int32(0)), np.int32(255))
        ys[y], fixed[y, 0], fixed[y, 1] = PADDING if ys[y] == PADDING else y, 1, 0
    address: Any = np.int64(lines.ctypes.data)
    return _Source(address, count, span, source.planes, span, count * span, source.pixel_stride), lines


@helper
def _aligned(count: int) -> int:
    return (count + 63) & -64


@helper
def _spread_colours(xs: np.ndarray, colours: np.ndarray, planes: int, paint: int, table_bytes: int) -> None:
    """Write a gain and a bias for each element of an output row, and the same for a row of padding."""
    channels = colours.shape[1]
    for channel in range(channels):
        gain, bias, fill = colours[0, channel], colours[1, channel], colours[2, channel]
        at, step = (paint + 4 * channel * len(xs), 4) if planes == channels else (paint + 4 * channel, 4 * channels)
        for x in xs:
            simd.poke(at, np.float32(0) if x == PADDING else gain)
            simd.poke(at + table_bytes, fill if x == PADDING else bias)
            simd.poke(at + 2 * table_bytes, np.float32(0))
            simd.poke(at + 3 * table_bytes, fill)
            at += step


@helper
def _prefetch(source: Any, fetched: int, wanted: int, size: int) -> int:
    """A few rows of the next strip on each turn, so that memory works while we do."""
    while fetched < min(wanted, source.height):
        for plane in range(source.planes):
            first = source.corner + plane * source.plane_bytes + fetched * source.row_bytes
            for line in range(source.span * size // 64 + 2):
                simd.prefetch(first + 64 * line)
        fetched += 1
    return fetched


@helper
def _transpose_strip(source: Any, strip: int, rows: int, spare: int, columns: int, tag: Any) -> None:
    """Store LANES lines of each plane column by column, reading nothing outside them."""
    line_bytes = source.span * simd.itemsize(tag)
    for plane in range(source.planes):
        for lane in range(LANES):
            y = min(strip * LANES + lane, source.height - 1)
            line = source.corner + plane * source.plane_bytes + y * source.row_bytes
            if line_bytes < BYTES:
                simd.copy_bytes(spare + lane * BYTES, line, line_bytes)
                line = spare + lane * BYTES
            simd.poke(rows + 8 * lane, line)
        for at in range(0, line_bytes, BYTES):
            offset = max(min(at, line_bytes - BYTES), 0)  # the last block overlaps the one before
            to_columns(rows, offset, columns + (plane * line_bytes + offset) * LANES, tag)


@helper
def _filter_strip(
    source: Any, columns: int, x_filter: Any, channels: int, planes: int, out: int, source_tag: Any, middle_tag: Any
) -> None:
    xs, weights, taps, bits = x_filter
    column, element = LANES * simd.itemsize(source_tag), LANES * simd.itemsize(middle_tag)
    reading = columns, source.pixel_stride * column, (source.span if source.planes > 1 else 1) * column
    writing = (out, element, len(xs) * element) if planes == channels else (out, channels * element, element)
    table = np.int64(xs.ctypes.data), len(xs), np.int64(weights.ctypes.data), weights.strides[0], bits
    # Constants let LLVM unroll the common cases. As int64, they do not make numba compile the helper for each.
    rgb = np.int64(3)
    if channels == rgb and taps == 2:
        _blend_columns(reading, writing, table, rgb, np.int64(2), source_tag, middle_tag)
    elif channels == rgb and taps == 3:
        _blend_columns(reading, writing, table, rgb, np.int64(3), source_tag, middle_tag)
    elif channels == rgb and taps == 4:
        _blend_columns(reading, writing, table, rgb, np.int64(4), source_tag, middle_tag)
    elif channels == rgb and taps == 1:
        _blend_columns(reading, writing, table, rgb, np.int64(1), source_tag, middle_tag)
    else:
        _blend_columns(reading, writing, table, channels, taps, source_tag, middle_tag)


@helper
def _blend_columns(reading: Any, writing: Any, table: Any, channels: int, taps: int, source_tag: Any, tag: Any) -> None:
    (columns, pixel, channel), (out, out_pixel, out_channel) = reading, writing
    xs, count, weights, weight_bytes, bits = table
    for x in range(count):
        first = columns + max(simd.peek(xs + 8 * x), 0) * pixel
        for c in range(channels):
            total = sums.begin(bits, tag)
            for pair in range((taps + 1) // 2):
                at = first + 2 * pair * pixel + c * channel
                both = sums.pair_weights(weights + x * weight_bytes, 2 * pair, taps, tag)
                total = sums.add_pair(total, at, at + pixel, 2 * pair + 1 == taps, both, source_tag, tag)
            simd.store(out + x * out_pixel + c * out_channel, sums.end(total, bits, tag), tag)


@helper
def _filter_line(inputs: Any, taps: int, output: Any, middle_tag: Any, tag: Any) -> None:
    if simd.is_uint8(middle_tag) and 0 < taps <= 2:
        _blend_lines(inputs, taps, np.int64(1), output, middle_tag, tag)
    elif simd.is_uint8(middle_tag) and 0 < taps <= 4:
        _blend_lines(inputs, taps, np.int64(2), output, middle_tag, tag)
    else:
        _blend_lines(inputs, taps, (taps + 1) // 2, output, middle_tag, tag)


@helper
def _blend_lines(inputs: Any, taps: int, pairs: int, output: Any, middle_tag: Any, tag: Any) -> None:
    (lines, skip, weights, bits), (gains, biases, out, length, streams) = inputs, output
    # The first taps stay in registers. LLVM would reload them, in case the output overlaps.
    first = _pair(lines, weights, np.int64(0), taps, middle_tag)
    second = _pair(lines, weights, np.int64(2), taps, middle_tag)
    for block in range((length + LANES - 1) // LANES):
        i = min(block * LANES, length - LANES)
        at, total = skip + i * simd.itemsize(middle_tag), sums.begin(bits, middle_tag)
        if pairs > 0:
            total = _add(total, first, at, middle_tag)
        if pairs > 1:
            total = _add(total, second, at, middle_tag)
        for pair in range(2, pairs):
            total = _add(total, _pair(lines, weights, 2 * pair, taps, middle_tag), at, middle_tag)
        total = sums.end(total, bits, middle_tag)
        total = simd.affine(total, simd.load(gains + 4 * i, FLOAT), simd.load(biases + 4 * i, FLOAT))
        if simd.is_uint8(tag) and not simd.is_uint8(middle_tag):
            total = simd.rint(simd.clamp(total, simd.splat(0.0), simd.splat(255.0)))
        if streams:
            simd.stream(out + i * simd.itemsize(tag), total, tag)
        else:
            simd.store(out + i * simd.itemsize(tag), total, tag)


@helper
def _pair(lines: int, weights: int, k: int, taps: int, tag: Any) -> Any:
    """The lines of taps k and k + 1, whether the first is alone, and their weights."""
    k = k if k < taps else 0  # it will not be used
    second = max(min(k + 1, taps - 1), 0)
    alone = second == k and not simd.is_uint8(tag)
    both = sums.pair_weights(weights, k, max(taps, 1), tag)
    return simd.peek(lines + 8 * k), simd.peek(lines + 8 * second), alone, both


@helper
def _add(total: Any, pair: Any, at: int, tag: Any) -> Any:
    return sums.add_pair(total, pair[0] + at, pair[1] + at, pair[2], pair[3], tag, tag)
