"""Read targets from Ray's columns, and write them back with a type that does not depend on the rows of a block."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from preprocessors.pipeline.tracking.annotations import notes_of
from preprocessors.ray_data import batches
from preprocessors.ray_data.batches import RayBatch, Written
from preprocessors.targets import Boxes, Declaration, KeyPoints
from tensor_extension import to_arrow

Targets = Mapping[str, Declaration]


class PerRow(list[Any], Written):
    """A column that is never stacked. `lists` is its Arrow type, if it came as lists and is to stay so."""

    def __init__(self, rows: Iterable[Any], lists: pa.DataType | None = None) -> None:
        super().__init__(rows)
        self.lists = lists

    def as_numpy(self) -> np.ndarray:
        rows = np.empty(len(self), object)
        for i, row in enumerate(self):
            rows[i] = batches.as_array(row) if isinstance(row, torch.Tensor) else row
        return rows

    def as_arrow(self) -> pa.Array:
        rows = self.as_numpy()
        arrays = [row for row in rows if isinstance(row, np.ndarray)]
        if self.lists is not None:
            depth, leaf = _nesting(self.lists)
            if arrays and (_is_number(leaf) or any(row.size for row in arrays)):
                depth, leaf = arrays[0].ndim, pa.from_numpy_dtype(np.result_type(*arrays))
            for _ in range(depth):
                leaf = pa.list_(leaf)
            return pa.array([row.tolist() if isinstance(row, np.ndarray) else row for row in rows], leaf)
        if len(arrays) < len(rows):
            return batches.as_table({"rows": list(rows)})["rows"].combine_chunks()
        dtype = np.result_type(*{row.dtype for row in arrays}) if arrays else None  # files may differ in depth
        return to_arrow([row.astype(dtype, copy=False) for row in arrays], ragged=True)


def read(batch: RayBatch, names: Iterable[str], targets: Targets, known: Mapping[str, Any]) -> dict[str, Any]:
    """The cells of these columns. `known` has the types of the whole Dataset, where Ray has them."""
    return {name: _cells(batch[name], targets.get(name), _list_type(batch[name], known.get(name))) for name in names}


def written(
    columns: Mapping[str, Any], prefix: str, batch: RayBatch, targets: Targets, known: Mapping[str, Any]
) -> dict[str, Any]:
    """`columns` are the results for the targets in `batch`, each with `prefix` before its name."""
    canvases, present = {notes_of(name)[1] for name in targets}, batches.column_names(batch)
    results: dict[str, Any] = {}
    for column, rows in columns.items():
        name = column.removeprefix(prefix)
        if name in canvases:
            results[column] = torch.from_numpy(np.array(rows, np.int64).reshape(-1, 2))
        elif isinstance(rows, list):
            is_label = name in present and name not in targets
            results[column] = PerRow(rows, _list_type(batch[name], known.get(name)) if is_label else None)
        else:
            results[column] = rows
    return results


def check_types(targets: Targets, known: Mapping[str, Any]) -> None:
    for name, declared in targets.items():
        kind = known.get(name)
        if isinstance(declared, type) or not isinstance(kind, pa.DataType):
            continue
        is_file = _nesting(kind)[1] in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
        if not batches.holds_images(kind) or (is_file and isinstance(declared, Boxes | KeyPoints)):
            raise TypeError(f"The column {name!r} holds {kind}, which cannot be {declared}. Give an array to a row.")


def _cells(column: Any, declared: Declaration | None, lists: pa.DataType | None) -> Any:
    has_coordinates = isinstance(declared, Boxes | KeyPoints)
    if lists is None:
        cells = batches.cells_of(column) if not isinstance(declared, type) else batches.objects_of(column)
        if isinstance(cells, list):
            # Ray's NumPy and pandas batches hold nested lists as arrays of objects.
            cells = [cell.tolist() if getattr(cell, "dtype", None) == np.dtype(object) else cell for cell in cells]
            return [_numbers(cell, np.float32, 1) if has_coordinates else cell for cell in cells]
        return cells
    (depth, leaf), cells = _nesting(lists), (pa.array(column) if isinstance(column, pd.Series) else column).to_pylist()
    if not (has_coordinates or _is_number(leaf)) or isinstance(declared, type):
        return cells
    # Whether a block's lists hold integers or floats can be chance, so coordinates are always floats.
    return [_numbers(cell or [], np.float32 if has_coordinates else leaf.to_pandas_dtype(), depth) for cell in cells]


def _numbers(cell: Any, dtype: Any, depth: int) -> Any:
    if not isinstance(cell, list) or None in cell:
        return cell
    try:
        return np.array(cell, dtype) if cell else np.zeros((0, 0, 2)[:depth] if depth > 2 else 0, dtype)
    except (TypeError, ValueError):  # the target meets it again, and names the row
        return cell


def _list_type(column: Any, known: Any) -> pa.DataType | None:
    """None for anything but Arrow's lists. A block in which all are empty has no type of its own."""
    if isinstance(column, pd.Series):
        kind = getattr(column.dtype, "pyarrow_dtype", None)
    else:
        kind = column.type if isinstance(column, pa.Array | pa.ChunkedArray) else None
    if kind is not None and pa.types.is_null(_nesting(kind)[1]) and _is_list(known):
        kind = known
    return kind if _is_list(kind) else None


def _nesting(kind: pa.DataType) -> tuple[int, pa.DataType]:
    """How deep lists go, and what the innermost hold."""
    depth = 0
    while _is_list(kind):
        depth, kind = depth + 1, kind.value_type
    return depth, kind


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
