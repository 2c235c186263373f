"""The weighted sums of a resampling filter, on vectors.

For uint8 results (`tag`) they are torchvision's: int16 weights, and 32-bit sums that drop `bits` at the end.
One instruction then does two taps. Otherwise weights and sums are float32. A `simd` vector holds either.
"""

from typing import Any

from preprocessors import simd
from preprocessors.jit import helper
from preprocessors.simd.intrinsics import Int, Vector, intrinsic
from preprocessors.simd.lanes import F32, I8, I16, I32, Lanes, clamp, interleave, vector_of
from preprocessors.simd.memory import read


@intrinsic
def _half(bits: Int) -> Vector:
    return (Lanes(I32(1)) << bits.to(I32)).unsigned_shift(1).spread().view(F32)


@intrinsic
def _add_pair(total: Vector, first: Int, second: Int, weights: Vector) -> Vector:
    pixels = interleave([read(first, vector_of(I8)), read(second, vector_of(I8))])
    products = pixels.to(I32) * weights.view(I16).to(I32, signed=True)
    even, odd = (products.pick(range(i, len(products), 2)) for i in (0, 1))
    return (total.view(I32) + (even + odd)).view(F32)


@intrinsic
def _levels(total: Vector, bits: Int) -> Vector:
    return clamp(total.view(I32) >> bits, 0, 255).to(F32)


@helper
def begin(bits: int, tag: Any) -> Any:
    return _half(bits) if simd.is_uint8(tag) else simd.splat(0.0)


@helper
def pair_weights(weights: int, k: int, taps: int, tag: Any) -> Any:
    """Those of taps k and k + 1. For uint8, a last tap that is alone has a weight of 0 after it."""
    if simd.is_uint8(tag):
        both = simd.splat(simd.peek_float(weights + 2 * k))
        return both, both
    return simd.splat(simd.peek_float(weights + 4 * k)), simd.splat(simd.peek_float(weights + 4 * min(k + 1, taps - 1)))


@helper
def add_pair(total: Any, first: int, second: int, alone: bool, weights: Any, source_tag: Any, tag: Any) -> Any:
    """Add the taps at two addresses, or only the first if it is `alone`."""
    if simd.is_uint8(tag):
        return _add_pair(total, first, first if alone else second, weights[0])
    total = simd.fma(weights[0], simd.load(first, source_tag), total)
    return total if alone else simd.fma(weights[1], simd.load(second, source_tag), total)


@helper
def end(total: Any, bits: int, tag: Any) -> Any:
    """The sum as floats."""
    return _levels(total, bits) if simd.is_uint8(tag) else total
