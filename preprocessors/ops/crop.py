"""The ways to choose a box from an image's size."""

import math

import numpy as np

from preprocessors.jit import brief_kernel
from preprocessors.ops.base import refuse
from preprocessors.ops.geometry import Crop
from preprocessors.ops.rng import RowRng

_TRIES = 10


class CropCenter(Crop):
    sets_size = True
    size: tuple[int, int]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        boxes = np.full((len(sizes), 4), (0, 0, *self.size))
        boxes[:, :2] = np.rint((sizes - self.size) / 2)  # halves go to the even side, as in torchvision
        return boxes


class CropAnywhere(Crop):
    random = sets_size = True
    size: tuple[int, int]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        boxes = np.full((len(sizes), 4), (0, 0, *self.size))
        slack = sizes - boxes[:, 2:]
        refuse(slack < 0, sizes, self._too_small)
        boxes[:, :2] = rng.uniform(2) * (slack + 1)
        return boxes

    def acts(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return (params[:, 2:] != sizes).any(axis=1)

    def _too_small(self, size: str) -> str:
        height, width = self.size
        return f"at {size} it is smaller than the {height}×{width} crop. Resize first, or set pad_if_needed=True."


class CropArea(Crop):
    """A box of random area and aspect ratio."""

    random = True
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        boxes = np.empty((len(sizes), 4), np.int64)
        boxes[:, 2:] = sizes
        _draw_areas(boxes, rng.uniform(2 + 2 * _TRIES), *self.scale, *self.ratio)
        return boxes


@brief_kernel
def _draw_areas(boxes: np.ndarray, rolls: np.ndarray, least: float, most: float, narrow: float, wide: float) -> None:
    """Replace each whole-image box with a drawn one."""
    for row in range(len(boxes)):
        height, width = boxes[row, 2], boxes[row, 3]
        for attempt in range(1, _TRIES + 1):
            area = height * width * (least + (most - least) * rolls[row, 2 * attempt])
            ratio = narrow * (wide / narrow) ** rolls[row, 2 * attempt + 1]
            h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < h <= height and 0 < w <= width:
                top, left = int(rolls[row, 0] * (height - h + 1)), int(rolls[row, 1] * (width - w + 1))
                break
        else:
            h, w = height, width
            if width / height < min(narrow, wide):
                h = max(round(width / min(narrow, wide)), 1)
            elif width / height > max(narrow, wide):
                w = max(round(height * max(narrow, wide)), 1)
            top, left = (height - h) // 2, (width - w) // 2
        boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3] = top, left, h, w
