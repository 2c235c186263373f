"""The vector work of a warp, for LANES neighbouring pixels of the result.

They sample a canvas: a copy of the source with one 32-bit word for each pixel, which holds up to four uint8
channels or one float32. One fetch then serves every channel, and a margin takes the place of bounds checks.
A canvas is passed as (address of the first pixel, height, width).
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from preprocessors.cpu import llvm
from preprocessors.cpu.llvm import I8, I32, I64, INTS, LANES, VECTOR, emits
from preprocessors.jit import intrinsic

NOTES = 4  # vectors that `locate` writes
MARGIN = 2  # words between lines, and lines above and below

_F32, _F64 = ir.FloatType(), ir.DoubleType()
_point = types.UniTuple(VECTOR, 2)


class _Lanes:
    """An IR vector with Python's operators. The other operand may be a scalar or a number."""

    def __init__(self, builder: Any, value: Any) -> None:
        value = value if isinstance(value.type, ir.VectorType) else llvm.spread(builder, value)
        self.builder, self.value, self.kind = builder, value, value.type.element

    def _like(self, other: Any) -> Any:
        if isinstance(other, _Lanes):
            return other.value
        return _Lanes(self.builder, other if isinstance(other, ir.Value) else self.kind(other)).value

    def op(self, name: str, other: Any) -> "_Lanes":
        return _Lanes(self.builder, getattr(self.builder, name)(self.value, self._like(other)))

    def _arithmetic(self, name: str, other: Any) -> "_Lanes":
        return self.op(name if isinstance(self.kind, ir.IntType) else f"f{name}", other)

    def __add__(self, other: Any) -> "_Lanes":
        return self._arithmetic("add", other)

    def __sub__(self, other: Any) -> "_Lanes":
        return self._arithmetic("sub", other)

    def __rsub__(self, other: Any) -> "_Lanes":
        return _Lanes(self.builder, self._like(other)) - self

    def __mul__(self, other: Any) -> "_Lanes":
        return self._arithmetic("mul", other)

    def to(self, cast: str, kind: Any) -> "_Lanes":
        return _Lanes(self.builder, getattr(self.builder, cast)(self.value, ir.VectorType(kind, LANES)))

    def call(self, name: str, *others: Any) -> "_Lanes":
        args = [self.value, *map(self._like, others)]
        signature = ir.FunctionType(self.value.type, [self.value.type] * len(args))
        name = f"llvm.{name}.v{LANES}{self.kind.intrinsic_name}"
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return _Lanes(self.builder, self.builder.call(function, args))

    def bound(self, order: str, limit: Any) -> "_Lanes":
        """`limit` where it is not above or below that, and for a NaN."""
        limit = self._like(limit)
        keeps = self.builder.fcmp_ordered(order, self.value, limit)
        return _Lanes(self.builder, self.builder.select(keeps, self.value, limit))


def _members(builder: Any, members: Any) -> list[_Lanes]:
    return [_Lanes(builder, member) for member in cgutils.unpack_tuple(builder, members)]


def _tuple(builder: Any, members: list[_Lanes]) -> Any:
    return cgutils.pack_array(builder, [member.value for member in members])


def _is_whole(builder: Any, count: Any) -> Any:
    return builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True)


def _read(builder: Any, address: Any, kind: Any, count: Any) -> _Lanes:
    """At most `count` values."""
    vector = ir.VectorType(kind, LANES)
    result = cgutils.alloca_once(builder, vector)
    with _is_whole(builder, count) as (whole, part):
        with whole:
            builder.store(llvm.load(builder, address, vector), result)
        with part:
            builder.store(llvm.masked(builder, "load", address, count, vector(None)), result)
    return _Lanes(builder, builder.load(result))


def _write(builder: Any, values: _Lanes, address: Any, count: Any) -> None:
    with _is_whole(builder, count) as (whole, part):
        with whole:
            llvm.store(builder, values.value, address)
        with part:
            llvm.masked(builder, "store", address, count, values.value)


def _sides(builder: Any, canvas: Any) -> list[_Lanes]:
    return [_Lanes(builder, builder.sitofp(builder.extract_value(canvas, i), _F32)) for i in (2, 1)]


