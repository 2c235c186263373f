"""Undo PNG's filters, several lines at a time.

A pixel needs those to its left and above, so no line can be vectorised alone. Each line of a band runs one pixel
behind the one above it instead, and a vector holds one pixel of each.
"""

import numpy as np

from preprocessors import simd
from preprocessors.jit import kernel
from preprocessors.simd import LANES, memory
from preprocessors.simd.intrinsics import Int, Vector, intrinsic
from preprocessors.simd.lanes import F32, I8, I16, I32, assemble, maximum, vector_of, where

NONE, SUB, UP, AVERAGE, PAETH = range(5)
_BAND = LANES // 2  # lines; a pixel is four 16-bit lanes, of which those beyond its channels go unused


@kernel
def unfilter(lines: np.ndarray, out: np.ndarray) -> None:
    """Fill the dense HWC `out`. Each of `lines` is a filter's number and at least a row of `out`."""
    height, width, channels = out.shape
    length, pitch = width * channels, (width + _BAND) * channels + 4
    # The band's lines, then the line above it and its results. Filters take what is outside the picture for black.
    strips, methods = np.zeros((2 * _BAND + 1, pitch), np.uint8), np.zeros((_BAND, 4), np.int16)
    filtered, above = np.int64(strips.ctypes.data), np.int64(strips[_BAND].ctypes.data)
    for top in range(0, height, _BAND):
        count = min(_BAND, height - top)
        for i in range(count):
            methods[i] = lines[top + i, 0]
            simd.copy_bytes(filtered + i * (pitch + channels), np.int64(lines[top + i].ctypes.data) + 1, length)
        method = simd.load(np.int64(methods.ctypes.data), simd.FLOAT)
        left = corner = simd.splat(np.float32(0))
        for at in range(0, (width + _BAND - 1) * channels, channels):
            up = _from_above(left, above + at)
            left, corner = _restore(filtered + at, above + pitch + at, pitch, method, left, up, corner), up
        for i in range(count):
            simd.copy_bytes(np.int64(out[top + i].ctypes.data), above + pitch + i * (pitch + channels), length)
        simd.copy_bytes(np.int64(strips[_BAND].ctypes.data), np.int64(out[top + count - 1].ctypes.data), length)


@intrinsic
def _from_above(last: Vector, first_line: Int) -> Vector:
    """Each line takes the pixel that the one above has just made."""
    first = memory.read(first_line, vector_of(I8, 4)).to(I16).pick(list(range(4)) * _BAND)
    return first.pick([*range(4), *range(4 * _BAND, 8 * _BAND - 4)], last.view(I16)).view(F32)


@intrinsic
def _restore(source: Int, target: Int, pitch: Int, method: Vector, left: Vector, up: Vector, corner: Vector) -> Vector:
    method, left, up, corner = (each.view(I16) for each in (method, left, up, corner))
    down, across = up - corner, left - corner
    from_left, from_up, from_corner = (maximum(x, 0 - x) for x in (down, across, down + across))
    nearest = where((from_left > from_up) | (from_left > from_corner), where(from_up > from_corner, corner, up), left)
    plain = where(method.equals(AVERAGE), (left + up) >> 1, where(method.equals(UP), up, where(method > NONE, left, 0)))
    filtered = assemble(I32, _BAND, (memory.read(source + pitch * i, I32) for i in range(_BAND))).view(I8)
    pixels = (filtered.to(I16) + where(method.equals(PAETH), nearest, plain)) & 255
    for i in range(_BAND):
        memory.write(target + pitch * i, pixels.to(I8).view(I32).lane(i))
    return pixels.view(F32)
