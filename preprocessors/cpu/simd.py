"""Vectors of float32 for numba, as wide as this CPU's registers. Addresses are plain integers.

LLVM's own vectoriser cannot transpose, so kernels spell their vector work out with these.
Everything here is portable LLVM IR, with no instruction of any one processor.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, register_model

from preprocessors.jit import intrinsic, pointer_at

_CHOSEN = vars(numba.config)["CPU_FEATURES"]
_FEATURES = get_host_cpu_features() if _CHOSEN is None else _CHOSEN
LANES = 16 if "+avx512f" in _FEATURES else 8
BYTES = 4 * LANES
PERMUTES_BYTES = "+avx512vbmi" in _FEATURES  # whether a register can serve as a table of bytes

# A kernel takes one of these for each dtype that it reads or writes, and is compiled for it.
# numba has no 16-bit floats, so integers stand in.
TAGS = {
    torch.uint8: np.uint8(0),
    torch.float32: np.float32(0),
    torch.float16: np.uint16(0),
    torch.bfloat16: np.int16(0),
}

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, _FLOATS)


_vector, _address = _Vector(), types.int64


def _emits(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """What `intrinsic` wants back, from a function of the IR builder and the arguments."""
    return signature, lambda context, builder, _, args: emit(builder, *args)


def _load(builder: Any, address: Any, kind: Any = _FLOATS, offset: int = 0) -> Any:
    return builder.load(pointer_at(builder, builder.add(address, _I64(offset)), kind), align=1)


def _store(builder: Any, value: Any, address: Any, offset: int = 0, align: int = 1) -> Any:
    pointer = pointer_at(builder, builder.add(address, _I64(offset)), value.type)
    return builder.store(value, pointer, align=align)


def _stream(builder: Any, value: Any, address: Any, size: int) -> None:
    _store(builder, value, address, align=size).set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


def _all(kind: Any, value: float) -> Any:
    return kind([value] * LANES)


def _call(builder: Any, name: str, *args: Any) -> Any:
    signature = ir.FunctionType(_FLOATS, [_FLOATS] * len(args))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32"), args)


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Swap ever larger blocks across the diagonal."""
    rows, block = list(rows), 1
    while block < LANES:
        upper = _INTS([LANES + i - block if i & block else i for i in range(LANES)])
        lower = _INTS([LANES + i if i & block else i + block for i in range(LANES)])
        for i in range(LANES):
            if not i & block:
                a, b = rows[i], rows[i + block]
                rows[i], rows[i + block] = builder.shuffle_vector(a, b, upper), builder.shuffle_vector(a, b, lower)
        block *= 2
    return rows


def _bytes_transposed(builder: Any, words: Any, width: int) -> Any:
    """Transpose one vector as a matrix of bytes, `width` to a row."""
    order = [row + column for column in range(width) for row in range(0, BYTES, width)]
    single = builder.bitcast(words, ir.VectorType(_I8, BYTES))
    return builder.bitcast(builder.shuffle_vector(single, single, ir.VectorType(_I32, BYTES)(order)), _INTS)


def _reversed(builder: Any, value: Any) -> Any:
    count = value.type.count
    return builder.shuffle_vector(value, value, ir.VectorType(_I32, count)(list(reversed(range(count)))))


def _narrowed(builder: Any, value: Any, tag: Any) -> Any:
    if tag == types.uint8:
        return builder.trunc(builder.fptosi(value, _INTS), ir.VectorType(_I8, LANES))
    if tag == types.uint16:
        return builder.fptrunc(value, ir.VectorType(ir.HalfType(), LANES))
    if tag == types.int16:  # bfloat16 is the upper half, rounded to even
        bits = builder.bitcast(value, _INTS)
        odd = builder.and_(builder.lshr(bits, _all(_INTS, 16)), _all(_INTS, 1))
        upper = builder.lshr(builder.add(bits, builder.add(odd, _all(_INTS, 0x7FFF))), _all(_INTS, 16))
        upper = builder.select(builder.fcmp_unordered("uno", value, value), _all(_INTS, 0x7FC0), upper)
        return builder.trunc(upper, ir.VectorType(_I16, LANES))
    return value


