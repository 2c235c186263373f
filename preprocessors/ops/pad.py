"""The ways to choose margins."""

import numpy as np

from preprocessors.ops.base import refuse
from preprocessors.ops.geometry import Crop, Pad
from preprocessors.ops.matrices import stretching
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import Between

Margins = tuple[int, ...]  # top, left, bottom, right


class PadBy(Pad):
    """Add margins. Where that is still short of `at_least`, add the whole shortfall on both sides."""

    margins: Margins
    at_least: tuple[int, int] | None = None

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        margins = np.full((len(sizes), 4), self.margins)
        if self.at_least is not None:
            margins += np.tile(np.maximum(self.at_least - self.sizes_after(sizes, margins), 0), 2)
        if self.mirrors_once:
            too_wide = ~self.allows(sizes, margins)
            refuse(too_wide, sizes, lambda size: f"at {size} it is too small to mirror that far. Pad by less.")
        return margins


class PadToFit(Pad):
    """Centre an image that is smaller than `size`, with the odd pixel at the bottom or right."""

    size: tuple[int, int]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        missing = np.maximum(self.size - sizes, 0)
        return np.concatenate([missing // 2, (missing + 1) // 2], axis=1)

    @property
    def clamps(self) -> bool:
        return False

    def forward(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return stretching(1, np.rint((params[:, :2] + params[:, 2:]) / 2))  # torchvision rounds for boxes only


class Trim(Crop):
    """What negative padding does."""

    margins: Margins
    pads_too: bool

    @property
    def clamps(self) -> bool:
        return not self.pads_too

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        left_over = sizes - self.margins[:2] - self.margins[2:]
        refuse(left_over < 1, sizes, lambda size: f"at {size}, negative padding leaves no pixels. Trim less.")
        return np.concatenate([np.full_like(sizes, self.margins[:2]), left_over], axis=1)


class ZoomOut(Pad):
    """With probability `p`, put the image anywhere on a canvas that is `factor` times as large."""

    random = True
    factor: Between
    p: float

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        rolls = rng.uniform(4)
        extra = ((sizes * self.factor.at(rolls[:, :1])).astype(np.int64) - sizes) * (rolls[:, 1:2] < self.p)
        before = (extra * rolls[:, 2:]).astype(np.int64)
        return np.concatenate([before, extra - before], axis=1)
