"""The rows of an Arrow table or a DataFrame."""

import functools
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from preprocessors.sources.base import SourceOptions, register
from preprocessors.sources.shared.table_rows import Cells, TableRows, categories, file_or_value, numbers_in
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.writing.rows import Row
from tensor_extension import is_ragged_type

_ROWS_STAMPED = 64


@register
class TableSource(TableRows):
    """A categorical label has class names, unless the table is a block of Ray's, whose others have other ones."""

    description = "a DataFrame or an Arrow table"
    own_options = ("image_folder",)

    def __init__(self, location: Any, options: SourceOptions, is_block: bool = False) -> None:
        self._table, self._objects = _split(location)
        table = self._table
        # A ragged column stays ragged even if its rows happen to match.
        ragged = {f.name: (None,) * f.type.ndim for f in table.schema if is_ragged_type(f.type)}
        shapes = {name: shape for name, shape in ragged.items() if name not in options.columns}
        super().__init__(location, replace(options, shapes={**shapes, **options.shapes}))
        if LABEL in table.column_names and not is_block:
            self._categories = categories(table[LABEL])
        self._adopt(table.schema, None if is_block else "The table")
        self._lists = [name for name in table.column_names if table[name].null_count and name not in self._objects]
        self.has_schema, self.nbytes = not self._objects.keys() - set(self.image_columns), table.nbytes

    @classmethod
    def accepts(cls, location: Any) -> bool:
        # Another thread may be in the middle of importing one, as pyarrow does when it first needs pandas.
        frames = [getattr(sys.modules.get(name), "DataFrame", pa.Table) for name in ("pandas", "polars")]
        return isinstance(location, (pa.Table, pa.RecordBatch, *frames))

    def __len__(self) -> int:
        return len(self._table)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_all_cells", "_table", "_objects")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._table, self._objects = _split(self.location)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Covers the numbers and the text in some of the rows."""
        rows = np.linspace(0, len(self) - 1, min(len(self), _ROWS_STAMPED)).astype(int).tolist()
        values = (self._table[name][row].as_py() for name in self._table.column_names for row in rows)
        plain = [value for value in values if isinstance(value, int | float | str)]
        return xxhash.xxh3_64_hexdigest(ascii((len(self), self._table.column_names, self.classes, plain)).encode())

    @functools.cached_property
    def _all_cells(self) -> Cells:
        folder = self.options.image_folder
        cells = self._cells(self._table, folder)
        for name, values in self._objects.items():
            is_file = name in self.image_columns or name in self.options.declared
            cells[name] = (
                functools.partial(file_or_value, values.__getitem__, folder) if is_file else values.__getitem__
            )
        return cells

    def row(self, number: int) -> Row:
        return {name: cell(number) for name, cell in self._all_cells.items()}

    def column(self, name: str) -> np.ndarray:
        if name not in self._table.column_names or (name == LABEL and self.options.classes is not None):
            return super().column(name)
        return numbers_in(self._numbered_labels(self._table[name]) if name == LABEL else self._table[name], name)


def _split(data: Any) -> tuple[pa.Table, dict[str, np.ndarray]]:
    """Arrow's columns, with nulls in place of the others. Those hold pictures, arrays or files, and are not copied."""
    if not hasattr(data, "iloc"):
        return data if isinstance(data, pa.Table) else pa.table(data), {}
    columns, objects = [], dict[str, Any]()
    for name, values in data.items():
        if values.dtype == object:
            cells = values.to_numpy(copy=True)
            cells[values.isna().to_numpy()] = None
            kinds = set(map(type, cells)) - {type(None)}
            if not any(kinds <= alike for alike in ({str}, {int, float}, {bool})):
                objects[str(name)], values = cells, pa.nulls(len(cells))
        columns.append(values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True))
    return pa.table(columns, list(map(str, data.columns))), objects
