"""What the kernels are told about a batch. Every size and address is in here, so none causes a recompile.

The table is int64: COLUMNS values for each row, then the bits of the float32 colours (C, 3), then the
source pixels that Pillow's nearest picks. Each of those depends on the one before, so the host works them out.
"""

from typing import Any

import numpy as np
import triton.language as tl

from preprocessors.jit import brief_kernel
from preprocessors.ops.window import FIRST, LENGTH, PLANES, RESIZED, SIZE, TIES, Ties

# A row: two views, the source's origin (top, left and reduction), where the taps and the picks of each axis are, and
# the window.
_ROW = _SOURCE, _TARGET, _ORIGIN, _SHRINK, _TAPS, _PICKS, _WINDOW, _COLUMNS = 0, 6, 12, 14, 15, 17, 19, 19 + 2 * PLANES
SOURCE, TARGET, ORIGIN, SHRINK, TAPS, PICKS, WINDOW, COLUMNS = map(tl.constexpr, _ROW)
VERTICAL_FIRST = tl.constexpr(_WINDOW + FIRST)

# The taps of an axis are int32: at COUNT how many each output pixel has, from FIRSTS on each pixel's first source
# pixel (its complement, for padding), and then a line of weights for each tap. In fixed point those have BITS
# fractional bits. The BAND pixels above one another share their first source pixel, and have taps enough for all of
# them. Lines are whole bands long, and at least KEPT of them can be read.
_AXIS = _, _FIRSTS, _, _BAND, _ = 0, 2, 22, 4, 6
COUNT, FIRSTS, BITS, BAND, KEPT = map(tl.constexpr, _AXIS)


@brief_kernel
def build_table(
    sources: np.ndarray,
    origins: np.ndarray,
    targets: np.ndarray,
    windows: np.ndarray,
    colours: np.ndarray,
) -> Any:
    """The table for the arguments of `cpu.resample`, with `colours` as int32; and how many int32 its taps need."""
    count, picks, room = len(sources), 0, 0
    for i in range(2 * count):
        picks += windows[RESIZED, i // 2, i % 2] * (windows[TIES, i // 2, i % 2] == Ties.SUMMED)
    end = count * _COLUMNS + colours.size
    table = np.empty(end + picks, np.int64)
    for k in range(colours.size):
        table[count * _COLUMNS + k] = colours[k % 3, k // 3]
    for i in range(count):
        row = table[i * _COLUMNS :]
        for k in range(6):
            row[_SOURCE + k], row[_TARGET + k] = sources[i, k], targets[i, k]
        row[_SHRINK] = origins[i, 2]
        for axis in range(2):
            window = row[_WINDOW + axis * PLANES :]
            for k in range(PLANES):
                window[k] = windows[k, i, axis]
            row[_ORIGIN + axis], row[_TAPS + axis], row[_PICKS + axis] = origins[i, axis], room, end
            most_taps = (6 + _BAND - 1) * (window[LENGTH] // window[RESIZED] + 1) + 2  # of the widest filter, in a band
            room += _FIRSTS + ((window[SIZE] + _BAND - 1) & -_BAND) * (1 + most_taps)
            step = window[LENGTH] / window[RESIZED]
            position = step / 2
            for _ in range(window[RESIZED] if window[TIES] == Ties.SUMMED else 0):
                table[end], position, end = int(position), position + step, end + 1
    return table, room
