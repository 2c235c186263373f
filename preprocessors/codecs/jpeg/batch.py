"""Decode the boxes of several files in one compiled call, so that Python holds the GIL once for all of them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from preprocessors.codecs.jpeg.colour import RUN, paint
from preprocessors.codecs.jpeg.files import is_served, planes_space, work_space
from preprocessors.codecs.jpeg.header import parse_header
from preprocessors.codecs.jpeg.index import BlankIndex
from preprocessors.codecs.jpeg.planes import planes_bytes, read_planes
from preprocessors.codecs.memory import Scratch
from preprocessors.codecs.options import Bytes, Decoding
from preprocessors.jit import bytes_at, helper, kernel

_CALL_BYTES = 1 << 21  # of pixels at a time: about eight crops of a photo
_FILE, _INDEX, _BOX, _IS_BLANK = 0, 2, 4, 8  # columns of a request. The first two are an address and a length.
_pixels = Scratch()
_is_served = helper(is_served)


class JpegBatch:
    """The part of a `BatchDecoder` for JPEGs."""

    def __init__(
        self,
        files: Sequence[Bytes],
        indexes: Sequence[Bytes | None],
        boxes: np.ndarray,
        options: Decoding,
        most_bytes: int,
    ) -> None:
        self._buffers = [
            pa.py_buffer(b"" if data is None else data) for pair in zip(files, indexes, strict=True) for data in pair
        ]
        spans = np.array([(buffer.address, buffer.size) for buffer in self._buffers], np.int64).reshape(-1, 4)
        self._requests = np.column_stack([spans, boxes, [type(index) is BlankIndex for index in indexes]])
        self._settings = options.channels, options.exif, options.max_pixels
        lengths, heights, widths = self._requests[:, _FILE + 1], boxes[:, 2], boxes[:, 3]
        needs = np.array([lengths, planes_bytes(heights, widths), (heights * widths + RUN) * options.channels])
        largest = needs.max(axis=1).tolist()
        if sum(largest) > most_bytes:
            needs *= needs.sum(axis=0) <= most_bytes
            lengths[:], largest = needs[0], needs.max(axis=1).tolist()  # the kernel declines an empty file
        self._longest_file, self._planes, self._room = largest[0], largest[1], max(largest[2], _CALL_BYTES)

    def decode(self, start: int, stop: int, addresses: np.ndarray, out: np.ndarray | None) -> int:
        out = _pixels.take(self._room)[: self._room] if out is None else out
        space = *work_space(self._longest_file), planes_space(self._planes), out
        return _decode(self._requests, start, stop, *self._settings, *space, addresses)


@kernel
def _decode(
    requests: np.ndarray,
    start: int,
    stop: int,
    channels: int,
    exif: bool,
    max_pixels: int,
    tables: np.ndarray,
    pairs: np.ndarray,
    stream: np.ndarray,
    planes: np.ndarray,
    out: np.ndarray,
    addresses: np.ndarray,
) -> int:
    used = 0
    for row in range(start, stop):
        request = requests[row]
        file, index = bytes_at(request[_FILE], request[_FILE + 1]), bytes_at(request[_INDEX], request[_INDEX + 1])
        y, x, height, width = request[_BOX], request[_BOX + 1], request[_BOX + 2], request[_BOX + 3]
        full_height, full_width, orientation, components = parse_header(file)
        plain = components in (1, 3) and (orientation == 1 or not exif) and full_height * full_width <= max_pixels
        inside = 0 <= y < y + height <= full_height and 0 <= x < x + width <= full_width
        fits = used + (height * width + RUN) * channels <= len(out)
        if not (plain and inside and fits and _is_served(len(file), full_width)):
            return row
        top, left, plane, stride, rows, columns, across, down = read_planes(
            file, index, request[_IS_BLANK] != 0, y, x, height, width, tables, pairs, stream, planes
        )
        if not plane:
            return row
        paint(
            planes, plane, stride, rows, columns, across, down, y - top, x - left, height, width, channels, out[used:]
        )
        addresses[row] = np.int64(out.ctypes.data) + used
        used += height * width * channels
    return stop
