"""PNG's chunks, and a quicker decoder than Pillow's for plain 8-bit files: ISA-L inflates, and a kernel unfilters."""

import struct
import zlib
from collections.abc import Iterator

import numpy as np
from isal import isal_zlib

from preprocessors.codecs.png_filters import PAETH, unfilter

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_COLOUR_TYPES = 0, 4, 2, 6  # for 1 to 4 channels
_CHUNK_BYTES = 1 << 24
_INERT = set(b"IDAT pHYs iCCP gAMA sRGB cHRM tIME sBIT bKGD".split())  # chunks that turn and change no pixel
_Parts = list[tuple[bytes, memoryview]]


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
    shape = _shape_without_metadata(png, list(chunks(png)))
    return shape[:2] if shape else None


def all_lines(png: memoryview, channels: int, most_pixels: int) -> tuple[tuple[int, int], bytes] | None:
    """The size and filtered lines of a file that `plain_size` takes, if it has these channels."""
    parts = list(chunks(png))
    shape = _shape_without_metadata(png, parts)
    if not shape or shape[2] != channels or shape[0] * shape[1] > most_pixels:
        return None
    lines = _inflated(parts, shape[0] * (1 + shape[1] * channels), is_all=True)
    return None if lines is None else (shape[:2], lines)


def _shape_without_metadata(png: memoryview, parts: _Parts) -> tuple[int, int, int] | None:
    if png[:8] != SIGNATURE or zlib.crc32(png[12:29]) != int.from_bytes(png[29:33]):
        return None
    kinds = [kind for kind, _ in parts]
    return _plain_shape(png, kinds) if b"IDAT" in kinds and _INERT.issuperset(kinds[1:-1]) else None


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
    channels, pitch = shape[2], 1 + width * shape[2]
    # Right checksums show that the lines below are as they were written, in a hundredth of the time to inflate them.
    stops_early = bottom < height and b"IDAT" in kinds and _is_as_written(png, parts)
    inflated = _inflated(parts, (bottom if stops_early else height) * pitch, is_all=not stops_early)
    if inflated is None or (lines := np.frombuffer(inflated, np.uint8))[::pitch].max() > PAETH:
        return None
    out = np.empty((bottom, right, channels), np.uint8)
    unfilter(lines.reshape(-1, pitch), out)
    return out


def _inflated(parts: _Parts, length: int, is_all: bool) -> bytes | None:
    """The first `length` bytes of the lines. None if there are fewer or, with `is_all`, more."""
    inflater = isal_zlib.decompressobj()
    try:
        lines = inflater.decompress(b"".join([body for kind, body in parts if kind == b"IDAT"]), length + is_all)
    except isal_zlib.error:  # type: ignore[misc]
        return None
    return lines if len(lines) == length and (inflater.eof or not is_all) else None


def _is_as_written(png: memoryview, parts: _Parts) -> bool:
    *earlier, last = (len(body) for kind, body in parts if kind == b"IDAT")
    if last in earlier[-1:] or not last % 1024:  # a full chunk, as if the rest had been cut off and the end put back
        return False
    end = len(SIGNATURE)
    for _, body in parts:
        start, end = end + 4, end + 12 + len(body)
        if isal_zlib.crc32(png[start : end - 4]) != int.from_bytes(png[end - 4 : end]):
            return False
    return True
