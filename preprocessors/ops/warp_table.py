"""What the warp kernels are told about each row, so that they round positions as torchvision or PIL does.

The table is float64: a 3×3 matrix, then the x and y that it takes for the first pixel, then the mode.
"""

import numpy as np

from preprocessors.images import HEIGHT, WIDTH
from preprocessors.jit import brief_kernel, helper
from preprocessors.ops.pixels import Work

FIRST_X, FIRST_Y, MODE, COLUMNS = range(9, 13)

# The first two modes work in float32, on a grid from -1 to 1. PIL's works in float64 pixels, and floors.
NEAREST, BILINEAR, PIL_NEAREST = range(3)

_PIL_STEPS, _PIL_REACH = 2**16, 2**15  # of its fixed-point numbers


def build_table(*works: Work) -> tuple[np.ndarray, np.ndarray]:
    """The table, and the float32 fill of each channel. The ops agree in `as_pil`, `projective` and `fill`."""
    table, end = np.empty((sum(len(work.sources) for work in works), COLUMNS)), 0
    for op, _, sources, targets, params in works:
        sizes, rows = sources[:, HEIGHT : WIDTH + 1], table[end : (end := end + len(sources))]
        rows[:, :FIRST_X] = op.matrices(sizes, params).reshape(-1, FIRST_X)
        rows[:, MODE] = PIL_NEAREST if op.as_pil else op.blends(sizes, params)
        _adapt(rows, sources, targets, op.as_pil, op.projective)
    return table, np.array(op.fill or (0,) * works[0].form.channels, np.float32)


@brief_kernel
def _adapt(table: np.ndarray, sources: np.ndarray, targets: np.ndarray, as_pil: bool, projective: bool) -> None:
    """Turn each matrix into the one that its library samples with, and add the first pixel."""
    for i in range(len(table)):
        row, width, height = table[i], targets[i, WIDTH], targets[i, HEIGHT]
        row[FIRST_X] = 0.5 if projective else 0 if as_pil else 0.5 - width / 2
        row[FIRST_Y] = 0.5 if projective else 0 if as_pil else 0.5 - height / 2
        if not as_pil:
            for at, side in ((0, sources[i, WIDTH]), (3, sources[i, HEIGHT])):
                if not projective:
                    row[at + 2] += (row[at] * width + row[at + 1] * height - side) / 2
                for k in range(at, at + 3):
                    row[k] = np.float32(row[k]) / (side / 2)
        elif not projective:
            _to_fixed_point(row, width, height)


@helper
def _to_fixed_point(row: np.ndarray, width: int, height: int) -> None:
    """Move to the first pixel's centre, and round where PIL does: for turns and shears that fit."""
    rounds = row[1] != 0 or row[3] != 0
    for at in (0, 3):
        rounds &= abs(row[at]) * width + abs(row[at + 1]) * height + abs(row[at + 2]) < _PIL_REACH
        row[at + 2] += (row[at] + row[at + 1]) / 2
    for k in range(6 if rounds else 0):
        row[k] = np.floor(row[k] * _PIL_STEPS + 0.5) / _PIL_STEPS
