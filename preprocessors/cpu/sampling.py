"""The vector work of a warp, for LANES neighbouring pixels of the result.

They sample a canvas: a copy of the source with one 32-bit word for each pixel, which holds up to four uint8
channels or one float32. One fetch then serves every channel, and a margin takes the place of bounds checks.
A canvas is passed as (address of the first pixel, height, width).
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numba import types
from numba.core import cgutils

from preprocessors.jit import helper
from preprocessors.simd import BYTES, LANES
from preprocessors.simd.intrinsics import VECTOR, Bool, Float, Int, Tag, Vector, intrinsic
from preprocessors.simd.lanes import (
    F32,
    F64,
    I8,
    I32,
    I64,
    Lanes,
    assemble,
    builder,
    call,
    constants,
    emit,
    floor,
    fma,
    vector_of,
    where,
)
from preprocessors.simd.memory import read, read_some, write, write_some

NOTES = 4  # vectors that `locate` writes
MARGIN = 2  # words between lines, and lines above and below

Point = Annotated[Sequence[Lanes], types.UniTuple(VECTOR, 2)]
Neighbours = Annotated[Sequence[Lanes], types.UniTuple(VECTOR, 9)]


@intrinsic
def pack(target: Int, planes: list[Lanes], offset: Int, count: Int, tag: Tag) -> None:
    """Write LANES words, from at most `count` values at `offset` in each of four `planes` (for float32, the first)."""
    if tag == types.float32:
        words = read_some(planes[0] + offset, I32, count)
    else:
        words = read_some(planes[0] + offset, I8, count).to(I32)
        for i in (1, 2, 3):
            words |= read_some(planes[i] + offset, I8, count).to(I32) << 8 * i
    write(target, words)


@helper
def entries(row: np.ndarray) -> Any:
    """The matrix that starts an array, as a tuple, which no store can change and so stays in registers."""
    return row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7], row[8]


@intrinsic
def project(matrix: list[Lanes], x: Lanes, y: Lanes, projective: Bool) -> Point:
    """Nine floats times the points from (x, y) rightwards. Each product rounds, as in torch; float64 is floored."""
    element, entries = matrix[0].element, [entry.spread() for entry in matrix]
    xs = constants(element, range(LANES)) + x
    *point, depth = (entries[i] * xs + entries[i + 1] * y + entries[i + 2] for i in (0, 3, 6))
    slots = [cgutils.alloca_once_value(builder(), position.value) for position in point]
    with builder().if_then(projective.value):
        for position, slot in zip(point, slots, strict=True):
            emit("store", position / depth - (0 if element == F64 else 1), slot)
    point = [emit("load", slot) for slot in slots]
    return [floor(position).to(F32) for position in point] if element == F64 else point


@intrinsic
def displace(point: Point, xs: Int, ys: Int) -> Point:
    """Add the float32 vectors at two addresses."""
    return point[0] + read(xs, vector_of(F32)), point[1] + read(ys, vector_of(F32))


@intrinsic
def in_pixels(point: Point, canvas: list[Lanes]) -> Point:
    """From a grid that runs from -1 to 1."""
    return [fma(position + 1, side * 0.5, -0.5) for position, side in zip(point, _sides(canvas), strict=True)]


@intrinsic
def locate(notes: Int, point: Point, canvas: list[Lanes], blends: Bool) -> None:
    """Write NOTES vectors: which word to fetch and, if it `blends`, the point's fractions and share on the image."""
    width, height = _sides(canvas)
    x, y = _below(_above(point[0], -MARGIN), width), _below(_above(point[1], -MARGIN), height)
    stride = canvas[2] + MARGIN

    def note(x: Lanes, y: Lanes, *others: Lanes) -> None:
        for i, values in enumerate([y.to(I32) * stride + x.to(I32), *others]):
            write(notes + i * BYTES, values)

    with builder().if_else(blends.value) as (bilinear, closest):
        with bilinear:
            left, top = floor(x), floor(y)
            note(left, top, x - left, y - top, _share(x, width) * _share(y, height))
        with closest:
            note(call("rint", x), call("rint", y))


@intrinsic
def nearest(notes: Int, canvas: list[Lanes]) -> Vector:
    """The words that `locate` noted."""
    return _fetch(notes, canvas, F32, 0)


@intrinsic
def neighbours(notes: Int, canvas: list[Lanes]) -> Neighbours:
    """The four words around each point that `locate` noted, their weights, and its share on the image."""
    words = []
    for down in (0, 1):
        pairs = _fetch(notes, canvas, I64, down).view(F32)
        words += [pairs.pick(range(first, 2 * LANES, 2)) for first in (0, 1)]
    x, y, share = (read(notes + i * BYTES, vector_of(F32)) for i in range(1, NOTES))
    return [*words, *(a * b for a in (1 - y, y) for b in (1 - x, x)), share]


@intrinsic
def blend(around: Neighbours, channel: Int, fill: Float, fades: Bool, tag: Tag) -> Vector:
    """One channel of `neighbours`, as words for `put_channel`'s 0. If it `fades`, it goes to `fill` off the image."""
    values, weights, share = around[:4], around[4:8], around[8]
    if tag == types.uint8:
        values = [(_byte(words, channel) & 255).to(F32) for words in values]
    total = values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total = fma(value, weight, total)
    total = where(fades, (total - fill) * share + fill, total)
    # Adding 2**23 rounds to even, and leaves the level in the lowest byte.
    return total + 2**23 if tag == types.uint8 else total


@intrinsic
def put_channel(target: Int, words: Vector, channel: Int, count: Int, tag: Tag) -> None:
    """Write one channel of at most `count` words."""
    write_some(target, _byte(words, channel).to(I8) if tag == types.uint8 else words, count)


def _sides(canvas: list[Lanes]) -> tuple[Lanes, Lanes]:
    _, height, width = canvas
    return width.to(F32).spread(), height.to(F32).spread()


def _fetch(notes: Lanes, canvas: list[Lanes], element: Any, down: int) -> Lanes:
    """The noted words, or those `down` lines below. Plain loads beat the gather instructions, by 20% on Zen 5."""
    first = canvas[0] + (canvas[2] + MARGIN) * (4 * down)
    offsets = (read(notes + 4 * lane, I32).to(I64, signed=True) * 4 for lane in range(LANES))
    return assemble(element, LANES, (read(first + offset, element) for offset in offsets))


def _above(x: Lanes, least: Lanes | float) -> Lanes:
    """Unlike `maximum`, it replaces a NaN."""
    return where(x > least, x, least)


def _below(x: Lanes, most: Lanes | float) -> Lanes:
    return where(x < most, x, most)


def _share(position: Lanes, side: Lanes) -> Lanes:
    """How much of a pixel at `position` lies on the image."""
    return _above(_below(_below(position + 1, side - position), 1), 0)


def _byte(words: Lanes, channel: Lanes) -> Lanes:
    return words.view(I32).unsigned_shift(channel * 8)
