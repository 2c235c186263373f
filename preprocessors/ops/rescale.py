"""The random resizes, and RandomZoomOut."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torchvision.transforms import v2

from preprocessors.ops.base import Op, fills_of
from preprocessors.ops.geometry import Pad, Resample
from preprocessors.ops.lower import lowers
from preprocessors.ops.resize import sampling, with_pixels
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import AnyOf, Between


@dataclass(frozen=True)
class ResizeAtRandom(Resample):
    """The short side becomes a whole number from `least` up to, but not including, `most`."""

    random: ClassVar[bool] = True
    least: int
    most: int

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        short = Between(self.least, self.most).at(rng.uniform(1)).astype(np.int64)
        return short * sizes // sizes.min(axis=1, keepdims=True)


@dataclass(frozen=True)
class ScaleShortSide(Resample):
    random: ClassVar[bool] = True
    short: AnyOf
    longest: float

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        scales = self.short.at(rng.uniform(1)[:, 0]) / sizes.min(axis=1)
        return _scaled(sizes, np.minimum(scales, self.longest / sizes.max(axis=1)))


@dataclass(frozen=True)
class ScaleToFit(Resample):
    """Fit inside `box`, times a random factor."""

    random: ClassVar[bool] = True
    box: tuple[int, int]
    factor: Between

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return _scaled(sizes, (self.box / sizes).min(axis=1) * self.factor.at(rng.uniform(1)[:, 0]))


@dataclass(frozen=True)
class ZoomOut(Pad):
    """With probability `p`, put the image anywhere on a canvas that is `factor` times as large."""

    random: ClassVar[bool] = True
    factor: Between
    p: float

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        rolls = rng.uniform(4)
        extra = ((sizes * self.factor.at(rolls[:, :1])).astype(np.int64) - sizes) * (rolls[:, 1:2] < self.p)
        before = (extra * rolls[:, 2:]).astype(np.int64)
        return np.concatenate([before, extra - before], axis=1)


def _scaled(sizes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return with_pixels((sizes * scales[:, None]).astype(np.int64), sizes)


@lowers(v2.RandomResize)
def _random_resize(transform: Any) -> tuple[Op, ...]:
    if not 0 < transform.min_size < transform.max_size:
        raise ValueError(f"RandomResize needs 0 < min_size < max_size: {transform!r}.")
    return (ResizeAtRandom(transform.min_size, transform.max_size, **sampling(transform)),)


@lowers(v2.RandomShortestSize)
def _random_shortest_size(transform: Any) -> tuple[Op, ...]:
    shorts = AnyOf(tuple(np.ravel(transform.min_size).tolist()))
    return (ScaleShortSide(shorts, transform.max_size or np.inf, **sampling(transform)),)


@lowers(v2.ScaleJitter)
def _scale_jitter(transform: Any) -> tuple[Op, ...]:
    width, height = transform.target_size  # in this order, as torchvision compares them
    return (ScaleToFit((height, width), Between(*transform.scale_range), **sampling(transform)),)


@lowers(v2.RandomZoomOut)
def _random_zoom_out(transform: Any) -> tuple[Op, ...]:
    if min(transform.side_range) < 1:
        raise ValueError(f"RandomZoomOut needs a side_range of at least 1, not {transform.side_range}.")
    return (ZoomOut(Between(*transform.side_range), float(transform.p), fills=fills_of(transform)),)