def _masked(builder: Any, access: str, address: Any, count: Any, value: Any) -> Any:
    """Load or store the first `count` lanes. A load takes the others from `value`."""
    mask = builder.icmp_signed("<", _INTS(list(range(LANES))), _spread(builder, builder.trunc(count, _I32)))
    args = [pointer_at(builder, address, value.type), _I32(1), mask]
    result, args = (value.type, [*args, value]) if access == "load" else (ir.VoidType(), [value, *args])
    name = f"llvm.masked.{access}.v{LANES}{value.type.element.intrinsic_name}.p0"
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _I32(0))
    return builder.shuffle_vector(first, first, _all(_INTS, 0))


@intrinsic
def itemsize(_: Any, tag: Any) -> Any:
    return _emits(types.int64(tag), lambda builder, _: _I64(tag.bitwidth // 8))


@intrinsic
def is_uint8(_: Any, tag: Any) -> Any:
    return _emits(types.boolean(tag), lambda builder, _: ir.IntType(1)(tag == types.uint8))


@intrinsic
def peek(_: Any, address: Any) -> Any:
    """The int64 at `address`."""
    return _emits(types.int64(_address), lambda builder, at: _load(builder, at, _I64))


@intrinsic
def peek_float(_: Any, address: Any) -> Any:
    return _emits(types.float32(_address), lambda builder, at: _load(builder, at, ir.FloatType()))


@intrinsic
def poke(_: Any, address: Any, value: Any) -> Any:
    """Write an int64 or a float32."""

    def emit(builder: Any, address: Any, value: Any) -> None:
        _store(builder, value, address)

    return _emits(types.void(_address, types.unliteral(value)), emit)


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(builder: Any, target: Any, source: Any, count: Any) -> None:
        cgutils.raw_memcpy(builder, pointer_at(builder, target, _I8), pointer_at(builder, source, _I8), count, 1)

    return _emits(types.void(_address, _address, types.int64), emit)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to bring a line into the L2 cache. Any address is safe."""

    def emit(builder: Any, address: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [pointer_at(builder, address, _I8), _I32(0), _I32(2), _I32(1)])

    return _emits(types.void(_address), emit)


@intrinsic
def load(_: Any, address: Any, tag: Any) -> Any:
    """Read a vector of uint8 or float32."""

    def emit(builder: Any, address: Any, _: Any) -> Any:
        if tag == types.float32:
            return _load(builder, address)
        return builder.sitofp(builder.zext(_load(builder, address, ir.VectorType(_I8, LANES)), _INTS), _FLOATS)

    return _emits(_vector(_address, tag), emit)


@intrinsic
def store(_: Any, address: Any, value: Any, tag: Any) -> Any:
    """Write a vector as the dtype of `tag`. For uint8 it must hold 0..255."""

    def emit(builder: Any, address: Any, value: Any, _: Any) -> None:
        _store(builder, _narrowed(builder, value, tag), address)

    return _emits(types.void(_address, _vector, tag), emit)


def _stepped(order: list[int], builder: Any, address: Any, held: Any) -> Any:
    """A load that spans two cache lines is slow, and with 16 lanes all but the aligned ones do."""
    if BYTES < 64:
        return _load(builder, address)
    new = _spread(builder, _load(builder, address, ir.FloatType(), 4 * order.index(LANES)))
    return builder.shuffle_vector(held, new, _INTS(order))


@intrinsic
def step_on(_: Any, address: Any, held: Any) -> Any:
    """The float32 vector at `address`, given the one that starts an element earlier."""
    return _emits(_vector(_address, _vector), lambda *args: _stepped([*range(1, LANES), LANES], *args))


@intrinsic
def step_back(_: Any, address: Any, held: Any) -> Any:
    """The float32 vector at `address`, given the one that starts an element later."""
    return _emits(_vector(_address, _vector), lambda *args: _stepped([LANES, *range(LANES - 1)], *args))


@intrinsic
def load_some(_: Any, address: Any, count: Any, tag: Any) -> Any:
    """`load` that touches at most `count` elements. The other lanes are 0."""

    def emit(builder: Any, address: Any, count: Any, _: Any) -> Any:
        kind = _FLOATS if tag == types.float32 else ir.VectorType(_I8, LANES)
        slot = cgutils.alloca_once(builder, kind)
        with builder.if_else(builder.icmp_signed(">=", count, _I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(_load(builder, address, kind), slot)
            with part:
                builder.store(_masked(builder, "load", address, count, kind(None)), slot)
        value = builder.load(slot)
        return value if tag == types.float32 else builder.sitofp(builder.zext(value, _INTS), _FLOATS)

    return _emits(_vector(_address, types.int64, tag), emit)


@intrinsic
def store_some(_: Any, address: Any, value: Any, count: Any, tag: Any) -> Any:
    """`store` that touches at most `count` elements, as uint8 (which truncates and wraps) or float32."""

    def emit(builder: Any, address: Any, value: Any, count: Any, _: Any) -> None:
        value = _narrowed(builder, value, tag)
        with builder.if_else(builder.icmp_signed(">=", count, _I64(LANES)), likely=True) as (whole, part):
            with whole:
                _store(builder, value, address)
            with part:
                _masked(builder, "store", address, count, value)

    return _emits(types.void(_address, _vector, types.int64, tag), emit)


@intrinsic
def load_one(_: Any, address: Any, tag: Any) -> Any:
    """A vector whose first lane is the uint8 or float32 at `address`."""

    def emit(builder: Any, address: Any, _: Any) -> Any:
        value = _load(builder, address, ir.FloatType() if tag == types.float32 else _I8)
        value = value if tag == types.float32 else builder.uitofp(value, ir.FloatType())
        return builder.insert_element(_FLOATS(None), value, _I32(0))

    return _emits(_vector(_address, tag), emit)


@intrinsic
def store_one(_: Any, address: Any, value: Any, tag: Any) -> Any:
    """`store` for the first lane alone."""

    def emit(builder: Any, address: Any, value: Any, _: Any) -> None:
        _store(builder, builder.extract_element(_narrowed(builder, value, tag), _I32(0)), address)

    return _emits(types.void(_address, _vector, tag), emit)


@intrinsic
def reverse(_: Any, value: Any) -> Any:
    return _emits(_vector(_vector), _reversed)


@intrinsic
def move_bytes(_: Any, target: Any, source: Any, backwards: Any, streams: Any) -> Any:
    """Copy BYTES bytes. With `streams`, as `stream` does."""

    def emit(builder: Any, target: Any, source: Any, backwards: Any, streams: Any) -> None:
        value = _load(builder, source, ir.VectorType(_I8, BYTES))
        value = builder.select(backwards, _reversed(builder, value), value)
        with builder.if_else(streams) as (past_the_cache, otherwise):
            with past_the_cache:
                _stream(builder, value, target, BYTES)
            with otherwise:
                _store(builder, value, target)

    return _emits(types.void(_address, _address, types.boolean, types.boolean), emit)


@intrinsic
def stream(_: Any, address: Any, value: Any, tag: Any) -> Any:
    """`store` past the cache, to an address aligned to what is written. Call `fence` when done."""

    def emit(builder: Any, address: Any, value: Any, _: Any) -> None:
        _stream(builder, _narrowed(builder, value, tag), address, LANES * tag.bitwidth // 8)

    return _emits(types.void(_address, _vector, tag), emit)


@intrinsic
def fence(_: Any) -> Any:
    def emit(builder: Any) -> None:
        builder.fence("seq_cst")

    return _emits(types.void(), emit)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _emits(_vector(types.float32), _spread)


@intrinsic
def add(_: Any, a: Any, b: Any) -> Any:
    return _emits(_vector(_vector, _vector), lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def sub(_: Any, a: Any, b: Any) -> Any:
    return _emits(_vector(_vector, _vector), lambda builder, a, b: builder.fsub(a, b))


@intrinsic
def mul(_: Any, a: Any, b: Any) -> Any:
    """Rounded on its own: it is never fused with an `add`."""
    return _emits(_vector(_vector, _vector), lambda builder, a, b: builder.fmul(a, b))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _emits(_vector(_vector, _vector, _vector), lambda builder, *args: _call(builder, "fmuladd", *args))


@intrinsic
def affine(_: Any, value: Any, gain: Any, bias: Any) -> Any:
    """value * gain + bias, and exactly `bias` where the gain is 0, even for a NaN."""

    def emit(builder: Any, value: Any, gain: Any, bias: Any) -> Any:
        unused = builder.fcmp_ordered("==", gain, _all(_FLOATS, 0.0))
        return builder.select(unused, bias, _call(builder, "fmuladd", value, gain, bias))

    return _emits(_vector(_vector, _vector, _vector), emit)


@intrinsic
def clamp(_: Any, value: Any) -> Any:
    """Limit to 0..255."""

    def emit(builder: Any, value: Any) -> Any:
        for order, limit in ((">", 0.0), ("<", 255.0)):
            bound = _all(_FLOATS, limit)
            value = builder.select(builder.fcmp_ordered(order, value, bound), value, bound)
        return value

    return _emits(_vector(_vector), emit)


@intrinsic
def limit(_: Any, value: Any, low: Any, high: Any) -> Any:
    """As `torch.clamp`, which keeps a NaN."""

    def emit(builder: Any, value: Any, low: Any, high: Any) -> Any:
        value = builder.select(builder.fcmp_ordered(">", low, value), low, value)
        return builder.select(builder.fcmp_ordered("<", high, value), high, value)

    return _emits(_vector(_vector, _vector, _vector), emit)


@intrinsic
def trunc(_: Any, value: Any) -> Any:
    return _emits(_vector(_vector), lambda builder, value: _call(builder, "trunc", value))


@intrinsic
def rint(_: Any, value: Any) -> Any:
    """Round, with halves to even."""
    return _emits(_vector(_vector), lambda builder, value: _call(builder, "rint", value))


@intrinsic
def floor(_: Any, value: Any) -> Any:
    return _emits(_vector(_vector), lambda builder, value: _call(builder, "floor", value))


@intrinsic
def lift(_: Any, rows: Any, offset: Any, target: Any, tag: Any) -> Any:
    """Read BYTES bytes at `offset` from each of the LANES addresses listed at `rows`, and write them by column."""

    def emit(builder: Any, rows: Any, offset: Any, target: Any, _: Any) -> None:
        words = [_load(builder, builder.add(_load(builder, rows, _I64, 8 * i), offset), _INTS) for i in range(LANES)]
        for i, column in enumerate(_transposed(builder, words)):
            _store(builder, _bytes_transposed(builder, column, 4) if tag == types.uint8 else column, target, i * BYTES)

    return _emits(types.void(_address, types.int64, _address, tag), emit)


@intrinsic
def drop(_: Any, source: Any, target: Any, stride: Any, tag: Any) -> Any:
    """The inverse of `lift`, to rows that are `stride` bytes apart."""

    def emit(builder: Any, source: Any, target: Any, stride: Any, _: Any) -> None:
        columns = [_load(builder, source, _INTS, i * BYTES) for i in range(LANES)]
        if tag == types.uint8:
            columns = [_bytes_transposed(builder, column, LANES) for column in columns]
        for i, row in enumerate(_transposed(builder, columns)):
            _store(builder, row, builder.add(target, builder.mul(stride, _I64(i))))

    return _emits(types.void(_address, _address, types.int64, tag), emit)
