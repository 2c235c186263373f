"""What kernels call. A vector is LANES float32, and has `+`, `-` and `*`, which are never fused."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import extending, types

from preprocessors.simd import lanes, memory
from preprocessors.simd.intrinsics import VECTOR, Bool, Float, Int, Tag, Vector, element_of, intrinsic
from preprocessors.simd.lanes import F32, I8, I32, I64, Lanes, builder, vector_of, where
from preprocessors.simd.memory import Array
from preprocessors.simd.narrowing import narrowed
from preprocessors.simd.processor import BYTES, LANES

# A kernel takes one of these for each dtype that it reads or writes, and is compiled for it.
# numba has no 16-bit floats, so integers stand in.
TAGS = {
    torch.uint8: np.uint8(0),
    torch.float32: np.float32(0),
    torch.float16: np.uint16(0),
    torch.bfloat16: np.int16(0),
}
FLOAT = TAGS[torch.float32]


def _define(function: Callable[..., Any], instruction: str) -> None:
    extending.type_callable(function)(lambda _: lambda a, b: VECTOR if a == b == VECTOR else None)
    extending.lower_builtin(function, VECTOR, VECTOR)(lambda _, into, __, args: getattr(into, instruction)(*args))


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


@intrinsic
def itemsize(tag: Tag) -> Int:
    return Lanes(I64(vars(tag)["bitwidth"] // 8))


@intrinsic
def is_uint8(tag: Tag) -> Bool:
    return Lanes(ir.IntType(1)(tag == types.uint8))


@intrinsic
def get(array: Array, at: Int) -> Int:
    """`array[at]` of an unsigned or int64 array, without the cost of wrapping a negative index.

    It gives an int64, since numba turns a mix of signed and unsigned integers into floats.
    """
    return array.read(at).to(I64)


@intrinsic
def put(array: Array, at: Int, value: Int) -> None:
    """`array[at] = value`, keeping the low bits."""
    array.write(at, value)


@intrinsic
def peek(address: Int) -> Int:
    return memory.read(address, I64)


@intrinsic
def peek_float(address: Int) -> Float:
    return memory.read(address, F32)


@intrinsic
def poke(address: Int, value: Lanes) -> None:
    """Write a scalar of any type."""
    memory.write(address, value)


@intrinsic
def copy_bytes(target: Int, source: Int, count: Int) -> None:
    memory.copy(target, source, count)


@intrinsic
def prefetch(address: Int) -> None:
    """Start to bring a line into the L2 cache. Any address is safe."""
    lanes.call_llvm("prefetch.p0", ir.VoidType(), memory.pointer(address, I8), I32(0), I32(2), I32(1))


@intrinsic
def load(address: Int, tag: Tag) -> Vector:
    """Read a vector of uint8 or float32."""
    return memory.read(address, vector_of(element_of(tag))).to(F32)


@intrinsic
def store(address: Int, value: Vector, tag: Tag) -> None:
    """Write a vector as the dtype of `tag`. For uint8 it must hold 0..255."""
    memory.write(address, narrowed(value, tag))


@intrinsic
def load_some(address: Int, count: Int, tag: Tag) -> Vector:
    """`load` that touches at most `count` elements. The other lanes are 0."""
    return memory.read_some(address, element_of(tag), count).to(F32)


@intrinsic
def store_some(address: Int, value: Vector, count: Int, tag: Tag) -> None:
    """`store` that touches at most `count` elements, as uint8 (which truncates and wraps) or float32."""
    memory.write_some(address, narrowed(value, tag), count)


@intrinsic
def load_one(address: Int, tag: Tag) -> Vector:
    """`load` for the first lane alone."""
    return lanes.assemble(F32, LANES, [memory.read(address, element_of(tag)).to(F32)])


@intrinsic
def store_one(address: Int, value: Vector, tag: Tag) -> None:
    """`store` for the first lane alone."""
    memory.write(address, narrowed(value, tag).lane(0))


@intrinsic
def stream(address: Int, value: Vector, tag: Tag) -> None:
    """`store` past the cache, to an address aligned to what is written. Call `fence` when done."""
    memory.write_past_cache(address, narrowed(value, tag))


@intrinsic
def fence() -> None:
    builder().fence("seq_cst")


@intrinsic
def move_bytes(target: Int, source: Int, backwards: Bool, streams: Bool) -> None:
    """Copy BYTES bytes. With `streams`, as `stream` does."""
    value = memory.read(source, vector_of(I8, BYTES))
    value = where(backwards, value.reversed(), value)
    with builder().if_else(streams.value) as (past_the_cache, otherwise):
        with past_the_cache:
            memory.write_past_cache(target, value)
        with otherwise:
            memory.write(target, value)


@intrinsic
def step_on(address: Int, held: Vector) -> Vector:
    """The float32 vector at `address`, given the one that starts an element earlier."""
    return _stepped(address, held, [*range(1, LANES), LANES])


@intrinsic
def step_back(address: Int, held: Vector) -> Vector:
    """The float32 vector at `address`, given the one that starts an element later."""
    return _stepped(address, held, [LANES, *range(LANES - 1)])


def _stepped(address: Lanes, held: Lanes, order: list[int]) -> Lanes:
    """A load that spans two cache lines is slow, and with 16 lanes all but the aligned ones do."""
    if BYTES < 64:
        return memory.read(address, held.type)
    return held.pick(order, memory.read(address + 4 * order.index(LANES), F32).spread())


@intrinsic
def splat(value: Float) -> Vector:
    return value.spread()


@intrinsic
def reverse(value: Vector) -> Vector:
    return value.reversed()


@intrinsic
def fma(a: Vector, b: Vector, c: Vector) -> Vector:
    return lanes.fma(a, b, c)


@intrinsic
def affine(value: Vector, gain: Vector, bias: Vector) -> Vector:
    """value * gain + bias, and exactly `bias` where the gain is 0, even for a NaN."""
    return where(gain.equals(0), bias, lanes.fma(value, gain, bias))


@intrinsic
def clamp(value: Vector, least: Vector, most: Vector) -> Vector:
    return lanes.clamp(value, least, most)


@intrinsic
def trunc(value: Vector) -> Vector:
    return lanes.call("trunc", value)


@intrinsic
def rint(value: Vector) -> Vector:
    """Round, with halves to even."""
    return lanes.call("rint", value)


@intrinsic
def floor(value: Vector) -> Vector:
    return lanes.floor(value)
