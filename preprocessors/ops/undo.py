"""The ops that take predictions back through a step."""

from typing import Any

import numpy as np
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from preprocessors.ops.base import ByType, Motion, Op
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


_PROJECT = Project(filter=Filter.BILINEAR, fills=ByType(()))
RESIZE = Resample(filter=Filter.NEAREST_EXACT, antialias=True)


def undo_for_points(op: Motion, sizes: np.ndarray, params: np.ndarray) -> tuple[Op, np.ndarray]:
    """`op` has a matrix, and was drawn with these sizes and parameters."""
    return (op, params) if isinstance(op, Flip) else _projection(op.forward(sizes, params), sizes)


def undo_for_pixels(op: Motion, sizes: np.ndarray, params: np.ndarray, border: Border) -> tuple[Op, np.ndarray]:
    """`border` says what stands where a crop took pixels away."""
    if isinstance(op, Crop):
        margins = [params[:, :2], sizes - params[:, :2] - params[:, 2:]]
        return Pad(border=border), np.concatenate(margins, axis=1)
    if isinstance(op, Pad):
        return Crop(), np.concatenate([params[:, :2], sizes], axis=1)
    if isinstance(op, Warp):
        return _projection(np.linalg.inv(op.matrices(sizes, params)), sizes)
    return (op, params) if isinstance(op, Flip) else (RESIZE, sizes)


def _projection(matrices: Any, sizes: np.ndarray) -> tuple[Op, np.ndarray]:
    return _PROJECT, np.concatenate([matrices.reshape(-1, 9), sizes], axis=1)
