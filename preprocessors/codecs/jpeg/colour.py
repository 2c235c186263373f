"""From planes of Y, Cb and Cr to pixels, with libjpeg's upsampling and rounding.

The planes lie `size` bytes apart in one array, with one row stride. They are followed by two spare rows, and every
row by at least `RUN` spare bytes.
"""

from typing import Any

import numpy as np

from preprocessors.codecs.jpeg.lanes import Lanes, interleave
from preprocessors.codecs.jpeg.words import Array, get, operation, put
from preprocessors.jit import kernel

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


@operation
def _upsample(builder: Any, planes: Array, near: Any, far: Any, left_bias: Any, right_bias: Any, to: Any) -> None:
    """Weigh the nearest chroma sample 3 to 1 against the next nearest, along each axis."""

    def column(offset: int) -> Lanes:
        first, second = (Lanes.load(planes, builder.add(at, at.type(offset)), RUN // 2) for at in (near, far))
        return first.resize(16) * 3 + second.resize(16)

    centre = column(0) * 3
    interleave([centre + column(-1) + left_bias >> 4, centre + column(1) + right_bias >> 4]).store(planes, to)


def _colours(planes: Array, *starts: Any) -> list[Lanes]:
    luma, blue, red = (Lanes.load(planes, at, RUN).resize(32) for at in starts)
    blue, red = blue - 128, red - 128
    changes = [red * 91881, blue * -22554 + red * -46802, blue * 116130]  # JFIF's factors, with 16 fraction bits
    return [(luma.resize(16) + (change + 32768 >> 16).resize(16)).clip(0, 255).resize(8) for change in changes]


@operation
def _rgb(builder: Any, planes: Array, luma: Any, blue: Any, red: Any, out: Array, to: Any) -> None:
    interleave(_colours(planes, luma, blue, red)).store(out, to)


@operation
def _rgba(builder: Any, planes: Array, luma: Any, blue: Any, red: Any, out: Array, to: Any) -> None:
    colours = _colours(planes, luma, blue, red)
    interleave([*colours, colours[0] | 255]).store(out, to)


@operation
def _grey(builder: Any, planes: Array, luma: Any, blue: Any, red: Any, out: Array, to: Any) -> None:
    """Pillow's grey. It differs from the file's own luma wherever a colour was clipped."""
    r, g, b = (colour.resize(32) for colour in _colours(planes, luma, blue, red))
    (r * 19595 + g * 38470 + b * 7471 + 32768 >> 16).store(out, to)