def _fetch(builder: Any, notes: Any, canvas: Any, kind: Any, down: int = 0) -> Any:
    """The noted words, or those `down` lines below. Plain loads beat the gather instructions, by 20% on Zen 5."""
    first, _, width = cgutils.unpack_tuple(builder, canvas)
    first = builder.add(first, builder.mul(builder.add(width, I64(MARGIN)), I64(4 * down)))
    fetched = ir.VectorType(kind, LANES)(None)
    for lane in range(LANES):
        offset = builder.mul(builder.sext(llvm.load(builder, notes, I32, 4 * lane), I64), I64(4))
        fetched = builder.insert_element(fetched, llvm.load(builder, builder.add(first, offset), kind), I32(lane))
    return fetched


def _share(position: _Lanes, side: _Lanes) -> _Lanes:
    """How much of a pixel at `position` lies on the image."""
    return (position + 1).bound("<", side - position).bound("<", 1).bound(">", 0)


def _byte(words: _Lanes, channel: Any) -> _Lanes:
    return words.to("bitcast", I32).op("lshr", words.builder.trunc(words.builder.mul(channel, I64(8)), I32))


@intrinsic
def pack(_: Any, target: Any, planes: Any, offset: Any, count: Any, tag: Any) -> Any:
    """Write LANES words, from at most `count` values at `offset` in each of four `planes` (for float32, the first)."""

    def emit(builder: Any, target: Any, planes: Any, offset: Any, count: Any, _: Any) -> None:
        first, *others = (builder.add(plane, offset) for plane in cgutils.unpack_tuple(builder, planes))
        if tag == types.float32:
            words = _read(builder, first, I32, count)
        else:
            words = _read(builder, first, I8, count).to("zext", I32)
            for i, address in enumerate(others, 1):
                words = words.op("or_", _read(builder, address, I8, count).to("zext", I32).op("shl", 8 * i))
        llvm.store(builder, words.value, target)

    return emits(types.void(types.int64, planes, types.int64, types.int64, tag), emit)


@intrinsic
def entries(_: Any, row: Any) -> Any:
    """The matrix that starts a contiguous array, as a tuple, which no store can change and so stays in registers."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        first = context.make_array(row)(context, builder, args[0]).data
        return cgutils.pack_array(builder, [builder.load(builder.gep(first, [I32(i)])) for i in range(9)])

    return types.UniTuple(row.dtype, 9)(row), emit


@intrinsic
def project(_: Any, matrix: Any, x: Any, y: Any, projective: Any) -> Any:
    """Nine floats times the points from (x, y) rightwards. Each product rounds, as in torch; float64 is floored."""

    def emit(builder: Any, matrix: Any, x: Any, y: Any, projective: Any) -> Any:
        entries, x = _members(builder, matrix), _Lanes(builder, x)
        xs = x + x.value.type([float(lane) for lane in range(LANES)])
        *point, depth = (entries[i] * xs + entries[i + 1] * y + entries[i + 2] for i in (0, 3, 6))
        result = cgutils.alloca_once_value(builder, _tuple(builder, point))
        with builder.if_then(projective):
            point = [position.op("fdiv", depth) - (0 if x.kind == _F64 else 1) for position in point]
            builder.store(_tuple(builder, point), result)
        point = _members(builder, builder.load(result))
        return _tuple(builder, [p.call("floor").to("fptrunc", _F32) for p in point] if x.kind == _F64 else point)

    return emits(_point(matrix, matrix.dtype, matrix.dtype, types.boolean), emit)


@intrinsic
def displace(_: Any, point: Any, xs: Any, ys: Any) -> Any:
    """Add the float32 vectors at two addresses."""

    def emit(builder: Any, point: Any, *addresses: Any) -> Any:
        pairs = zip(_members(builder, point), addresses, strict=True)
        return _tuple(builder, [position + llvm.load(builder, address) for position, address in pairs])

    return emits(_point(_point, types.int64, types.int64), emit)


@intrinsic
def in_pixels(_: Any, point: Any, canvas: Any) -> Any:
    """From a grid that runs from -1 to 1."""

    def emit(builder: Any, point: Any, canvas: Any) -> Any:
        pairs = zip(_members(builder, point), _sides(builder, canvas), strict=True)
        return _tuple(builder, [(position + 1).call("fmuladd", side * 0.5, -0.5) for position, side in pairs])

    return emits(_point(_point, canvas), emit)


@intrinsic
def locate(_: Any, notes: Any, point: Any, canvas: Any, blends: Any) -> Any:
    """Write NOTES vectors: which word to fetch and, if it `blends`, the point's fractions and share on the image."""

    def emit(builder: Any, notes: Any, point: Any, canvas: Any, blends: Any) -> None:
        sides = _sides(builder, canvas)
        x, y = (p.bound(">", -MARGIN).bound("<", side) for p, side in zip(_members(builder, point), sides, strict=True))
        stride = builder.trunc(builder.add(builder.extract_value(canvas, 2), I64(MARGIN)), I32)

        def note(x: _Lanes, y: _Lanes, *others: _Lanes) -> None:
            for i, values in enumerate([y.to("fptosi", I32) * stride + x.to("fptosi", I32), *others]):
                llvm.store(builder, values.value, notes, 4 * LANES * i)

        with builder.if_else(blends) as (bilinear, closest):
            with bilinear:
                left, top = x.call("floor"), y.call("floor")
                note(left, top, x - left, y - top, _share(x, sides[0]) * _share(y, sides[1]))
            with closest:
                note(x.call("rint"), y.call("rint"))

    return emits(types.void(types.int64, _point, canvas, types.boolean), emit)


