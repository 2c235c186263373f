"""Turn LANES lines of pixels into columns, and back."""

from numba import types

from preprocessors.simd import BYTES, LANES
from preprocessors.simd.intrinsics import Int, Tag, intrinsic
from preprocessors.simd.lanes import I8, I32, I64, Lanes, vector_of
from preprocessors.simd.memory import read, write


@intrinsic
def to_columns(rows: Int, offset: Int, target: Int, tag: Tag) -> None:
    """Read BYTES bytes at `offset` from each of the LANES addresses listed at `rows`, and write them by column."""
    words = [read(read(rows + 8 * i, I64) + offset, vector_of(I32)) for i in range(LANES)]
    for i, column in enumerate(_transposed(words)):
        write(target + i * BYTES, _bytes_transposed(column, 4) if tag == types.uint8 else column)


@intrinsic
def to_rows(source: Int, target: Int, stride: Int, tag: Tag) -> None:
    """The inverse of `to_columns`, to rows that are `stride` bytes apart."""
    columns = [read(source + i * BYTES, vector_of(I32)) for i in range(LANES)]
    if tag == types.uint8:
        columns = [_bytes_transposed(column, LANES) for column in columns]
    for i, row in enumerate(_transposed(columns)):
        write(target + stride * i, row)


def _transposed(rows: list[Lanes]) -> list[Lanes]:
    """Swap ever larger blocks across the diagonal."""
    rows, block = list(rows), 1
    while block < LANES:
        upper = [LANES + i - block if i & block else i for i in range(LANES)]
        lower = [LANES + i if i & block else i + block for i in range(LANES)]
        for i in range(LANES):
            if not i & block:
                a, b = rows[i], rows[i + block]
                rows[i], rows[i + block] = a.pick(upper, b), a.pick(lower, b)
        block *= 2
    return rows


def _bytes_transposed(words: Lanes, width: int) -> Lanes:
    """Transpose one vector as a matrix of bytes, `width` to a row."""
    return words.view(I8).pick(row + column for column in range(width) for row in range(0, BYTES, width)).view(I32)
