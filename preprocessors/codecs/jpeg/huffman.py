"""Huffman tables, laid out for stepping over coefficients without decoding them.

A file's eight tables (DC 0 to 3, then AC 0 to 3) share one uint16 array, and a table is named by its offset there.
"""

import numpy as np

from preprocessors.codecs.jpeg.words import get, put, top
from preprocessors.jit import helper

MAX_WINDOW = 12  # bits that one look-up can cover
_QUICK_BITS = 9

# The parts of a table.
SPEC = 0  # as in a DHT segment: how many codes have each length from 1 to 16, then their symbols
_LIMITS = SPEC + 16 + 256  # by length: the first 16 bits of a stream are below this if its code is no longer
_BASES = _LIMITS + 17  # by length: added to a code, gives its symbol's place
_QUICK = _BASES + 17  # by the next `_QUICK_BITS` bits: symbol << 8 | length, or 0 for a longer code
CODES = _QUICK + (1 << _QUICK_BITS)  # DC only, by size: its code, then its length
SKIPS = CODES + 32  # AC only, by (1 << window) + the next `window` bits: see `step`
TABLE_SIZE = SKIPS + (2 << MAX_WINDOW)

END_OF_BLOCK = 64
_NO_SKIP = 0xFF00  # advances past any block's end, so the walk takes a single step instead


@helper
def read_table(data: np.ndarray, at: int, end: int, tables: np.ndarray, table: int) -> int:
    """Load the table that `data[at:end]` starts with. Returns its number of symbols, or 0 if it is not valid."""
    if at + 16 > end:
        return 0
    code = count = filled = 0
    for length in range(1, 17):
        added = get(data, at + length - 1)
        if code + added >= 1 << length or count + added > 256 or at + 16 + count + added > end:
            return 0
        put(tables, table + SPEC + length - 1, added)
        put(tables, table + _BASES + length, count - code)
        for _ in range(added):
            symbol = get(data, at + 16 + count)
            put(tables, table + SPEC + 16 + count, symbol)
            code, count = code + 1, count + 1
            while length <= _QUICK_BITS and filled < code << (_QUICK_BITS - length):
                put(tables, table + _QUICK + filled, symbol << 8 | length)
                filled += 1
        put(tables, table + _LIMITS + length, code << (16 - length))
        code <<= 1
    for rest in range(filled, 1 << _QUICK_BITS):
        put(tables, table + _QUICK + rest, 0)
    return count


@helper
def next_symbol(word: int, tables: np.ndarray, table: int) -> int:
    """The symbol whose code starts `word`, as symbol << 8 | the code's length; or 0 if no code does."""
    found = get(tables, table + _QUICK + top(word, _QUICK_BITS))
    length = _QUICK_BITS + 1
    while not found and length <= 16:
        if top(word, 16) < get(tables, table + _LIMITS + length):
            place = (top(word, length) + get(tables, table + _BASES + length)) & 255
            found = get(tables, table + SPEC + 16 + place) << 8 | length
        length += 1
    return found


@helper
def step(symbol: int, length: int) -> int:
    """What an AC symbol passes over: coefficients << 8 | END_OF_BLOCK | bits. The steps of a sequence add up."""
    if symbol & 15 == 0 and symbol != 0xF0:
        return 1 << 8 | END_OF_BLOCK | length
    return ((symbol >> 4) + 1) << 8 | length + (symbol & 15)


@helper
def add_skips(tables: np.ndarray, table: int, window: int) -> None:
    """For each `window` bits, add up the steps of all the codes that they hold, so that one look-up takes them all."""
    for width in range(window + 1):  # each width is its first code plus an entry of a narrower one
        at, place = table + SKIPS + (1 << width), table + SPEC + 16
        for length in range(1, width + 1):
            for _ in range(get(tables, table + SPEC + length - 1)):
                first = step(get(tables, place), length)
                rest = 0 if first & END_OF_BLOCK else max(width - (first & 63), 0)
                narrower, mask = table + SKIPS + (1 << rest), (1 << rest) - 1
                for i in range(1 << (width - length)):
                    put(tables, at + i, first + get(tables, narrower + (i & mask)))
                at, place = at + (1 << (width - length)), place + 1
        for longer in range(at, table + SKIPS + (2 << width)):
            put(tables, longer, _NO_SKIP if width == window else 0)


@helper
def add_codes(tables: np.ndarray, table: int) -> bool:
    """Give every DC size a code, since a splice can need one that the file never used. False if they do not fit.

    The new codes are 16 bits long, which leaves the old ones as they are.
    """
    code = place = known = 0
    for length in range(1, 17):
        code <<= 1
        for _ in range(get(tables, table + SPEC + length - 1)):
            size = get(tables, table + SPEC + 16 + place)
            if size > 15 or known >> size & 1:
                return False
            put(tables, table + CODES + 2 * size, code)
            put(tables, table + CODES + 2 * size + 1, length)
            code, place, known = code + 1, place + 1, known | 1 << size
    for size in range(12):
        if not known >> size & 1:
            put(tables, table + SPEC + 15, get(tables, table + SPEC + 15) + 1)
            put(tables, table + SPEC + 16 + place, size)
            put(tables, table + CODES + 2 * size, code)
            put(tables, table + CODES + 2 * size + 1, 16)
            code, place = code + 1, place + 1
    return code < 1 << 16
