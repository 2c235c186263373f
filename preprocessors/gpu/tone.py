"""The twin of `cpu/tone.py`, for one block of one plane. `colours.py` launches it.

A block is the places of its pixels, how many of those exist, and the pixels in a plane. Settings are the `Curve`,
the plane's two numbers and its histogram.
"""

import triton
import triton.language as tl

from preprocessors.gpu.blend import TO_BYTE, in_range
from preprocessors.gpu.tiles import limit
from preprocessors.ops.alpha import STRETCH_BIAS
from preprocessors.ops.tones import Curve

SOLARIZE, POSTERIZE, AUTOCONTRAST, EQUALIZE, PERMUTE, PIL_AUTOCONTRAST, BRIGHTEN_DARKS = map(
    tl.constexpr, map(int, Curve)
)
_BIAS = tl.constexpr(STRETCH_BIAS)


@triton.jit
def measure_plane(plane: tl.tensor, block: tl.tuple, settings: tl.tuple) -> None:
    """Add to the histogram, or else lower the numbers to the least value and the negative of the largest."""
    at, length, _ = block
    curve, numbers, histogram = settings
    x = tl.load(plane + tl.minimum(at, length - 1))
    if curve == EQUALIZE:
        levels = tl.arange(0, 256)
        found = tl.histogram(tl.where(at < length, _level(x), 0), 256) - tl.where(levels == 0, at.numel - length, 0)
        tl.atomic_add(histogram + levels, found, found > 0, sem="relaxed")
    else:
        tl.atomic_min(numbers, tl.min(x.to(tl.float32)), sem="relaxed")
        tl.atomic_min(numbers + 1, -tl.max(x.to(tl.float32)), sem="relaxed")


@triton.jit
def apply_curve(
    source: tl.tensor, target: tl.tensor, channel: tl.tensor, block: tl.tuple, settings: tl.tuple, AS_PIL: tl.constexpr
) -> None:
    at, length, count = block
    curve, numbers, histogram = settings
    TYPE: tl.constexpr = source.dtype.element_ty
    WHITE: tl.constexpr = 255.0 if TYPE.is_int() else 1.0
    number, origin = tl.load(numbers), channel
    if curve == PERMUTE:
        origin = number.to(tl.int64)
    pixels = tl.load(source + origin * count + at, at < length, 0)
    x = pixels.to(tl.float32)
    if curve == SOLARIZE:
        x = tl.where(x < number, x, WHITE - x)
    elif curve == POSTERIZE:
        if TYPE.is_int():
            x = (pixels.to(tl.int32) & -(256 // number.to(tl.int32))).to(tl.float32)
        else:
            x = limit(tl.floor(x * number), 0.0, number - 1) * tl.div_rn(1.0, number)
    elif curve == BRIGHTEN_DARKS:
        x = tl.where(x < 128, x + tl.floor(number), x)
    elif curve == EQUALIZE:
        x = tl.gather(_equalizer(histogram), _level(pixels), 0) * (1.0 if TYPE.is_int() else 1 / 255)
    elif curve != PERMUTE:
        most = -tl.load(numbers + 1)
        x = _pil_stretch(x, number, most) if AS_PIL else _stretch(x, number, most, WHITE, TYPE)
    tl.store(target + channel * count + at, x.to(TYPE), at < length)


@triton.jit
def _stretch(x: tl.tensor, least: tl.tensor, most: tl.tensor, WHITE: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    spread = tl.where(least < most, (most - least) * (1 / WHITE), 1.0)
    return in_range(tl.div_rn(x - tl.where(least < most, least, 0.0), tl.broadcast_to(spread, x.shape)), TYPE)


@triton.jit
def _pil_stretch(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    least, most = least.to(tl.float64), most.to(tl.float64)
    scale = 255 / tl.maximum(most - least, 1.0)
    stretched = limit(x.to(tl.float64) * scale - least * scale + _BIAS, 0.0, 255.0)
    return tl.where(least < most, stretched.to(tl.int32).to(tl.float32), x)


@triton.jit
def _equalizer(histogram: tl.tensor) -> tl.tensor:
    """The level that each of the 256 becomes. Every block works it out, which saves a launch."""
    levels = tl.arange(0, 256)
    counts = tl.load(histogram + levels)
    below = tl.cumsum(counts) - counts
    step = tl.max(tl.where(counts > 0, below, 0)) // 255
    return tl.where(step > 0, tl.minimum((below + step // 2) // tl.maximum(step, 1), 255), levels).to(tl.float32)


@triton.jit
def _level(x: tl.tensor) -> tl.tensor:
    """Floats outside 0..1 wrap, so that any of them stays inside a table."""
    return x.to(tl.int32) if x.dtype.is_int() else (x * TO_BYTE).to(tl.int32) & 255
