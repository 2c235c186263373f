"""Read cells from, and write results to, each kind of batch that Ray passes around."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from ray.data import Dataset
from ray.data.block import BlockAccessor
from ray.data.extensions import TensorArray

from preprocessors.pipeline.rows.collation import Nested
from preprocessors.pipeline.rows.user_code import describe
from preprocessors.targets.undeclared import RASTERS
from tensor_extension import is_ragged_type, is_tensor_type, to_arrow, to_numpy

RayBatch: TypeAlias = pa.Table | pd.DataFrame | Mapping[str, Any]
Cells: TypeAlias = np.ndarray | torch.Tensor | list[Any]

BFLOAT16 = "Ray's columns cannot hold bfloat16. Use torch.float16, or convert after iter_torch_batches."


class MissingColumn(KeyError, ValueError):
    """A KeyError, as from Ray's class, that prints as a sentence."""

    def __str__(self) -> str:
        return str(self.args[0])


class Written(ABC):
    """A result that knows what it is as a column."""

    @abstractmethod
    def as_numpy(self) -> np.ndarray: ...

    @abstractmethod
    def as_arrow(self) -> pa.Array: ...


def as_names(columns: Sequence[str]) -> list[str]:
    names = [columns] if isinstance(columns, str) else list(columns) if isinstance(columns, Sequence) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"Columns are a list of names, such as ['image'], not {columns!r}.")
    return names


def check_is_dataset(dataset: Any) -> None:
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"The first argument must be a Ray Dataset, not a {type(dataset).__name__}. Make one with "
            "read_image_folder, read_packed or a reader of ray.data."
        )


def require(wanted: list[str], present: list[str]) -> None:
    for name in wanted:
        if name not in present:
            raise MissingColumn(f"There is no column {name!r}. The data has {present}: pass one of those.")


def column_names(batch: RayBatch) -> list[str]:
    return batch.column_names if isinstance(batch, pa.Table) else list(batch)


def count(batch: RayBatch) -> int:
    return len(next(iter(batch.values()))) if isinstance(batch, Mapping) else len(batch)


def cells_of(column: Any) -> Cells:
    """A column as samples for a `Pipeline`, without copying pixels or files."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return _arrow_cells(column)
    if isinstance(column, pd.Series):
        if isinstance(column.dtype, pd.ArrowDtype):
            return _arrow_cells(pa.array(column))
        column = column.to_numpy()
    if isinstance(column, torch.Tensor) or (isinstance(column, np.ndarray) and column.dtype.kind in "biuf"):
        return column
    return [_cell(value) for value in column]


def objects_of(column: Any) -> Any:
    """Each cell as the Python value that it is."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return to_numpy(column) if is_tensor_type(column.type) else column.to_pylist()
    return list(column.to_numpy() if isinstance(column, pd.Series) else column)


def is_text(kind: Any) -> bool:
    kind = kind.value_type if isinstance(kind, pa.DictionaryType) else kind
    return isinstance(kind, pa.DataType) and kind in (pa.string(), pa.large_string())


