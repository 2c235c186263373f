"""`ops.normals`, a vector at a time."""

from preprocessors.ops.normals import FIRST_MIX, ONE, SECOND_MIX, SHIFT, STRIDE
from preprocessors.simd import LANES
from preprocessors.simd.intrinsics import Int, Vector, intrinsic
from preprocessors.simd.lanes import F32, I32, Lanes, constants
from preprocessors.simd.memory import gather


@intrinsic
def hashes(first_key: Int, second_key: Int, position: Int) -> Vector:
    """The hashes from `position` on, as the values of int32."""
    return _hashes(first_key, second_key, position, position.like(1)).to(F32)


@intrinsic
def normals(quantiles: Int, first_key: Int, second_key: Int, position: Int, step: Int) -> Vector:
    """The noise at `position` and at every `step` after it. `quantiles` is the table's address."""
    bits = _hashes(first_key, second_key, position, step)
    leading = (bits.unsigned_shift(1) | 1).to(F32).view(I32).unsigned_shift(SHIFT)
    return (gather(quantiles - 4 * ONE, I32, leading) | bits << 31).view(F32)


def _hashes(first_key: Lanes, second_key: Lanes, position: Lanes, step: Lanes) -> Lanes:
    steps = step.to(I32) * STRIDE * constants(I32, range(LANES))
    bits = position.to(I32) * STRIDE + first_key.to(I32) + steps
    bits = (bits ^ bits.unsigned_shift(16)) * FIRST_MIX + second_key
    bits = (bits ^ bits.unsigned_shift(15)) * SECOND_MIX
    return bits ^ bits.unsigned_shift(15)
