"""Give a user's `collate_fn` the rows of a batch, shaped as the source's are."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch

from preprocessors.pipeline.rows.collation import Nested, unwrapped
from preprocessors.processing import ROW_ID
from preprocessors.targets.batches import rewrapped

COLLATED = "tvprep.collated"  # stands beside ROW_ID, in place of all other columns


@dataclass(frozen=True)
class Collator:
    collate_fn: Callable[[list[Any]], Any]
    rows_of: Callable[[dict[str, Any]], list[Any]]

    def __call__(self, columns: dict[str, Any]) -> dict[str, Any]:
        rows = self.rows_of(columns)
        try:
            return {ROW_ID: columns[ROW_ID], COLLATED: self.collate_fn(rows)}
        except Exception as error:
            if not rows:
                error.add_note("Every row of this batch was skipped, so collate_fn received an empty list.")
            raise


def cells_in(column: Any) -> Sequence[Any]:
    """A column of a batch, row by row."""
    if isinstance(column, Nested):
        rows = zip(*map(cells_in, column.leaves), strict=True)
        return [unwrapped(Nested(column.structure, list(leaves))) for leaves in rows]
    if not isinstance(column, torch.Tensor):
        return [cell.as_py() if isinstance(cell, pa.Scalar) else cell for cell in column]
    if column.ndim == 1:
        return column.tolist()
    return [rewrapped(row, column) for row in column.as_subclass(torch.Tensor).unbind()]


def as_item(row: dict[str, Any], form: Any, images: Collection[str], views: Sequence[str]) -> Any:
    """The row in a dataset's own `form`, which has the name of a column in place of each value."""
    if isinstance(form, str):
        return {view: row[view] for view in views} if views and form in images else row[form]
    if isinstance(form, Mapping):
        return {key: row[name] for key, name in form.items() if name in row}
    members = [as_item(row, member, images, views) for member in form]
    return type(form)(*members) if hasattr(form, "_fields") else type(form)(members)
