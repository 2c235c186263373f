"""Huffman tables, laid out so that one look-up usually decodes two coefficients.

A file's eight tables (DC 0 to 3, then AC 0 to 3) share one uint16 array, and a table is named by its offset there.
Each AC table also has int64 *pairs*, one for each value of the stream's next `WINDOW` bits:

    bits 0-7     how many bits the pair takes
    bits 8-15    the zeros before the first coefficient; `NO_PAIR` if the code is too long for the window
    bits 16-23   the places before the second coefficient; `END_OF_BLOCK` or more if the block ends instead
    bits 24-31   only while building: how much of the window a coefficient needs
    bits 32-47   the first coefficient
    bits 48-63   what to add to the pair's bits, read as a number, to get the second coefficient

So only the second coefficient's code and sign must lie in the window. Where just one coefficient fits, it is the
second, and the first is a harmless 0.
"""

import numpy as np

from preprocessors.codecs.jpeg.bits import top
from preprocessors.jit import helper
from preprocessors.simd import get, put

WINDOW = 11
PAIRS_SIZE = (1 << WINDOW) + 8  # at a power of two, LLVM joins table and index with a slow double shift
NO_PAIR = 64
END_OF_BLOCK = 64

# The parts of a table.
_QUICK_BITS = 9
_SYMBOLS = 0  # in the order of their codes
_LIMITS = _SYMBOLS + 256  # by length: the first 16 bits of a stream are below this if its code is no longer
_BASES = _LIMITS + 32  # by length: added to a code, gives its symbol's place
_QUICK = _BASES + 32  # by the next `_QUICK_BITS` bits: symbol << 8 | length, or 0 for a longer code
TABLE_SIZE = _QUICK + (1 << _QUICK_BITS)
DEFINITION_SIZE = _QUICK  # the parts from which all else follows


@helper
def read_table(data: np.ndarray, at: int, end: int, tables: np.ndarray, table: int, largest: int) -> int:
    """Load the table that `data[at:end]` starts with. Returns its number of symbols, or 0 if it is not valid."""
    if at + 16 > end:
        return 0
    code = count = filled = 0
    for length in range(1, 17):
        added = get(data, at + length - 1)
        if code + added >= 1 << length or count + added > 256 or at + 16 + count + added > end:
            return 0
        put(tables, table + _BASES + length, count - code)
        for _ in range(added):
            symbol = get(data, at + 16 + count)
            if symbol > largest:
                return 0
            put(tables, table + _SYMBOLS + count, symbol)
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
            found = get(tables, table + _SYMBOLS + place) << 8 | length
        length += 1
    return found


@helper
def single(word: int, found: int) -> int:
    """The pair that holds just the coefficient at the start of `word`, whose symbol `next_symbol` found."""
    length, size, zeros = found & 31, found >> 8 & 15, found >> 12
    bias = -(top(word, length) << size) - (0 if word << length < 0 else (1 << size) - 1)
    return bias << 48 | (zeros if size or zeros == 15 else END_OF_BLOCK) << 16 | length + size


@helper
def is_new(tables: np.ndarray, table: int, notes: np.ndarray, note: int) -> bool:
    """Whether the table differs from the last one that was noted there. Most encoders always write the same."""
    differences = 0
    for i in range(DEFINITION_SIZE):
        differences |= get(notes, note + i) ^ get(tables, table + i)
        put(notes, note + i, get(tables, table + i))
    return differences != 0


@helper
def write_pairs(tables: np.ndarray, table: int, pairs: np.ndarray, start: int, singles: int) -> None:
    """Fill the pairs from `start`. As many from `singles` are work space."""
    at = 0
    while at < 1 << WINDOW:
        word = at << (64 - WINDOW)
        found = next_symbol(word, tables, table)
        needed = (found & 31) + (1 if found & 0xF00 else 0)  # the code, and the sign if there is one
        pair = single(word, found) | needed << 24 if 0 < needed <= WINDOW else 255 << 24 | NO_PAIR << 8 | WINDOW
        stop = at + (1 << max(WINDOW - needed, 0) if found else 1)
        for i in range(at, stop):
            put(pairs, singles + i, pair)
        at = stop

    at = 0  # now follow each first coefficient with whatever the rest of the window holds
    while at < 1 << WINDOW:
        first = get(pairs, singles + at)
        bits, zeros = min(first & 255, WINDOW), first >> 16 & 255
        spare = WINDOW - bits if zeros != END_OF_BLOCK else -1
        prefix = at >> (WINDOW - bits)
        head = ((first >> 48) + prefix & 0xFFFF) << 32 | (zeros + 1) << 16 | zeros << 8 | bits
        for i in range(1 << (WINDOW - bits)):
            second = get(pairs, singles + (i << bits))
            both = second + head - (prefix << (second & 63) << 48)
            put(pairs, start + at + i, both if second >> 24 & 255 <= spare else first)
        at += 1 << (WINDOW - bits)
