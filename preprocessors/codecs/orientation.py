"""EXIF orientations: between the frame that a file stores and the upright one."""

import numpy as np

from preprocessors.codecs.options import Box, Decoding
from preprocessors.jit import kernel

# To stand a picture upright: reverse its stored rows, reverse its stored columns, then swap the axes.
STEPS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}
INVERSE = {orientation: orientation for orientation in STEPS} | {6: 8, 8: 6}
_STRIP = 256  # columns copied together, so that the source rows they come from stay in cache


def upright_sizes(headers: np.ndarray, options: Decoding) -> np.ndarray:
    """Map int64 (N, 3) headers to the int64 (N, 2) heights and widths that `decode` gives."""
    swapped = (headers[:, 2:] >= 5) & bool(options.exif)
    return np.where(swapped, headers[:, 1::-1], headers[:, :2])


def turn(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Stand C-contiguous HWC pixels of up to 4 channels upright. The result is C-contiguous too."""
    if orientation == 1:
        return pixels
    flip_rows, flip_columns, swap = STEPS[orientation]
    height, width, channels = pixels.shape
    down, across = width * channels, channels
    start = flip_rows * (height - 1) * down + flip_columns * (width - 1) * across
    down, across = -down if flip_rows else down, -across if flip_columns else across
    if swap:
        height, width, down, across = width, height, across, down
    out = np.empty((height, width, channels), pixels.dtype)
    _gather(pixels.reshape(-1), start, down, across, out)
    return out


@kernel
def _gather(source: np.ndarray, start: int, down: int, across: int, out: np.ndarray) -> None:
    """A strided copy, several times faster than NumPy's, whose inner loop would be one pixel long."""
    height, width, channels = out.shape
    for left in range(0, width, _STRIP):
        for y in range(height):
            for x in range(left, min(left + _STRIP, width)):
                at, column = start + y * down + x * across, np.uint64(x)  # unsigned indexes need no wrapping
                out[y, column, 0] = source[np.uint64(at)]
                if channels > 1:
                    out[y, column, 1] = source[np.uint64(at + 1)]
                if channels > 2:
                    out[y, column, 2] = source[np.uint64(at + 2)]
                if channels > 3:
                    out[y, column, 3] = source[np.uint64(at + 3)]


def turn_box(box: Box, height: int, width: int, orientation: int) -> Box:
    """Where `turn` moves a box of a `height` × `width` picture."""
    top, left, rows, columns = box
    flip_rows, flip_columns, swap = STEPS[orientation]
    if flip_rows:
        top = height - top - rows
    if flip_columns:
        left = width - left - columns
    return (left, top, columns, rows) if swap else (top, left, rows, columns)


def aligned_shrink(shrink: int, height: int, width: int, orientation: int) -> int:
    """The largest factor, up to `shrink`, whose grid starts at the upright origin as well as the stored one."""
    flip_rows, flip_columns, _ = STEPS[orientation]
    while (flip_rows and height % shrink) or (flip_columns and width % shrink):
        shrink //= 2
    return shrink
