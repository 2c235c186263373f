"""Decode just the MCUs that a box needs, into planes of Y, Cb and Cr."""

from typing import Any

import numpy as np

from preprocessors.codecs.jpeg.colour import RUN
from preprocessors.codecs.jpeg.index import densest_spacing, read_spacing, read_word, write_preamble, write_word
from preprocessors.codecs.jpeg.scan import read_scan, unstuff
from preprocessors.codecs.jpeg.walk import LOST, POSITION_SHIFT, START, walk
from preprocessors.jit import helper, kernel


def planes_bytes(height: Any, width: Any) -> Any:
    """Room for the planes of any box of this size. It grows by up to 16 pixels on each side, and by spare bytes."""
    return (3 * (height + 32) + 2) * (width + 32 + 2 * RUN)


@kernel
def read_planes(
    data: np.ndarray,
    index: np.ndarray,
    is_blank: bool,
    y: int,
    x: int,
    height: int,
    width: int,
    tables: np.ndarray,
    pairs: np.ndarray,
    stream: np.ndarray,
    planes: np.ndarray,
) -> tuple[int, int, int, int, int, int, int, int]:
    """Decode what a box inside the picture depends on. `index` may be empty, or blank, and is then filled.

    Returns the planes' top and left in the picture, then their size, stride, height, width, `across` and `down`, as
    `paint` takes them. All are 0 if the file is damaged, or of a kind that this decoder does not serve.
    """
    declined = 0, 0, 0, 0, 0, 0, 0, 0
    scan = read_scan(data, tables, pairs)
    if not scan.start:
        return declined
    mcu_height, mcu_width = 8 * scan.down, 8 * scan.across
    top, rows, all_rows = _cover(y, y + height, scan.height, mcu_height)
    left, columns, all_columns = _cover(x, x + width, scan.width, mcu_width)
    mcus, stride = all_rows * all_columns, columns * mcu_width + 2 * RUN
    size = rows * mcu_height * stride

    spacing, wanted = 0 if is_blank else read_spacing(index, len(data), mcus), len(data)
    new_spacing = densest_spacing(len(index), mcus) if is_blank else 0
    entry = ((top + rows - 1) * all_columns + left + columns) // max(spacing, 1) + 1  # the first one after the box
    if 0 < entry * spacing < mcus:
        wanted = (read_word(index, entry) >> POSITION_SHIFT) // 8 + 1
    length = unstuff(data, scan, stream, wanted)
    if not length or 3 * size + 2 * stride > len(planes):
        return declined

    mcu, state, row = np.int64(0), np.int64(START), np.int64(0)
    while row < rows or (mcu < mcus and not spacing):  # without an index, only the end shows that the file is whole
        first = (top + row) * all_columns + left if row < rows else mcus
        entry = first // spacing if spacing else 0
        if entry * spacing > mcu:
            mcu, state = entry * spacing, read_word(index, entry)  # type: ignore[assignment]
        stop = min(
            first if mcu < first else first + columns, (mcu // new_spacing + 1) * new_spacing if new_spacing else mcus
        )
        canvas = first, row, size, stride
        if mcu < first:
            state = walk(stream, length, scan, tables, pairs, state, mcu, stop, None, canvas)
        else:
            state = walk(stream, length, scan, tables, pairs, state, mcu, stop, planes, canvas)
        if state == LOST:
            return declined
        mcu, row = stop, row + (stop == first + columns)
        if new_spacing and mcu < mcus and mcu % new_spacing == 0:
            write_word(index, mcu // new_spacing, state)
    if new_spacing:
        write_preamble(index, len(data), new_spacing)
    y, x = top * mcu_height, left * mcu_width
    height, width = min(rows * mcu_height, scan.height - y), min(columns * mcu_width, scan.width - x)
    return y, x, size, stride, height, width, scan.across if scan.chroma else 0, scan.down if scan.chroma else 0


@helper
def _cover(start: int, stop: int, size: int, mcu: int) -> tuple[int, int, int]:
    """Along one axis: the first MCU that a range of pixels depends on, their number, and the picture's number."""
    margin = 1 if mcu > 8 else 0  # chroma upsampling reads one neighbour
    first = max(start - margin, 0) // mcu
    return first, -(-min(stop + margin, size) // mcu) - first, -(-size // mcu)
