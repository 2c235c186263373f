"""The rows of an Arrow table, such as a block of Ray's."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from preprocessors.sources.base import Source, SourceOptions
from preprocessors.storage.writing.rows import Row
from tensor_extension import is_ragged_type, is_tensor_type, to_numpy

CLASSES_KEY = b"tvprep.classes"  # in a schema's metadata


class TableSource(Source):
    description = "an Arrow table"

    def __init__(self, location: pa.Table, options: SourceOptions) -> None:
        images = options.columns
        # A ragged column stays ragged even if its rows happen to match.
        ragged = {f.name: (None,) * f.type.ndim for f in location.schema if is_ragged_type(f.type)}
        shapes = {name: shape for name, shape in ragged.items() if name not in images}
        super().__init__(location, replace(options, shapes={**shapes, **options.shapes}))
        self._cells = {name: _cells(location[name], name in images) for name in location.column_names}
        self.own_classes = classes_in(location.schema)

    def __len__(self) -> int:
        return len(self.location)

    def row(self, number: int) -> Row:
        return {name: cell(number) for name, cell in self._cells.items()}


def classes_in(schema: Any) -> list[str] | None:
    return json.loads((getattr(schema, "metadata", None) or {}).get(CLASSES_KEY, "null"))


def _cells(column: pa.ChunkedArray, is_image: bool) -> Callable[[int], Any]:
    """How to get a row's value. Arrow scalars keep their exact type."""
    if is_tensor_type(column.type):
        arrays = to_numpy(column)
        return arrays.__getitem__ if isinstance(arrays, list) else lambda i: arrays[i, ...]
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    column = column.cast(
        {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(column.type, column.type)
    )
    return (lambda i: column[i].as_py()) if is_image else column.__getitem__
