"""From planes of Y, Cb and Cr to pixels, with libjpeg's upsampling and rounding.

The planes lie `size` bytes apart in one array, with one row stride. They are followed by two spare rows, and every
row by at least `RUN` spare bytes.
"""

import numpy as np

from preprocessors.jit import kernel
from preprocessors.simd import get, put
from preprocessors.simd.intrinsics import Int, intrinsic
from preprocessors.simd.lanes import I8, I16, I32, Lanes, clamp, interleave
from preprocessors.simd.memory import Array

RUN = 32  # pixels made at once; the last run of a row spills into the next row, or past the end


@kernel
def paint(
    planes: np.ndarray,
    size: int,
    stride: int,
    plane_height: int,
    plane_width: int,
    across: int,
    down: int,
    y: int,
    x: int,
    height: int,
    width: int,
    channels: int,
    out: np.ndarray,
) -> None:
    """Write a box of the planes to `out` as HWC pixels.

    A chroma sample covers `across` × `down` pixels; both are 0 if there is no chroma.
    """
    spare = 3 * size
    for i in range(0 if across else 2 * stride):
        put(planes, spare + i, 128)
    last_row, last_column = (plane_height - 1) >> (down >> 1), (plane_width - 1) >> 1
    for row in range(2 * (last_row + 1) if across == 2 else 0):  # samples at an edge are their own neighbours
        at = (1 + (row & 1)) * size + (row >> 1) * stride
        put(planes, at - 1, get(planes, at))
        put(planes, at + last_column + 1, get(planes, at + last_column))

    for row in range(y, y + height):
        luma, to = row * stride + x, (row - y) * width * channels
        blue, red = (luma + size, luma + 2 * size) if across == 1 else (spare + (x & 1), spare + stride + (x & 1))
        if across == 2:
            near = far = row
            left_bias, right_bias = 4, 8
            if down == 2:
                near, far = row >> 1, min(max((row >> 1) + (row & 1) * 2 - 1, 0), last_row)
                left_bias, right_bias = 8, 7
            for plane in range(2):
                at, i = (1 + plane) * size + (x >> 1), 0
                while i < width + (x & 1):
                    target = spare + plane * stride + i
                    _upsample(planes, at + near * stride, at + far * stride, left_bias, right_bias, target)
                    at, i = at + RUN // 2, i + RUN
        i = 0
        while i < width:
            if channels == 3:
                _rgb(planes, luma + i, blue + i, red + i, out, to + 3 * i)
            elif channels == 4:
                _rgba(planes, luma + i, blue + i, red + i, out, to + 4 * i)
            else:
                _grey(planes, luma + i, blue + i, red + i, out, to + i)
            i += RUN


@intrinsic
def _upsample(planes: Array, near: Int, far: Int, left_bias: Int, right_bias: Int, to: Int) -> None:
    """Weigh the nearest chroma sample 3 to 1 against the next nearest, along each axis."""

    def column(offset: int) -> Lanes:
        first, second = (planes.read(at + offset, RUN // 2) for at in (near, far))
        return first.to(I16) * 3 + second.to(I16)

    centre = column(0) * 3
    planes.write(to, interleave([centre + column(-1) + left_bias >> 4, centre + column(1) + right_bias >> 4]))


def _colours(planes: Array, *starts: Lanes) -> list[Lanes]:
    luma, blue, red = (planes.read(at, RUN).to(I32) for at in starts)
    blue, red = blue - 128, red - 128
    changes = [red * 91881, blue * -22554 + red * -46802, blue * 116130]  # JFIF's factors, with 16 fraction bits
    return [clamp(luma.to(I16) + (change + 32768 >> 16).to(I16), 0, 255).to(I8) for change in changes]


@intrinsic
def _rgb(planes: Array, luma: Int, blue: Int, red: Int, out: Array, to: Int) -> None:
    out.write(to, interleave(_colours(planes, luma, blue, red)))


@intrinsic
def _rgba(planes: Array, luma: Int, blue: Int, red: Int, out: Array, to: Int) -> None:
    colours = _colours(planes, luma, blue, red)
    out.write(to, interleave([*colours, colours[0] | 255]))


@intrinsic
def _grey(planes: Array, luma: Int, blue: Int, red: Int, out: Array, to: Int) -> None:
    """Pillow's grey. It differs from the file's own luma wherever a colour was clipped."""
    r, g, b = (colour.to(I32) for colour in _colours(planes, luma, blue, red))
    out.write(to, r * 19595 + g * 38470 + b * 7471 + 32768 >> 16)
