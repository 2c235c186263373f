"""The one scan of a baseline JPEG: its geometry, its tables and its bits."""

from typing import NamedTuple

import numpy as np

from preprocessors.codecs.jpeg.bits import CHUNK, copy_until_ff
from preprocessors.codecs.jpeg.header import APP14, DHT, DQT, DRI, EOI, RST0, SOF0, SOF1, SOF2, SOS, next_segment
from preprocessors.codecs.jpeg.huffman import DEFINITION_SIZE, PAIRS_SIZE, TABLE_SIZE, is_new, read_table, write_pairs
from preprocessors.jit import helper
from preprocessors.simd import get, put

# Spare bytes after a stream. The longest block is 248 bytes, so a walk checks its position only once a block.
SLACK = 512

# After the Huffman tables come four quantisers, and the coefficients of one block.
QUANTISERS = 8 * TABLE_SIZE
BLOCK = QUANTISERS + 4 * 64
TABLES_SIZE = BLOCK + 64

# After the pairs of four AC tables, and work space for one, come the tables that they were made from.
_MADE_FROM = 5 * PAIRS_SIZE
ALL_PAIRS_SIZE = _MADE_FROM + 4 * DEFINITION_SIZE

# From a coefficient's place in the stream to its place in the block. As in libjpeg, those that overshoot land on
# the last. So does the 0 that an end of block decodes to.
_zigzag = sorted(range(64), key=lambda i: (i // 8 + i % 8, i if (i // 8 + i % 8) % 2 else -i))
PLACES = np.array(_zigzag + [63] * 192, np.uint8)


class Scan(NamedTuple):
    start: int  # the byte where the coded data begins; 0 if this decoder does not serve the file
    height: int
    width: int
    across: int  # an MCU holds `across` × `down` blocks of luma
    down: int
    chroma: int  # and this many of chroma: 0 or 2
    selectors: int  # 16 bits for each component: quantiser << 8 | DC table << 4 | AC table
    interval: int  # MCUs between restart markers; 0 if there are none


@helper
def read_scan(data: np.ndarray, tables: np.ndarray, pairs: np.ndarray) -> Scan:
    """Check the header of a file that `parse_header` accepts, and build its tables."""
    unusable = Scan(0, 0, 0, 0, 0, 0, 0, 0)
    frame = interval = defined = marker = at = 0
    end, is_ycbcr = 2, True
    while marker != SOS:
        marker, at, end = next_segment(data, end)
        if marker == 0 or marker == SOF2 or (marker == DRI and end - at != 2):
            return unusable
        if SOF0 <= marker <= SOF1 and end - at >= 9 and end - at == 6 + 3 * get(data, at + 5):
            frame = at
        elif marker == DRI:
            interval = get(data, at) << 8 | get(data, at + 1)
        elif marker == APP14 and end - at >= 12:
            is_ycbcr &= get(data, at + 11) == 1  # Adobe's colour transform
        while marker == DQT and at < end:
            number = get(data, at)
            if number > 3 or at + 65 > end:
                return unusable
            for i in range(64):
                put(tables, QUANTISERS + 64 * number + get(PLACES, i), get(data, at + 1 + i))
            at, defined = at + 65, defined | 256 << number
        while marker == DHT and at < end:
            name = get(data, at)
            number = (name >> 2 & 4) | (name & 3)
            count = read_table(data, at + 1, end, tables, number * TABLE_SIZE, 255 if number >= 4 else 15)
            if name & ~0x13 or not count:
                return unusable
            at, defined = at + 17 + count, defined | 1 << number

    count = get(data, frame + 5) if frame else 0
    if (count != 1 and count != 3) or end - at != 4 + 2 * count:
        return unusable
    selectors = samplings = needed = 0
    for component in range(count):
        name, sampling = get(data, frame + 6 + 3 * component), get(data, frame + 7 + 3 * component)
        selector = get(data, frame + 8 + 3 * component) << 8 | get(data, at + 2 + 2 * component)
        if name != get(data, at + 1 + 2 * component) or selector & ~0x333:
            return unusable
        needed |= 1 << (selector >> 4 & 3) | 16 << (selector & 3) | 256 << (selector >> 8)
        selectors, samplings = selectors | selector << 16 * component, samplings << 8 | sampling
    is_ycbcr &= get(data, frame + 6) != 0x52  # components named R, G and B
    is_common = samplings in (0x111111, 0x211111, 0x221111)
    if needed & ~defined or (count == 3 and not (is_ycbcr and is_common)):
        return unusable
    for number in range(4):
        table = (4 + number) * TABLE_SIZE
        if needed & 16 << number and is_new(tables, table, pairs, _MADE_FROM + number * DEFINITION_SIZE):
            write_pairs(tables, table, pairs, number * PAIRS_SIZE, np.int64(4 * PAIRS_SIZE))
    height, width = get(data, frame + 1) << 8 | get(data, frame + 2), get(data, frame + 3) << 8 | get(data, frame + 4)
    across, down = max(samplings >> 20, 1), max(samplings >> 16 & 15, 1)
    return Scan(end, height, width, across, down, count - 1, selectors, interval)


@helper
def unstuff(data: np.ndarray, scan: Scan, stream: np.ndarray, wanted: int) -> int:
    """Copy the coded data to `stream` without the zero that follows each 0xFF, until it has `wanted` bytes or ends.

    Restart markers stay. Returns the length, or 0 if the data is cut off or holds a marker that is out of place.
    `stream` is at least `SLACK` longer than `data`.
    """
    at, length, restarts = scan.start, 0, 0
    while length < wanted:
        if at + CHUNK + 2 <= len(data):
            plain = copy_until_ff(data, at, stream, length)
            if plain == CHUNK:  # a branch of its own, so that the next load need not wait for the count
                at, length = at + CHUNK, length + CHUNK
                continue
            at, length = at + plain, length + plain
        elif at + 2 > len(data):
            return 0
        put(stream, length, get(data, at))
        if get(data, at) != 0xFF:
            at, length = at + 1, length + 1
        elif get(data, at + 1) == 0:
            at, length = at + 2, length + 1
        elif scan.interval and get(data, at + 1) == RST0 + restarts % 8:
            put(stream, length + 1, get(data, at + 1))
            at, length, restarts = at + 2, length + 2, restarts + 1
        else:
            return length if get(data, at + 1) == EOI else 0
    return length
