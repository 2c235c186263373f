"""The twin of `cpu/erase.py`. Tiles cover the boxes, not the images."""

import numpy as np
import triton
import triton.language as tl

from preprocessors.gpu.normals import normals
from preprocessors.gpu.queue import Queue
from preprocessors.gpu.tiles import TYPES, cover, offset, plane, tile, write
from preprocessors.ops.erase import Paint
from preprocessors.ops.normals import quantiles
from preprocessors.ops.pixels import Work

_TOP, _LEFT, _HEIGHT, _WIDTH, _KEY, _COLUMNS = map(tl.constexpr, (6, 7, 8, 9, 10, 12))  # a view, then the parameters
_VALUE, _PIXEL_NOISE = map(tl.constexpr, (Paint.VALUE.value, Paint.PIXEL_NOISE.value))


def launch(work: Work, queue: Queue) -> None:
    op, form, _, targets, params = work
    table = queue.upload(np.concatenate([targets, params], axis=1))
    numbers = queue.upload(np.array(op.value, np.float32) if op.paint is Paint.VALUE else quantiles())
    cover(queue, erase, table, params[:, 2:4], form.channels, numbers, op.paint.value, TYPES[form.dtype])


@triton.jit(do_not_specialize=["across", "paint"])
def erase(
    table: tl.tensor, across: tl.tensor, numbers: tl.tensor, paint: tl.tensor, TYPE: tl.constexpr, TILE: tl.constexpr
) -> None:
    """`numbers` is each channel's value, or else the quantiles."""
    row, channel, y, x = tile(across, TILE)
    entry = table + row * _COLUMNS
    height, width = tl.load(entry + _HEIGHT), tl.load(entry + _WIDTH)
    if paint == _VALUE:
        value = tl.broadcast_to(tl.load(numbers + channel), y.shape)
    else:
        positions = tl.where(paint == _PIXEL_NOISE, (channel * height + y) * width + x, channel)
        value = normals(numbers, entry + _KEY, positions)
    target, _, stride = plane(entry, channel, TYPE)
    at = offset(tl.load(entry + _TOP) + y, tl.load(entry + _LEFT) + x, stride)
    write(target + at, value, (y < height) & (x < width))
