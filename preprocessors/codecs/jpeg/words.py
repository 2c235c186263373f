"""Machine operations that numba cannot spell, on 1-D contiguous arrays.

Every value is an int64, since numba turns a mix of signed and unsigned integers into floats. A *word* is 64 bits
of a stream, first bit highest. Accesses are unchecked, except under NUMBA_BOUNDSCHECK=1.
"""

import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

CHUNK = 32  # bytes that `copy_until_ff` moves at once

_I64 = ir.IntType(64)


def operation(emit: Callable[..., Any]) -> Any:
    """Make `emit(builder, *arguments)` callable from kernels. It gets integers as i64, and arrays as `Array`."""

    def lower(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        arguments = [
            Array(context, builder, kind, value)
            if isinstance(kind, types.Array)
            else context.cast(builder, value, kind, types.int64)
            for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True)
        ]
        return emit(builder, *arguments) or _I64(0)

    def declare(typing_context: Any, *kinds: Any) -> Any:
        return types.int64(types.StarArgTuple.from_types(kinds)), lower

    declare.__name__, declare.__doc__ = emit.__name__, emit.__doc__
    return intrinsic(declare)


class Array:
    """A kernel's array, as an operation sees it."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self.context, self.builder = context, builder
        self.fields = context.make_array(kind)(context, builder, value)
        self.item = context.get_data_type(kind.dtype)

    def pointer(self, at: Any, target: Any, items: int) -> Any:
        if self.context.enable_boundscheck:
            for index in (at, self.builder.add(at, _I64(items - 1))):
                cgutils.do_boundscheck(self.context, self.builder, index, self.fields.nitems)
        return self.builder.bitcast(self.builder.gep(self.fields.data, [at]), target.as_pointer())


def _big_endian(builder: Any, word: Any) -> Any:
    return builder.bswap(word) if sys.byteorder == "little" else word


@operation
def get(builder: Any, array: Array, at: Any) -> Any:
    """`array[at]` of an unsigned or int64 array, without the cost of wrapping a negative index."""
    return builder.zext(builder.load(array.pointer(at, array.item, 1)), _I64)


@operation
def put(builder: Any, array: Array, at: Any, value: Any) -> None:
    """`array[at] = value`, keeping the low bits."""
    builder.store(builder.trunc(value, array.item), array.pointer(at, array.item, 1))


@operation
def peek(builder: Any, data: Array, position: Any) -> Any:
    """The word that starts at a bit position. At least its first 57 bits are the stream's; 8 bytes are read."""
    word = builder.load(data.pointer(builder.ashr(position, _I64(3)), _I64, 8), align=1)
    return builder.shl(_big_endian(builder, word), builder.and_(position, _I64(7)))


@operation
def top(builder: Any, word: Any, count: Any) -> Any:
    """The first `count` bits of a word, for `count` from 1 to 64."""
    return builder.lshr(word, builder.and_(builder.neg(count), _I64(63)))


@operation
def copy_until_ff(builder: Any, source: Array, at: Any, target: Array, to: Any) -> Any:
    """Copy `CHUNK` bytes, and count those before the first 0xFF."""
    vector, mask = ir.VectorType(ir.IntType(8), CHUNK), ir.IntType(CHUNK)
    chunk = builder.load(source.pointer(at, vector, CHUNK), align=1)
    builder.store(chunk, target.pointer(to, vector, CHUNK), align=1)
    found = builder.bitcast(builder.icmp_unsigned("==", chunk, vector([0xFF] * CHUNK)), mask)
    count_zeros = builder.cttz if sys.byteorder == "little" else builder.ctlz
    return builder.zext(count_zeros(found, cgutils.false_bit), _I64)
