"""`ops.normals` in Triton."""

import triton
import triton.language as tl

from preprocessors.ops import normals as spec

STRIDE, FIRST_MIX, SECOND_MIX = map(tl.constexpr, (spec.STRIDE, spec.FIRST_MIX, spec.SECOND_MIX))
SHIFT, ONE = map(tl.constexpr, (spec.SHIFT, spec.ONE))


@triton.jit
def hashes(key: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """`key` points at its two numbers."""
    bits = positions.to(tl.uint32) * STRIDE + tl.load(key).to(tl.uint32)
    bits = (bits ^ bits >> 16) * FIRST_MIX + tl.load(key + 1).to(tl.uint32)
    bits = (bits ^ bits >> 15) * SECOND_MIX
    return bits ^ bits >> 15


@triton.jit
def normals(quantiles: tl.tensor, key: tl.tensor, positions: tl.tensor) -> tl.tensor:
    bits = hashes(key, positions)
    leading = (bits >> 1 | 1).to(tl.float32).to(tl.int32, bitcast=True) >> SHIFT
    size = tl.load(quantiles + (leading - ONE))
    return tl.where(bits & 1 == 1, -size, size)
