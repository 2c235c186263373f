"""The segments that open a JPEG file, and the size and orientation that they hold."""

import numpy as np

from preprocessors.codecs.jpeg.words import get
from preprocessors.jit import brief_kernel, helper

SOF0, SOF1, SOF2, DHT, RST0, SOI, EOI, SOS, DQT, DRI = 0xC0, 0xC1, 0xC2, 0xC4, 0xD0, 0xD8, 0xD9, 0xDA, 0xDB, 0xDD
APP0, APP1, APP14, COM = 0xE0, 0xE1, 0xEE, 0xFE

_EXIF = np.frombuffer(b"Exif\0\0", np.uint8)
_XMP = np.frombuffer(b"http://ns.adobe.com/xap/1.0/\0", np.uint8)
_XMP_ORIENTATION = np.frombuffer(b"tiff:Orientation", np.uint8)
_ABSENT = -1


@brief_kernel
def parse_header(data: np.ndarray) -> tuple[int, int, int, int]:
    """Height, width, orientation and components. All are 0 unless this is a well-formed 8-bit Huffman JPEG."""
    height = width = components = 0
    exif = xmp = _ABSENT
    end = 2 if len(data) > 2 and get(data, 0) == 0xFF and get(data, 1) == SOI else len(data)
    while True:
        marker, at, end = next_segment(data, end)
        if marker == SOS and height * width * components:
            orientation = xmp if exif == _ABSENT else exif
            return height, width, orientation if 1 <= orientation <= 8 else 1, components
        if SOF0 <= marker <= SOF2 and not components and end - at >= 9 and get(data, at) == 8:
            height, width = get(data, at + 1) << 8 | get(data, at + 2), get(data, at + 3) << 8 | get(data, at + 4)
            components = get(data, at + 5)
        elif marker == APP1 and exif == _ABSENT:
            if _holds(data, at, end, _EXIF):
                exif = _exif_orientation(data, at + len(_EXIF), end)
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
    if tiff + 8 > end or (get(data, tiff) != 0x49 and get(data, tiff) != 0x4D):
        return _ABSENT
    low = 0 if get(data, tiff) == 0x49 else 1  # "II" or "MM": where the lesser half of a number sits

    def short(at: int) -> int:
        return get(data, at + low) | get(data, at + 1 - low) << 8

    directory = tiff + short(tiff + 4 + 2 * low)  # a segment is too small for the offset's other half to count
    entries = short(directory) if directory + 2 <= end else 0
    entry = directory + 2
    while entries and entry + 12 <= end:
        if short(entry) == 0x0112:
            return short(entry + 8 + (2 * low if short(entry + 2) == 4 else 0))  # type 4 is a 32-bit value
        entry, entries = entry + 12, entries - 1
    return _ABSENT


@helper
def _xmp_orientation(data: np.ndarray, start: int, end: int) -> int:
    """The digit in `tiff:Orientation="6"` or `<tiff:Orientation>6`, which Pillow uses where EXIF has no tag."""
    for after in range(start + len(_XMP_ORIENTATION), end - 2):
        at = after - len(_XMP_ORIENTATION)
        if get(data, at + 4) == 0x3A and _holds(data, at, end, _XMP_ORIENTATION):
            return get(data, after + (2 if get(data, after) == 0x3D else 1)) - 0x30
    return _ABSENT
