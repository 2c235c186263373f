"""Count the levels of a plane of bytes, and make the tables that equalize or stretch them."""

from typing import Annotated

import numpy as np
from numba import types
from numba.core import cgutils

from preprocessors.jit import helper
from preprocessors.simd import peek
from preprocessors.simd.intrinsics import Int, intrinsic
from preprocessors.simd.lanes import I8, I64, Lanes, builder
from preprocessors.simd.memory import address_of, pointer

# Neighbours often share a level, and a count would wait for the one before it. So they go to different lines.
_LINES = 4
_LINE = 256 + 8  # lines a multiple of 4096 bytes apart would seem to the processor to overlap
_ROOM = 256 + 8 * _LINES * _LINE


@intrinsic
def table_room() -> Int:
    """The address of memory for `fill_equalizer`, on the stack of the kernel that calls this."""
    return address_of(cgutils.alloca_once(builder(), I64, _ROOM // 8))


@intrinsic
def _bytes(address: Int) -> Annotated[Lanes, types.CPointer(types.uint8)]:
    return Lanes(pointer(address, I8))


@intrinsic
def _counts(address: Int) -> Annotated[Lanes, types.CPointer(types.int64)]:
    return Lanes(pointer(address, I64))


@helper
def fill_equalizer(room: int, plane: int, count: int) -> None:
    """Start `room` with the level that each of the 256 becomes."""
    table, pixels, counts = _bytes(room), _bytes(plane), _counts(room + 256)
    for i in range(_LINES * _LINE):
        counts[i] = 0
    for i in range(count >> 3):
        word = peek(plane + 8 * i)
        for j in range(8):
            counts[j % _LINES * _LINE + (word >> 8 * j & 255)] += 1
    for i in range(count & -8, count):
        counts[pixels[i]] += 1
    brightest = 0
    for level in range(256):
        for line in range(1, _LINES):
            counts[level] += counts[line * _LINE + level]
        brightest = counts[level] or brightest
    step = (count - brightest) // 255
    below, inverse = (step >> 1) + 0.5, 1 / step  # the half keeps a product clear of whole numbers, as dividing is slow
    for level in range(256):
        table[level] = min(np.int64(below * inverse), 255) if step else level
        below += counts[level]


@helper
def fill_stretcher(room: int, least: float, most: float, bias: float) -> None:
    """The same for Pillow's autocontrast."""
    table, scale = _bytes(room), 255 / (most - least)
    for level in range(256):
        table[level] = min(max(np.int64(level * scale - least * scale + bias), 0), 255) if least < most else level
