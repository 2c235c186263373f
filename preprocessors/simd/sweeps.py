"""Turn a formula on `Lanes` into a loop over planes of pixels, which a kernel calls like a helper.

Planes are given as tuples of addresses, and `tag` is the dtype of the sources. The last few pixels of a
plane go through the stack, so nothing outside it is touched.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from preprocessors.simd.intrinsics import Int, Tag, element_of, intrinsic
from preprocessors.simd.lanes import (
    F32,
    F64,
    I32,
    I64,
    Lanes,
    bits_of,
    builder,
    constants,
    emit,
    emitting,
    vector_of,
    where,
)
from preprocessors.simd.memory import address_of, copy, read, write
from preprocessors.simd.processor import LANES


def sweep(vectors: int) -> Callable[[Callable[..., Any]], Any]:
    """Make `formula(*pixels, *settings)`, which returns the pixels of each target, a function of
    (sources, targets, count, settings, tag). A target may be a source. Settings are float32, or addresses.

    A step takes as many pixels as `vectors` registers hold floats.
    """

    def decorate(formula: Callable[..., Any]) -> Any:
        @intrinsic
        def run(sources: list[Lanes], targets: list[Lanes], count: Int, settings: list[Lanes], tag: Tag) -> None:
            kind = vector_of(element_of(tag), vectors * LANES)
            loop, made = _loop(formula, kind, len(sources), len(targets), [each.type for each in settings])
            whole, left = _split(count, kind)
            builder().call(loop, [each.value for each in (whole, *sources, *targets, *settings)])
            with builder().if_then(cgutils.is_true(builder(), left.value), likely=False):
                tails, results = [_tail(plane, whole, left, kind) for plane in sources], [_room(made) for _ in targets]
                builder().call(loop, [each.value for each in (left, *tails, *results, *settings)])
                for plane, result in zip(targets, results, strict=True):
                    copy(plane + _size(whole, made), result, _size(left, made))

        return run

    return decorate


def fold(formula: Callable[..., Lanes], combine: Callable[[Lanes, Lanes], Lanes], vectors: int, sums: bool) -> Any:
    """A function of (sources, count, tag) that combines `formula(*pixels)` over all pixels, into a float64.

    Unless it `sums`, meeting a pixel twice must make no difference.
    """

    @intrinsic
    def run(sources: list[Lanes], count: Int, tag: Tag) -> Annotated[Lanes, types.float64]:
        kind = vector_of(element_of(tag), vectors * LANES)
        whole, left = _split(count, kind)
        last = formula(*(read(_tail(plane, whole, left, kind), kind) for plane in sources))
        inside = constants(I32, range(kind.count)) < left
        neutral = 0 if sums else formula(*(read(plane, kind.element).spread(kind.count) for plane in sources))
        total = cgutils.alloca_once(builder(), last.type)
        builder().store(where(inside, last, neutral).value, total)
        with _steps(whole, kind) as at:
            found = formula(*(read(plane + _size(at, kind), kind) for plane in sources))
            builder().store(combine(emit("load", total), found).value, total)
        result = emit("load", total)
        while half := len(result) // 2:
            result = combine(result.pick(range(half)), result.pick(range(half, 2 * half)))
        return result.lane(0).to(F64)

    return run


def _loop(formula: Any, kind: Any, reads: int, writes: int, settings: list[Any]) -> tuple[Any, Any]:
    """A function of its own, so that the tail needs no second copy of the code; and the type that it writes."""
    module, signature = builder().module, ir.FunctionType(ir.VoidType(), [I64] * (1 + reads + writes) + settings)
    function = ir.Function(module, signature, module.get_unique_name(formula.__name__))
    function.linkage = "internal"
    function.attributes.add("noinline")
    count, *args = map(Lanes, function.args)
    with emitting(ir.IRBuilder(function.append_basic_block())):
        given = [arg.spread(kind.count) if arg.type == F32 else arg for arg in args[reads + writes :]]
        with _steps(count, kind) as at:
            results = formula(*(read(plane + _size(at, kind), kind) for plane in args[:reads]), *given)
            results = [results] if isinstance(results, Lanes) else results
            for plane, result in zip(args[reads : reads + writes], results, strict=True):
                write(plane + _size(at, result.type), result)
        builder().ret_void()
    return function, results[0].type


@contextlib.contextmanager
def _steps(count: Lanes, kind: Any) -> Iterator[Lanes]:
    with cgutils.for_range_slice(builder(), I64(0), count.value, I64(kind.count)) as (at, _):
        yield Lanes(at)


def _split(count: Lanes, kind: Any) -> tuple[Lanes, Lanes]:
    """How many pixels fill whole steps, and how many are left."""
    return count & -kind.count, count & kind.count - 1


def _size(count: Lanes, kind: Any) -> Lanes:
    return count * (bits_of(kind.element) // 8)


def _room(kind: Any) -> Lanes:
    return address_of(cgutils.alloca_once_value(builder(), kind(None)))


def _tail(plane: Lanes, whole: Lanes, left: Lanes, kind: Any) -> Lanes:
    room = _room(kind)
    copy(room, plane + _size(whole, kind), _size(left, kind))
    return room
