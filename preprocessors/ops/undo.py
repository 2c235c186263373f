"""The ops that take predictions back through a step."""

from typing import Any

import numpy as np
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from preprocessors.ops.base import ByType, Op
from preprocessors.ops.geometry import Border, Crop, Filter, Flip, Pad, Resample
from preprocessors.ops.warp import Warp


class Project(Warp):
    """Parameters: a matrix from the result to the source, then the new height and width."""

    projective = True
    in_pil = False

    def sizes_after(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return params[:, 9:].astype(np.int64)

    def matrices(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return params[:, :9].reshape(-1, 3, 3)

    def _call(self, image: Any, params: list[Any], **options: Any) -> Any:
        """For coordinates only: torchvision cannot warp pixels to another size."""
        canvas = tv_tensors.wrap(image, like=image, canvas_size=(int(params[9]), int(params[10])))
        return F.perspective(canvas, None, None, coefficients=[value / params[8] for value in params[:8]])


PROJECT = Project(filter=Filter.BILINEAR, fills=ByType(()))
RESIZE = Resample(filter=Filter.NEAREST_EXACT, antialias=True)


def undo_for_pixels(op: Op, size: tuple[int, int], params: list[Any], border: Border) -> tuple[Op, list[Any]]:
    """For one row. `op` has a matrix, and `border` says what stands where a crop took pixels away."""
    if isinstance(op, Crop):
        top, left, height, width = params
        return Pad(border=border), [top, left, size[0] - top - height, size[1] - left - width]
    if isinstance(op, Pad):
        return Crop(), [*params[:2], *size]
    if isinstance(op, Warp):
        return PROJECT, [*np.linalg.inv(op.matrices(np.array([size]), np.array([params]))).flat, *size]
    return (op, params) if isinstance(op, Flip) else (RESIZE, [*size])
