"""Crops, flips, one pad and one resize, folded into a single map from output pixels to source pixels."""

from enum import IntEnum

import numpy as np

# Planes of `Window.table`. Along each axis the source pixels START..START+LENGTH, reversed if MIRROR, are
# resampled to RESIZED pixels. Output pixel i of SIZE is resampled pixel OFFSET + STEP * i, or padding if
# that is outside LOW..HIGH. Nearest picks by the rule in TIES. The horizontal filter runs before the vertical one,
# unless the vertical axis has FIRST.
START, LENGTH, MIRROR, RESIZED, OFFSET, STEP, LOW, HIGH, SIZE, TIES, FIRST = range(11)
PLANES = FIRST + 1


class Ties(IntEnum):
    """How nearest works out a position. Its rounding decides where a pixel's centre lies on the edge between two."""

    PRODUCT = 0  # float32(centre × scale), as in torch
    SHIFTED = 1  # float32(centre × scale - 0.5) + 0.5, as in torch's nearest-exact for all but small results
    SUMMED = 2  # half the scale, plus the scale again and again in float64, as in Pillow


class Window:
    """Starts as the whole of each image. Arguments are (N, 2) or broadcast to it, vertical axis first."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.table = table = np.zeros((PLANES, len(sizes), 2), np.int64)
        table[SIZE], table[STEP] = sizes, 1
        table[LENGTH] = table[RESIZED] = table[HIGH] = table[SIZE]  # `sizes` has gaps, and is slower to copy

    @property
    def sizes(self) -> np.ndarray:
        return self.table[SIZE]

    def crop(self, corners: np.ndarray, sizes: np.ndarray) -> None:
        self.table[OFFSET] += self.table[STEP] * corners
        self.table[SIZE] = sizes

    def flip(self, axis: int, chosen: np.ndarray) -> None:
        """`chosen` is 0 or 1 for each row."""
        table = self.table[:, :, axis]
        turned = table[STEP] * chosen
        table[OFFSET] += turned * (table[SIZE] - 1)
        table[STEP] -= 2 * turned

    def pad(self, before: np.ndarray, after: np.ndarray) -> None:
        """Valid once."""
        table = self.table
        table[LOW] = self._lowest()
        table[HIGH] = table[LOW] + table[SIZE]
        table[OFFSET] -= table[STEP] * before
        table[SIZE] += before + after

    def resize(self, sizes: np.ndarray) -> None:
        """Valid once, and before any pad."""
        table = self.table
        table[START], table[LENGTH], table[MIRROR] = self._lowest(), table[SIZE], table[STEP] < 0
        table[OFFSET], table[STEP] = 0, 1
        table[RESIZED] = table[HIGH] = table[SIZE] = sizes

    def _lowest(self) -> np.ndarray:
        table = self.table
        return table[OFFSET] + np.minimum(table[STEP], 0) * (table[SIZE] - 1)
