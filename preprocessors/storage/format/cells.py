"""Between the values of single rows and the Arrow arrays of a shard."""

import itertools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from preprocessors.storage.format.columns import ARRAY, ENCODED, NULL, PLAIN, CellType, Column
from preprocessors.storage.format.layout import is_storable


class Cell(NamedTuple):
    kind: CellType
    value: Any  # for an image file: its bytes, its index and its header
    nbytes: int


EMPTY = Cell(NULL, None, 8)
_NUMBERS = {bool: CellType(PLAIN, pa.bool_()), int: CellType(PLAIN, pa.int64()), float: CellType(PLAIN, pa.float64())}
_TEXT, _BYTES = CellType(PLAIN, pa.large_string()), CellType(PLAIN, pa.large_binary())


def to_cell(value: Any) -> Cell:
    """Any value but an image. Raises TypeError or ValueError for one that cannot be stored."""
    if value is None:
        return EMPTY
    if type(value) is int and not -(1 << 63) <= value < 1 << 63:
        raise ValueError(f"{value} does not fit in int64")
    if type(value) in _NUMBERS:
        return Cell(_NUMBERS[type(value)], value, 8)
    if isinstance(value, str | os.PathLike):
        text = os.fsencode(value)
        return Cell(_TEXT, text.decode(), 8 + len(text))
    if isinstance(value, bytes | bytearray | memoryview):
        return Cell(_BYTES, bytes(value), 8 + len(value))
    if isinstance(value, Image.Image):
        raise TypeError("it is a PIL image, and in neither columns= nor targets=")
    if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
        raise TypeError("Arrow cannot hold bfloat16; convert it to float32")
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = value.astype(value.dtype.newbyteorder("="), copy=False)
        return Cell(CellType(ARRAY, pa.from_numpy_dtype(value.dtype), value.shape), value, 8 + value.nbytes)
    if not isinstance(value, pa.Scalar):
        value = pa.scalar(value.tolist() if isinstance(value, np.ndarray) else value)
    if not is_storable(value.type):
        raise TypeError(f"the format has no type {value.type}")
    if not value.is_valid:
        return Cell(CellType(PLAIN, value.type), None, 8)
    nbytes = 8 if pa.types.is_primitive(value.type) else pa.repeat(value, 1).nbytes
    return Cell(CellType(PLAIN, value.type), value, nbytes)


def to_array(kind: CellType, values: Sequence[Any]) -> pa.Array:
    """One column of a shard, from the values of its cells."""
    if kind.encoding == PLAIN and pa.types.is_nested(kind.type):
        # A value from before the column's type was wholly known, such as an empty list, has another type.
        return pa.concat_arrays(
            [pa.nulls(1, kind.type) if v is None else pa.repeat(v, 1).cast(kind.type) for v in values]
        )
    if kind.encoding == PLAIN:
        return pa.array(values, kind.type)
    nulls = pa.array([value is None for value in values])
    if kind.encoding == ENCODED:
        files, indexes, headers = zip(*(value or (b"", b"", (0, 0, 0)) for value in values), strict=True)
        fields = [_binary(files), _binary(indexes), _tuples(headers, 3)]
    else:
        nothing = np.zeros(0, kind.dtype)
        rows = [nothing if value is None else value for value in values]
        shapes = [(0,) * len(kind.shape) if value is None else value.shape for value in values]
        data = pa.LargeListArray.from_arrays(_offsets([row.size for row in rows]), np.concatenate(rows, axis=None))
        fields = [data, _tuples(shapes, len(kind.shape))]
    return pa.StructArray.from_arrays(fields, fields=list(kind.stored_type), mask=nulls)


def array_rows(stored: pa.Array) -> list[np.ndarray | None]:
    """Read-only views of the rows of a stored array column, which have passed their check."""
    if stored.null_count == len(stored):
        return [None] * len(stored)
    data, shapes = stored.field("data"), stored.field("shape").to_pylist()
    offsets = data.offsets.to_numpy().tolist()
    first = offsets[0]
    elements = data.values[first : offsets[-1]].to_numpy(zero_copy_only=False)
    return [
        elements[offsets[i] - first : offsets[i + 1] - first].reshape(shape) if valid else None
        for i, (shape, valid) in enumerate(zip(shapes, stored.is_valid().to_pylist(), strict=True))
    ]


def split_entries(column: Column, memories: Sequence[memoryview], spans: np.ndarray) -> list[Any]:
    """A tensor for each row of a column that `is_flat`. `spans` are the rows' elements in their shards' `memories`.

    Raises ValueError if a row holds part of an entry.
    """
    dtype, entry = column.kind.dtype, _entry_shape(column)
    counts, left_over = np.divmod(spans[:, 1] - spans[:, 0], math.prod(entry))
    if left_over.any():
        raise ValueError(f"a row's length does not fit the shape {column.kind.shape}")
    pieces = [memory[a:b] for memory, (a, b) in zip(memories, (spans * dtype.itemsize).tolist(), strict=True)]
    entries = np.frombuffer(bytearray().join(pieces), dtype).reshape(-1, *entry)
    return [torch.from_numpy(entries[a:b]) for a, b in itertools.pairwise([0, *counts.cumsum().tolist()])]


def no_entries(column: Column) -> np.ndarray:
    """What null stands for in an array column that `has_entries`."""
    return np.zeros((0, *_entry_shape(column)), column.kind.dtype)


def _entry_shape(column: Column) -> list[int]:
    return [length or 0 for length in column.kind.shape[1:]]


def _offsets(sizes: list[int]) -> np.ndarray:
    return np.cumsum([0, *sizes], dtype=np.int64)


def _binary(values: Sequence[bytes]) -> pa.Array:
    # Unlike pa.array, join allocates once and copies without the GIL.
    buffers = [None, pa.py_buffer(_offsets([len(value) for value in values])), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)


def _tuples(rows: Sequence[Sequence[int]], width: int) -> pa.Array:
    numbers = pa.array(np.array(rows, np.int64).ravel())
    return pa.Array.from_buffers(pa.list_(pa.int64(), width), len(rows), [None], children=[numbers])
