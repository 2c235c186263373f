"""What the kernels are told about a batch. Every size and address is in here, so none causes a recompile.

The table is int64: COLUMNS values for each row, then the bits of the float32 colours (3, C), then the
source pixels that Pillow's nearest picks. Each of those depends on the one before, so the host works them out.
"""

import numpy as np
import triton.language as tl

from preprocessors.ops import window

# A row: two views, the source's origin (top, left and reduction), where the taps and the picks of each axis are, and
# the window.
SOURCE, TARGET, ORIGIN, SHRINK, TAPS, PICKS, WINDOW = map(tl.constexpr, (0, 6, 12, 14, 15, 17, 19))
COLUMNS, VERTICAL_FIRST = tl.constexpr(WINDOW.value + 2 * window.PLANES), tl.constexpr(WINDOW.value + window.FIRST)


# The taps of an axis are int32: how many each output pixel has, the weights' fractional bits, each pixel's
# first source pixel (its complement, for padding), and then a line of weights for each tap.
COUNT, BITS, FIRSTS = map(tl.constexpr, range(3))


def build_table(
    sources: np.ndarray, origins: np.ndarray, targets: np.ndarray, windows: np.ndarray, colours: np.ndarray
) -> tuple[np.ndarray, int]:
    """The table for the arguments of `cpu.resample`, and how many int32 its taps need."""
    count = len(sources)
    most_taps = 6 * (windows[window.LENGTH] // windows[window.RESIZED]) + 7  # of the widest filter
    room = (FIRSTS.value + windows[window.SIZE] * (1 + most_taps)).ravel()
    ends = room.cumsum()
    starts, picks = _picks(windows)
    starts += count * COLUMNS.value + colours.size
    parts = sources, targets, origins, (ends - room).reshape(count, 2), starts, windows[:, :, 0].T, windows[:, :, 1].T
    rows = np.concatenate(parts, axis=1, dtype=np.int64)
    return np.concatenate([rows.ravel(), colours.view(np.int32).ravel(), *picks]), int(ends[-1])


def _picks(windows: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Where the picks of each axis (N, 2) start, among those of all axes that have `Ties.SUMMED`."""
    summed = windows[window.TIES] == window.Ties.SUMMED
    counts, picks = windows[window.RESIZED] * summed, []
    for length, count in zip(windows[window.LENGTH][summed].tolist(), counts[summed].tolist(), strict=True):
        steps = np.full(count, length / count)
        steps[0] /= 2
        picks.append(steps.cumsum().astype(np.int64))
    return counts.cumsum().reshape(-1, 2) - counts, picks
