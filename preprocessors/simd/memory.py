"""Move `Lanes` to and from memory: at plain addresses, or in a kernel's arrays. Nothing need be aligned."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from preprocessors.jit import pointer_at
from preprocessors.simd.lanes import I8, I32, I64, Lanes, assemble, bits_of, builder, call_llvm, constants, vector_of
from preprocessors.simd.processor import LANES


def pointer(address: Lanes, kind: Any) -> Any:
    return pointer_at(builder(), address.value, kind)


def read(address: Lanes, kind: Any) -> Lanes:
    """`kind` is a scalar's type or a vector's."""
    return Lanes(builder().load(pointer(address, kind), align=1))


def write(address: Lanes, lanes: Lanes) -> None:
    builder().store(lanes.value, pointer(address, lanes.type), align=1)


def write_past_cache(address: Lanes, lanes: Lanes) -> None:
    """Unlike the others, it needs an address that is aligned to what is written."""
    size = len(lanes) * bits_of(lanes.element) // 8
    store = builder().store(lanes.value, pointer(address, lanes.type), align=size)
    store.set_metadata("nontemporal", builder().module.add_metadata([I32(1)]))


def read_some(address: Lanes, element: Any, count: Lanes) -> Lanes:
    """A vector of at most `count` elements, and then zeros."""
    kind = vector_of(element)
    result = cgutils.alloca_once(builder(), kind)
    with builder().if_else((count >= LANES).value, likely=True) as (whole, part):
        with whole:
            builder().store(read(address, kind).value, result)
        with part:
            name = f"masked.load.v{LANES}{element.intrinsic_name}.p0"
            builder().store(call_llvm(name, kind, *_masked(address, kind, count), kind(None)).value, result)
    return Lanes(builder().load(result))


def write_some(address: Lanes, lanes: Lanes, count: Lanes) -> None:
    """At most `count` elements."""
    with builder().if_else((count >= LANES).value, likely=True) as (whole, part):
        with whole:
            write(address, lanes)
        with part:
            name = f"masked.store.v{LANES}{lanes.element.intrinsic_name}.p0"
            call_llvm(name, ir.VoidType(), lanes.value, *_masked(address, lanes.type, count))


def _masked(address: Lanes, kind: Any, count: Lanes) -> tuple[Any, Any, Any]:
    """A pointer, its alignment and the lanes to touch."""
    return pointer(address, kind), I32(1), (constants(I32, range(LANES)) < count).value


def gather(table: Lanes, element: Any, indexes: Lanes) -> Lanes:
    """By plain loads, which beat the gather instruction by 10% on Zen 5."""
    first = pointer(table, element)
    places = (builder().gep(first, [indexes.lane(lane).to(I64).value]) for lane in range(len(indexes)))
    return assemble(element, len(indexes), (Lanes(builder().load(place)) for place in places))


def copy(target: Lanes, source: Lanes, size: Lanes) -> None:
    cgutils.raw_memcpy(builder(), pointer(target, I8), pointer(source, I8), size.value, 1)


def address_of(stack_slot: Any) -> Lanes:
    return Lanes(builder().ptrtoint(stack_slot, I64))


class Array:
    """A kernel's 1-D contiguous array. Accesses are unchecked, except under NUMBA_BOUNDSCHECK=1."""

    def __init__(self, context: Any, kind: Any, value: Any) -> None:
        self._context, self._fields = context, context.make_array(kind)(context, builder(), value)
        self.element = context.get_data_type(kind.dtype)

    def read(self, at: Lanes, count: int = 1, kind: Any = None) -> Lanes:
        """`count` elements, as a vector unless there is one or `kind` says otherwise."""
        kind = kind or (self.element if count == 1 else vector_of(self.element, count))
        return Lanes(builder().load(self._pointer(at, count, kind), align=1))

    def write(self, at: Lanes, lanes: Lanes) -> None:
        """The low bits of each lane."""
        lanes = lanes.to(self.element)
        builder().store(lanes.value, self._pointer(at, len(lanes), lanes.type), align=1)

    def _pointer(self, at: Lanes, count: int, kind: Any) -> Any:
        if self._context.enable_boundscheck:
            for index in (at, at + (count - 1)):
                cgutils.do_boundscheck(self._context, builder(), index.value, self._fields.nitems)
        return builder().bitcast(builder().gep(self._fields.data, [at.value]), kind.as_pointer())
