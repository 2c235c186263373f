"""The inverse DCT of Loeffler, Ligtenberg and Moschytz, rounded exactly as libjpeg's default ("islow") rounds it."""

from preprocessors.simd.intrinsics import Int, intrinsic
from preprocessors.simd.lanes import I8, I16, I32, I64, Lanes, clamp, concatenate, emit, interleave
from preprocessors.simd.memory import Array

_FRACTION = 13  # bits of the constants
_CARRIED = 2  # extra bits kept between the two passes


@intrinsic
def clear_block(tables: Array, block: Int) -> None:
    tables.write(block, tables.read(block, 64) * 0)


@intrinsic
def draw_block(tables: Array, block: Int, quantiser: Int, plane: Array, at: Int, stride: Int) -> Int:
    """Turn the 64 coefficients at `tables[block]` into 8 × 8 samples at `plane[at]`.

    Returns 1 if a sample is so far out of range that libjpeg's result depends on how its arithmetic overflows.
    """
    rows = []
    for row in range(8):
        coefficients, steps = (tables.read(to + 8 * row, 8) for to in (block, quantiser))
        rows.append((coefficients * steps).to(I32, signed=True))
    columns = _transform(_transpose(_transform(rows, _FRACTION - _CARRIED)), _FRACTION + _CARRIED + 3)
    samples = concatenate(columns).to(I16)
    by_column = clamp(samples, -128, 127).to(I8) + 128
    by_row = interleave([by_column.pick(range(8 * column, 8 * column + 8)) for column in range(8)])
    for row in range(8):
        plane.write(at + stride * row, by_row.pick(range(8 * row, 8 * row + 8)))
    overflows = emit("icmp_unsigned", ">", samples + 512, samples.like(1023)).as_mask()
    return emit("icmp_unsigned", "!=", overflows, overflows.like(0)).to(I64)


def _transform(x: list[Lanes], shift: int) -> list[Lanes]:
    """Eight 1-D transforms at once: frequencies in, samples out."""

    def times(value: Lanes, factor: float) -> Lanes:
        return value * round(factor * (1 << _FRACTION))

    shared = times(x[2] + x[6], 0.541196100)
    outer, inner = shared + times(x[2], 0.765366865), shared - times(x[6], 1.847759065)
    total, difference = (times(value, 1) + (1 << shift - 1) for value in (x[0] + x[4], x[0] - x[4]))
    even = [total + outer, difference + inner, difference - inner, total - outer]

    shared = times((x[7] + x[3]) + (x[5] + x[1]), 1.175875602)
    z71, z53 = times(x[7] + x[1], 0.899976223), times(x[5] + x[3], 2.562915447)
    z73, z51 = shared - times(x[7] + x[3], 1.961570560), shared - times(x[5] + x[1], 0.390180644)
    odd = [
        times(x[1], 1.501321110) - z71 + z51,
        times(x[3], 3.072711026) - z53 + z73,
        times(x[5], 2.053119869) - z53 + z51,
        times(x[7], 0.298631336) - z71 + z73,
    ]
    return [even[i] + odd[i] >> shift for i in range(4)] + [even[i] - odd[i] >> shift for i in (3, 2, 1, 0)]


def _transpose(rows: list[Lanes]) -> list[Lanes]:
    """Three rounds of the shuffles that every SIMD instruction set has."""
    rounds = [
        (1, (0, 8, 1, 9, 4, 12, 5, 13), 2),
        (2, (0, 1, 8, 9, 4, 5, 12, 13), 2),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), 4),
    ]
    for distance, low, offset in rounds:
        high = [lane + offset for lane in low]
        rows = [rows[i & ~distance].pick(high if i & distance else low, rows[i | distance]) for i in range(8)]
    return [rows[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)]