def paths_in(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Of a column of paths, or of Hugging Face's `{bytes, path}`."""
    if pa.types.is_struct(column.type):
        return dict(zip(column.type.names, column.flatten(), strict=True)).get("path")
    return column if is_text(column.type) else None


def is_fixed_shape(kind: Any) -> bool:
    return is_tensor_type(kind) and not is_ragged_type(kind)


def holds_images(kind: Any) -> bool:
    """False only for types that certainly do not."""
    return not isinstance(kind, pa.DataType) or not pa.types.is_primitive(kind) or pa.types.is_null(kind)


def holds_arrays(kind: Any) -> bool:
    """Or files, which may hold them. False only for Arrow types that certainly do not."""
    texts = (pa.string(), pa.large_string(), pa.null())
    return holds_images(kind) and kind not in texts


def first_rasters(column: Any, count: int) -> Cells | None:
    """The first cells, if they may be pictures."""
    kind = getattr(column, "type", None)
    if isinstance(kind, pa.DataType) and not holds_arrays(kind):
        return None
    try:
        cells = cells_of(column.iloc[:count] if isinstance(column, pd.Series) else column[:count])
    except (AttributeError, NotImplementedError, TypeError, ValueError):  # lists of something else than pixels
        return None
    return cells if any(isinstance(cell, RASTERS) for cell in cells) else None


def labels_of(column: Any) -> Any:
    """Class numbers, or a row of probabilities each."""
    is_arrow = isinstance(column, pa.Array | pa.ChunkedArray)
    return to_numpy(column) if is_arrow and is_tensor_type(column.type) else values_of(column)


def values_of(column: Any) -> Any:
    """An id column as an array or a list."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column.to_numpy() if pa.types.is_integer(column.type) and not column.null_count else column.to_pylist()
    return column.to_numpy() if isinstance(column, pd.Series) else column


def take(batch: RayBatch, rows: np.ndarray) -> RayBatch:
    if isinstance(batch, pa.Table | pd.DataFrame):
        return batch.take(rows)
    return {
        name: values[rows] if isinstance(values, np.ndarray | torch.Tensor) else [values[row] for row in rows]
        for name, values in batch.items()
    }


def without(batch: Any, name: str) -> Any:
    if isinstance(batch, Mapping):
        return {other: values for other, values in batch.items() if other != name}
    others = [other for other in column_names(batch) if other != name]
    return batch.select(others) if isinstance(batch, pa.Table) else batch[others]


def as_table(batch: RayBatch) -> pa.Table:
    return BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()


def with_results(batch: RayBatch, results: dict[str, Any]) -> RayBatch:
    """A new batch of the same kind, with what a `Pipeline` gave as columns."""
    for name, nested in [(name, values) for name, values in results.items() if isinstance(values, Nested)]:
        batch, results = without(batch, name), {**without(results, name), **nested.columns(name)}
    if isinstance(batch, pa.Table):
        return with_columns(batch, {name: as_arrow(values) for name, values in results.items()})
    arrays = {name: as_numpy(values) for name, values in results.items()}
    if isinstance(batch, pd.DataFrame):
        frame = batch.copy(deep=False)
        for name, array in arrays.items():
            frame[name] = pd.Series(array, frame.index, object) if array.dtype == object else TensorArray(array)
        return frame
    return {**batch, **arrays}


def with_columns(table: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
    for name, column in columns.items():
        at = table.schema.get_field_index(name)
        table = table.append_column(name, column) if at < 0 else table.set_column(at, name, column)
    # These describe the columns that were replaced, and would make readers convert the new ones back.
    stale = (b"pandas", b"huggingface", b"tvprep.targets")
    metadata = {key: value for key, value in (table.schema.metadata or {}).items() if key not in stale}
    return table.replace_schema_metadata(metadata or None)


def as_numpy(images: Any) -> np.ndarray:
    """One array, or an object array of them where the rows differ."""
    if isinstance(images, Written):
        return images.as_numpy()
    if not isinstance(images, list):
        return as_array(images)
    rows = np.empty(len(images), object)
    for i, image in enumerate(images):
        rows[i] = image if isinstance(image, bytes) else as_array(image)
    return rows


def as_array(image: Any) -> np.ndarray:
    if not isinstance(image, torch.Tensor):
        raise ValueError(
            f"The transform must return a tensor, an array, a PIL image or bytes, but returned {describe(image)}."
        )
    if image.dtype == torch.bfloat16:
        raise ValueError(BFLOAT16)
    return image.numpy(force=True)


def as_arrow(values: Any) -> pa.Array:
    if isinstance(values, Written):
        return values.as_arrow()
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    array = as_numpy(values)
    if len(array) and isinstance(array[0], bytes):
        return pa.array(array, pa.large_binary())
    return pa.array(array) if array.ndim == 1 and array.dtype != object else to_arrow(array)


def _arrow_cells(column: pa.Array | pa.ChunkedArray) -> Cells:
    kind = column.type
    if is_tensor_type(kind):
        return to_numpy(column)
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return [cell for chunk in getattr(column, "chunks", [column]) for cell in _files(chunk)]
    if pa.types.is_struct(kind) and "bytes" in kind.names:
        fields = dict(zip(kind.names, column.flatten(), strict=True))
        paths = fields["path"].to_pylist() if "path" in fields else [None] * len(column)
        return [path if data is None else data for data, path in zip(_arrow_cells(fields["bytes"]), paths, strict=True)]
    if hasattr(kind, "value_type") and pa.types.is_nested(kind):  # pixels as nested lists
        while pa.types.is_nested(kind):
            kind = kind.value_type
        return [None if rows is None else np.array(rows, kind.to_pandas_dtype()) for rows in column.to_pylist()]
    return [_cell(value) for value in column.to_pylist()]


def _files(column: pa.Array) -> list[memoryview | None]:
    if not len(column):
        return []
    _, offsets, data = column.buffers()
    width = np.int64 if pa.types.is_large_binary(column.type) else np.int32
    edges = np.frombuffer(offsets, width, column.offset + len(column) + 1)[column.offset :].tolist()
    memory = memoryview(data or b"").cast("B").toreadonly()
    cells: list[memoryview | None] = [memory[start:stop] for start, stop in itertools.pairwise(edges)]
    for row in np.flatnonzero(column.is_null()).tolist() if column.null_count else ():
        cells[row] = None
    return cells


def _cell(value: Any) -> Any:
    if isinstance(value, Mapping) and ("bytes" in value or "path" in value):  # as in Hugging Face's Parquet files
        return value.get("path") if value.get("bytes") is None else value["bytes"]
    if value is pd.NA or (isinstance(value, float) and value != value):
        return None
    return value.to_numpy() if hasattr(value, "to_numpy") else value
