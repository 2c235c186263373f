"""Checks for the JPEGs that go to libjpeg, which paints grey where their data runs out."""

import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from preprocessors.codecs.jpeg.header import DHT, EOI, RST0, SOF0, SOF2, SOS
from preprocessors.codecs.pillow import CUT_OFF
from preprocessors.errors import BadImage

MAX_SCANS = 500  # encoders write about 10, and each costs a pass over the whole picture however short it is

_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])(..)?", re.DOTALL)  # a marker, and its length
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_FILL = re.compile(rb"\xff\xff+")  # any marker may be preceded by more 0xFF
_ARITHMETIC = 0xC9  # frames from this marker on have no Huffman codes, and their data may end early by design
_NOT_FRAMES = DHT, 0xC8, 0xCC
_APP1 = 0xE1
_ALL = (1 << 64) - 1
_NOISE = hashlib.sha256().digest()  # 32 bytes, none of them 0xFF


class _Segment(NamedTuple):
    marker: int
    body: int  # where it starts, after the length
    end: int


def check_scans(data: memoryview) -> None:
    """Refuse a file with too many scans, or whose scans leave out a component or any bit of its coefficients."""
    scans, progressive = 0, False
    missing: dict[int, int] = {}  # for each component, a bit for each coefficient
    for marker, body, end in _segments(data):
        if _is_frame(marker):
            missing, progressive = dict.fromkeys(data[body + 6 : end : 3], _ALL), marker & 3 == SOF2 & 3
        elif marker == SOS and body < end - 3 <= len(data) - 3:
            first, last, dropped_bits = data[end - 3], data[end - 2], data[end - 1] & 15
            finished = _ALL if not progressive else 0 if dropped_bits else (2 << last) - (1 << first)
            for component in missing.keys() & data[body + 1 : end - 3 : 2]:
                missing[component] &= ~finished
            scans += 1
        if scans > MAX_SCANS:
            raise BadImage(f"This JPEG has over {MAX_SCANS} scans, which no encoder writes. Convert it, or remove it.")
    if any(missing.values()):
        raise BadImage(CUT_OFF)


def with_noise(data: memoryview) -> bytes | None:
    """The file with noise after each stretch of coded data. Only if a stretch is cut short does that change a pixel.

    None if whole stretches are missing between its restart markers.
    """
    parts, done, scan = [], 0, 0
    for marker, body, end in _segments(data):
        if _is_frame(marker) and marker >= _ARITHMETIC:
            break
        if scan:
            coded = _FILL.sub(b"\xff", data[scan : body - 2])[:-2]
            restarts = _RESTART.findall(coded)
            if any(found[1] != RST0 + i % 8 for i, found in enumerate(restarts)):
                return None
            noisy = _RESTART.sub(lambda found: _NOISE + found[0], coded)
            parts += [bytes(data[done:scan]), noisy, _NOISE, bytes([0xFF, RST0 + len(restarts) % 8]), _NOISE]
            done = body - 4
        scan = end if marker == SOS else 0
    return b"".join([*parts, data[done:]])


def without_orientation(data: bytes) -> bytes:
    """The file without its EXIF and XMP blocks."""
    parts, done = [], 0
    for marker, body, end in _segments(memoryview(data)):
        if marker == SOS:
            break
        if marker == _APP1:
            parts.append(data[done : body - 4])
            done = end
    return b"".join([*parts, memoryview(data)[done:]])


def _is_frame(marker: int) -> bool:
    return SOF0 <= marker <= SOF0 + 15 and marker not in _NOT_FRAMES


def _segments(data: memoryview) -> Iterator[_Segment]:
    """Up to and including the end marker. Junk between segments is passed over, as libjpeg does."""
    end, marker = 2, 0
    while marker != EOI and (found := _SEGMENT.search(data, end)):
        marker, end = found[1][0], found.end(1) + int.from_bytes(found[2] or b"")
        yield _Segment(marker, found.start() + 4, end)
