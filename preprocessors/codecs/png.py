"""PNG's chunks, and a quicker decoder than Pillow's for plain 8-bit files: zlib inflates, and a kernel unfilters."""

import struct
import zlib
from collections.abc import Iterator

import numpy as np

from preprocessors.jit import kernel

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_COLOUR_TYPES = 0, 4, 2, 6  # for 1 to 4 channels
_CHUNK_BYTES = 1 << 24
_INERT = set(b"IDAT pHYs iCCP gAMA sRGB cHRM tIME sBIT bKGD".split())  # chunks that turn and change no pixel
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)


def chunks(png: bytes | memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """The kind and body of each chunk, up to the end of the picture or the first damage."""
    data, at, kind = memoryview(png), len(SIGNATURE), b""
    while at + 12 <= len(data) and kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, at)
        if not kind.isalpha() or at + 12 + length > len(data):
            return
        yield kind, data[at + 8 : at + 8 + length]
        at += 12 + length


def plain_size(png: memoryview) -> tuple[int, int] | None:
    """The height and width of a whole 8-bit file with no metadata. Pillow takes longer than a small file's pixels."""
    if png[:8] != SIGNATURE or zlib.crc32(png[12:29]) != int.from_bytes(png[29:33]):
        return None
    kinds = [kind for kind, _ in chunks(png)]
    shape = _plain_shape(png, kinds)
    return shape[:2] if shape and b"IDAT" in kinds and _INERT.issuperset(kinds[1:-1]) else None


def _plain_shape(png: memoryview, kinds: list[bytes]) -> tuple[int, int, int] | None:
    """The height, width and channels of a file with these chunks, if it is whole, 8-bit and not interlaced."""
    if png[8:16] != b"\0\0\0\rIHDR" or kinds[-1:] != [b"IEND"]:
        return None
    width, height, bits, colour, methods = struct.unpack_from(">IIBB3s", png, 16)
    if not width * height or bits != 8 or colour not in _COLOUR_TYPES or any(methods):
        return None
    return height, width, 1 + _COLOUR_TYPES.index(colour)


def assemble(lines: np.ndarray, width: int, bits: int, channels: int) -> bytes:
    """A file of filtered lines, each of which starts with its filter's number."""
    packed, colour = zlib.compress(lines.tobytes(), 1), _COLOUR_TYPES[channels - 1]
    parts = [
        b"IHDR" + struct.pack(">IIBB3x", width, len(lines), bits, colour),
        *(b"IDAT" + packed[at : at + _CHUNK_BYTES] for at in range(0, len(packed), _CHUNK_BYTES)),
        b"IEND",
    ]
    return SIGNATURE + b"".join((len(part) - 4).to_bytes(4) + part + zlib.crc32(part).to_bytes(4) for part in parts)


def decode_corner(png: memoryview, height: int, width: int, bottom: int, right: int) -> np.ndarray | None:
    """HWC pixels from the origin to `bottom` and `right`, in the file's channels. None if Pillow must do the job.

    `height` and `width` are those that Pillow read, and were checked against the limit.
    """
    parts = list(chunks(png))
    kinds = [kind for kind, _ in parts]
    shape = _plain_shape(png, kinds)
    if not shape or shape[:2] != (height, width) or b"tRNS" in kinds or b"acTL" in kinds:
        return None
    channels, inflater = shape[2], zlib.decompressobj()
    length = height * (1 + width * channels)
    packed = b"".join(body for kind, body in parts if kind == b"IDAT")
    try:
        lines = np.frombuffer(inflater.decompress(packed, length + 1), np.uint8)
    except zlib.error:
        return None
    if not inflater.eof or len(lines) != length or lines[:: length // height].max() > _PAETH:
        return None
    out = np.zeros((1 + bottom, right * channels), np.uint8)  # the filters take the line above the first for black
    _unfilter(lines.reshape(height, -1)[:bottom], channels, out)
    return out[1:].reshape(bottom, right, channels)


@kernel
def _unfilter(lines: np.ndarray, channels: int, out: np.ndarray) -> None:
    """Each of `lines` is a filter's number and at least a row of `out`, whose first row is the one above them."""
    step, length = np.uint64(channels), np.uint64(out.shape[1])  # unsigned indexes need no wrapping
    for y in range(len(lines)):
        method, line, above, row = lines[y, 0], lines[y, 1:], out[y], out[y + 1]
        shift = 8 if method <= _SUB else 1 if method == _AVERAGE else 0  # none, half or all of the value above
        for i in range(length if method in (_NONE, _UP) else step):
            row[i] = np.int64(line[i]) + (np.int64(above[i]) >> shift)
        if method == _SUB:
            for i in range(step, length):
                row[i] = line[i] + row[i - step]
        elif method == _AVERAGE:
            for i in range(step, length):
                row[i] = np.int64(line[i]) + (np.int64(row[i - step]) + np.int64(above[i]) >> 1)
        elif method == _PAETH:
            for i in range(step, length):
                left, up, corner = np.int64(row[i - step]), np.int64(above[i]), np.int64(above[i - step])
                from_left, from_up, from_corner = abs(up - corner), abs(left - corner), abs(left + up - 2 * corner)
                # The nearest, and the first of equals, has the least key. Branches here could not be predicted.
                keys = from_left << 10 | left, from_up << 10 | 256 | up, from_corner << 10 | 512 | corner
                row[i] = np.int64(line[i]) + min(keys[0], keys[1], keys[2])
