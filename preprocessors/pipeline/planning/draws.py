"""The parameters of each op, for the rows of one batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from preprocessors.ops.base import Op
from preprocessors.ops.rng import RowRng

Check = Callable[[Op, np.ndarray, np.ndarray], None]  # takes sizes and parameters, and raises if they do not fit


class Draws:
    """Kernels and references read all their parameters here. Rows are positions in the batch.

    Parameters follow from the row's key, so the keys are all that has to travel to another process. Those that were
    given come first: they are replayed, were drawn early for the targets' sake, or are a mask's copy of its image's.
    """

    def __init__(self, keys: np.ndarray, check: Check | None = None) -> None:
        self.keys, self._check = keys, check
        self._given: dict[int, dict[int, Sequence[Any]]] = {}  # by the op's salt, and by row

    def give(self, salt: int, rows: Iterable[int], params: Iterable[Sequence[Any]]) -> None:
        self._given.setdefault(salt, {}).update(zip(rows, params, strict=True))

    def is_given(self, salt: int) -> bool:
        return salt in self._given

    def of(self, op: Op, salt: int, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """A row of parameters for each of `rows`, whose images have these sizes."""
        if salt not in self._given:
            return op.draw(sizes, RowRng(self.keys[rows], salt))
        given = [self._given[salt][row] for row in rows.tolist()]
        params = np.array(given) if given and len(given[0]) else sizes[:, :0]
        if self._check:
            self._check(op, sizes, params)
        return params
