"""The Python side of the kernels: it gives them their buffers, at the sizes that they rely on."""

import numpy as np

from preprocessors.codecs.jpeg.header import parse_header
from preprocessors.codecs.jpeg.huffman import TABLE_SIZE
from preprocessors.codecs.jpeg.index import write_index
from preprocessors.codecs.jpeg.scan import SLACK
from preprocessors.codecs.jpeg.splice import PADDING, splice
from preprocessors.codecs.jpeg.walk import MAX_FILE_BYTES
from preprocessors.codecs.options import Box, Bytes
from preprocessors.codecs.scratch import Scratch

# In a smaller picture, a decoder's fixed costs leave too little for cutting to save.
MIN_PIXELS = 64 * 64

_NO_INDEX = np.frombuffer(b"", np.uint8)
_tables, _stream, _bits, _out = Scratch(np.uint16), Scratch(), Scratch(), Scratch()


def as_array(data: Bytes) -> np.ndarray:
    """A view that is always read-only, so that each kernel is compiled for one type."""
    return np.frombuffer(data if type(data) is bytes else memoryview(data).toreadonly(), np.uint8)  # type: ignore[arg-type]


def build_index(data: Bytes, *, share: float = 0.045) -> bytes | None:
    """The seek index of a baseline JPEG, or None for any other file, a damaged one or a tiny one.

    Args:
        share: The index is at most this fraction of the file's size.
    """
    if not 0 < share <= 1:
        raise ValueError(f"share must be above 0 and at most 1, not {share!r}.")
    file = as_array(data)
    height, width, _, _ = parse_header(file)
    if height * width < MIN_PIXELS or len(file) >= MAX_FILE_BYTES:
        return None
    index = np.empty(int(share * len(file)), np.uint8)
    length = write_index(file, _tables.take(8 * TABLE_SIZE), _stream.take(len(file) + SLACK), index)
    return index[:length].tobytes() if length else None


def cut(file: np.ndarray, index: Bytes | None, box: Box, shrink: int) -> tuple[np.ndarray, Box] | None:
    """A smaller JPEG that holds `box`, and its place in the picture; None if decoding all is the better way.

    `parse_header` accepts `file`. The result is valid until this thread's next call.
    """
    if len(file) >= MAX_FILE_BYTES:
        return None
    size = len(file) + SLACK
    out = _out.take(2 * size + PADDING)
    entries = _NO_INDEX if index is None else as_array(index)
    length, *place = splice(
        file, entries, *box, shrink, _tables.take(8 * TABLE_SIZE), _stream.take(size), _bits.take(size), out
    )
    return (out[:length], place) if length else None  # type: ignore[return-value]
