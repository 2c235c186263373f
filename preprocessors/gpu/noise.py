"""The twin of `cpu/noise.py`."""

import numpy as np
import triton
import triton.language as tl

from preprocessors.gpu.normals import normals
from preprocessors.gpu.queue import Queue
from preprocessors.gpu.table import SOURCE, TARGET
from preprocessors.gpu.tiles import TYPES, cover, limit, offset, plane, sizes_of, tile, write
from preprocessors.ops.normals import quantiles
from preprocessors.ops.pixels import Work

_KEY, _FRAME, _COLUMNS = map(tl.constexpr, (12, 14, 15))  # a row is two views, then the parameters


def launch(work: Work, queue: Queue) -> None:
    op, form, sources, targets, params = work
    table = queue.upload(np.concatenate([sources, targets, params], axis=1))
    settings = queue.upload(quantiles()), *op.levels(form.dtype), TYPES[form.dtype]
    cover(queue, add_noise, table, sizes_of(targets), form.channels, *settings)


@triton.jit(do_not_specialize=["across"])
def add_noise(
    table: tl.tensor,
    across: tl.tensor,
    quantiles: tl.tensor,
    mean: tl.tensor,
    sigma: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, channel, y, x = tile(across, TILE)
    entry = table + row * _COLUMNS
    source, height, width = plane(entry + SOURCE, channel, TYPE)
    target, _, _ = plane(entry + TARGET, channel, TYPE)
    inside, at = (y < height) & (x < width), offset(y, x, width)
    first = (tl.load(entry + _FRAME) * tl.num_programs(2) + channel) * height * width
    noise = normals(quantiles, entry + _KEY, first + at) * sigma + mean
    if TYPE.is_int():
        noise = noise.to(tl.int32).to(tl.float32)
    write(target + at, limit(tl.load(source + at, inside, 0).to(tl.float32) + noise, low, high), inside)
