"""FiveCrop and TenCrop."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.ops.base import Op, pair, refuse
from preprocessors.ops.containers import branch
from preprocessors.ops.crop import CropCenter
from preprocessors.ops.geometry import Crop, Flip
from preprocessors.ops.lower import lowers
from preprocessors.ops.pixels import Fan
from preprocessors.ops.rng import RowRng


@dataclass(frozen=True)
class CropCorner(Crop):
    size: tuple[int, int]
    corner: tuple[int, int]  # 1 for the bottom and for the right

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return np.concatenate([(sizes - self.size) * self.corner, np.full_like(sizes, self.size)], axis=1)


@dataclass(frozen=True)
class Crops(Fan):
    """A tuple of crops."""

    size: tuple[int, int]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        refuse(
            sizes < self.size, sizes, lambda size: f"at {size} it is smaller than crops of {self.size}. Resize first."
        )
        return sizes[:, :0]

    def combine(self, image: torch.Tensor, results: list[Any], params: list[Any]) -> Any:
        return tuple(results)


def _five(size: tuple[int, int]) -> list[Op]:
    return [*(CropCorner(size, (bottom, right)) for bottom in (0, 1) for right in (0, 1)), CropCenter(size)]


@lowers(v1.FiveCrop, v2.FiveCrop)
def _five_crop(transform: Any) -> tuple[Op, ...]:
    size = pair(transform.size)
    return (Crops(tuple(branch("", crop) for crop in _five(size)), size),)


@lowers(v1.TenCrop, v2.TenCrop)
def _ten_crop(transform: Any) -> tuple[Op, ...]:
    size, flip = pair(transform.size), Flip(axis=0 if transform.vertical_flip else 1, p=1.0)
    return (Crops(tuple(branch("", *first, crop) for first in ((), (flip,)) for crop in _five(size)), size),)