@intrinsic
def nearest(_: Any, notes: Any, canvas: Any) -> Any:
    """The words that `locate` noted."""

    def emit(builder: Any, notes: Any, canvas: Any) -> Any:
        return _fetch(builder, notes, canvas, _F32)

    return emits(VECTOR(types.int64, canvas), emit)


@intrinsic
def put(_: Any, target: Any, words: Any, channel: Any, count: Any, tag: Any) -> Any:
    """Write one channel of at most `count` words."""

    def emit(builder: Any, target: Any, words: Any, channel: Any, count: Any, _: Any) -> None:
        values = _Lanes(builder, words)
        _write(builder, _byte(values, channel).to("trunc", I8) if tag == types.uint8 else values, target, count)

    return emits(types.void(types.int64, VECTOR, types.int64, types.int64, tag), emit)


@intrinsic
def neighbours(_: Any, notes: Any, canvas: Any) -> Any:
    """The four words around each point that `locate` noted, their weights, and its share on the image."""

    def emit(builder: Any, notes: Any, canvas: Any) -> Any:
        words = []
        for down in (0, 1):
            halves = builder.bitcast(_fetch(builder, notes, canvas, I64, down), ir.VectorType(_F32, 2 * LANES))
            picks = (INTS(list(range(first, 2 * LANES, 2))) for first in (0, 1))
            words += [_Lanes(builder, builder.shuffle_vector(halves, halves, pick)) for pick in picks]
        x, y, share = (_Lanes(builder, llvm.load(builder, notes, offset=4 * LANES * i)) for i in range(1, NOTES))
        return _tuple(builder, [*words, *(a * b for a in (1 - y, y) for b in (1 - x, x)), share])

    return emits(types.UniTuple(VECTOR, 9)(types.int64, canvas), emit)


@intrinsic
def blend(_: Any, around: Any, channel: Any, fill: Any, fades: Any, tag: Any) -> Any:
    """One channel of `neighbours`, as words for `put`'s channel 0. If it `fades`, it goes to `fill` off the image."""

    def emit(builder: Any, around: Any, channel: Any, fill: Any, fades: Any, _: Any) -> Any:
        *members, share = _members(builder, around)
        values, weights = members[:4], members[4:]
        if tag == types.uint8:
            values = [_byte(words, channel).op("and_", 255).to("sitofp", _F32) for words in values]
        total = values[0] * weights[0]
        for value, weight in zip(values[1:], weights[1:], strict=True):
            total = value.call("fmuladd", weight, total)
        total = _Lanes(builder, builder.select(fades, ((total - fill) * share + fill).value, total.value))
        # Adding 2**23 rounds to even, and leaves the level in the lowest byte.
        return (total + 2**23 if tag == types.uint8 else total).value

    return emits(VECTOR(around, types.int64, types.float32, types.boolean, tag), emit)
