"""Read a JPEG's stream. A *word* is 64 bits of it, first bit highest, as an int64."""

import sys

from numba.core import cgutils

from preprocessors.simd.intrinsics import Int, intrinsic
from preprocessors.simd.lanes import I64, emit
from preprocessors.simd.memory import Array

CHUNK = 32  # bytes that `copy_until_ff` moves at once
_LITTLE_ENDIAN = sys.byteorder == "little"


@intrinsic
def word_at(data: Array, position: Int) -> Int:
    """The word that starts at a bit position. At least its first 57 bits are the stream's; 8 bytes are read."""
    word = data.read(position >> 3, 8, I64)
    return (emit("bswap", word) if _LITTLE_ENDIAN else word) << (position & 7)


@intrinsic
def top(word: Int, count: Int) -> Int:
    """The first `count` bits of a word, for `count` from 1 to 64."""
    return word.unsigned_shift(0 - count & 63)


@intrinsic
def copy_until_ff(source: Array, at: Int, target: Array, to: Int) -> Int:
    """Copy `CHUNK` bytes, and count those before the first 0xFF."""
    chunk = source.read(at, CHUNK)
    target.write(to, chunk)
    return emit("cttz" if _LITTLE_ENDIAN else "ctlz", chunk.equals(0xFF).as_mask(), cgutils.false_bit).to(I64)
