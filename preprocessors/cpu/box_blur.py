"""Pillow's GaussianBlur: three box filters along the lines and three down the columns, each rounded to uint8."""

import functools

import numpy as np

from preprocessors import simd
from preprocessors.cpu.memory import keep, resolve
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import kernel
from preprocessors.ops.filters import box_weights
from preprocessors.ops.pixels import Kernel, Work
from preprocessors.simd import LANES, copy_bytes, memory
from preprocessors.simd.intrinsics import Int, Vector, intrinsic
from preprocessors.simd.lanes import F32, I8, I32, vector_of


def bind(work: Work) -> Kernel:
    return functools.partial(_blur, work.sources, work.targets, box_weights(work.params), work.form.channels)


@kernel
def _blur(
    sources: np.ndarray, targets: np.ndarray, boxes: np.ndarray, channels: int, scratch: int, start: int, stop: int
) -> None:
    for row in range(start, stop):
        height, width = sources[row, HEIGHT], sources[row, WIDTH]
        source, target = resolve(sources[row, ADDRESS], scratch), resolve(targets[row, ADDRESS], scratch)
        for plane in range(0, channels * height * width, height * width):
            blur_plane(source + plane, target + plane, height, width, 1, boxes[row])


@kernel
def blur_plane(source: int, target: int, height: int, width: int, step: int, box: np.ndarray) -> None:
    """Dense pixels of `step` bytes, each of which is filtered alone. `box` is a row of `box_weights`."""
    reach, inner, outer = box
    length, margin = width * step, reach * step
    # Two copies of the plane, in a frame that repeats its edges. A vector may run over the end of a line.
    pitch = -(-(length + 2 * margin) // LANES) * LANES + LANES
    planes = np.empty((2, height + 2 * reach, pitch), np.uint8)
    one = np.int64(planes.ctypes.data) + reach * pitch + margin
    other = one + planes.strides[0]
    for y in range(height):
        copy_bytes(one + y * pitch, source + y * length, length)
    for turn in range(6):
        for y in range(reach, reach + height if turn < 3 else 0):
            line = planes[turn % 2, y]
            for i in range(margin):
                line[margin - 1 - i] = line[margin - 1 - i + step]
                line[margin + length + i] = line[margin + length + i - step]
        for k in range(1, reach + 1 if turn >= 3 else 0):
            copy_bytes(one - k * pitch, one, length)
            copy_bytes(one + (height - 1 + k) * pitch, one + (height - 1) * pitch, length)
        apart = step if turn < 3 else pitch
        for y in range(height):
            for at in range(y * pitch, y * pitch + length, LANES):
                total = _add(simd.splat(np.float32(0)), one + at)
                for k in range(1, reach):
                    total = _add(_add(total, one + at - k * apart), one + at + k * apart)
                ends = _add(_add(simd.splat(np.float32(0)), one + at - reach * apart), one + at + reach * apart)
                _store_weighted(other + at, total, inner, ends, outer)
        one, other = other, one
    for y in range(height):
        copy_bytes(target + y * length, one + y * pitch, length)
    keep(planes)


@intrinsic
def _add(total: Vector, address: Int) -> Vector:
    """The vector holds int32."""
    return (total.view(I32) + memory.read(address, vector_of(I8)).to(I32)).view(F32)


@intrinsic
def _store_weighted(address: Int, total: Vector, inner: Int, ends: Vector, outer: Int) -> None:
    weighted = total.view(I32) * inner + ends.view(I32) * outer + (1 << 23)
    memory.write(address, weighted.unsigned_shift(24).to(I8))
