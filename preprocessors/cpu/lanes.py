"""Arithmetic on vectors of pixels, for the formulas that `sweeps` turns into loops.

A formula is ordinary Python that runs while its kernel compiles, and each operator here emits LLVM IR.
That skips numba's type inference, which would take most of the start-up time. Every operation rounds
as IEEE 754 says, and none is fused or reordered, so a formula can follow torch to the last bit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from preprocessors.cpu.llvm import PERMUTES_BYTES
from preprocessors.jit import pointer_at

BYTE, INT, FLOAT, DOUBLE = ir.IntType(8), ir.IntType(32), ir.FloatType(), ir.DoubleType()
_COMPARE = {BYTE: "icmp_unsigned", INT: "icmp_signed", FLOAT: "fcmp_ordered"}


def _operator(instruction: str) -> Callable[["Lanes", "Lanes | float"], "Lanes"]:
    return lambda a, b: a.emit(instruction, a.value, a.like(b).value)


def _comparison(order: str) -> Callable[["Lanes", "Lanes | float"], "Lanes"]:
    return lambda a, b: a.emit(_COMPARE[a.value.type.element], order, a.value, a.like(b).value)


@dataclass(frozen=True, eq=False)
class Lanes:
    builder: Any
    value: Any

    __add__, __sub__, __mul__ = _operator("fadd"), _operator("fsub"), _operator("fmul")
    __truediv__, __and__, __xor__ = _operator("fdiv"), _operator("and_"), _operator("xor")
    __lt__, __gt__, __ge__, equals = _comparison("<"), _comparison(">"), _comparison(">="), _comparison("==")

    def __rsub__(self, other: float) -> "Lanes":
        return self.like(other) - self

    @property
    def are_bytes(self) -> bool:
        return self.value.type.element == BYTE

    @property
    def white(self) -> int:
        return 255 if self.are_bytes else 1

    def emit(self, instruction: str, *operands: Any) -> "Lanes":
        return Lanes(self.builder, getattr(self.builder, instruction)(*operands))

    def like(self, other: "Lanes | float") -> "Lanes":
        kind = self.value.type
        return other if isinstance(other, Lanes) else Lanes(self.builder, kind([other] * kind.count))

    def floats(self) -> "Lanes":
        return self._cast("zext", INT)._cast("sitofp", FLOAT) if self.are_bytes else self

    def doubles(self) -> "Lanes":
        return self._cast("fpext", DOUBLE)

    def bytes(self) -> "Lanes":
        """Truncated. Outside 0..255 they wrap, and a NaN gives some byte."""
        return self._ints()._cast("trunc", BYTE)

    def holding(self, floats: "Lanes") -> "Lanes":
        """`floats` limited to the range of these pixels, and in their dtype. For bytes they must fit an int32."""
        return clamp(floats._ints(), 255)._cast("trunc", BYTE) if self.are_bytes else clamp(floats, 1)

    def _cast(self, instruction: str, element: Any) -> "Lanes":
        return self.emit(instruction, self.value, ir.VectorType(element, self.value.type.count))

    def _ints(self) -> "Lanes":
        """To LLVM, a conversion that overflows is poison until it is frozen. llvmlite has no method for that."""
        whole = self._cast("fptosi", INT).value
        frozen = ir.Instruction(self.builder.block, whole.type, "freeze", [whole])
        self.builder._insert(frozen)
        return Lanes(self.builder, frozen)


def where(condition: Lanes, yes: Lanes, no: Lanes | float) -> Lanes:
    return yes.emit("select", condition.value, yes.value, yes.like(no).value)


def minimum(a: Lanes, b: Lanes | float) -> Lanes:
    """`a` if either is NaN."""
    return where(a > b, a.like(b), a)


def maximum(a: Lanes, b: Lanes | float) -> Lanes:
    return where(a < b, a.like(b), a)


def clamp(x: Lanes, most: Lanes | float) -> Lanes:
    return minimum(maximum(x, 0), most)


def floor(x: Lanes) -> Lanes:
    return _call("floor", x)


def fma(a: Lanes, b: Lanes | float, c: Lanes) -> Lanes:
    """Rounded once where the processor can, as in torch's `add(alpha=)`."""
    return _call("fmuladd", a, a.like(b), c)


def look_up(table: Any, indexes: Lanes) -> Lanes:
    """Bytes from the 256 at the address `table`."""
    builder, kind = indexes.builder, indexes.value.type

    def each(places: Lanes, read: Callable[[Any], Any]) -> Lanes:
        found = kind(None)
        for lane in map(INT, range(kind.count)):
            place = builder.zext(builder.extract_element(places.value, lane), table.type)
            found = builder.insert_element(found, read(place), lane)
        return Lanes(builder, found)

    def part(start: int, size: int) -> Lanes:
        if size > kind.count:
            half = size // 2
            return where((indexes & half).equals(0), part(start, half), part(start + half, half))
        entries = builder.load(pointer_at(builder, builder.add(table, table.type(start)), kind), align=1)
        return each(indexes & size - 1, lambda place: builder.extract_element(entries, place))

    if PERMUTES_BYTES:  # LLVM makes one instruction of each part
        return part(0, 256)
    return each(indexes, lambda place: builder.load(builder.gep(pointer_at(builder, table, BYTE), [place])))


def _call(name: str, *args: Lanes) -> Lanes:
    kind, module = args[0].value.type, args[0].builder.module
    signature = ir.FunctionType(kind, [kind] * len(args))
    function = cgutils.get_or_insert_function(module, signature, f"llvm.{name}.v{kind.count}f32")
    return args[0].emit("call", function, [arg.value for arg in args])
