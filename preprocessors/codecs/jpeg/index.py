"""The seek index: the state of the walk at every few MCUs. docs/format.md gives its byte format.

Huffman data can only be read from its start. With these states, each row of a region starts near its first MCU.
"""

import numpy as np

from preprocessors.codecs.jpeg.scan import read_scan, unstuff
from preprocessors.codecs.jpeg.walk import LOST, START, walk
from preprocessors.jit import helper, kernel
from preprocessors.simd import get, put

WORD = 8  # bytes in the preamble, and in each entry
_SIGNATURE = 0x4A | 1 << 8  # "J", version 1
_MAX_SPACING = 0xFFFF


@kernel
def write_index(data: np.ndarray, tables: np.ndarray, pairs: np.ndarray, stream: np.ndarray, index: np.ndarray) -> int:
    """Write the densest index that fits in `index`, and return its length; 0 if the file cannot have one."""
    scan = read_scan(data, tables, pairs)
    length = unstuff(data, scan, stream, len(data)) if scan.start and len(index) >= 2 * WORD else 0
    if not length:
        return 0
    mcus = -(-scan.height // (8 * scan.down)) * -(-scan.width // (8 * scan.across))
    spacing = -(-mcus // (len(index) // WORD))
    if spacing >= min(mcus, _MAX_SPACING + 1):
        return 0
    word, state, at = _SIGNATURE | spacing << 16 | len(data) << 32, np.int64(START), 0
    for mcu in range(0, mcus, spacing):
        for i in range(WORD):
            put(index, at + i, word >> 8 * i)
        stop = min(mcu + spacing, mcus)
        word = state = walk(stream, length, scan, tables, pairs, state, mcu, stop, None, (0, 0, 0, 0))
        if state == LOST:
            return 0
        at += WORD
    return at


@helper
def read_spacing(index: np.ndarray, file_bytes: int, mcus: int) -> int:
    """MCUs between entries, or 0 unless this is a whole index for a file of that length and size."""
    preamble = read_word(index, np.int64(0)) if len(index) >= WORD else 0
    spacing = preamble >> 16 & _MAX_SPACING
    if preamble & 0xFFFF != _SIGNATURE or preamble >> 32 != file_bytes or not spacing:
        return 0
    return spacing if len(index) == WORD * -(-mcus // spacing) else 0


@helper
def read_word(index: np.ndarray, number: int) -> int:
    """Word 0 is the preamble. Word n is the state before MCU n × spacing."""
    word = 0
    for i in range(WORD):
        word |= get(index, WORD * number + i) << 8 * i
    return word
