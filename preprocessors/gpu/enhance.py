"""The twin of `cpu/enhance.py`: Pillow's formulas, for other kernels. Pixels are floats up to 255."""

import triton
import triton.language as tl

from preprocessors.gpu.hues import channels_at, sector
from preprocessors.ops.alpha import BLEND_BIAS
from preprocessors.ops.blends import PIL_GREY_WEIGHTS

BIAS = tl.constexpr(BLEND_BIAS)
RED, GREEN, BLUE = map(tl.constexpr, PIL_GREY_WEIGHTS)


@triton.jit
def pil_grey(r: tl.tensor, g: tl.tensor, b: tl.tensor) -> tl.tensor:
    return ((r.to(tl.int32) * RED + g.to(tl.int32) * GREEN + b.to(tl.int32) * BLUE + 32768) >> 16).to(tl.float32)


@triton.jit
def pil_blend(x: tl.tensor, base: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Yet to be clamped and truncated."""
    return base + factor * (x - base) + BIAS


@triton.jit
def pil_hue(r: tl.tensor, g: tl.tensor, b: tl.tensor, shift: tl.tensor) -> tl.tuple:
    """`shift` is in 256ths of the circle."""
    value = tl.maximum(tl.maximum(r, g), b)
    spread = value - tl.minimum(tl.minimum(r, g), b)
    start, behind, ahead = sector(r, g, b, value)
    behind, ahead = (
        tl.div_rn(value - behind, tl.maximum(spread, 1.0)),
        tl.div_rn(value - ahead, tl.maximum(spread, 1.0)),
    )
    sixths = (start.to(tl.float64) + behind.to(tl.float64) - ahead.to(tl.float64)).to(tl.float32)
    circle = sixths.to(tl.float64) / 6 + 1
    hue = ((_level((circle - tl.floor(circle)).to(tl.float32)) + shift.to(tl.int32)) & 255).to(tl.float32)
    saturation = _level(tl.div_rn(spread, tl.maximum(value, 1.0))).to(tl.float32) * (1 / 255)

    sixths = tl.where(hue < 255, tl.div_rn(hue * 6, tl.full(hue.shape, 255, tl.float32)), 0.0)
    part = sixths - tl.floor(sixths)
    low, falling = tl.floor(value * (1 - saturation) + 0.5), tl.floor(value * (1 - saturation * part) + 0.5)
    return channels_at(sixths, value, low, falling, tl.floor(value * (1 - saturation * (1 - part)) + 0.5))


@triton.jit
def _level(share: tl.tensor) -> tl.tensor:
    return (share.to(tl.float64) * 255).to(tl.int32)
