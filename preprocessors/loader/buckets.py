"""The Loader's `buckets`: sizes of several aspect ratios, of which each batch has one."""

from typing import Any

import numpy as np

from preprocessors.ops.buckets import Buckets, CropToBucket, ResizeToBucket, bucket_numbers
from preprocessors.ops.geometry import Filter
from preprocessors.ops.steps import Native, Step
from preprocessors.sources import Source

_CELLS = 1 << 20  # sizes times buckets, at a time


def checked_buckets(buckets: Any) -> Buckets | None:
    if buckets is None:
        return None
    sides = np.array(buckets, object)
    if (
        sides.shape[1:] != (2,)
        or not sides.size
        or not all(isinstance(n, int | np.integer) and n > 0 for n in sides.flat)
    ):
        raise ValueError(f"buckets must be a list of (height, width) in pixels, not {buckets!r}.")
    return tuple(dict.fromkeys((int(height), int(width)) for height, width in sides))


def fitting_steps(buckets: Buckets | None) -> tuple[Step, ...]:
    if not buckets:
        return ()
    ops = ResizeToBucket(buckets, filter=Filter.BILINEAR, antialias=True), CropToBucket(buckets)
    return (Native("buckets", ops, buckets),)


def buckets_of(source: Source, buckets: Buckets) -> np.ndarray:
    """The number of each row's. A bad row counts as square, and fails or is skipped when its batch is due."""
    distinct, places = np.unique(np.maximum(source.image_sizes, 1).view(np.int64), return_inverse=True)
    sizes = distinct.view(np.int32).reshape(-1, 2)
    parts = np.array_split(sizes, len(sizes) * len(buckets) // _CELLS + 1)
    numbers = np.concatenate([bucket_numbers(part, buckets) for part in parts])
    return numbers.astype(np.min_scalar_type(len(buckets)))[places.reshape(-1)]
