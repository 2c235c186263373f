"""`error_column=`: a bad row stays, with its cause, and with nulls for results."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from preprocessors.pipeline.rows.collation import Nested
from preprocessors.processing import Results
from preprocessors.ray_data import batches
from preprocessors.ray_data.batches import RayBatch, Written


class Causes(list[str | None], Written):
    """One for each row, and None for a good one."""

    @classmethod
    def of(cls, rows: RayBatch, column: str) -> "Causes":
        """Those that an earlier stage has written."""
        if column not in batches.column_names(rows):
            return cls([None] * batches.count(rows))
        cells = batches.objects_of(rows[column])
        if not all(isinstance(cell, str) or pd.isna(cell) is True for cell in cells):
            raise ValueError(f"error_column={column!r} would replace a column that is not text. Choose another name.")
        return cls((cell or None) if isinstance(cell, str) else None for cell in cells)

    @property
    def good(self) -> np.ndarray | None:
        """The positions of the good rows, or None for all."""
        return np.flatnonzero([cause is None for cause in self]) if any(self) else None

    def add(self, results: Results, among: np.ndarray | None) -> None:
        """`results` are of the rows at the positions `among`, or of all. A row keeps its first cause."""
        if results.kept is not None:
            bad = np.delete(np.arange(len(self)) if among is None else among, results.kept)
            for row, cause in zip(bad.tolist(), results.skipped, strict=True):
                self[row] = self[row] or cause

    def only_good(self, cells: Iterable[Any]) -> list[Any]:
        return [None if cause else cell for cell, cause in zip(cells, self, strict=True)]

    def as_numpy(self) -> np.ndarray:
        return np.array(self, object)

    def as_arrow(self) -> pa.Array:
        return pa.array(self, pa.string())


@dataclass(frozen=True)
class _WithNulls(Written):
    values: Any
    places: np.ma.MaskedArray  # of each row among the values

    def as_numpy(self) -> np.ndarray:
        values, rows = batches.as_numpy(self.values), np.full(len(self.places), None, object)
        for row, place in enumerate(self.places.tolist()):
            rows[row] = None if place is None else values[place]
        return rows

    def as_arrow(self) -> pa.Array:
        return batches.as_arrow(self.values).take(pa.array(self.places))


def with_nulls(results: dict[str, Any], good: np.ndarray | None, count: int) -> dict[str, Any]:
    """The results of the `good` rows, as columns of all `count` rows."""
    if good is None:
        return results
    places = np.ma.masked_all(count, np.int64)
    places[good] = np.arange(len(good))

    def column(values: Any) -> Any:
        return values.map(column) if isinstance(values, Nested) else _WithNulls(values, places)

    return {name: column(values) for name, values in results.items()}
