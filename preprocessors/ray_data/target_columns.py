"""Read targets from Ray's columns, and write them back with a type that does not depend on the rows of a block."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from preprocessors.ray_data import batches
from preprocessors.ray_data.batches import RayBatch, Written
from preprocessors.targets import Targets, specs_of
from preprocessors.targets.cells import from_lists, number_type
from preprocessors.targets.specs import CANVAS, LABELS, TargetSpec
from tensor_extension import is_ragged_type, is_tensor_type, to_arrow
from tensor_extension.types import ragged_type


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
            if arrays and (number_type(leaf) or any(row.size for row in arrays)):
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
    specs = specs_of(targets)
    return {
        name: _cells(batch[name], specs.get(name, LABELS), _list_type(batch[name], known.get(name))) for name in names
    }


def written(
    columns: Mapping[str, Any], prefix: str, batch: RayBatch, targets: Targets, known: Mapping[str, Any]
) -> dict[str, Any]:
    """`columns` are the results for the targets in `batch`, each with `prefix` before its name."""
    canvases, present = {CANVAS.format(name) for name in targets}, batches.column_names(batch)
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


def nulls(table: pa.Table, names: Iterable[str], targets: Targets, known: Mapping[str, Any]) -> dict[str, pa.Array]:
    """For these columns, with the types that `written` gives to lists of their rows."""
    types = {name: table[name].type for name in names}
    for name, spec in specs_of(targets).items():
        kind, lists = types[name], _list_type(table[name], known.get(name))
        if lists is not None and (dtype := spec.list_dtype(lists)):
            types[name] = ragged_type(pa.from_numpy_dtype(dtype), _nesting(lists)[0])
        elif is_tensor_type(kind) and not is_ragged_type(kind):
            types[name] = ragged_type(kind.storage_type.value_type, len(kind.shape))
    return {name: pa.nulls(len(table), kind) for name, kind in types.items()}


def check_types(targets: Targets, known: Mapping[str, Any]) -> None:
    for name, spec in specs_of(targets).items():
        kind = known.get(name)
        if spec.takes_objects or not isinstance(kind, pa.DataType):
            continue
        is_file = _nesting(kind)[1] in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
        if not batches.holds_images(kind) or (is_file and spec.has_coordinates):
            raise TypeError(f"The column {name!r} holds {kind}, which cannot be {spec}. Give an array to a row.")


def _cells(column: Any, spec: TargetSpec, lists: pa.DataType | None) -> Any:
    dtype = spec.list_dtype(lists)
    if lists is not None:
        cells = (pa.array(column) if isinstance(column, pd.Series) else column).to_pylist()
        empty = (0, 0, 2) if _nesting(lists)[0] > 2 else 0
        return cells if dtype is None else [from_lists(c, dtype) if c else np.zeros(empty, dtype) for c in cells]
    cells = batches.objects_of(column) if spec.takes_objects else batches.cells_of(column)
    if not isinstance(cells, list):
        return cells
    # Ray's NumPy and pandas batches hold nested lists as arrays of objects.
    return [from_lists(c.tolist() if getattr(c, "dtype", None) == np.dtype(object) else c, dtype) for c in cells]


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
