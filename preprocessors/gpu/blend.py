"""The twin of `cpu/blend.py`. Pixels stay in registers from the first turn to the last.

Contrast needs the mean grey of the image as it is at that turn. So a first launch takes the turns
before it and only sums, which costs less than writing the image out in between.
"""

import numpy as np
import triton
import triton.language as tl

from preprocessors.gpu import planes
from preprocessors.gpu.enhance import pil_blend, pil_grey, pil_hue
from preprocessors.gpu.hues import channels_at, sector
from preprocessors.gpu.planes import OPTIONS, TO_BYTE, build_table, in_range, locate
from preprocessors.gpu.tiles import TYPES, limit
from preprocessors.ops.blends import GREY_WEIGHTS, Adjustment
from preprocessors.ops.pixels import Upload, Work

_, BRIGHTNESS, CONTRAST, SATURATION, HUE, GREY = (tl.constexpr(int(adjustment)) for adjustment in Adjustment)
RED, GREEN, BLUE = map(tl.constexpr, GREY_WEIGHTS)


def launch(work: Work, upload: Upload) -> None:
    turns = work.op.turns(work.params)
    rows, count, _ = turns.shape
    values, blocks = build_table(work)
    table = upload(np.concatenate([values.ravel(), np.zeros(rows, np.int64)]))
    if work.op.as_pil:  # float32 could round a shift up to the next whole one
        turns = np.where((turns[..., :1] == Adjustment.HUE) & [False, True], np.trunc(turns * 255), turns)
    recipes = upload(np.concatenate([turns, 1 - turns[..., 1:]], axis=2, dtype=np.float32))
    channels = work.form.channels, work.op.on(work.form)[1].channels
    variant = TYPES[work.form.dtype], work.op.as_pil
    for sums in (True, False) if (turns[..., 0] == Adjustment.CONTRAST).any() else (False,):
        blend[(rows * blocks,)](table, recipes, rows, blocks, count, *channels, *variant, sums, planes.BLOCK, **OPTIONS)


