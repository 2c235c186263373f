"""Vectors of float32 for numba, as wide as this CPU's registers. Addresses are plain integers.

LLVM's own vectoriser cannot transpose, so kernels spell their vector work out with these.
Everything here is portable LLVM IR, with no instruction of any one processor.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from preprocessors.cpu import llvm
from preprocessors.cpu.llvm import ADDRESS_TYPE, BYTES, FLOATS, I8, I32, I64, INTS, LANES, VECTOR, emits
from preprocessors.jit import intrinsic, pointer_at

# A kernel takes one of these for each dtype that it reads or writes, and is compiled for it.
# numba has no 16-bit floats, so integers stand in.
TAGS = {
    torch.uint8: np.uint8(0),
    torch.float32: np.float32(0),
    torch.float16: np.uint16(0),
    torch.bfloat16: np.int16(0),
}


@intrinsic
def itemsize(_: Any, tag: Any) -> Any:
    return emits(types.int64(tag), lambda builder, _: I64(tag.bitwidth // 8))


@intrinsic
def is_uint8(_: Any, tag: Any) -> Any:
    return emits(types.boolean(tag), lambda builder, _: ir.IntType(1)(tag == types.uint8))


@intrinsic
def peek(_: Any, address: Any) -> Any:
    """The int64 at `address`."""
    return emits(types.int64(ADDRESS_TYPE), lambda builder, at: llvm.load(builder, at, I64))


@intrinsic
def peek_float(_: Any, address: Any) -> Any:
    return emits(types.float32(ADDRESS_TYPE), lambda builder, at: llvm.load(builder, at, ir.FloatType()))


@intrinsic
def poke(_: Any, address: Any, value: Any) -> Any:
    """Write an int64 or a float32."""

    def emit(builder: Any, address: Any, value: Any) -> None:
        llvm.store(builder, value, address)

    return emits(types.void(ADDRESS_TYPE, types.unliteral(value)), emit)


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(builder: Any, target: Any, source: Any, count: Any) -> None:
        cgutils.raw_memcpy(builder, pointer_at(builder, target, I8), pointer_at(builder, source, I8), count, 1)

    return emits(types.void(ADDRESS_TYPE, ADDRESS_TYPE, types.int64), emit)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to bring a line into the L2 cache. Any address is safe."""

    def emit(builder: Any, address: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [pointer_at(builder, address, I8), I32(0), I32(2), I32(1)])

    return emits(types.void(ADDRESS_TYPE), emit)


@intrinsic
def load(_: Any, address: Any, tag: Any) -> Any:
    """Read a vector of uint8 or float32."""

    def emit(builder: Any, address: Any, _: Any) -> Any:
        if tag == types.float32:
            return llvm.load(builder, address)
        return builder.sitofp(builder.zext(llvm.load(builder, address, ir.VectorType(I8, LANES)), INTS), FLOATS)

    return emits(VECTOR(ADDRESS_TYPE, tag), emit)


@intrinsic
def store(_: Any, address: Any, value: Any, tag: Any) -> Any:
    """Write a vector as the dtype of `tag`. For uint8 it must hold 0..255."""

    def emit(builder: Any, address: Any, value: Any, _: Any) -> None:
        llvm.store(builder, llvm.narrowed(builder, value, tag), address)

    return emits(types.void(ADDRESS_TYPE, VECTOR, tag), emit)


def _stepped(order: list[int], builder: Any, address: Any, held: Any) -> Any:
    """A load that spans two cache lines is slow, and with 16 lanes all but the aligned ones do."""
    if BYTES < 64:
        return llvm.load(builder, address)
    new = llvm.spread(builder, llvm.load(builder, address, ir.FloatType(), 4 * order.index(LANES)))
    return builder.shuffle_vector(held, new, INTS(order))


@intrinsic
def step_on(_: Any, address: Any, held: Any) -> Any:
    """The float32 vector at `address`, given the one that starts an element earlier."""
    return emits(VECTOR(ADDRESS_TYPE, VECTOR), lambda *args: _stepped([*range(1, LANES), LANES], *args))


