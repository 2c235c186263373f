"""Decode a stretch of MCUs, or just step over them.

All that is needed to resume at an MCU is a *state*, one int64: the bit position in the stream << 33, and each
component's last DC value plus 1024 in 11 bits, the first component lowest.
"""

import numpy as np

from preprocessors.codecs.jpeg.bits import top, word_at
from preprocessors.codecs.jpeg.header import RST0
from preprocessors.codecs.jpeg.huffman import PAIRS_SIZE, TABLE_SIZE, WINDOW, next_symbol, single
from preprocessors.codecs.jpeg.idct import clear_block, draw_block
from preprocessors.codecs.jpeg.scan import BLOCK, PLACES, QUANTISERS, Scan
from preprocessors.jit import helper
from preprocessors.simd import get, put

_DC_BITS = 11
_DC_MASK = (1 << _DC_BITS) - 1
POSITION_SHIFT = 3 * _DC_BITS
START = 1024 | 1024 << _DC_BITS | 1024 << 2 * _DC_BITS  # at position 0, with DC values of 0
LOST = -1  # not a state: the stream is damaged
MAX_FILE_BYTES = 1 << (60 - POSITION_SHIFT)  # so that bit positions fit below the sign bit


@helper
def walk(
    stream: np.ndarray,
    length: int,
    scan: Scan,
    tables: np.ndarray,
    pairs: np.ndarray,
    state: int,
    mcu: int,
    stop: int,
    planes: np.ndarray | None,
    canvas: tuple[int, int, int, int],
) -> int:
    """Given the state before `mcu`, find the state before MCU `stop` and any restart marker there; or `LOST`.

    Given `planes`, it also draws. `canvas` is the first MCU to draw, the row of MCUs in the planes that starts with
    it, and the planes' size and stride.
    """
    position, values = state >> POSITION_SHIFT, state & (1 << POSITION_SHIFT) - 1
    if state < 0 or position > 8 * length:
        return LOST
    first, row, size, stride = canvas
    luma, slot, overflowed = scan.across * scan.down, 0, 0
    restart = max((mcu + scan.interval - 1) // scan.interval, 1) * scan.interval if scan.interval else -1
    word = word_at(stream, position)
    while mcu < stop:
        if mcu == restart:
            position, values, restart = (position + 7 & ~7) + 16, START, restart + scan.interval
            if top(word_at(stream, position - 16), 16) != 0xFF00 + RST0 + (mcu // scan.interval - 1) % 8:
                return LOST
            word = word_at(stream, position)
        component = max(slot - luma + 1, 0)
        selector = scan.selectors >> 16 * component

        found = next_symbol(word, tables, (selector >> 4 & 3) * TABLE_SIZE)
        word, bits = word_at(stream, position) << (found & 31), found >> 8
        change = (top(word, 16) >> (16 - bits)) - (0 if word < 0 else (1 << bits) - 1)
        dc = change + (values >> _DC_BITS * component & _DC_MASK)
        if not found or dc & ~_DC_MASK:
            return LOST
        values += change << _DC_BITS * component
        word, position = word << bits, position + (found & 31) + bits

        if planes is not None:
            clear_block(tables, BLOCK)
            put(tables, BLOCK, dc - 1024)
        ac, place = (selector & 3) * PAIRS_SIZE, 1
        while place < 64:
            pair = get(pairs, ac + top(word, WINDOW))
            if place + (pair >> 8 & 255) >= 63:  # a full block has no end mark, so the pair may reach into the next
                found = next_symbol(word, tables, (4 + (selector & 3)) * TABLE_SIZE)
                if not found:
                    return LOST
                pair = single(word, found)
            ahead = word_at(stream, position)  # from the old position, so that the load overlaps the look-up
            if planes is not None:
                put(tables, BLOCK + get(PLACES, place + (pair >> 8 & 255)), pair >> 32)
                put(tables, BLOCK + get(PLACES, place + (pair >> 16 & 255)), top(ahead, pair) + (pair >> 48))
            word, position, place = ahead << (pair & 63), position + (pair & 255), place + (pair >> 16 & 255) + 1
        if position > 8 * length:
            return LOST

        if planes is not None:
            y, x = row * scan.down + (slot >> 1), (mcu - first) * scan.across + (slot & 1)
            if component:
                y, x = row, mcu - first
            quantiser = QUANTISERS + 64 * (selector >> 8 & 3)
            overflowed |= draw_block(tables, BLOCK, quantiser, planes, component * size + 8 * (y * stride + x), stride)
        mcu, slot = (mcu, slot + 1) if slot + 1 < luma + scan.chroma else (mcu + 1, 0)
    return LOST if overflowed else position << POSITION_SHIFT | values
