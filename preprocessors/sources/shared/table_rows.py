"""Rows from Arrow's columns, with the class names and the image cells that Hugging Face and pandas give them."""

import bisect
import functools
import itertools
import json
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from preprocessors import files
from preprocessors.errors import BadImage
from preprocessors.sources.base import Source
from preprocessors.sources.shared.classes import some
from preprocessors.sources.shared.collation import Rows
from preprocessors.sources.shared.paths import join
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.writing.pictures import unwrap
from preprocessors.storage.writing.rows import Row
from tensor_extension import is_tensor_type, to_numpy

CLASSES_KEY = b"tvprep.classes"  # in a schema's metadata
_REQUESTS = 16  # at once, to an object store
_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})  # Hugging Face's cell

Cell = Callable[[int], Any]  # gives a row's value
Cells = dict[str, Cell]


class TableRows(Source):
    """For a format whose columns are known before its rows are read."""

    has_schema = True
    _lists: Collection[str] = ()  # columns with gaps or of several shapes, which no batch has as one tensor
    _categories: list[str] | None = None  # of a label that is text
    _pictures: Collection[str] = ()  # the columns that say that they hold image files

    def read(self, rows: np.ndarray) -> Rows:
        numbered: Any = self.checked_rows(np.asarray(rows).tolist())
        numbered = list(numbered)
        if any(self._remote_images(row) for _, row in numbered[:1] + numbered[-1:]):
            with ThreadPoolExecutor(_REQUESTS) as pool:
                numbered = list(pool.map(self._fetched, *zip(*numbered, strict=True)))
        read = self.collated(iter(numbered))
        read.cells = read.cells and {  # for collate_fn
            name: [cell.as_py() if isinstance(cell, pa.Scalar) else cell for cell in own]
            for name, own in read.cells.items()
        }
        for name in self._lists:
            if isinstance(values := read.columns.get(name), torch.Tensor):
                read.columns[name] = values.tolist() if values.ndim == 1 else list(values)
        return read

    def _remote_images(self, row: Row | BadImage) -> list[str]:
        names = () if isinstance(row, BadImage) else self._checker.options.columns
        return [name for name in names if isinstance(row[name], str) and files.is_uri(row[name])]  # type: ignore[index]

    def _fetched(self, number: int, row: Any) -> tuple[int, Row | BadImage]:
        try:
            names = self._remote_images(row)
            return number, row | {name: files.read_file(row[name]) for name in names} if names else row
        except BadImage as error:
            return number, error

    @staticmethod
    def _classes_in(schema: pa.Schema) -> list[str] | None:
        features = _features(schema)
        feature = features.get(LABEL) or features.get("labels") or {}
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # of a list of labels
        return classes_in(schema) or feature.get("names") or None

    def _adopt(self, schema: pa.Schema, where: str | None) -> None:
        """Its class names and image columns. Without `where`, a missing column is left to the first row to report."""
        features = _features(schema)
        stated = [name for name, each in features.items() if isinstance(each, dict) and each.get("_type") == "Image"]
        self._pictures = [field.name for field in schema if field.name in stated or _is_image_struct(field.type)]
        self.own_classes = self._classes_in(schema) or (self._categories if self.options.classes is None else None)
        if len(set(schema.names)) < len(schema.names):
            raise ValueError(f"{where} has two columns of one name, among {schema.names}. Rename one.")
        if not self.options.columns:
            self.image_columns = [name for name in schema.names if name == "image"] or [*self._pictures][:1]
        elif where and (missing := [name for name in self.options.columns if name not in schema.names]):
            example = f", as in columns={[*self._pictures][:1]}" * bool(self._pictures)
            raise ValueError(
                f"{where} has no column {missing[0]!r}, only {schema.names}. Name its images in columns={example}."
            )

    def _cells(self, table: pa.Table, folder: Any) -> Cells:
        """Relative paths start from `folder`."""
        cells: Cells = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name in self.image_columns or name in self._pictures or name in self.options.declared:
                cells[name] = functools.partial(file_or_value, _by_chunk(column, _picture_cell), folder)
            else:
                cells[name] = _by_chunk(self._numbered_labels(column) if name == LABEL else column, value_cell)
        return cells

    def _numbered_labels(self, labels: pa.ChunkedArray) -> pa.ChunkedArray:
        """With classes=, text is numbered by those."""
        if self._categories is None or self.options.classes is not None:
            return labels
        labels = labels.cast(pa.large_string())
        numbers = pc.index_in(labels, pa.array(self._categories, pa.large_string()))
        if numbers.null_count > labels.null_count:
            new = labels.filter(numbers.is_null()).drop_null().unique().to_pylist()
            raise ValueError(
                f"The labels {some(new)} are not among the categories of the first rows. Name all in classes=."
            )
        return numbers.cast(pa.int64())