@intrinsic
def step_back(_: Any, address: Any, held: Any) -> Any:
    """The float32 vector at `address`, given the one that starts an element later."""
    return emits(VECTOR(ADDRESS_TYPE, VECTOR), lambda *args: _stepped([LANES, *range(LANES - 1)], *args))


@intrinsic
def load_some(_: Any, address: Any, count: Any, tag: Any) -> Any:
    """`load` that touches at most `count` elements. The other lanes are 0."""

    def emit(builder: Any, address: Any, count: Any, _: Any) -> Any:
        kind = FLOATS if tag == types.float32 else ir.VectorType(I8, LANES)
        slot = cgutils.alloca_once(builder, kind)
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(llvm.load(builder, address, kind), slot)
            with part:
                builder.store(llvm.masked(builder, "load", address, count, kind(None)), slot)
        value = builder.load(slot)
        return value if tag == types.float32 else builder.sitofp(builder.zext(value, INTS), FLOATS)

    return emits(VECTOR(ADDRESS_TYPE, types.int64, tag), emit)


@intrinsic
def store_some(_: Any, address: Any, value: Any, count: Any, tag: Any) -> Any:
    """`store` that touches at most `count` elements, as uint8 (which truncates and wraps) or float32."""

    def emit(builder: Any, address: Any, value: Any, count: Any, _: Any) -> None:
        value = llvm.narrowed(builder, value, tag)
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                llvm.store(builder, value, address)
            with part:
                llvm.masked(builder, "store", address, count, value)

    return emits(types.void(ADDRESS_TYPE, VECTOR, types.int64, tag), emit)


@intrinsic
def load_one(_: Any, address: Any, tag: Any) -> Any:
    """A vector whose first lane is the uint8 or float32 at `address`."""

    def emit(builder: Any, address: Any, _: Any) -> Any:
        value = llvm.load(builder, address, ir.FloatType() if tag == types.float32 else I8)
        value = value if tag == types.float32 else builder.uitofp(value, ir.FloatType())
        return builder.insert_element(FLOATS(None), value, I32(0))

    return emits(VECTOR(ADDRESS_TYPE, tag), emit)


@intrinsic
def store_one(_: Any, address: Any, value: Any, tag: Any) -> Any:
    """`store` for the first lane alone."""

    def emit(builder: Any, address: Any, value: Any, _: Any) -> None:
        llvm.store(builder, builder.extract_element(llvm.narrowed(builder, value, tag), I32(0)), address)

    return emits(types.void(ADDRESS_TYPE, VECTOR, tag), emit)


@intrinsic
def reverse(_: Any, value: Any) -> Any:
    return emits(VECTOR(VECTOR), llvm.backwards)


@intrinsic
def move_bytes(_: Any, target: Any, source: Any, backwards: Any, streams: Any) -> Any:
    """Copy BYTES bytes. With `streams`, as `stream` does."""

    def emit(builder: Any, target: Any, source: Any, backwards: Any, streams: Any) -> None:
        value = llvm.load(builder, source, ir.VectorType(I8, BYTES))
        value = builder.select(backwards, llvm.backwards(builder, value), value)
        with builder.if_else(streams) as (past_the_cache, otherwise):
            with past_the_cache:
                llvm.stream(builder, value, target, BYTES)
            with otherwise:
                llvm.store(builder, value, target)

    return emits(types.void(ADDRESS_TYPE, ADDRESS_TYPE, types.boolean, types.boolean), emit)


