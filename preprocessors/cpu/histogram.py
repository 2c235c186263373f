"""Count the levels of a plane of bytes, and make the table that equalizes them."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from preprocessors.cpu.simd import peek
from preprocessors.jit import helper, intrinsic, pointer_at

# Neighbours often share a level, and a count would wait for the one before it. So they go to different lines.
_LINES = 4
_LINE = 256 + 8  # lines a multiple of 4096 bytes apart would seem to the processor to overlap
_ROOM = 256 + 8 * _LINES * _LINE


@intrinsic
def table_room(_: Any) -> Any:
    """The address of memory for `fill_equalizer`, on the stack of the kernel that calls this."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        word = context.get_value_type(types.int64)
        return builder.ptrtoint(cgutils.alloca_once(builder, word, _ROOM // 8), word)

    return types.int64(), emit


@intrinsic
def _items(_: Any, address: Any, tag: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return pointer_at(builder, args[0], context.get_value_type(tag))

    return types.CPointer(tag)(types.int64, tag), emit


@helper
def fill_equalizer(room: int, plane: int, count: int) -> None:
    """Start `room` with the level that each of the 256 becomes."""
    table, pixels, counts = _items(room, np.uint8(0)), _items(plane, np.uint8(0)), _items(room + 256, np.int64(0))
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
