"""The segments that open a JPEG file, and the size and orientation that they hold."""

import numpy as np

from preprocessors.jit import helper, kernel

SOF0, SOF1, SOF2, DHT, RST0, SOI, EOI, SOS, DQT, DRI = 0xC0, 0xC1, 0xC2, 0xC4, 0xD0, 0xD8, 0xD9, 0xDA, 0xDB, 0xDD
APP0, APP1, APP14, COM = 0xE0, 0xE1, 0xEE, 0xFE

_EXIF = np.frombuffer(b"Exif\0\0", np.uint8)
_XMP = np.frombuffer(b"http://ns.adobe.com/xap/1.0/\0", np.uint8)
_XMP_ORIENTATION = np.frombuffer(b"tiff:Orientation", np.uint8)
_ABSENT = -1


@kernel
def parse_header(data: np.ndarray) -> tuple[int, int, int, int]:
    """Height, width, orientation and components. All are 0 unless this is a well-formed 8-bit Huffman JPEG."""
    height = width = components = 0
    exif = xmp = _ABSENT
    end = 2 if len(data) > 2 and data[0] == 0xFF and data[1] == SOI else len(data)
    while True:
        marker, at, end = next_segment(data, end)
        if marker == SOS and height and width:
            orientation = xmp if exif == _ABSENT else exif
            return height, width, orientation if 1 <= orientation <= 8 else 1, components
        if SOF0 <= marker <= SOF2 and not components and end - at >= 9 and data[at] == 8 and data[at + 5]:
            height, width = np.int64(data[at + 1] << 8 | data[at + 2]), np.int64(data[at + 3] << 8 | data[at + 4])
            components = np.int64(data[at + 5])
        elif marker == APP1:
            if exif == _ABSENT and _holds(data, at, end, _EXIF):
                exif = _exif_orientation(data, at + len(_EXIF), end)
            elif exif == _ABSENT and _holds(data, at, end, _XMP):
                xmp = _xmp_orientation(data, at, end)
        elif not (APP0 <= marker <= COM or marker == DHT or marker == DQT or marker == DRI):
            return 0, 0, 0, 0


@helper
def next_segment(data: np.ndarray, at: int) -> tuple[int, int, int]:
    """The marker at `at`, and the start and end of its body. The marker is 0 if no whole segment is there."""
    while at + 4 <= len(data) and data[at] == 0xFF:
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if data[at + 1] != 0xFF and at + 4 <= end <= len(data):
            return np.int64(data[at + 1]), at + 4, end  # type: ignore[return-value]
        at = at + 1 if data[at + 1] == 0xFF else len(data)  # markers may be padded with 0xFF
    return 0, 0, 0


@helper
def _holds(data: np.ndarray, at: int, end: int, text: np.ndarray) -> bool:
    same = 0
    while same < len(text) and at + same < end and data[at + same] == text[same]:
        same += 1
    return same == len(text)


@helper
def _number(data: np.ndarray, at: int, size: int, end: int, little: bool) -> int:
    value = 0
    for i in range(size if at + size <= end else 0):
        value = value << 8 | data[at + size - 1 - i if little else at + i]
    return value


@helper
def _exif_orientation(data: np.ndarray, tiff: int, end: int) -> int:
    if tiff + 8 > end or data[tiff] != data[tiff + 1] or (data[tiff] != 0x49 and data[tiff] != 0x4D):
        return _ABSENT
    little = data[tiff] == 0x49
    two, four = np.int64(2), np.int64(4)  # a literal would compile `_number` once for each value
    directory = tiff + _number(data, tiff + 4, four, end, little)
    for entry in range(directory + 2, directory + 2 + 12 * _number(data, directory, two, end, little), 12):
        if entry + 12 <= end and _number(data, entry, two, end, little) == 0x0112:
            is_long = _number(data, entry + 2, two, end, little) == 4
            return _number(data, entry + 8, four if is_long else two, end, little)
    return _ABSENT


@helper
def _xmp_orientation(data: np.ndarray, start: int, end: int) -> int:
    """The digit in `tiff:Orientation="6"` or `<tiff:Orientation>6`, which Pillow uses where EXIF has no tag."""
    for at in range(start, end - len(_XMP_ORIENTATION) - 2):
        if data[at + 4] == 0x3A and _holds(data, at, end, _XMP_ORIENTATION):
            after = at + len(_XMP_ORIENTATION)
            return data[after + (2 if data[after] == 0x3D else 1)] - 0x30
    return _ABSENT