@intrinsic
def stream(_: Any, address: Any, value: Any, tag: Any) -> Any:
    """`store` past the cache, to an address aligned to what is written. Call `fence` when done."""

    def emit(builder: Any, address: Any, value: Any, _: Any) -> None:
        llvm.stream(builder, llvm.narrowed(builder, value, tag), address, LANES * tag.bitwidth // 8)

    return emits(types.void(ADDRESS_TYPE, VECTOR, tag), emit)


@intrinsic
def fence(_: Any) -> Any:
    def emit(builder: Any) -> None:
        builder.fence("seq_cst")

    return emits(types.void(), emit)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return emits(VECTOR(types.float32), llvm.spread)


@intrinsic
def add(_: Any, a: Any, b: Any) -> Any:
    return emits(VECTOR(VECTOR, VECTOR), lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def sub(_: Any, a: Any, b: Any) -> Any:
    return emits(VECTOR(VECTOR, VECTOR), lambda builder, a, b: builder.fsub(a, b))


@intrinsic
def mul(_: Any, a: Any, b: Any) -> Any:
    """Rounded on its own: it is never fused with an `add`."""
    return emits(VECTOR(VECTOR, VECTOR), lambda builder, a, b: builder.fmul(a, b))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return emits(VECTOR(VECTOR, VECTOR, VECTOR), lambda builder, *args: llvm.call(builder, "fmuladd", *args))


@intrinsic
def affine(_: Any, value: Any, gain: Any, bias: Any) -> Any:
    """value * gain + bias, and exactly `bias` where the gain is 0, even for a NaN."""

    def emit(builder: Any, value: Any, gain: Any, bias: Any) -> Any:
        unused = builder.fcmp_ordered("==", gain, llvm.constant(FLOATS, 0.0))
        return builder.select(unused, bias, llvm.call(builder, "fmuladd", value, gain, bias))

    return emits(VECTOR(VECTOR, VECTOR, VECTOR), emit)


@intrinsic
def limit(_: Any, value: Any, low: Any, high: Any) -> Any:
    """As `torch.clamp`, which keeps a NaN."""

    def emit(builder: Any, value: Any, low: Any, high: Any) -> Any:
        value = builder.select(builder.fcmp_ordered(">", low, value), low, value)
        return builder.select(builder.fcmp_ordered("<", high, value), high, value)

    return emits(VECTOR(VECTOR, VECTOR, VECTOR), emit)


@intrinsic
def trunc(_: Any, value: Any) -> Any:
    return emits(VECTOR(VECTOR), lambda builder, value: llvm.call(builder, "trunc", value))


@intrinsic
def rint(_: Any, value: Any) -> Any:
    """Round, with halves to even."""
    return emits(VECTOR(VECTOR), lambda builder, value: llvm.call(builder, "rint", value))


@intrinsic
def lift(_: Any, rows: Any, offset: Any, target: Any, tag: Any) -> Any:
    """Read BYTES bytes at `offset` from each of the LANES addresses listed at `rows`, and write them by column."""

    def emit(builder: Any, rows: Any, offset: Any, target: Any, _: Any) -> None:
        words = [
            llvm.load(builder, builder.add(llvm.load(builder, rows, I64, 8 * i), offset), INTS) for i in range(LANES)
        ]
        for i, column in enumerate(llvm.transposed(builder, words)):
            llvm.store(
                builder, llvm.bytes_transposed(builder, column, 4) if tag == types.uint8 else column, target, i * BYTES
            )

    return emits(types.void(ADDRESS_TYPE, types.int64, ADDRESS_TYPE, tag), emit)


@intrinsic
def drop(_: Any, source: Any, target: Any, stride: Any, tag: Any) -> Any:
    """The inverse of `lift`, to rows that are `stride` bytes apart."""

    def emit(builder: Any, source: Any, target: Any, stride: Any, _: Any) -> None:
        columns = [llvm.load(builder, source, INTS, i * BYTES) for i in range(LANES)]
        if tag == types.uint8:
            columns = [llvm.bytes_transposed(builder, column, LANES) for column in columns]
        for i, row in enumerate(llvm.transposed(builder, columns)):
            llvm.store(builder, row, builder.add(target, builder.mul(stride, I64(i))))

    return emits(types.void(ADDRESS_TYPE, ADDRESS_TYPE, types.int64, tag), emit)
