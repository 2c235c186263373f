"""The twin of `cpu/blend.py`, for one block. `colours.py` launches it. Pixels stay in registers through all turns.

Contrast needs the mean grey of the image as it is at that turn. So a first launch takes the turns
before it and only sums, which costs less than writing the image out in between.
"""

import triton
import triton.language as tl

from preprocessors.gpu.enhance import pil_blend, pil_grey, pil_hue
from preprocessors.gpu.hues import channels_at, sector
from preprocessors.gpu.tiles import limit
from preprocessors.ops import blends

_, BRIGHTNESS, CONTRAST, SATURATION, HUE, GREY = (tl.constexpr(int(adjustment)) for adjustment in blends.Adjustment)
RED, GREEN, BLUE = map(tl.constexpr, blends.GREY_WEIGHTS)
TO_BYTE = tl.constexpr(blends.TO_BYTE)


@triton.jit
def blend(
    source: tl.tensor,
    target: tl.tensor,
    block: tl.tuple,
    recipe: tl.tuple,
    channels: tl.tensor,
    channels_after: tl.tensor,
    AS_PIL: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    """`block` is as in `tone.py`. `recipe` is the turns, how many there are, and the sum of the greys."""
    at, length, count = block
    numbers, turns, total = recipe
    TYPE: tl.constexpr = source.dtype.element_ty
    inside, coloured = at < length, channels == 3
    r = tl.load(source + at, inside, 0).to(tl.float32)
    g = tl.load(source + count + at, inside & coloured, 0).to(tl.float32)
    b = tl.load(source + 2 * count + at, inside & coloured, 0).to(tl.float32)
    turn = tl.zeros((), tl.int32)
    while turn < turns:
        own = numbers + 3 * turn
        adjustment, share, rest = tl.load(own), tl.load(own + 1), tl.load(own + 2)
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
def in_range(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """What a pixel of TYPE would hold, as a float."""
    return tl.floor(limit(x, 0.0, 255.0)) if TYPE.is_int() else limit(x, 0.0, 1.0)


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
