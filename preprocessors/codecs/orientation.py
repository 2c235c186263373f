"""EXIF orientations: between the frame that a file stores and the upright one."""

import numpy as np

from preprocessors.codecs.options import Box, Decoding

# To stand a picture upright: reverse its stored rows, reverse its stored columns, then swap the axes.
_STEPS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}
INVERSE = {orientation: orientation for orientation in _STEPS} | {6: 8, 8: 6}


def upright_sizes(headers: np.ndarray, options: Decoding) -> np.ndarray:
    """Map int64 (N, 3) headers to the int64 (N, 2) heights and widths that `decode` gives."""
    swapped = (headers[:, 2:] >= 5) & bool(options.exif)
    return np.where(swapped, headers[:, 1::-1], headers[:, :2])


def turn(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Stand C-contiguous HWC pixels upright. The result is C-contiguous too."""
    if orientation == 1:
        return pixels
    flip_rows, flip_columns, swap = _STEPS[orientation]
    view = pixels[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1]
    return np.ascontiguousarray(view.swapaxes(0, 1) if swap else view)


def turn_box(box: Box, height: int, width: int, orientation: int) -> Box:
    """Where `turn` moves a box of a `height` × `width` picture."""
    top, left, rows, columns = box
    flip_rows, flip_columns, swap = _STEPS[orientation]
    if flip_rows:
        top = height - top - rows
    if flip_columns:
        left = width - left - columns
    return (left, top, columns, rows) if swap else (top, left, rows, columns)


def aligned_shrink(shrink: int, height: int, width: int, orientation: int) -> int:
    """The largest factor, up to `shrink`, whose grid starts at the upright origin as well as the stored one."""
    flip_rows, flip_columns, _ = _STEPS[orientation]
    while (flip_rows and height % shrink) or (flip_columns and width % shrink):
        shrink //= 2
    return shrink
