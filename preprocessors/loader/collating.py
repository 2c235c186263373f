"""A user's `collate_fn`, as the last step in making a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from preprocessors.loader.shapes import Shape
from preprocessors.processing import ROW_ID

COLLATED = "tvprep.collated"  # stands beside ROW_ID, in place of all other columns


@dataclass(frozen=True)
class Collator:
    collate_fn: Callable[[list[Any]], Any]
    shape: Shape
    form: Any  # the source's `item_form`

    def __call__(self, columns: dict[str, Any]) -> dict[str, Any]:
        rows = self.shape.rows(columns, self.form)
        try:
            return {ROW_ID: columns[ROW_ID], COLLATED: self.collate_fn(rows)}
        except Exception as error:
            if not rows:
                error.add_note("Every row of this batch was skipped, so collate_fn received an empty list.")
            raise
