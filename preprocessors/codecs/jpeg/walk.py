"""Step over the blocks of a scan, keeping just what is needed to resume decoding at any of them.

That is a *state*, one int64: the bit position in the stream << 33, and each component's last DC value plus 1024
in 11 bits, the first component lowest.
"""

import numpy as np

from preprocessors.codecs.jpeg.header import RST0
from preprocessors.codecs.jpeg.huffman import END_OF_BLOCK, SKIPS, TABLE_SIZE, next_symbol, step
from preprocessors.codecs.jpeg.scan import Scan
from preprocessors.codecs.jpeg.words import get, peek, top
from preprocessors.jit import helper

DC_BITS = 11
DC_MASK = (1 << DC_BITS) - 1
POSITION_SHIFT = 3 * DC_BITS
START = 1024 | 1024 << DC_BITS | 1024 << 2 * DC_BITS  # at position 0, with DC values of 0
LOST = -1  # not a state: the stream is damaged
MAX_FILE_BYTES = 1 << (60 - POSITION_SHIFT)  # so that bit positions fit below the sign bit


@helper
def walk(
    stream: np.ndarray, length: int, scan: Scan, tables: np.ndarray, window: int, state: int, block: int, stop: int
) -> int:
    """Given the state before `block`, find the state before block `stop`, or `LOST`.

    At a restart, that is the state before the marker; see `restart`.
    """
    position, values = state >> POSITION_SHIFT, state & (1 << POSITION_SHIFT) - 1
    if state < 0 or position > 8 * length:
        return LOST
    period, slot = scan.interval * scan.blocks, block % scan.blocks
    next_restart = max((block + period - 1) // period, 1) * period if period else -1
    word = peek(stream, position)
    while block < stop:
        if block == next_restart:
            position, values, next_restart = restart(position), START, next_restart + period
            if top(peek(stream, position - 16), 16) != 0xFF00 + RST0 + (block // period - 1) % 8:
                return LOST
            word = peek(stream, position)
        component = scan.components >> 2 * slot & 3
        selector = scan.selectors >> 8 * component
        dc, ac = (selector >> 4 & 3) * TABLE_SIZE, (4 + (selector & 3)) * TABLE_SIZE

        found = next_symbol(word, tables, dc)
        word = peek(stream, position) << (found & 31)
        change = dc_change(word, found >> 8)
        if not found or (change + (values >> DC_BITS * component & DC_MASK)) & ~DC_MASK:
            return LOST
        values += change << DC_BITS * component
        word, position = word << (found >> 8), position + (found & 31) + (found >> 8)

        skips, coefficient = ac + SKIPS + (1 << window), 1
        while coefficient < 64:
            skip = get(tables, skips + top(word, window))
            if coefficient + (skip >> 8) > 64:  # a full block has no end mark, so the skip may reach into the next
                found = next_symbol(word, tables, ac)
                if not found:
                    return LOST
                skip = step(found >> 8, found & 31)
            # Reloading at the old position lets the load overlap the look-up.
            word, position = peek(stream, position) << (skip & 63), position + (skip & 63)
            coefficient += (skip >> 8) + (skip & END_OF_BLOCK)
        if position > 8 * length:
            return LOST
        block, slot = block + 1, slot + 1 if slot + 1 < scan.blocks else 0
    return position << POSITION_SHIFT | values


@helper
def restart(position: int) -> int:
    """The position after the padding and the restart marker that come next. DC values start from 0 there."""
    return (position + 7 & ~7) + 16


@helper
def dc_change(word: int, size: int) -> int:
    """The signed number in the first `size` bits of `word`."""
    return (top(word, 16) >> (16 - size)) - (0 if word < 0 else (1 << size) - 1)
