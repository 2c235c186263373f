"""JSON, whose values make a column of a pack only if they all have one type."""

import warnings
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from preprocessors.storage.format.cells import to_cell
from preprocessors.storage.format.columns import NULL, CellType


def must_stay_text(numbered: Iterable[tuple[int, Any]], what: str) -> bool:
    """If so, it warns."""
    kind: CellType | None = NULL
    for number, value in numbered:
        try:
            kind = kind and kind.merge(to_cell(value).kind)
        except (TypeError, ValueError, OverflowError, pa.ArrowException):
            kind = None
        if kind is None:
            warnings.warn(f"{what} fits no one type from row {number} on, so it is kept as text.", stacklevel=2)
            return True
    return False
