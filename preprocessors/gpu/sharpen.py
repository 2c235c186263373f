"""The twin of `cpu/sharpen.py`."""

import numpy as np
import triton
import triton.language as tl

from preprocessors.gpu.enhance import pil_blend
from preprocessors.gpu.queue import Queue
from preprocessors.gpu.table import SOURCE, TARGET
from preprocessors.gpu.tiles import INTERPRETED, TYPES, cover, limit, offset, plane, sizes_of, tile, write
from preprocessors.ops.pixels import Work


def launch(work: Work, queue: Queue) -> None:
    op, form, sources, targets, factors = work
    shares = factors if op.as_pil else 1 - factors
    table, uploaded = queue.upload(np.concatenate([sources, targets], axis=1)), queue.upload(shares.astype(np.float32))
    cover(queue, sharpen, table, sizes_of(targets), form.channels, uploaded, int(op.as_pil), TYPES[form.dtype])


@triton.jit(do_not_specialize=["across", "as_pil"])
def sharpen(
    table: tl.tensor, across: tl.tensor, shares: tl.tensor, as_pil: tl.tensor, TYPE: tl.constexpr, TILE: tl.constexpr
) -> None:
    row, channel, y, x = tile(across, TILE)
    views = table + 2 * row * TARGET
    source, height, width = plane(views + SOURCE, channel, TYPE)
    target, _, _ = plane(views + TARGET, channel, TYPE)
    inside, inner = (y < height) & (x < width), (y > 0) & (x > 0) & (y < height - 1) & (x < width - 1)
    at = source + offset(y, x, width)
    centre = tl.load(at, inside, 0).to(tl.float32)
    total = _line(at - width, inner) + _line(at, inner) + _line(at + width, inner)
    smooth = (total + 4 * centre) * (1 / 13)
    if TYPE.is_int():
        smooth = tl.floor(smooth + 0.5)
    share = tl.load(shares + row)
    value = tl.where(as_pil != 0, pil_blend(centre, smooth, share), _fma(smooth - centre, share, centre))
    value = tl.where(inner, value, centre)
    value = tl.where((height > 2) & (width > 2), limit(value, 0.0, 255.0 if TYPE.is_int() else 1.0), centre)
    write(target + offset(y, x, width), value, inside)


@triton.jit
def _line(at: tl.tensor, inner: tl.tensor) -> tl.tensor:
    sides = tl.load(at - 1, inner, 0).to(tl.float32) + tl.load(at + 1, inner, 0).to(tl.float32)
    return tl.load(at, inner, 0).to(tl.float32) + sides


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """The interpreter's own rounds the product."""
    return (a.to(tl.float64) * b + c).to(tl.float32) if INTERPRETED else tl.fma(a, b, c)
