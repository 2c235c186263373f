"""The seek index: the state of the walk at every few MCUs. docs/format.md gives its byte format.

Huffman data can only be read from its start. With these states, each row of a region starts near its first MCU.
"""

import numpy as np

from preprocessors.jit import helper
from preprocessors.simd import get, put
from preprocessors.simd.intrinsics import intrinsic
from preprocessors.simd.lanes import builder

WORD = 8  # bytes in the preamble, and in each entry
_SIGNATURE = 0x4A | 1 << 8  # "J", version 1
_MAX_SPACING = 0xFFFF


class BlankIndex(bytearray):
    """Room for an index. Passed in place of one, it is filled while the file is decoded, which saves a second walk."""

    def written(self) -> bytes | None:
        """The index, once it is complete. No entry is 0."""
        return bytes(self[: -(-len(self.rstrip(b"\0")) // WORD) * WORD]) if self[0] else None


@helper
def densest_spacing(room: int, mcus: int) -> int:
    """MCUs between the entries of an index that fits in so many bytes, or 0 if none is of use."""
    spacing = -(-mcus // (room // WORD)) if room >= 2 * WORD else mcus
    return spacing if spacing < min(mcus, _MAX_SPACING + 1) else 0


@helper
def write_word(index: np.ndarray, number: int, word: int) -> None:
    for i in range(WORD):
        put(index, WORD * number + i, word >> 8 * i)


@helper
def write_preamble(index: np.ndarray, file_bytes: int, spacing: int) -> None:
    """After the entries. Its first byte is the last, since that tells other threads that all are there."""
    write_word(index, np.int64(0), _SIGNATURE & ~0xFF | spacing << 16 | file_bytes << 32)
    _after_earlier_writes()
    put(index, 0, _SIGNATURE)


@intrinsic
def _after_earlier_writes() -> None:
    builder().fence("release")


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
