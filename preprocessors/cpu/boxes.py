"""Copy boxes out of images."""

import numpy as np

from preprocessors import simd
from preprocessors.images import ADDRESS, CHANNEL_STRIDE, HEIGHT, PIXEL_STRIDE, ROW_STRIDE, WIDTH
from preprocessors.jit import kernel


@kernel
def copy_boxes(
    sources: np.ndarray, corners: np.ndarray, targets: np.ndarray, channels: int, itemsize: int, start: int, stop: int
) -> None:
    """Fill rows `start` to `stop` of `targets`, which have their sources' pixel strides, from `corners` (N, 2) on."""
    for row in range(start, stop):
        source, target, top, left = sources[row], targets[row], corners[row, 0], corners[row, 1]
        if min(top, left) < 0 or top + target[HEIGHT] > source[HEIGHT] or left + target[WIDTH] > source[WIDTH]:
            raise AssertionError("The box reaches outside its source.")
        stride = source[PIXEL_STRIDE]
        planes = channels if stride == 1 else 1
        line_bytes = ((target[WIDTH] - 1) * stride + channels // planes) * itemsize
        for plane in range(planes):
            for y in range(target[HEIGHT]):
                read = plane * source[CHANNEL_STRIDE] + (top + y) * source[ROW_STRIDE] + left * stride
                write = plane * target[CHANNEL_STRIDE] + y * target[ROW_STRIDE]
                simd.copy_bytes(target[ADDRESS] + write * itemsize, source[ADDRESS] + read * itemsize, line_bytes)
