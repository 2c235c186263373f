"""The weighted sums of a resampling filter, on vectors.

For uint8 results (`tag`) they are torchvision's: int16 weights, and 32-bit sums that drop `bits` at the end.
One instruction then does two taps. Otherwise weights and sums are float32. A `simd` vector holds either.
"""

from typing import Any

from llvmlite import ir
from numba import types

from preprocessors.cpu import llvm, simd
from preprocessors.cpu.llvm import FLOATS, I8, I16, I32, INTS, LANES, VECTOR, emits
from preprocessors.jit import helper, intrinsic

_PAIRS = ir.VectorType(I32, 2 * LANES)


def _lanes(indexes: Any) -> Any:
    indexes = list(indexes)
    return ir.VectorType(I32, len(indexes))(indexes)


@intrinsic
def _half(_: Any, bits: Any) -> Any:
    def emit(builder: Any, bits: Any) -> Any:
        half = builder.lshr(builder.shl(I32(1), builder.trunc(bits, I32)), I32(1))
        return builder.bitcast(llvm.spread(builder, half), FLOATS)

    return emits(VECTOR(types.int64), emit)


@intrinsic
def _add_pair(_: Any, total: Any, first: Any, second: Any, weights: Any) -> Any:
    def emit(builder: Any, total: Any, first: Any, second: Any, weights: Any) -> Any:
        lines = [llvm.load(builder, address, ir.VectorType(I8, LANES)) for address in (first, second)]
        pixels = builder.shuffle_vector(*lines, _lanes(i // 2 + i % 2 * LANES for i in range(2 * LANES)))
        factors = builder.sext(builder.bitcast(weights, ir.VectorType(I16, 2 * LANES)), _PAIRS)
        products = builder.mul(builder.zext(pixels, _PAIRS), factors)
        even, odd = (builder.shuffle_vector(products, products, _lanes(range(i, 2 * LANES, 2))) for i in (0, 1))
        return builder.bitcast(builder.add(builder.bitcast(total, INTS), builder.add(even, odd)), FLOATS)

    return emits(VECTOR(VECTOR, types.int64, types.int64, VECTOR), emit)


@intrinsic
def _levels(_: Any, total: Any, bits: Any) -> Any:
    def emit(builder: Any, total: Any, bits: Any) -> Any:
        levels = builder.ashr(builder.bitcast(total, INTS), llvm.spread(builder, builder.trunc(bits, I32)))
        for order, limit in ((">", INTS([0] * LANES)), ("<", INTS([255] * LANES))):
            levels = builder.select(builder.icmp_signed(order, levels, limit), levels, limit)
        return builder.sitofp(levels, FLOATS)

    return emits(VECTOR(VECTOR, types.int64), emit)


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
