"""Crop, resize, flip, pad, scale and change layout in one pass.

Source rows are taken LANES at a time and transposed, so that the horizontal filter is plain vector
arithmetic whatever the layout and the number of taps. The filtered strip is transposed back into a
small cache, and the vertical filter writes finished lines from there.
"""

from typing import Any

import numpy as np

from preprocessors.cpu import simd
from preprocessors.cpu.simd import BYTES, LANES
from preprocessors.cpu.taps import PADDING, axis_taps
from preprocessors.images import ADDRESS, CHANNEL_STRIDE, HEIGHT, PIXEL_STRIDE, ROW_STRIDE, WIDTH
from preprocessors.jit import helper, kernel

_FLOAT = np.float32(0)


@kernel
def resample(
    sources: np.ndarray,
    origins: np.ndarray,
    targets: np.ndarray,
    windows: np.ndarray,
    colours: np.ndarray,
    settings: np.ndarray,
    source_tag: Any,
    target_tag: Any,
    streams: bool,
    scratch: int,
    start: int,
    stop: int,
) -> None:
    """Write rows `start` to `stop` of `targets`, which are dense views, from those of `sources`.

    A source may be part of its image: `origins` (N, 3) has its top and left, and how many times it was
    reduced. An address of zero or less counts from `scratch`. `colours` (3, C) has the gain, bias and fill
    of each channel, and `settings` the filter, antialias, border and whether to round as uint8 does.
    """
    filter, antialias, border, rounds = settings[0], settings[1] != 0, settings[2], settings[3] != 0
    channels, source_size, target_size = colours.shape[1], simd.itemsize(source_tag), simd.itemsize(target_tag)
    for row in range(start, stop):
        source, target, shrink = sources[row], targets[row], origins[row, 2]
        ys, y_weights, y_taps, top, bottom = axis_taps(windows[:, row, 0], shrink, filter, antialias, border, rounds)
        xs, x_weights, x_taps, left, right = axis_taps(windows[:, row, 1], shrink, filter, antialias, border, rounds)
        height, width = max(bottom - top, 0), max(right - left, 0)  # 0 where there is only padding
        top, left = top - origins[row, 0], left - origins[row, 1]
        if height * width and (top < 0 or left < 0 or top + height > source[HEIGHT] or left + width > source[WIDTH]):
            raise AssertionError("The window reaches outside its source.")
        pixel_stride, row_bytes = source[PIXEL_STRIDE], source[ROW_STRIDE] * source_size
        corner = _resolve(source[ADDRESS], scratch) + top * row_bytes + left * pixel_stride * source_size

        # An interleaved image is one plane of long lines, on either side.
        source_planes = channels if pixel_stride == 1 else 1
        span = max(width - 1, 0) * pixel_stride + channels // source_planes
        planes = channels if target[PIXEL_STRIDE] == 1 else 1
        repeat = channels // planes
        length = len(xs) * repeat
        padded = (length + LANES - 1) // LANES * LANES
        pitch = planes * padded + LANES  # the spare vector keeps a strip's lines in different cache sets
        slots = (y_taps + 2 * LANES - 2) // LANES

        tables = np.empty(padded * x_taps + 4 * pitch, np.float32)
        indexes = np.empty(padded + LANES + y_taps + slots, np.int64)
        memory = np.empty((source_planes * span + BYTES + 2 * LANES + 1) * LANES + slots * LANES * pitch, np.float32)
        weights, offsets = np.int64(tables.ctypes.data), np.int64(indexes.ctypes.data)
        gains, rows, lines = weights + 4 * padded * x_taps, offsets + 8 * padded, offsets + 8 * (padded + LANES)
        tile = (np.int64(memory.ctypes.data) + BYTES - 1) // BYTES * BYTES
        lifted = tile + 2 * LANES * BYTES
        cache = lifted + (source_planes * span + BYTES) * BYTES
        cached = indexes[padded + LANES + y_taps :]
        for slot in range(slots):
            cached[slot] = -1
        channel_bytes = (span if source_planes > 1 else 1) * BYTES
        _spread(xs, x_weights, x_taps, colours, repeat, pixel_stride * BYTES, channel_bytes, padded, indexes, tables)

        out, line_bytes = _resolve(target[ADDRESS], scratch), length * target_size
        aligned = streams and length % LANES == 0 and out % (LANES * target_size) == 0
        for y in range(len(ys)):
            taps = 0 if ys[y] == PADDING or width == 0 else y_taps
            for k in range(taps):
                strip, lane = (ys[y] + k) // LANES, (ys[y] + k) % LANES
                slot = strip & 1 if slots == 2 else strip % slots
                strip_at = cache + 4 * slot * LANES * pitch
                indexes[padded + LANES + k] = strip_at + 4 * lane * pitch
                if cached[slot] == strip:
                    continue
                cached[slot] = strip
                for plane in range(source_planes):
                    first = corner + plane * source[CHANNEL_STRIDE] * source_size
                    for lane in range(LANES):
                        indexes[padded + lane] = first + min(strip * LANES + lane, height - 1) * row_bytes
                    _lift_strip(indexes[padded:], span, tile, lifted + plane * span * BYTES, source_tag)
                for plane in range(planes):
                    _filter_strip(
                        lifted + plane * channel_bytes, pixel_stride * BYTES, offsets, weights, x_taps, padded,
                        rounds, tile, strip_at + 4 * plane * padded, 4 * pitch,
                    )  # fmt: skip
            for plane in range(planes):
                line = out + (plane * target[CHANNEL_STRIDE] + y * target[ROW_STRIDE]) * target_size
                gain = gains + 4 * (plane * padded + (0 if taps else 2 * planes * padded))
                _filter_line(
                    lines, 4 * plane * padded, np.int64(y_weights.ctypes.data) + y * y_weights.strides[0], taps,
                    rounds, gain, gain + 4 * planes * padded, line if length >= LANES else tile, max(length, LANES),
                    aligned, target_tag,
                )  # fmt: skip
                if length < LANES:
                    simd.copy_bytes(line, tile, line_bytes)
        _keep(tables, memory, indexes, y_weights, rows)
    simd.fence()


