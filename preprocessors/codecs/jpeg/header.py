"""The segments that open a JPEG file, and the size and orientation that they hold."""

import numpy as np

from preprocessors.jit import brief_kernel, helper
from preprocessors.simd import get

SOF0, SOF1, SOF2, DHT, RST0, SOI, EOI, SOS, DQT, DRI = 0xC0, 0xC1, 0xC2, 0xC4, 0xD0, 0xD8, 0xD9, 0xDA, 0xDB, 0xDD
APP0, APP1, APP14, COM = 0xE0, 0xE1, 0xEE, 0xFE

_EXIF = np.frombuffer(b"Exif\0\0", np.uint8)
_XMP = np.frombuffer(b"http://ns.adobe.com/xap/1.0/\0", np.uint8)
_XMP_ORIENTATION = np.frombuffer(b"tiff:Orientation", np.uint8)
_LITTLE_ENDIAN, _BIG_ENDIAN = np.frombuffer(b"II*\0", np.uint8), np.frombuffer(b"MM\0*", np.uint8)
_ABSENT, _UNSURE = -1, 0
_TYPE_BYTES = np.array([0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 0, 0, 8], np.uint8)  # of a value, by its TIFF type


@brief_kernel
def parse_header(data: np.ndarray) -> tuple[int, int, int, int]:
    """Height, width, orientation and components. All are 0 unless this is a well-formed 8-bit Huffman JPEG.

    The orientation alone is 0 where the metadata is unusual, and Pillow has to read it.
    """
    height = width = components = 0
    exif = xmp = _ABSENT
    has_exif = False
    end = 2 if len(data) > 2 and get(data, 0) == 0xFF and get(data, 1) == SOI else len(data)
    while True:
        marker, at, end = next_segment(data, end)
        if marker == SOS and height * width * components:
            return height, width, exif if exif != _ABSENT else xmp if xmp != _ABSENT else 1, components
        if SOF0 <= marker <= SOF2 and not components and end - at >= 9 and get(data, at) == 8:
            height, width = get(data, at + 1) << 8 | get(data, at + 2), get(data, at + 3) << 8 | get(data, at + 4)
            components = get(data, at + 5)
        elif marker == APP1 and exif == _ABSENT:
            if _holds(data, at, end, _EXIF):
                exif, has_exif = _UNSURE if has_exif else _exif_orientation(data, at + len(_EXIF), end), True
            elif _holds(data, at, end, _XMP):
                xmp = _xmp_orientation(data, at, end)
        elif not (APP0 <= marker <= COM or marker in (DHT, DQT, DRI)):
            return 0, 0, 0, 0


@helper
def next_segment(data: np.ndarray, at: int) -> tuple[int, int, int]:
    """The marker at `at`, and the start and end of its body. The marker is 0 if no whole segment is there."""
    while at + 4 <= len(data) and get(data, at) == 0xFF:
        if get(data, at + 1) != 0xFF:
            end = at + 2 + (get(data, at + 2) << 8 | get(data, at + 3))
            return (get(data, at + 1) if at + 4 <= end <= len(data) else 0), at + 4, end
        at += 1  # markers may be padded with 0xFF
    return 0, 0, 0


@helper
def _holds(data: np.ndarray, at: int, end: int, text: np.ndarray) -> bool:
    same = 0
    while same < len(text) and at + same < end and get(data, at + same) == get(text, same):
        same += 1
    return same == len(text)


@helper
def _exif_orientation(data: np.ndarray, tiff: int, end: int) -> int:
    """`_UNSURE` unless the first directory lies wholly in this segment, with at most one tag, of the standard type."""
    if _holds(data, tiff, end, _BIG_ENDIAN):
        low = 1  # where the lesser half of a number sits
    elif _holds(data, tiff, end, _LITTLE_ENDIAN):
        low = 0
    else:
        return _UNSURE

    def short(at: int) -> int:
        return get(data, at + low) | get(data, at + 1 - low) << 8

    def long(at: int) -> int:
        return short(at + 2 * low) | short(at + 2 - 2 * low) << 16

    first = tiff + long(tiff + 4) + 2 if tiff + 8 <= end else end + 1
    if first > end or first + 12 * short(first - 2) > end:
        return _UNSURE
    orientation = _ABSENT
    for entry in range(first, first + 12 * short(first - 2), 12):
        kind, count = short(entry + 2), long(entry + 4)
        size = count * get(_TYPE_BYTES, kind) if kind < len(_TYPE_BYTES) else 0
        if size > 4 and tiff + long(entry + 8) + size > end:
            return _UNSURE
        if short(entry) == 0x0112:
            if orientation != _ABSENT or kind != 3 or count != 1:
                return _UNSURE
            orientation = _valid(short(entry + 8))
    return orientation


@helper
def _xmp_orientation(data: np.ndarray, start: int, end: int) -> int:
    """The digit in `tiff:Orientation="6"` or `<tiff:Orientation>6`, which Pillow uses where EXIF has no tag."""
    for after in range(start + len(_XMP_ORIENTATION), end - 1):
        at = after - len(_XMP_ORIENTATION)
        if get(data, at + 4) == 0x3A and _holds(data, at, end, _XMP_ORIENTATION):
            quoted = after + 2 < end and get(data, after) == 0x3D and get(data, after + 1) == 0x22
            digit = get(data, after + (2 if quoted else 1)) - 0x30
            return _valid(digit) if (quoted or get(data, after) == 0x3E) and 0 <= digit <= 9 else _UNSURE
    return _ABSENT


@helper
def _valid(orientation: int) -> int:
    return orientation if 1 <= orientation <= 8 else 1