def classes_in(schema: Any) -> list[str] | None:
    return json.loads((getattr(schema, "metadata", None) or {}).get(CLASSES_KEY, "null"))


def categories(column: pa.ChunkedArray) -> list[str] | None:
    """Those of a categorical column of text, in their own order."""
    if not pa.types.is_dictionary(column.type) or plain_type(column.type) != pa.string():
        return None
    return list(dict.fromkeys(name for chunk in column.chunks for name in chunk.dictionary.drop_null().to_pylist()))


def numbers_in(column: pa.ChunkedArray, name: str) -> np.ndarray:
    if column.null_count or not _is_number(plain_type(column.type)):
        raise ValueError(f"The column {name!r} is not one of numbers without gaps. classes= numbers labels of text.")
    return column.cast(plain_type(column.type)).to_numpy()


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Without what writers differ in, and rows do not."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(plain_type(kind.value_type))
    if pa.types.is_struct(kind):
        return _IMAGE if _is_image_struct(kind) else pa.struct([(f.name, plain_type(f.type)) for f in kind])
    text, data = (pa.large_string(), pa.string_view()), (pa.large_binary(), pa.binary_view())
    return pa.string() if kind in text else pa.binary() if kind in data else kind


def value_cell(array: Any) -> Cell:
    """Arrow scalars keep their exact type."""
    if is_tensor_type(array.type):
        arrays = to_numpy(array)
        return arrays.__getitem__ if isinstance(arrays, list) else lambda i: arrays[i, ...]
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    kind = array.type
    if _is_number(kind) and not array.null_count:
        return array.to_numpy(zero_copy_only=False).__getitem__
    is_vector = pa.types.is_fixed_size_list(kind) and _is_number(kind.value_type) and not array.null_count
    if is_vector and not (values := array.flatten()).null_count:
        return values.to_numpy(zero_copy_only=False).reshape(len(array), kind.list_size).__getitem__
    return array.cast(
        {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)
    ).__getitem__


def _picture_cell(array: pa.Array) -> Cell:
    """Files, arrays, or the plain values of targets."""
    if is_tensor_type(array.type):
        return value_cell(array)
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    if _is_image_struct(array.type) and "bytes" in array.type.names:
        data = array.flatten()[array.type.names.index("bytes")]
        array = array if data.null_count else data
    kind, depth = array.type, 0
    while pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        kind, depth = kind.value_type, depth + 1
    if depth > 1 and _is_number(kind):
        return functools.partial(_nested_array, array, depth)
    return lambda i: array[i].as_py()


def _nested_array(array: pa.Array, depth: int, row: int) -> Any:
    """Lists of lists as an array, unless they are ragged or empty."""
    values, shape = array[row].values, list[int]()
    for _ in range(depth - 1):
        if values is None or values.null_count or len(lengths := pc.list_value_length(values).unique()) != 1:
            return array[row].as_py()
        shape, values = [*(shape or [len(values)]), lengths[0].as_py()], values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def file_or_value(cell: Cell, folder: Any, row: int) -> Any:
    value = unwrap(cell(row))
    return join(folder, os.fspath(value)) if folder and isinstance(value, str | os.PathLike) else value


def _by_chunk(column: pa.ChunkedArray, make: Callable[[pa.Array], Cell]) -> Cell:
    """Joining the chunks would copy them."""
    if column.num_chunks == 1:
        return make(column.chunk(0))
    starts = [0, *itertools.accumulate(map(len, column.chunks))]
    made = functools.cache(lambda number: make(column.chunk(number)))

    def cell(row: int) -> Any:
        number = bisect.bisect_right(starts, row) - 1
        return made(number)(row - starts[number])

    return cell


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _is_image_struct(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and sorted(kind.names) == ["bytes", "path"]


def _features(schema: pa.Schema) -> dict[str, Any]:
    """Hugging Face's, of the columns that are still there."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: features[name] for name in schema.names if name in features}
    except (KeyError, TypeError, ValueError):
        return {}
