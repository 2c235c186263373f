"""What `resample` does, where nothing is resized and both sides are planar: whole lines move at once."""

from typing import Any

import numpy as np

from preprocessors import simd
from preprocessors.cpu.memory import resolve
from preprocessors.cpu.taps import PADDING, unpadded
from preprocessors.images import ADDRESS, CHANNEL_STRIDE, HEIGHT, ROW_STRIDE, WIDTH
from preprocessors.jit import helper, kernel
from preprocessors.ops.geometry import Border
from preprocessors.ops.window import HIGH, LOW, OFFSET, SIZE, STEP
from preprocessors.simd import BYTES, LANES


@kernel
def copy(
    sources: np.ndarray,
    origins: np.ndarray,
    targets: np.ndarray,
    windows: np.ndarray,
    colours: np.ndarray,
    border: int,
    source_tag: Any,
    target_tag: Any,
    streams: bool,
    scratch: int,
    start: int,
    stop: int,
) -> None:
    """The arguments are those of `resample`."""
    size, out_size, tags = simd.itemsize(source_tag), simd.itemsize(target_tag), (source_tag, target_tag)
    for row in range(start, stop):
        height, y_step, y_offset, y_low, y_high = _axis(windows, row, 0)
        width, step, offset, low, high = _axis(windows, row, 1)
        first = min(max(low - offset if step > 0 else offset - high + 1, 0), width)  # of the pixels that are no border
        end = max(min(high - offset if step > 0 else offset - low + 1, width), first)
        top, left, row_bytes = origins[row, 0], origins[row, 1], sources[row, ROW_STRIDE] * size
        bottom, right = top + sources[row, HEIGHT], left + sources[row, WIDTH]
        leftmost = offset + step * (first if step > 0 else end - 1)
        joined = step == y_step == 1 and end - first == width and width * size == row_bytes
        joined = joined and y_low <= y_offset <= y_high - height  # then a plane is one long line
        lines, count = (1, height * width) if joined else (height, end - first)
        outside = count > 0 and (leftmost < left or leftmost + end - first > right)
        for channel in range(colours.shape[1]):
            gain, bias, fill = colours[0, channel], colours[1, channel], colours[2, channel]
            plane = resolve(sources[row, ADDRESS], scratch) + channel * sources[row, CHANNEL_STRIDE] * size
            out = resolve(targets[row, ADDRESS], scratch) + channel * targets[row, CHANNEL_STRIDE] * out_size
            for i in range(lines):
                y, line = unpadded(y_offset + y_step * i, y_low, y_high, border), out + i * width * out_size
                if y == PADDING or (border == Border.CONSTANT and count < width):
                    _fill(line, width, fill, target_tag)
                    if y == PADDING or count == 0:
                        continue
                if outside or y < top or y + height - lines >= bottom:
                    raise AssertionError("The window reaches outside its source.")
                source = plane + (y - top) * row_bytes - left * size
                _move(source + leftmost * size, line + first * out_size, count, step < 0, gain, bias, streams, tags)
                for j in range(0 if border == Border.CONSTANT else width - end + first):
                    at = j if j < first else j + end - first
                    x = min(max(unpadded(offset + step * at, low, high, border), left), right - 1)
                    value = _scaled(simd.load_one(source + x * size, source_tag), gain, bias)
                    simd.store_one(line + at * out_size, value, target_tag)
    simd.fence()


@helper
def _axis(windows: np.ndarray, row: int, axis: int) -> Any:
    at = windows[:, row, axis]
    return at[SIZE], at[STEP], at[OFFSET], at[LOW], at[HIGH]


@helper
def _scaled(value: Any, gain: float, bias: float) -> Any:
    return simd.fma(value, simd.splat(gain), simd.splat(bias))


@helper
def _fill(out: int, count: int, value: float, tag: Any) -> None:
    for block in range((count + LANES - 1) // LANES if count >= LANES else 0):
        simd.store(out + min(block * LANES, count - LANES) * simd.itemsize(tag), simd.splat(value), tag)
    for i in range(count if count < LANES else 0):
        simd.store_one(out + i * simd.itemsize(tag), simd.splat(value), tag)


@helper
def _move(
    source: int, out: int, count: int, backwards: bool, gain: float, bias: float, streams: bool, tags: Any
) -> None:
    source_tag, tag = tags
    size, out_size = simd.itemsize(source_tag), simd.itemsize(tag)
    streams = streams and (out | count * out_size) % BYTES == 0
    if simd.is_uint8(tag) and count >= BYTES:  # then the source is uint8 too, and there is nothing to scale
        for block in range((count + BYTES - 1) // BYTES):
            i = min(block * BYTES, count - BYTES)
            simd.move_bytes(out + i, source + (count - BYTES - i if backwards else i), backwards, streams)
    elif count >= LANES:
        for block in range((count + LANES - 1) // LANES):
            i = min(block * LANES, count - LANES)
            value = simd.load(source + (count - LANES - i if backwards else i) * size, source_tag)
            value = _scaled(simd.reverse(value) if backwards else value, gain, bias)
            if streams:
                simd.stream(out + i * out_size, value, tag)
            else:
                simd.store(out + i * out_size, value, tag)
    else:
        for i in range(count):
            value = simd.load_one(source + (count - 1 - i if backwards else i) * size, source_tag)
            simd.store_one(out + i * out_size, _scaled(value, gain, bias), tag)
