"""FiveCrop and TenCrop."""

from typing import Any

import numpy as np
import torch

from preprocessors.ops.base import refuse
from preprocessors.ops.geometry import Crop
from preprocessors.ops.pixels import Fan
from preprocessors.ops.rng import RowRng


class CropCorner(Crop):
    size: tuple[int, int]
    corner: tuple[int, int]  # 1 for the bottom and for the right

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return np.concatenate([(sizes - self.size) * self.corner, np.full_like(sizes, self.size)], axis=1)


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
