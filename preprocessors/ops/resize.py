"""Resize."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.ops.base import Op, refuse
from preprocessors.ops.geometry import Filter, Resample
from preprocessors.ops.lower import NotNative, lowers
from preprocessors.ops.rng import RowRng

_FILTERS: dict[Any, Filter] = {  # by torchvision's name and by Pillow's number
    **{member.name.lower().replace("_", "-"): member for member in Filter},
    0: Filter.NEAREST,
    2: Filter.BILINEAR,
    3: Filter.BICUBIC,
}


@dataclass(frozen=True)
class ResizeTo(Resample):
    size: tuple[int, int]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return np.full_like(sizes, self.size)


@dataclass(frozen=True)
class ResizeSides(Resample):
    """Keep the aspect ratio: set the short side, unless the long one would then pass its limit."""

    short: int | None
    longest: int | None

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        short, long = np.minimum(*sizes.T), np.maximum(*sizes.T)
        if self.short is not None:
            short, long = np.full_like(short, self.short), self.short * long // short
        if self.longest is not None:
            capped = (long > self.longest) | (self.short is None)
            short, long = np.where(capped, self.longest * short // long, short), np.where(capped, self.longest, long)
            refuse(short < 1, sizes, lambda size: f"at {size} it would shrink to no pixels. Raise max_size.")
        tall = (sizes[:, 1] <= sizes[:, 0])[:, None]
        sides = np.stack([short, long], axis=1)
        return np.where(tall, sides[:, ::-1], sides)


def with_pixels(resized: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`resized`, once the rows that it leaves no pixels are refused."""
    refuse(resized < 1, sizes, lambda size: f"at {size} it would shrink to no pixels. Ask for a larger size.")
    return resized


def sampling(transform: Any) -> dict[str, Any]:
    """The settings of a `Resample`, from any transform that resizes."""
    mode = getattr(transform.interpolation, "value", transform.interpolation)
    if mode not in _FILTERS:
        raise NotNative(f"no kernel has the interpolation {mode!r}")
    filter, antialias = _FILTERS[mode], bool(getattr(transform, "antialias", False))
    # Bilinear cannot overshoot, so there v1's floats stay within a level of v2's bytes.
    in_floats = filter is Filter.BICUBIC and not isinstance(transform, v2.Transform)
    return {"filter": filter, "antialias": antialias, "in_floats": in_floats}


def resize(size: Any, max_size: int | None, **sampled: Any) -> Resample:
    sides = [] if size is None else [int(side) for side in (size if hasattr(size, "__len__") else [size])]
    if min(sides, default=max_size or 0) < 1:
        raise ValueError(f"Resize needs a positive size, not {size}.")
    if max_size is not None and sides and (len(sides) == 2 or max_size <= sides[0]):
        raise ValueError(f"Resize with max_size={max_size} needs one smaller size for the short side, not {size}.")
    if len(sides) == 2:
        return ResizeTo((sides[0], sides[1]), **sampled)
    return ResizeSides(sides[0] if sides else None, max_size, **sampled)


@lowers(v1.Resize, v2.Resize)
def _resize(transform: Any) -> tuple[Op, ...]:
    return (resize(transform.size, transform.max_size, **sampling(transform)),)
