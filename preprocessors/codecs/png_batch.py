"""Decode a run of small PNGs, with only the inflating of each left to Python."""

from collections.abc import Sequence

import numpy as np

from preprocessors import simd
from preprocessors.codecs import png
from preprocessors.codecs.memory import Scratch
from preprocessors.codecs.options import Bytes, Decoding
from preprocessors.codecs.png_filters import PAETH, unfilter
from preprocessors.jit import kernel

_SMALL_BYTES = 1 << 15  # of a file and of its pixels. With more, stopping below the box saves more than this does.
_MOST_FILES = 64
_pixels = Scratch()


def decode(
    files: Sequence[Bytes], boxes: np.ndarray, options: Decoding, start: int, stop: int, addresses: np.ndarray
) -> int:
    """As `BatchDecoder.decode`."""
    shapes, lines = [], []
    for file in files[start : min(stop, start + _MOST_FILES)]:
        if (found := inflated(file, options)) is None:
            break
        shapes.append(found[0])
        lines.append(found[1])
    if not lines:
        return start
    joined, out = np.frombuffer(b"".join(lines), np.uint8), _pixels.take(_MOST_FILES * _SMALL_BYTES)
    return _unfilter_boxes(joined, np.array(shapes, np.int64), boxes, options.channels, start, out, addresses)


def inflated(file: Bytes, options: Decoding) -> tuple[tuple[int, int], bytes] | None:
    """Its size and filtered lines, if it is a file for `decode`."""
    most_pixels = min(_SMALL_BYTES // options.channels, options.max_pixels)
    if len(file) > _SMALL_BYTES:
        return None
    return png.all_lines(memoryview(file), options.channels, most_pixels)  # type: ignore[arg-type]


@kernel
def _unfilter_boxes(
    joined: np.ndarray,
    sizes: np.ndarray,
    boxes: np.ndarray,
    channels: int,
    start: int,
    out: np.ndarray,
    addresses: np.ndarray,
) -> int:
    at, address = 0, np.int64(out.ctypes.data)
    for row in range(start, start + len(sizes)):
        full_height, full_width = sizes[row - start, 0], sizes[row - start, 1]
        y, x, height, width = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
        pitch = 1 + full_width * channels
        lines = joined[at : at + full_height * pitch].reshape(full_height, pitch)
        is_usable = 0 <= y < y + height <= full_height and 0 <= x < x + width <= full_width
        for line in range(full_height):
            is_usable &= lines[line, 0] <= PAETH
        if not is_usable:
            return row
        corner = np.empty((y + height, x + width, channels), np.uint8)
        unfilter(lines, corner)
        addresses[row], at = address, at + lines.size
        for line in range(y, y + height):
            simd.copy_bytes(address, np.int64(corner[line, x].ctypes.data), width * channels)
            address += width * channels
    return start + len(sizes)
