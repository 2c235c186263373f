"""The one scan of a baseline JPEG: its geometry, its tables and its bits."""

from typing import NamedTuple

import numpy as np

from preprocessors.codecs.jpeg.header import DHT, DRI, EOI, RST0, SOF0, SOF1, SOF2, SOS, next_segment
from preprocessors.codecs.jpeg.huffman import TABLE_SIZE, add_codes, add_skips, read_table
from preprocessors.codecs.jpeg.words import CHUNK, copy_until_ff, get, put
from preprocessors.jit import helper

# Spare bytes after a stream. The longest block is 248 bytes, so a walk checks its position only once a block.
SLACK = 512


class Scan(NamedTuple):
    start: int  # the byte where the coded data begins; 0 if the file cannot be walked
    height: int
    width: int
    mcu_height: int
    mcu_width: int
    blocks: int  # in an MCU
    components: int  # 2 bits for each block of an MCU: its component
    selectors: int  # 8 bits for each component: DC table << 4 | AC table
    interval: int  # MCUs between restart markers; 0 if there are none


@helper
def read_scan(data: np.ndarray, tables: np.ndarray, window: int) -> Scan:
    """Check the header of a file that `parse_header` accepts, and build its tables with `window`-bit skips."""
    unusable = Scan(0, 0, 0, 0, 0, 0, 0, 0, 0)
    frame = interval = defined = marker = at = 0
    end = 2
    while marker != SOS:
        marker, at, end = next_segment(data, end)
        if marker == 0 or marker == SOF2:
            return unusable
        if (marker == SOF0 or marker == SOF1) and end - at >= 9 and end - at == 6 + 3 * get(data, at + 5):
            frame = at
        if marker == DRI and end - at == 2:
            interval = get(data, at) << 8 | get(data, at + 1)
        while marker == DHT and at < end:
            name = get(data, at)
            number = (name >> 2 & 4) | (name & 3)
            count = read_table(data, at + 1, end, tables, number * TABLE_SIZE)
            if name & ~0x13 or not count or (number < 4 and not add_codes(tables, number * TABLE_SIZE)):
                return unusable
            if number >= 4:
                add_skips(tables, number * TABLE_SIZE, window)
            at, defined = at + 17 + count, defined | 1 << number

    count = get(data, frame + 5) if frame else 0
    if (count != 1 and count != 3) or end - at != 4 + 2 * count:
        return unusable
    across = down = 1
    blocks = components = selectors = 0
    for component in range(count):
        sampling = get(data, frame + 7 + 3 * component) if count > 1 else 0x11
        selector, added = get(data, at + 2 + 2 * component), (sampling >> 4) * (sampling & 15)
        needed = 1 << (selector >> 4 & 3) | 16 << (selector & 3)
        in_order = get(data, at + 1 + 2 * component) == get(data, frame + 6 + 3 * component)
        if not in_order or selector & ~0x33 or needed & ~defined or not added or blocks + added > 10:
            return unusable
        across, down = max(across, sampling >> 4), max(down, sampling & 15)
        components |= (component * 0x55555 & (1 << 2 * added) - 1) << 2 * blocks
        blocks, selectors = blocks + added, selectors | selector << 8 * component
    height, width = get(data, frame + 1) << 8 | get(data, frame + 2), get(data, frame + 3) << 8 | get(data, frame + 4)
    return Scan(end, height, width, 8 * down, 8 * across, blocks, components, selectors, interval)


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
