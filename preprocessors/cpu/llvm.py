"""What intrinsics are built from: the vector type, and functions that emit LLVM IR for it."""

import platform
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, register_model

from preprocessors.jit import pointer_at

_CHOSEN = vars(numba.config)["CPU_FEATURES"]
_FEATURES = get_host_cpu_features() if _CHOSEN is None else _CHOSEN
LANES = 16 if "+avx512f" in _FEATURES else 8
BYTES = 4 * LANES
PERMUTES_BYTES = "+avx512vbmi" in _FEATURES  # whether a register can serve as a table of bytes
_HAS_HALVES = "+f16c" in _FEATURES or platform.machine() in ("aarch64", "arm64")

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, FLOATS)


VECTOR, ADDRESS_TYPE = _Vector(), types.int64


def emits(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """What `intrinsic` wants back, from a function of the IR builder and the arguments."""
    return signature, lambda context, builder, _, args: emit(builder, *args)


def load(builder: Any, address: Any, kind: Any = FLOATS, offset: int = 0) -> Any:
    return builder.load(pointer_at(builder, builder.add(address, I64(offset)), kind), align=1)


def store(builder: Any, value: Any, address: Any, offset: int = 0, align: int = 1) -> Any:
    pointer = pointer_at(builder, builder.add(address, I64(offset)), value.type)
    return builder.store(value, pointer, align=align)


def stream(builder: Any, value: Any, address: Any, size: int) -> None:
    store(builder, value, address, align=size).set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


def constant(kind: Any, value: float) -> Any:
    return kind([value] * LANES)


def call(builder: Any, name: str, *args: Any) -> Any:
    signature = ir.FunctionType(FLOATS, [FLOATS] * len(args))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32"), args)


def transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Swap ever larger blocks across the diagonal."""
    rows, block = list(rows), 1
    while block < LANES:
        upper = INTS([LANES + i - block if i & block else i for i in range(LANES)])
        lower = INTS([LANES + i if i & block else i + block for i in range(LANES)])
        for i in range(LANES):
            if not i & block:
                a, b = rows[i], rows[i + block]
                rows[i], rows[i + block] = builder.shuffle_vector(a, b, upper), builder.shuffle_vector(a, b, lower)
        block *= 2
    return rows


def bytes_transposed(builder: Any, words: Any, width: int) -> Any:
    """Transpose one vector as a matrix of bytes, `width` to a row."""
    order = [row + column for column in range(width) for row in range(0, BYTES, width)]
    single = builder.bitcast(words, ir.VectorType(I8, BYTES))
    return builder.bitcast(builder.shuffle_vector(single, single, ir.VectorType(I32, BYTES)(order)), INTS)


def backwards(builder: Any, value: Any) -> Any:
    count = value.type.count
    return builder.shuffle_vector(value, value, ir.VectorType(I32, count)(list(reversed(range(count)))))


def narrowed(builder: Any, value: Any, tag: Any) -> Any:
    if tag == types.uint8:
        return builder.trunc(builder.fptosi(value, INTS), ir.VectorType(I8, LANES))
    if tag == types.uint16:
        return builder.fptrunc(value, ir.VectorType(ir.HalfType(), LANES)) if _HAS_HALVES else _halves(builder, value)
    if tag == types.int16:  # bfloat16 is the upper half, rounded to even
        upper = _shifted_to_even(builder, builder.bitcast(value, INTS), 16)
        upper = builder.select(builder.fcmp_unordered("uno", value, value), constant(INTS, 0x7FC0), upper)
        return builder.trunc(upper, ir.VectorType(I16, LANES))
    return value


def _shifted_to_even(builder: Any, bits: Any, count: int) -> Any:
    """Drop the lowest `count` bits, rounding halves to even."""
    odd = builder.and_(builder.lshr(bits, constant(INTS, count)), constant(INTS, 1))
    nudge = builder.add(odd, constant(INTS, (1 << count - 1) - 1))
    return builder.lshr(builder.add(bits, nudge), constant(INTS, count))


def _halves(builder: Any, value: Any) -> Any:
    """The bits of float16. Where no instruction makes them, LLVM calls a function that numba does not link."""
    size, half = call(builder, "fabs", value), constant(FLOATS, 0.5)
    rebased = builder.sub(builder.bitcast(size, INTS), constant(INTS, 127 - 15 << 23))  # to the other exponent bias
    bits = _shifted_to_even(builder, rebased, 23 - 10)
    # The last bit of 0.5 is worth the smallest float16, so the sum rounds a subnormal one into its lowest bits.
    subnormal = builder.sub(builder.bitcast(builder.fadd(size, half), INTS), builder.bitcast(half, INTS))
    bits = builder.select(builder.fcmp_ordered("<", size, constant(FLOATS, 2.0**-14)), subnormal, bits)
    bits = builder.select(builder.fcmp_ordered(">=", size, constant(FLOATS, 2.0**16)), constant(INTS, 0x7C00), bits)
    bits = builder.select(builder.fcmp_unordered("uno", size, size), constant(INTS, 0x7E00), bits)
    sign = builder.and_(builder.lshr(builder.bitcast(value, INTS), constant(INTS, 16)), constant(INTS, 0x8000))
    return builder.trunc(builder.or_(bits, sign), ir.VectorType(I16, LANES))


def masked(builder: Any, access: str, address: Any, count: Any, value: Any) -> Any:
    """Load or store the first `count` lanes. A load takes the others from `value`."""
    mask = builder.icmp_signed("<", INTS(list(range(LANES))), spread(builder, builder.trunc(count, I32)))
    args = [pointer_at(builder, address, value.type), I32(1), mask]
    result, args = (value.type, [*args, value]) if access == "load" else (ir.VoidType(), [value, *args])
    name = f"llvm.masked.{access}.v{LANES}{value.type.element.intrinsic_name}.p0"
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
    return builder.shuffle_vector(first, first, constant(INTS, 0))
