"""The twin of `cpu/elastic.py`: make noise, blur it and warp by it."""

import numpy as np
import torch
import triton
import triton.language as tl

from preprocessors.gpu import warp
from preprocessors.gpu.blur import blur
from preprocessors.gpu.normals import hashes
from preprocessors.gpu.queue import Queue
from preprocessors.gpu.tiles import cover, offset, plane, sizes_of, tile
from preprocessors.images import ADDRESS
from preprocessors.ops.elastic import field_planes
from preprocessors.ops.pixels import Work

_KEY, _COLUMNS = map(tl.constexpr, (6, 8))  # a row is a plane's view, then its key


def launch(work: Work, queue: Queue) -> None:
    views, gains, taps = field_planes(work)
    sizes, uploaded_gains = sizes_of(views), queue.upload(gains)
    views[:, ADDRESS] += queue.allocate(4 * int(sizes.prod(axis=1).sum()))
    cover(
        queue,
        fill_noise,
        queue.upload(np.column_stack([views, work.params.repeat(2, axis=0)])),
        sizes,
        1,
        uploaded_gains,
    )
    blur(views, views, taps, 1, torch.float32, queue)  # it has read all of the noise before it writes any
    warp.launch_together([work], queue, views[::2, ADDRESS])


@triton.jit(do_not_specialize=["across"])
def fill_noise(table: tl.tensor, across: tl.tensor, gains: tl.tensor, TILE: tl.constexpr) -> None:
    number, _, y, x = tile(across, TILE)
    row = table + number * _COLUMNS
    target, height, width = plane(row, 0, tl.float32)
    at, gain = offset(y, x, width), tl.load(gains + number)
    bits = hashes(row + _KEY, number % 2 * height * width + at).to(tl.int32, bitcast=True)
    tl.store(target + at, bits.to(tl.float32) * gain, (y < height) & (x < width))