@triton.jit(do_not_specialize=["rows", "blocks", "turns", "channels", "channels_after"])
def blend(
    table: tl.tensor,
    recipes: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    turns: tl.tensor,
    channels: tl.tensor,
    channels_after: tl.tensor,
    TYPE: tl.constexpr,
    AS_PIL: tl.constexpr,
    SUMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`table` ends with a float64 sum for each row. A turn is the adjustment, its factor and 1 less that."""
    row, start = (tl.program_id(0) // blocks).to(tl.int64), (tl.program_id(0) % blocks).to(tl.int64) * BLOCK
    source, target, count = locate(table, row, TYPE)
    total = (table + 3 * rows.to(tl.int64) + row).to(tl.pointer_type(tl.float64))
    if start < count:
        at = start + tl.arange(0, BLOCK)
        inside, coloured = at < count, channels == 3
        r = tl.load(source + at, inside, 0).to(tl.float32)
        g = tl.load(source + count + at, inside & coloured, 0).to(tl.float32)
        b = tl.load(source + 2 * count + at, inside & coloured, 0).to(tl.float32)
        turn = tl.zeros((), tl.int32)
        while turn < turns:
            recipe = recipes + 3 * (row * turns + turn)
            adjustment, share, rest = tl.load(recipe), tl.load(recipe + 1), tl.load(recipe + 2)
            if AS_PIL and adjustment == BRIGHTNESS:
                r, g, b = _mix(r, g, b, tl.zeros((), tl.float32), share, rest, TYPE, AS_PIL)
            elif adjustment == BRIGHTNESS:
                r, g, b = in_range(r * share, TYPE), in_range(g * share, TYPE), in_range(b * share, TYPE)
            elif adjustment == CONTRAST:
                if SUMS:
                    greys = tl.where(inside, tl.where(coloured, _grey(r, g, b, TYPE, AS_PIL), r), 0.0)
                    tl.atomic_add(total, tl.sum(greys).to(tl.float64), sem="relaxed")
                    turn = turns
                else:
                    if AS_PIL:
                        mean = tl.floor(tl.load(total) / count.to(tl.float64) + 0.5).to(tl.float32)
                    else:
                        mean = tl.div_rn(tl.load(total).to(tl.float32), count.to(tl.float32))
                    r, g, b = _mix(r, g, b, mean, share, rest, TYPE, AS_PIL)
            elif (adjustment == SATURATION) & coloured:
                r, g, b = _mix(r, g, b, _grey(r, g, b, TYPE, AS_PIL), share, rest, TYPE, AS_PIL)
            elif (adjustment == HUE) & coloured:
                r, g, b = pil_hue(r, g, b, share) if AS_PIL else _turn_hue(r, g, b, share, TYPE)
            elif adjustment == GREY:
                r = _grey(r, g, b, TYPE, AS_PIL)
                g, b = r, r
            turn += 1
        if not SUMS:
            tl.store(target + at, r.to(TYPE), inside)
            tl.store(target + count + at, g.to(TYPE), inside & (channels_after == 3))
            tl.store(target + 2 * count + at, b.to(TYPE), inside & (channels_after == 3))


@triton.jit
def _grey(r: tl.tensor, g: tl.tensor, b: tl.tensor, TYPE: tl.constexpr, AS_PIL: tl.constexpr) -> tl.tensor:
    luma = tl.fma(b, tl.full(b.shape, BLUE, tl.float32), tl.fma(g, tl.full(g.shape, GREEN, tl.float32), r * RED))
    return pil_grey(r, g, b) if AS_PIL else tl.floor(luma) if TYPE.is_int() else luma


@triton.jit
def _mix(
    r: tl.tensor,
    g: tl.tensor,
    b: tl.tensor,
    other: tl.tensor,
    share: tl.tensor,
    rest: tl.tensor,
    TYPE: tl.constexpr,
    AS_PIL: tl.constexpr,
) -> tl.tuple:
    other, rest = tl.broadcast_to(other, r.shape), tl.broadcast_to(rest, r.shape)
    if AS_PIL:
        r, g, b = pil_blend(r, other, share), pil_blend(g, other, share), pil_blend(b, other, share)
    else:
        r, g, b = tl.fma(other, rest, r * share), tl.fma(other, rest, g * share), tl.fma(other, rest, b * share)
    return in_range(r, TYPE), in_range(g, TYPE), in_range(b, TYPE)


@triton.jit
def _turn_hue(r: tl.tensor, g: tl.tensor, b: tl.tensor, shift: tl.tensor, TYPE: tl.constexpr) -> tl.tuple:
    if TYPE.is_int():
        r, g, b = r * (1 / 255), g * (1 / 255), b * (1 / 255)
    value = tl.maximum(tl.maximum(r, g), b)
    spread = value - tl.minimum(tl.minimum(r, g), b)
    start, behind, ahead = sector(r, g, b, value)
    divisor = tl.where(spread == 0, 1.0, spread)
    sixths = tl.div_rn(value - behind, divisor) + start
    hue = _fraction(_fraction((sixths - tl.div_rn(value - ahead, divisor)) * (1 / 6) + 1) + shift)
    saturation = tl.div_rn(spread, tl.where(spread == 0, 1.0, value))

    sixths = tl.where(hue < 1, hue * 6, 0.0)
    swing, paleness = saturation * _fraction(sixths), 1 - saturation
    low, falling = limit(paleness * value, 0.0, 1.0), limit((1 - swing) * value, 0.0, 1.0)
    rising = limit((swing + paleness) * value, 0.0, 1.0)
    r, g, b = channels_at(sixths, value, low, falling, rising)
    if TYPE.is_int():
        r, g, b = tl.floor(r * TO_BYTE), tl.floor(g * TO_BYTE), tl.floor(b * TO_BYTE)
    return r, g, b


@triton.jit
def _fraction(x: tl.tensor) -> tl.tensor:
    return x - tl.floor(x)
