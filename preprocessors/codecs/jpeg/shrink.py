"""Shrink a plane by averaging, which is what libjpeg's reduced inverse DCTs compute, up to rounding."""

import numpy as np

from preprocessors.codecs.jpeg.colour import RUN
from preprocessors.jit import kernel
from preprocessors.simd.intrinsics import Int, intrinsic
from preprocessors.simd.lanes import I16
from preprocessors.simd.memory import Array


@kernel
def reduce(
    planes: np.ndarray, start: int, stride: int, top: int, height: int, width: int, across: int, down: int
) -> None:
    """Average cells of `across` × `down` samples, in place, to leave `height` rows from `top`, `width` wide.

    `across` and `down` are powers of two, and `down` is `across` or twice that.
    """
    while down > 1:
        across, down = across // 2, down // 2
        for row in range(height * down):
            source, target, i = start + 2 * row * stride, start + row * stride, 0
            while i < width * max(across, 1):
                bias = 1 + (top * down + row & 1)  # rows round halves down and up in turn, to keep the brightness
                if across:
                    _average_squares(planes, source + 2 * i, source + 2 * i + stride, bias, target + i)
                else:
                    _average_rows(planes, source + i, source + i + stride, bias - 1, target + i)
                i += RUN // 2


@intrinsic
def _average_squares(planes: Array, upper: Int, lower: Int, bias: Int, to: Int) -> None:
    sums = planes.read(upper, RUN).to(I16) + planes.read(lower, RUN).to(I16)
    planes.write(to, sums.pick(range(0, RUN, 2)) + sums.pick(range(1, RUN, 2)) + bias >> 2)


@intrinsic
def _average_rows(planes: Array, upper: Int, lower: Int, bias: Int, to: Int) -> None:
    sums = planes.read(upper, RUN // 2).to(I16) + planes.read(lower, RUN // 2).to(I16)
    planes.write(to, sums + bias >> 1)