@helper
def _resolve(address: int, scratch: int) -> int:
    return address if address > 0 else scratch - address


@helper
def _keep(*arrays: Any) -> None:
    """numba frees an array after its last use, and an address is not a use."""


@helper
def _spread(
    xs: np.ndarray,
    x_weights: np.ndarray,
    taps: int,
    colours: np.ndarray,
    repeat: int,
    pixel_bytes: int,
    channel_bytes: int,
    padded: int,
    offsets: np.ndarray,
    tables: np.ndarray,
) -> None:
    """For each element of an output line: its offset and weights, then gain and bias, then those of a fill line."""
    total = colours.shape[1] // repeat * padded
    for i in range(len(xs) * repeat, padded):
        offsets[i] = 0
        for k in range(taps):
            tables[i * taps + k] = 0
    for member in range(repeat):
        for x in range(len(xs)):
            i = x * repeat + member
            offsets[np.uint64(i)] = max(xs[x], 0) * pixel_bytes + member * channel_bytes
            for k in range(taps):
                tables[np.uint64(i * taps + k)] = x_weights[x, k]
    for channel in range(colours.shape[1]):
        gain, bias, fill = colours[0, channel], colours[1, channel], colours[2, channel]
        first = padded * taps + (channel if repeat > 1 else channel * padded)
        for x in range(len(xs)):
            i, inside = first + x * repeat, xs[x] != PADDING
            tables[np.uint64(i)], tables[np.uint64(i + total)] = (gain, bias) if inside else (_FLOAT, fill)
            tables[np.uint64(i + 2 * total)], tables[np.uint64(i + 3 * total)] = _FLOAT, fill


@helper
def _lift_strip(rows: np.ndarray, span: int, spare: int, lifted: int, tag: Any) -> None:
    """Turn `span` elements of the LANES lines at `rows` into one vector per element, reading no further."""
    size = simd.itemsize(tag)
    last = span * size - BYTES
    if last < 0:
        for lane in range(LANES):
            simd.copy_bytes(spare + lane * BYTES, rows[lane], span * size)
            rows[lane] = spare + lane * BYTES
    for at in range(0, span * size, BYTES):
        offset = max(min(at, last), 0)  # the last block overlaps the one before
        simd.lift(np.int64(rows.ctypes.data), offset, lifted + offset // size * BYTES, tag)


@helper
def _filter_strip(
    lifted: int, step: int, offsets: int, weights: int, taps: int, count: int, rounds: bool, tile: int, out: int, pitch: int
) -> None:
    for block in range(0, count, LANES):
        at, weight = offsets + 8 * block, weights + 4 * block * taps
        if taps == 2:  # constants unroll the loop over taps
            _filter_tile(lifted, step, at, weight, 2, rounds, tile)
        elif taps == 3:
            _filter_tile(lifted, step, at, weight, 3, rounds, tile)
        elif taps == 4:
            _filter_tile(lifted, step, at, weight, 4, rounds, tile)
        else:
            _filter_tile(lifted, step, at, weight, taps, rounds, tile)
        simd.transpose(tile, out + 4 * block, pitch)


@helper
def _filter_tile(lifted: int, step: int, offsets: int, weights: int, taps: int, rounds: bool, tile: int) -> None:
    for i in range(LANES):
        at, total = lifted + simd.peek(offsets + 8 * i), simd.splat(0.5 if rounds else 0.0)
        for k in range(taps):
            total = simd.fma(simd.splat(simd.peek_float(weights + 4 * (i * taps + k))), simd.load(at + k * step), total)
        simd.store(tile + i * BYTES, simd.to_level(total) if rounds else total, _FLOAT)


@helper
def _filter_line(
    lines: int,
    skip: int,
    weights: int,
    taps: int,
    rounds: bool,
    gains: int,
    biases: int,
    out: int,
    length: int,
    streams: bool,
    tag: Any,
) -> None:
    for block in range(0, length, LANES):
        i = min(block, length - LANES)
        total = simd.splat(0.5 if rounds else 0.0)
        for k in range(taps):
            line = simd.load(simd.peek(lines + 8 * k) + skip + 4 * i)
            total = simd.fma(simd.splat(simd.peek_float(weights + 4 * k)), line, total)
        total = simd.affine(simd.to_level(total) if rounds else total, simd.load(gains + 4 * i), simd.load(biases + 4 * i))
        if streams:
            simd.stream(out + i * simd.itemsize(tag), total, tag)
        else:
            simd.store(out + i * simd.itemsize(tag), total, tag)
