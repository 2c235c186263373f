"""From float32 to the dtypes that kernels write."""

from numba import types

from preprocessors.simd.intrinsics import Tag
from preprocessors.simd.lanes import F16, I8, I16, I32, Lanes, call, where
from preprocessors.simd.processor import HAS_FLOAT16


def narrowed(floats: Lanes, tag: Tag) -> Lanes:
    if tag == types.uint8:
        return floats.to(I32).to(I8)
    if tag == types.uint16:
        return floats.to(F16) if HAS_FLOAT16 else _float16_bits(floats)
    if tag == types.int16:  # bfloat16 is the upper half
        upper = _shifted_to_even(floats.view(I32), 16)
        return where(floats.is_nan(), upper.like(0x7FC0), upper).to(I16)
    return floats


def _shifted_to_even(bits: Lanes, count: int) -> Lanes:
    """Drop the lowest `count` bits, rounding halves to even."""
    odd = bits.unsigned_shift(count) & 1
    return (bits + (odd + ((1 << count - 1) - 1))).unsigned_shift(count)


def _float16_bits(floats: Lanes) -> Lanes:
    """Where no instruction makes them, LLVM calls a function that numba does not link."""
    size = call("fabs", floats)
    bits = _shifted_to_even(size.view(I32) - (127 - 15 << 23), 23 - 10)  # with the other exponent bias
    # The last bit of 0.5 is worth the smallest float16, so the sum rounds a subnormal one into its lowest bits.
    subnormal = (size + 0.5).view(I32) - size.like(0.5).view(I32)
    bits = where(size < 2.0**-14, subnormal, bits)
    bits = where(size >= 2.0**16, bits.like(0x7C00), bits)
    bits = where(size.is_nan(), bits.like(0x7E00), bits)
    return (bits | floats.view(I32).unsigned_shift(16) & 0x8000).to(I16)
