"""The Python side of the kernels: it gives them their buffers, at the sizes that they rely on."""

from collections.abc import Callable

import numpy as np

from preprocessors.codecs.jpeg.colour import RUN, paint
from preprocessors.codecs.jpeg.header import parse_header
from preprocessors.codecs.jpeg.index import WORD, BlankIndex
from preprocessors.codecs.jpeg.planes import planes_bytes, read_planes
from preprocessors.codecs.jpeg.scan import ALL_PAIRS_SIZE, SLACK, TABLES_SIZE
from preprocessors.codecs.jpeg.shrink import reduce
from preprocessors.codecs.jpeg.walk import MAX_FILE_BYTES
from preprocessors.codecs.memory import Scratch, reserve
from preprocessors.codecs.options import Box, Bytes

_SHARE = 0.045
_LEAST_TO_INDEX = 64 * 64  # pixels
_NO_INDEX = np.frombuffer(b"", np.uint8)
_tables, _pairs, _stream, _planes = Scratch(np.uint16), Scratch(np.int64), Scratch(), Scratch()


def as_array(data: Bytes) -> np.ndarray:
    """A view that is always read-only, so that each kernel is compiled for one type."""
    return np.frombuffer(data if type(data) is bytes else memoryview(data).toreadonly(), np.uint8)  # type: ignore[arg-type]


def build_index(data: Bytes, *, share: float = _SHARE) -> bytes | None:
    """The seek index of a baseline JPEG, or None for any other file, a damaged one or a tiny one.

    Args:
        share: The index is at most this fraction of the file's size.
    """
    if not 0 < share <= 1:
        raise ValueError(f"share must be above 0 and at most 1, not {share!r}.")
    if (blank := blank_index(data, share)) is None:
        return None
    file, planes = as_array(data), planes_space(planes_bytes(1, 1))
    read_planes(file, as_array(blank), True, 0, 0, 1, 1, *work_space(len(file)), planes)
    return blank.written()


def blank_index(data: Bytes, share: float = _SHARE) -> BlankIndex | None:
    """None for a file that will have no index, as far as its header shows."""
    file = as_array(data)
    (height, width, _, _), room = parse_header(file), int(share * len(file))
    has_use = is_served(len(file), width) and height * width >= _LEAST_TO_INDEX and room >= 2 * WORD
    return BlankIndex(room) if has_use else None


def decode_box(
    file: np.ndarray,
    size: tuple[int, int],
    index: Bytes | None,
    box: Box,
    shrink: int,
    channels: int,
    allocate: Callable[[int], np.ndarray],
) -> np.ndarray | None:
    """The HWC pixels of `box`, which lies inside the picture reduced by `shrink`. None if libjpeg must do the job.

    `size` is the height and width that `parse_header` gave. `allocate(n)` gives at least n bytes for the result.
    """
    if not is_served(len(file), size[1]):
        return None
    y, x, height, width = box
    room = planes_bytes(height * shrink, width * shrink)
    reserve(len(file) + room + height * width * channels)
    planes = planes_space(room)
    entries = _NO_INDEX if index is None else as_array(index), type(index) is BlankIndex
    top, left, plane, stride, rows, columns, across, down = read_planes(
        file, *entries, y * shrink, x * shrink, height * shrink, width * shrink, *work_space(len(file)), planes
    )
    if not plane:
        return None
    if shrink > 1:
        top, left, rows, columns = top // shrink, left // shrink, -(-rows // shrink), -(-columns // shrink)
        reduce(planes, 0, stride, top, rows, columns, shrink, shrink)
        if across:
            for start in (plane, 2 * plane):
                reduce(planes, start, stride, top, rows, columns, shrink // across, shrink // down)
            across = down = 1
    count = height * width * channels
    out = allocate(count + RUN * channels)
    paint(planes, plane, stride, rows, columns, across, down, y - top, x - left, height, width, channels, out)
    return out[:count].reshape(height, width, channels)


def is_served(length: int, width: int) -> bool:
    return width > 4 and length < MAX_FILE_BYTES  # libjpeg upsamples a sliver in another way


def work_space(length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return _tables.take(TABLES_SIZE), _pairs.take(ALL_PAIRS_SIZE), _stream.take(length + SLACK)


def planes_space(size: int) -> np.ndarray:
    return _planes.take(size)
