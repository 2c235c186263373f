"""Integer SIMD vectors with Python's operators, for writing operations. LLVM fits them to the processor."""

from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir

from preprocessors.codecs.jpeg.words import Array

_I32 = ir.IntType(32)


class Lanes:
    """Arithmetic wraps. The other operand may be `Lanes`, a Python int or an LLVM integer."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    @classmethod
    def load(cls, array: Array, at: Any, count: int) -> "Lanes":
        pointer = array.pointer(at, ir.VectorType(array.item, count), count)
        return cls(array.builder, array.builder.load(pointer, align=1))

    def store(self, array: Array, at: Any) -> None:
        value = self.resize(array.item.width).value
        self.builder.store(value, array.pointer(at, value.type, len(self)), align=1)

    def __len__(self) -> int:
        return self.value.type.count

    def __add__(self, other: Any) -> "Lanes":
        return self._apply(self.builder.add, other)

    def __sub__(self, other: Any) -> "Lanes":
        return self._apply(self.builder.sub, other)

    def __mul__(self, other: Any) -> "Lanes":
        return self._apply(self.builder.mul, other)

    def __or__(self, other: Any) -> "Lanes":
        return self._apply(self.builder.or_, other)

    def __rshift__(self, other: int) -> "Lanes":
        return self._apply(self.builder.ashr, other)

    def resize(self, bits: int, *, signed: bool = False) -> "Lanes":
        kind = ir.VectorType(ir.IntType(bits), len(self))
        widen = self.builder.sext if signed else self.builder.zext
        cast = widen if bits > self.value.type.element.width else self.builder.trunc
        return Lanes(self.builder, cast(self.value, kind))

    def clip(self, low: int, high: int) -> "Lanes":
        value = self.value
        for comparison, limit in (("<", self._spread(low)), (">", self._spread(high))):
            value = self.builder.select(self.builder.icmp_signed(comparison, value, limit), limit, value)
        return Lanes(self.builder, value)

    def any_above(self, limit: int) -> Any:
        """An i1: whether a lane, read as unsigned, is above `limit`."""
        mask = ir.IntType(len(self))
        above = self.builder.icmp_unsigned(">", self.value, self._spread(limit))
        return self.builder.icmp_unsigned("!=", self.builder.bitcast(above, mask), mask(0))

    def pick(self, lanes: Iterable[int], other: "Lanes | None" = None) -> "Lanes":
        """The given lanes; those of `other` are numbered after this vector's."""
        order = list(lanes)
        second = self if other is None else other
        mask = ir.VectorType(_I32, len(order))(order)
        return Lanes(self.builder, self.builder.shuffle_vector(self.value, second.value, mask))

    def _apply(self, instruction: Any, other: Any) -> "Lanes":
        return Lanes(self.builder, instruction(self.value, self._spread(other)))

    def _spread(self, other: Any) -> Any:
        kind = self.value.type
        if isinstance(other, Lanes):
            return other.value
        if isinstance(other, int):
            return kind([other] * len(self))
        first = self.builder.insert_element(kind(None), self.builder.trunc(other, kind.element), _I32(0))
        return Lanes(self.builder, first).pick([0] * len(self)).value


def concatenate(parts: Sequence[Lanes]) -> Lanes:
    """Join 1, 2, 4 or 8 vectors of one length."""
    if len(parts) == 1:
        return parts[0]
    first, second = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return first.pick(range(2 * len(first)), second)


def interleave(parts: Sequence[Lanes]) -> Lanes:
    """The first lane of each part, then the second of each, and so on."""
    count = len(parts[0])
    padded = [*parts, parts[0]] if len(parts) == 3 else parts
    return concatenate(padded).pick(part * count + lane for lane in range(count) for part in range(len(parts)))
