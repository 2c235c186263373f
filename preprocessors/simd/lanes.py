"""LLVM's vectors with Python's operators.

A formula on `Lanes` is ordinary Python that runs while its kernel compiles, and each operator emits an instruction.
That skips numba's type inference, which would take most of the start-up time. Integers wrap. Floats round as
IEEE 754 says, and nothing is fused or reordered, so a formula can follow torch to the last bit.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from preprocessors.simd.processor import LANES

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()

_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}
_builders: list[Any] = []  # numba compiles on one thread at a time


@contextlib.contextmanager
def emitting(into: Any) -> Iterator[None]:
    """Instructions go to this IR builder meanwhile."""
    _builders.append(into)
    try:
        yield
    finally:
        _builders.pop()


def builder() -> Any:
    return _builders[-1]


def emit(instruction: str, *operands: Any) -> "Lanes":
    """Call a method of the IR builder."""
    values = (operand.value if isinstance(operand, Lanes) else operand for operand in operands)
    return Lanes(getattr(builder(), instruction)(*values))


def vector_of(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


def bits_of(element: Any) -> int:
    return _FLOAT_BITS.get(element) or element.width


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Lanes", "Lanes | float"], "Lanes"]:
    return lambda a, b: emit(on_floats if a.element in _FLOAT_BITS else on_integers, *_alike(a, b))


def _comparison(order: str) -> Callable[["Lanes", "Lanes | float"], "Lanes"]:
    def compare(a: "Lanes", b: "Lanes | float") -> "Lanes":
        on_integers = "icmp_unsigned" if a.are_bytes else "icmp_signed"
        return emit("fcmp_ordered" if a.element in _FLOAT_BITS else on_integers, order, *_alike(a, b))

    return compare


class Lanes:
    """A vector, or a scalar such as an address. Bytes are unsigned, and wider integers signed.

    Beside a vector, a scalar or a Python number stands for itself in every lane.
    """

    def __init__(self, value: Any) -> None:
        self.value, self.type = value, value.type
        self.is_vector = isinstance(self.type, ir.VectorType)
        self.element = self.type.element if self.is_vector else self.type
        self.are_bytes = self.element == I8

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __truediv__ = _operator("sdiv", "fdiv")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, unsigned_shift = _operator("shl"), _operator("ashr"), _operator("lshr")
    __lt__, __gt__, __ge__, equals = _comparison("<"), _comparison(">"), _comparison(">="), _comparison("==")

    def __rsub__(self, other: float) -> "Lanes":
        return self.like(other) - self

    def __len__(self) -> int:
        return self.type.count if self.is_vector else 1

    def like(self, other: "Lanes | float") -> "Lanes":
        """A number or a scalar in the type of these lanes. A vector stays as it is."""
        if not isinstance(other, Lanes):
            return Lanes(self.type([other] * len(self) if self.is_vector else other))
        return other.to(self.element).spread(len(self)) if self.is_vector and not other.is_vector else other

    def spread(self, count: int = LANES) -> "Lanes":
        """A scalar in every lane."""
        return assemble(self.element, count, [self]).pick([0] * count)

    def to(self, element: Any, *, signed: bool = False) -> "Lanes":
        """Convert each lane. Floats are truncated to integers, and integers widen with zeros unless `signed`."""
        if element == self.element:
            return self
        widens = bits_of(element) > bits_of(self.element)
        if self.element in _FLOAT_BITS:
            cast = "fptosi" if element not in _FLOAT_BITS else "fpext" if widens else "fptrunc"
        elif element not in _FLOAT_BITS:
            cast = "trunc" if not widens else "sext" if signed else "zext"
        elif self.are_bytes:
            return self.to(I32).to(element)
        else:
            cast = "sitofp"
        return emit(cast, self, vector_of(element, len(self)) if self.is_vector else element)

    def view(self, element: Any) -> "Lanes":
        """The same bits as a vector of another type."""
        return emit("bitcast", self, vector_of(element, len(self) * bits_of(self.element) // bits_of(element)))

    def lane(self, index: "Lanes | int") -> "Lanes":
        return emit("extract_element", self, index if isinstance(index, Lanes) else I32(index))

    def pick(self, lanes: Iterable[int], other: "Lanes | None" = None) -> "Lanes":
        """The given lanes; those of `other` are numbered after this vector's."""
        return emit("shuffle_vector", self, self if other is None else other, constants(I32, lanes))

    def reversed(self) -> "Lanes":
        return self.pick(reversed(range(len(self))))

    def is_nan(self) -> "Lanes":
        return emit("fcmp_unordered", "uno", self, self)

    def as_mask(self) -> "Lanes":
        """The results of a comparison as the bits of one integer."""
        return emit("bitcast", self, ir.IntType(len(self)))

    def frozen(self) -> "Lanes":
        """To LLVM, a conversion that overflows is poison until it is frozen. llvmlite has no method for that."""
        instruction = ir.Instruction(builder().block, self.type, "freeze", [self.value])
        builder()._insert(instruction)
        return Lanes(instruction)


def _alike(a: Lanes, b: Lanes | float) -> tuple[Lanes, Lanes]:
    b = a.like(b)
    return b.like(a), b


def constants(element: Any, numbers: Iterable[float]) -> Lanes:
    listed = list(numbers)
    return Lanes(vector_of(element, len(listed))(listed))


def assemble(element: Any, count: int, scalars: Iterable[Lanes]) -> Lanes:
    """A vector that starts with `scalars`, and goes on with zeros."""
    vector = constants(element, [0] * count)
    for lane, scalar in enumerate(scalars):
        vector = emit("insert_element", vector, scalar, I32(lane))
    return vector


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


def where(condition: Lanes, yes: Lanes, no: Lanes | float) -> Lanes:
    return emit("select", condition, yes, yes.like(no))


def minimum(a: Lanes, b: Lanes | float) -> Lanes:
    """`a` if either is NaN."""
    return where(a > b, a.like(b), a)


def maximum(a: Lanes, b: Lanes | float) -> Lanes:
    """`a` if either is NaN."""
    return where(a < b, a.like(b), a)


def clamp(x: Lanes, least: Lanes | float, most: Lanes | float) -> Lanes:
    """As `torch.clamp`, which keeps a NaN."""
    return minimum(maximum(x, least), most)


def floor(x: Lanes) -> Lanes:
    return call("floor", x)


def fma(a: Lanes, b: Lanes | float, c: Lanes | float) -> Lanes:
    """a × b + c, rounded once where the processor can, as in torch's `add(alpha=)`."""
    return call("fmuladd", a, a.like(b), a.like(c))


def call(name: str, x: Lanes, *others: Lanes) -> Lanes:
    """One of LLVM's functions of each lane, such as "rint"."""
    return call_llvm(f"{name}.v{len(x)}{x.element.intrinsic_name}", x.type, *(each.value for each in (x, *others)))


def call_llvm(name: str, result: Any, *values: Any) -> Lanes:
    signature = ir.FunctionType(result, [value.type for value in values])
    return emit("call", cgutils.get_or_insert_function(builder().module, signature, f"llvm.{name}"), values)
