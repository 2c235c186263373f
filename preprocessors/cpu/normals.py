"""`ops.normals`, a vector at a time."""

from typing import Any

from numba import types

from preprocessors.cpu import llvm
from preprocessors.cpu.llvm import FLOATS, I32, I64, INTS, LANES, VECTOR, emits
from preprocessors.jit import intrinsic, pointer_at
from preprocessors.ops.normals import FIRST_MIX, ONE, SECOND_MIX, SHIFT, STRIDE


def _shifted(builder: Any, bits: Any, by: int) -> Any:
    return builder.lshr(bits, llvm.constant(INTS, by))


def _hashes(builder: Any, *numbers: Any) -> Any:
    first_key, second_key, position, step = (builder.trunc(number, I32) for number in numbers)
    steps = builder.mul(llvm.spread(builder, builder.mul(step, I32(STRIDE))), INTS(list(range(LANES))))
    bits = builder.add(llvm.spread(builder, builder.add(builder.mul(position, I32(STRIDE)), first_key)), steps)
    bits = builder.mul(builder.xor(bits, _shifted(builder, bits, 16)), llvm.constant(INTS, FIRST_MIX))
    bits = builder.add(bits, llvm.spread(builder, second_key))
    bits = builder.mul(builder.xor(bits, _shifted(builder, bits, 15)), llvm.constant(INTS, SECOND_MIX))
    return builder.xor(bits, _shifted(builder, bits, 15))


@intrinsic
def hashes(_: Any, first_key: Any, second_key: Any, position: Any) -> Any:
    """The hashes from `position` on, as the values of int32."""

    def emit(builder: Any, *numbers: Any) -> Any:
        return builder.sitofp(_hashes(builder, *numbers, I64(1)), FLOATS)

    return emits(VECTOR(*[types.int64] * 3), emit)


@intrinsic
def normals(_: Any, quantiles: Any, first_key: Any, second_key: Any, position: Any, step: Any) -> Any:
    """The noise at `position` and at every `step` after it. `quantiles` is the table's address."""

    def emit(builder: Any, quantiles: Any, *numbers: Any) -> Any:
        bits = _hashes(builder, *numbers)
        tail = builder.sitofp(builder.or_(_shifted(builder, bits, 1), llvm.constant(INTS, 1)), FLOATS)
        leading = _shifted(builder, builder.bitcast(tail, INTS), SHIFT)
        sizes = _gather(builder, builder.sub(quantiles, I64(4 * ONE)), leading)
        return builder.bitcast(builder.or_(sizes, builder.shl(bits, llvm.constant(INTS, 31))), FLOATS)

    return emits(VECTOR(*[types.int64] * 5), emit)


def _gather(builder: Any, table: Any, indexes: Any) -> Any:
    """By plain loads, which beat the gather instruction by 10% on Zen 5."""
    words, first = INTS(None), pointer_at(builder, table, I32)
    for lane in map(I32, range(LANES)):
        word = builder.load(builder.gep(first, [builder.zext(builder.extract_element(indexes, lane), I64)]))
        words = builder.insert_element(words, word, lane)
    return words
