"""Turn a formula on `Lanes` into a loop over planes of pixels, which a kernel calls like a helper.

Planes are given as tuples of addresses, and `tag` is the dtype of the sources. The last few pixels of a
plane go through the stack, so nothing outside it is touched.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from preprocessors.cpu.lanes import BYTE, FLOAT, INT, Lanes, where
from preprocessors.cpu.llvm import LANES
from preprocessors.jit import intrinsic, pointer_at

_LONG = ir.IntType(64)


def sweep(vectors: int) -> Callable[[Callable[..., Any]], Any]:
    """Make `formula(*pixels, *settings)`, which returns the pixels of each target, a function of
    (sources, targets, count, settings, tag). A target may be a source. Settings are float32, or addresses.

    A step takes as many pixels as `vectors` registers hold floats.
    """

    def decorate(formula: Callable[..., Any]) -> Any:
        def typed(_: Any, sources: Any, targets: Any, count: Any, settings: Any, tag: Any) -> Any:
            def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
                reads, writes, given = (cgutils.unpack_tuple(builder, args[i]) for i in (0, 1, 3))
                kind = _vector_of(tag, vectors)
                loop, made = _loop(builder.module, formula, kind, len(reads), len(writes), [s.type for s in given])
                whole, left = _split(builder, args[2], kind)
                builder.call(loop, [whole, *reads, *writes, *given])
                with builder.if_then(cgutils.is_true(builder, left), likely=False):
                    tails = [_tail(builder, plane, whole, left, kind) for plane in reads]
                    results = [_room(builder, made) for _ in writes]
                    builder.call(loop, [left, *tails, *results, *given])
                    for plane, result in zip(writes, results, strict=True):
                        _copy(builder, _advanced(builder, plane, whole, made), result, left, made)

            return types.void(sources, targets, types.int64, settings, tag), emit

        return intrinsic(typed)

    return decorate


def fold(formula: Callable[..., Lanes], combine: Callable[[Lanes, Lanes], Lanes], vectors: int, sums: bool) -> Any:
    """A function of (sources, count, tag) that combines `formula(*pixels)` over all pixels, into a float64.

    Unless it `sums`, meeting a pixel twice must make no difference.
    """

    def typed(_: Any, sources: Any, count: Any, tag: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            planes, kind = cgutils.unpack_tuple(builder, args[0]), _vector_of(tag, vectors)
            whole, left = _split(builder, args[1], kind)
            last = formula(*(_read(builder, _tail(builder, plane, whole, left, kind), kind) for plane in planes))
            lanes = ir.VectorType(INT, kind.count)(list(range(kind.count)))
            inside = last.emit("icmp_signed", "<", lanes, _splat(builder, builder.trunc(left, INT), kind).value)
            if sums:
                neutral = last.like(0)
            else:
                firsts = (builder.load(pointer_at(builder, plane, kind.element), align=1) for plane in planes)
                neutral = formula(*(_splat(builder, first, kind) for first in firsts))
            total = cgutils.alloca_once(builder, last.value.type)
            builder.store(where(inside, last, neutral).value, total)
            with _steps(builder, whole, kind) as at:
                found = formula(*(_read(builder, _advanced(builder, plane, at, kind), kind) for plane in planes))
                builder.store(combine(last.emit("load", total), found).value, total)
            result = _across(last.emit("load", total), combine)
            result = result if sums else result.floats().doubles()
            return builder.extract_element(result.value, INT(0))

        return types.float64(sources, types.int64, tag), emit

    return intrinsic(typed)


def _loop(module: Any, formula: Any, kind: Any, reads: int, writes: int, settings: list[Any]) -> tuple[Any, Any]:
    """A function of its own, so that the tail needs no second copy of the code; and the type that it writes."""
    signature = ir.FunctionType(ir.VoidType(), [_LONG] * (1 + reads + writes) + settings)
    function = ir.Function(module, signature, module.get_unique_name(formula.__name__))
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    count, *args = function.args
    given = [_splat(builder, arg, kind) if arg.type == FLOAT else arg for arg in args[reads + writes :]]
    with _steps(builder, count, kind) as at:
        results = formula(
            *(_read(builder, _advanced(builder, plane, at, kind), kind) for plane in args[:reads]), *given
        )
        results = [results] if isinstance(results, Lanes) else results
        made = results[0].value.type
        for plane, result in zip(args[reads : reads + writes], results, strict=True):
            builder.store(result.value, pointer_at(builder, _advanced(builder, plane, at, made), made), align=1)
    builder.ret_void()
    return function, made


@contextlib.contextmanager
def _steps(builder: Any, count: Any, kind: Any) -> Iterator[Any]:
    with cgutils.for_range_slice(builder, _LONG(0), count, _LONG(kind.count)) as (at, _):
        yield at


def _vector_of(tag: Any, vectors: int) -> Any:
    return ir.VectorType(BYTE if tag == types.uint8 else FLOAT, vectors * LANES)


def _split(builder: Any, count: Any, kind: Any) -> tuple[Any, Any]:
    """How many pixels fill whole steps, and how many are left."""
    return builder.and_(count, _LONG(-kind.count)), builder.and_(count, _LONG(kind.count - 1))


def _size(builder: Any, count: Any, kind: Any) -> Any:
    return builder.mul(count, _LONG(1 if kind.element == BYTE else 4))


def _advanced(builder: Any, address: Any, count: Any, kind: Any) -> Any:
    return builder.add(address, _size(builder, count, kind))


def _read(builder: Any, address: Any, kind: Any) -> Lanes:
    return Lanes(builder, builder.load(pointer_at(builder, address, kind), align=1))


def _splat(builder: Any, value: Any, kind: Any) -> Lanes:
    first = builder.insert_element(ir.VectorType(value.type, kind.count)(None), value, INT(0))
    return Lanes(builder, builder.shuffle_vector(first, first, ir.VectorType(INT, kind.count)(None)))


def _room(builder: Any, kind: Any) -> Any:
    return builder.ptrtoint(cgutils.alloca_once_value(builder, kind(None)), _LONG)


def _copy(builder: Any, target: Any, source: Any, count: Any, kind: Any) -> None:
    target, source = pointer_at(builder, target, BYTE), pointer_at(builder, source, BYTE)
    cgutils.raw_memcpy(builder, target, source, _size(builder, count, kind), 1)


def _tail(builder: Any, plane: Any, whole: Any, left: Any, kind: Any) -> Any:
    room = _room(builder, kind)
    _copy(builder, room, _advanced(builder, plane, whole, kind), left, kind)
    return room


def _across(lanes: Lanes, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
    while half := lanes.value.type.count // 2:
        picks = (ir.VectorType(INT, half)(list(range(start, start + half))) for start in (0, half))
        lanes = combine(*(lanes.emit("shuffle_vector", lanes.value, lanes.value, pick) for pick in picks))
    return lanes
