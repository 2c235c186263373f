"""Pad, and the padding that crops ask for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.ops.base import Op, fills_of, refuse
from preprocessors.ops.geometry import Border, Crop, Pad
from preprocessors.ops.lower import lowers
from preprocessors.ops.matrices import stretching
from preprocessors.ops.rng import RowRng

Margins = tuple[int, ...]  # top, left, bottom, right


@dataclass(frozen=True)
class PadBy(Pad):
    """Add margins. Where that is still short of `at_least`, add the whole shortfall on both sides."""

    margins: Margins
    at_least: tuple[int, int] | None = None

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        margins = np.full((len(sizes), 4), self.margins)
        if self.at_least is not None:
            margins += np.tile(np.maximum(self.at_least - self.sizes_after(sizes, margins), 0), 2)
        if self.border >= Border.REFLECT and not self.repeats:
            too_wide = margins > np.tile(sizes - (self.border is Border.REFLECT), 2)
            refuse(too_wide, sizes, lambda size: f"at {size} it is too small to mirror that far. Pad by less.")
        return margins


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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


def margins_of(padding: Any) -> Margins:
    """From torchvision's one, two or four values, which start at the left."""
    values = [int(value) for value in (padding if hasattr(padding, "__len__") else [padding])]
    if len(values) not in (1, 2, 4):
        raise ValueError(f"Padding takes 1, 2 or 4 values, not {padding}.")
    left, top, right, bottom = values * (4 // len(values))
    return top, left, bottom, right


def pad(transform: Any, margins: Margins, at_least: tuple[int, int] | None = None) -> tuple[Op, ...]:
    ops: list[Op] = []
    if min(margins) < 0:
        ops.append(Trim(tuple(max(-margin, 0) for margin in margins), max(margins) > 0))
    if max(margins) > 0 or at_least:
        border, fills = Border[transform.padding_mode.upper()], fills_of(transform)
        ops.append(PadBy(tuple(max(margin, 0) for margin in margins), at_least, border=border, fills=fills))
    return tuple(ops)


@lowers(v1.Pad, v2.Pad)
def _pad(transform: Any) -> tuple[Op, ...]:
    return pad(transform, margins_of(transform.padding))
