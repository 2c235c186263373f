"""What the warp kernels are told about each row, so that they round positions as torchvision or PIL does.

The table is float64: a 3×3 matrix, then the x and y that it takes for the first pixel, then the mode.
"""

import numpy as np

from preprocessors.images import HEIGHT, WIDTH
from preprocessors.ops.pixels import Work

FIRST_X, FIRST_Y, MODE, COLUMNS = range(9, 13)

# The first two modes work in float32, on a grid from -1 to 1. PIL's works in float64 pixels, and floors.
NEAREST, BILINEAR, PIL_NEAREST = range(3)

_PIL_STEPS, _PIL_REACH = 2**16, 2**15  # of its fixed-point numbers


def build_table(work: Work) -> tuple[np.ndarray, np.ndarray]:
    """The table, and the float32 fill of each channel."""
    op, sizes = work.op, work.sources[:, HEIGHT : WIDTH + 1]
    matrices, table = op.matrices(sizes, work.params), np.empty((len(sizes), COLUMNS))
    # Transposed, so that NumPy's inner loops run along the batch.
    entries, firsts = np.ascontiguousarray(matrices.transpose(1, 2, 0)), table.T[FIRST_X:MODE]
    sides, new_sides = work.sources.T[[WIDTH, HEIGHT]], work.targets.T[[WIDTH, HEIGHT]]
    if op.as_pil:
        firsts[:] = 0.5 if op.projective else 0
        if not op.projective:
            _to_fixed_point(entries[:2], new_sides)
    else:
        firsts[:] = 0.5 if op.projective else 0.5 - new_sides / 2
        if not op.projective:
            entries[:2, 2] += (entries[:2, 0] * new_sides[0] + entries[:2, 1] * new_sides[1] - sides) / 2
        entries[:2] = entries[:2].astype(np.float32) / (sides / 2)[:, None]
    table.T[:FIRST_X] = entries.reshape(9, -1)
    table[:, MODE] = PIL_NEAREST if op.as_pil else op.blends(sizes, work.params)
    fill = np.array(op.fill or (0,) * work.form.channels, np.float32)
    return table, fill


def _to_fixed_point(entries: np.ndarray, sides: np.ndarray) -> None:
    """Move (2, 3, N) to the first pixel's centre, and round where PIL does: for turns and shears that fit."""
    reach = np.abs(entries)
    fits = (reach[:, 0] * sides[0] + reach[:, 1] * sides[1] + reach[:, 2]).max(axis=0) < _PIL_REACH
    entries[:, 2] += (entries[:, 0] + entries[:, 1]) / 2
    np.copyto(entries, np.floor(entries * _PIL_STEPS + 0.5) / _PIL_STEPS, where=fits & (reach[0, 1] + reach[1, 0] > 0))
