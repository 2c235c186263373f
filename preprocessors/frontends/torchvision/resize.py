"""The transforms that resize."""

from typing import Any

import numpy as np
from torchvision.transforms import v2

from preprocessors.frontends.registry import NotNative
from preprocessors.ops.base import Op
from preprocessors.ops.geometry import FILTERS_BY_MODE, Filter, Resample
from preprocessors.ops.resize import ResizeAtRandom, ResizeSides, ResizeTo, ScaleShortSide, ScaleToFit
from preprocessors.ops.values import AnyOf, Between


def plain_resize(transform: Any) -> Op:
    return resize_op(transform.size, transform.max_size, **sampling(transform))


def random_resize(transform: Any) -> Op:
    if not 0 < transform.min_size < transform.max_size:
        raise ValueError(f"RandomResize needs 0 < min_size < max_size: {transform!r}.")
    return ResizeAtRandom(transform.min_size, transform.max_size, **sampling(transform))


def random_shortest_size(transform: Any) -> Op:
    shorts = AnyOf(tuple(np.ravel(transform.min_size).tolist()))
    return ScaleShortSide(shorts, transform.max_size or np.inf, **sampling(transform))


def scale_jitter(transform: Any) -> Op:
    width, height = transform.target_size  # in this order, as torchvision compares them
    return ScaleToFit((height, width), Between(*transform.scale_range), **sampling(transform))


def resize_op(size: Any, max_size: int | None, **sampled: Any) -> Resample:
    sides = [] if size is None else [int(side) for side in (size if hasattr(size, "__len__") else [size])]
    if min(sides, default=max_size or 0) < 1:
        raise ValueError(f"Resize needs a positive size, not {size}.")
    if max_size is not None and sides and (len(sides) == 2 or max_size <= sides[0]):
        raise ValueError(f"Resize with max_size={max_size} needs one smaller size for the short side, not {size}.")
    if len(sides) == 2:
        return ResizeTo((sides[0], sides[1]), **sampled)
    return ResizeSides(sides[0] if sides else None, max_size, **sampled)


def sampling(transform: Any) -> dict[str, Any]:
    """The settings of a `Resample`, from any transform that resizes."""
    antialias, is_v2 = bool(getattr(transform, "antialias", False)), isinstance(transform, v2.Transform)
    return sampling_by(transform.interpolation, antialias, is_v2)


def sampling_by(interpolation: Any, antialias: bool, is_v2: bool) -> dict[str, Any]:
    filter = filter_of(interpolation)
    # Bilinear cannot overshoot, so there v1's floats stay within a level of v2's bytes.
    return {"filter": filter, "antialias": antialias, "in_floats": filter is Filter.BICUBIC and not is_v2}


def filter_of(interpolation: Any) -> Filter:
    mode = getattr(interpolation, "value", interpolation)
    if mode not in FILTERS_BY_MODE:
        raise NotNative(f"no kernel has the interpolation {mode!r}")
    return FILTERS_BY_MODE[mode]


def pair(size: Any) -> tuple[int, int]:
    """torchvision's size argument as (height, width)."""
    return (int(size[0]), int(size[-1])) if hasattr(size, "__len__") else (int(size), int(size))
