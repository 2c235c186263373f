"""Fit each image to one of a few sizes: resize it to cover that, and crop the centre."""

import numpy as np

from preprocessors.ops.geometry import Crop, Resample
from preprocessors.ops.rng import RowRng

Buckets = tuple[tuple[int, int], ...]
_BY_AREA = 1e-9  # decides only among buckets of one aspect ratio


class ResizeToBucket(Resample):
    buckets: Buckets

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return _covering(sizes, np.array(self.buckets))


class CropToBucket(Crop):
    """After `ResizeToBucket`."""

    buckets: Buckets

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        buckets = np.array(self.buckets)
        sides = buckets[_covered(sizes, buckets)]
        return np.hstack([np.rint((sizes - sides) / 2).astype(np.int64), sides])


def bucket_numbers(sizes: np.ndarray, buckets: Buckets) -> np.ndarray:
    """Which bucket those two ops give an image of each size."""
    sides = np.array(buckets)
    return _covered(_covering(sizes, sides), sides)


def _covering(sizes: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    chosen = buckets[_distances(sizes, buckets).argmin(axis=1)]
    return np.maximum(np.rint(sizes * (chosen / sizes).max(axis=1, keepdims=True)).astype(np.int64), chosen)


def _covered(sizes: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    fits = (sizes[:, None] - buckets).min(axis=2) == 0
    return np.where(fits, _distances(sizes, buckets), np.inf).argmin(axis=1)


def _distances(sizes: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    heights, widths = np.log(sizes[:, None] / buckets).transpose(2, 0, 1)
    return np.abs(heights - widths) + _BY_AREA * np.abs(heights + widths)
