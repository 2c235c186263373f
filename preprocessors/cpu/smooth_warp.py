"""Pillow's bilinear and bicubic warps of uint8 images. A pixel whose centre falls off the source is the fill.

The source is copied to a canvas as for `cpu/warp.py`, with its edge pixels repeated around it.
"""

import functools
from collections.abc import Sequence

import numpy as np

from preprocessors.cpu import sampling
from preprocessors.cpu.memory import keep, resolve
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import helper, kernel
from preprocessors.ops.geometry import Filter
from preprocessors.ops.pixels import Kernel, Work
from preprocessors.ops.warp import PIL_NUDGE
from preprocessors.simd import BYTES, LANES
from preprocessors.simd.intrinsics import Bool, Int, intrinsic
from preprocessors.simd.lanes import (
    F32,
    F64,
    I8,
    I32,
    I64,
    Lanes,
    assemble,
    builder,
    clamp,
    constants,
    floor,
    fma,
    vector_of,
    where,
)
from preprocessors.simd.memory import read, write, write_some

_EDGE = 2  # pixels on each side of the canvas
_NOTES = 4  # vectors that `_locate` writes


def bind(work: Work) -> Kernel:
    op, sizes = work.op, work.sources[:, HEIGHT : WIDTH + 1]
    matrices, fill = op.matrices(sizes, work.params).reshape(-1, 9), np.array(op.fill or (0,) * work.form.channels)
    room, widest = int((sizes + 2 * _EDGE).prod(axis=1).max()) + LANES, int(work.targets[:, WIDTH].max())
    settings = op.projective, op.filter is Filter.BICUBIC, room, widest
    return functools.partial(_warp, work.sources, work.targets, matrices.copy(), fill.astype(np.int64), *settings)


@kernel
def _warp(
    sources: np.ndarray,
    targets: np.ndarray,
    matrices: np.ndarray,
    fill: np.ndarray,
    projective: bool,
    cubic: bool,
    room: int,
    widest: int,
    scratch: int,
    start: int,
    stop: int,
) -> None:
    memory, last = np.empty(room + _NOTES * (widest + 2 * LANES), np.int32), len(fill) - 1
    line, fills = (np.int64(memory.ctypes.data) + 4 * room + BYTES) & -BYTES, (fill[0], fill[min(1, last)], fill[last])
    for row in range(start, stop):
        height, width, matrix = targets[row, HEIGHT], targets[row, WIDTH], sampling.entries(matrices[row])
        canvas, target = _paint(memory, sources[row], last, scratch), resolve(targets[row, ADDRESS], scratch)
        planes = target, target + min(1, last) * height * width, target + last * height * width
        for y in range(height):
            for x in range(0, width, LANES):
                _locate(line + 4 * _NOTES * x, matrix, x, y, canvas, projective)
            for x in range(0, width, LANES):
                _sample(line + 4 * _NOTES * x, canvas, planes, y * width + x, width - x, fills, cubic)
    keep(memory)


@helper
def _paint(memory: np.ndarray, view: np.ndarray, last: int, scratch: int) -> tuple[int, int, int]:
    """Returns the address of its first pixel, its height and its width."""
    height, width, source = view[HEIGHT], view[WIDTH], resolve(view[ADDRESS], scratch)
    stride, plane, address = width + 2 * _EDGE, height * width, np.int64(memory.ctypes.data)
    planes = source, source + min(1, last) * plane, source + last * plane, source
    for y in range(height + 2 * _EDGE):
        first, shown = y * stride + _EDGE, min(max(y - _EDGE, 0), height - 1)
        for x in range(0, width, LANES):
            sampling.pack(address + 4 * (first + x), planes, shown * width + x, width - x, np.uint8(0))
        for i in range(_EDGE):
            memory[first - 1 - i], memory[first + width + i] = memory[first], memory[first + width - 1]
    return address + 4 * (_EDGE * stride + _EDGE), height, width


@intrinsic
def _locate(notes: Int, matrix: list[Lanes], x: Int, y: Int, canvas: list[Lanes], projective: Bool) -> None:
    """For LANES pixels: the word before each point, its two fractions, and whether it is on the source."""
    xs, ys = constants(F64, (lane + 0.5 for lane in range(LANES))) + x, (y.to(F64) + 0.5).spread()
    across, down, depth = (xs * matrix[i] + ys * matrix[i + 1] + matrix[i + 2] for i in (0, 3, 6))

    def note(across: Lanes, down: Lanes) -> None:
        inside = (across >= 0) & (across < canvas[2]) & (down >= 0) & (down < canvas[1])
        across, down = (where(inside, position - 0.5, 0) for position in (across, down))
        left, top = floor(across), floor(down)
        word = top.to(I32) * (canvas[2] + 2 * _EDGE) + left.to(I32)
        for i, values in enumerate([word, (across - left).to(F32), (down - top).to(F32), inside.to(I32)]):
            write(notes + i * BYTES, values)

    with builder().if_else(projective.value) as (divided, plain):
        with divided:
            note(across / depth, down / depth)
        with plain:
            note(across, down)


@intrinsic
def _sample(
    notes: Int, canvas: list[Lanes], planes: list[Lanes], at: Int, count: Int, fills: list[Lanes], cubic: Bool
) -> None:
    """Write at most `count` pixels at `at` in each of three planes."""
    x, y = (read(notes + i * BYTES, vector_of(F32)) for i in (1, 2))
    inside, line = read(notes + 3 * BYTES, vector_of(I32)) > 0, (canvas[2] + 2 * _EDGE) * 4

    def filtered(across: Sequence[Lanes], down: Sequence[Lanes]) -> None:
        before, totals = len(across) // 2 - 1, [x.like(PIL_NUDGE)] * 3
        points = [canvas[0] + (read(notes + 4 * lane, I32).to(I64, signed=True) - before) * 4 for lane in range(LANES)]
        for j, share in enumerate(down):
            words = []
            for pair in range(len(across) // 2):
                both = assemble(I64, LANES, (read(point + line * (j - before) + 8 * pair, I64) for point in points))
                words += [both.view(I32).pick(range(first, 2 * LANES, 2)) for first in (0, 1)]
            for c in range(3):
                total = x.like(0)
                for word, weight in zip(words, across, strict=True):
                    total = fma((word.unsigned_shift(8 * c) & 255).to(F32), weight, total)
                totals[c] = fma(total, share, totals[c])
        for plane, total, fill in zip(planes, totals, fills, strict=True):
            write_some(plane + at, where(inside, clamp(total.to(I32), 0, 255), fill).to(I8), count)

    with builder().if_else(cubic.value) as (bicubic, bilinear):
        with bicubic:
            filtered(_cubic(x), _cubic(y))
        with bilinear:
            filtered([1 - x, x], [1 - y, y])


def _cubic(t: Lanes) -> list[Lanes]:
    """Keys's weights for a = -1, which is sharper than Pillow's own resize."""
    rest = 1 - t
    return [0 - t * rest * rest, rest * (t * rest + 1), t * (t * rest + 1), 0 - t * t * rest]
