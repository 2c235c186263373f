"""What the kernels are told about a batch. Every size and address is in here, so none causes a recompile.

The table is int64: COLUMNS values for each row, then the bits of the float32 colours (3, C).
"""

import numpy as np
import triton.language as tl

from preprocessors import images
from preprocessors.ops import window

# A row: two views, the source's origin (top, left and reduction), where the taps of each axis are, and the window.
SOURCE, TARGET, ORIGIN, SHRINK, TAPS, WINDOW, COLUMNS = map(tl.constexpr, (0, 6, 12, 14, 15, 17, 35))

ADDRESS, HEIGHT, WIDTH = map(tl.constexpr, (images.ADDRESS, images.HEIGHT, images.WIDTH))
ROW_STRIDE, PIXEL_STRIDE, CHANNEL_STRIDE = map(
    tl.constexpr, (images.ROW_STRIDE, images.PIXEL_STRIDE, images.CHANNEL_STRIDE)
)

# The taps of an axis are int32: how many each output pixel has, the weights' fractional bits, each pixel's
# first source pixel (its complement, for padding), and then a line of weights for each tap.
COUNT, BITS, FIRSTS = map(tl.constexpr, range(3))


def build_table(
    sources: np.ndarray, origins: np.ndarray, targets: np.ndarray, windows: np.ndarray, colours: np.ndarray
) -> tuple[np.ndarray, int]:
    """The table for the arguments of `cpu.resample`, and how many int32 its taps need."""
    count = len(sources)
    most_taps = 4 * (windows[window.LENGTH] // windows[window.RESIZED]) + 5  # of the widest filter
    room = (FIRSTS.value + windows[window.SIZE] * (1 + most_taps)).ravel()
    ends = room.cumsum()
    table = np.empty(count * COLUMNS.value + colours.size, np.int64)
    parts = sources, targets, origins, (ends - room).reshape(count, 2), windows[:, :, 0].T, windows[:, :, 1].T
    np.concatenate(parts, axis=1, out=table[: -colours.size].reshape(count, -1))
    table[-colours.size :] = colours.view(np.int32).ravel()
    return table, int(ends[-1])
