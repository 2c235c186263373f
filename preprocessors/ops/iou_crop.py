"""RandomIoUCrop, the one draw that looks at the boxes."""

import numpy as np
from torchvision import tv_tensors

from preprocessors.jit import brief_kernel, helper
from preprocessors.ops.geometry import Crop
from preprocessors.ops.rng import RowRng, roll

_ROUNDS = 1000  # torchvision never gives up, and hangs where no crop can do and no option is 1


class CropByOverlap(Crop):
    """A box that holds a box's centre and overlaps it enough, or else the whole image."""

    random = True
    needs = tv_tensors.BoundingBoxes
    scale: tuple[float, float]
    ratio: tuple[float, float]
    overlaps: tuple[float, ...]
    trials: int

    def draw(self, sizes: np.ndarray, rng: RowRng, boxes: list[np.ndarray] | None = None) -> np.ndarray:
        """`boxes` are each row's, as XYXY."""
        crops = np.concatenate([np.zeros_like(sizes), sizes], axis=1)
        if boxes:
            ends, corners = np.cumsum([0, *map(len, boxes)]), np.concatenate(boxes, dtype=np.float64)
            settings = np.array([*self.scale, *self.ratio]), np.array(self.overlaps), self.trials
            _draw_crops(crops, corners, ends, rng.keys, rng.salt, *settings)
        return crops

    def acts(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return (params[:, 2:] != sizes).any(axis=1)


@brief_kernel
def _draw_crops(
    crops: np.ndarray,
    boxes: np.ndarray,
    ends: np.ndarray,
    keys: np.ndarray,
    salt: int,
    ranges: np.ndarray,
    overlaps: np.ndarray,
    trials: int,
) -> None:
    least, span = ranges[0], ranges[1] - ranges[0]
    for row in range(len(crops)):
        height, width, key, needed = crops[row, 2], crops[row, 3], keys[row], 0.0
        for attempt in range(_ROUNDS * trials):
            at = 5 * attempt
            if attempt % trials == 0:
                needed = overlaps[int(roll(key, salt, at) * len(overlaps))]
                if needed >= 1:
                    break
            h = int(height * (least + span * roll(key, salt, at + 1)))
            w = int(width * (least + span * roll(key, salt, at + 2)))
            top, left = int((height - h) * roll(key, salt, at + 3)), int((width - w) * roll(key, salt, at + 4))
            if h < 1 or w < 1 or not ranges[2] <= w / h <= ranges[3]:
                continue
            if _best_overlap(boxes[ends[row] : ends[row + 1]], left, top, left + w, top + h) >= needed:
                crops[row, 0], crops[row, 1], crops[row, 2], crops[row, 3] = top, left, h, w
                break


@helper
def _best_overlap(boxes: np.ndarray, left: int, top: int, right: int, bottom: int) -> float:
    """The largest IoU with a box whose centre is inside. With none, less than any threshold."""
    best = -np.inf
    for i in range(len(boxes)):
        x0, y0, x1, y1 = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
        if left < (x0 + x1) / 2 < right and top < (y0 + y1) / 2 < bottom:
            shared = (min(x1, right) - max(x0, left)) * (min(y1, bottom) - max(y0, top))
            best = max(best, shared / ((x1 - x0) * (y1 - y0) + (right - left) * (bottom - top) - shared))
    return best
