"""The ways to choose a new size."""

import numpy as np

from preprocessors.ops.base import refuse
from preprocessors.ops.geometry import Resample
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import AnyOf, Between


class ResizeTo(Resample):
    sets_size = True
    size: tuple[int, int]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return np.full_like(sizes, self.size)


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


class ResizeKeepRatio(Resample):
    """Cover `box` where `longest` is 0, and fit inside it where it is 1."""

    box: tuple[int, int]
    longest: float

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        ratios = sizes / self.box
        ratio = ratios.max(axis=1) * self.longest + ratios.min(axis=1) * (1 - self.longest)
        return with_pixels(np.rint(sizes / ratio[:, None]).astype(np.int64), sizes)


class ResizeAtRandom(Resample):
    """The short side becomes a whole number from `least` up to, but not including, `most`."""

    random = True
    least: int
    most: int

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        short = Between(self.least, self.most).at(rng.uniform(1)).astype(np.int64)
        return short * sizes // sizes.min(axis=1, keepdims=True)


class ScaleShortSide(Resample):
    random = True
    short: AnyOf
    longest: float

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        scales = self.short.at(rng.uniform(1)[:, 0]) / sizes.min(axis=1)
        return scaled(sizes, np.minimum(scales, self.longest / sizes.max(axis=1)))


class ScaleToFit(Resample):
    """Fit inside `box`, times a random factor."""

    random = True
    box: tuple[int, int]
    factor: Between

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return scaled(sizes, (self.box / sizes).min(axis=1) * self.factor.at(rng.uniform(1)[:, 0]))


def scaled(sizes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return with_pixels((sizes * scales[:, None]).astype(np.int64), sizes)


def with_pixels(resized: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`resized`, once the rows that it leaves no pixels are refused."""
    refuse(resized < 1, sizes, lambda size: f"at {size} it would shrink to no pixels. Ask for a larger size.")
    return resized
