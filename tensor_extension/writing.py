"""From NumPy and torch to Arrow columns."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from tensor_extension.types import fixed_type, is_ragged_type, ragged_type


def to_arrow(values: Any, *, ragged: bool | None = None) -> pa.Array:
    """An Arrow tensor column from `values`, an array or a list of rows. `ragged` forces or forbids varying shapes.

    Notes:
        `values` may be a CPU tensor, and a list may have None for nulls. The type is fixed-shape if all rows have one
        shape. `ragged=True` gives the variable-shaped type even then, so that every block of a dataset has the same
        type. The types are Ray's where it is installed, and otherwise ones that Ray reads as its own. A contiguous
        array, or rows that lie one after another in one buffer, are not copied.
    """
    if _is_torch(values) or (isinstance(values, np.ndarray) and values.dtype != object):
        block = _as_numpy(values)
        if block.ndim == 0:
            raise ValueError("A column needs an axis of rows, but the array is 0-dimensional. Pass [array].")
        shapes = np.tile(np.array(block.shape[1:], np.int64), (len(block), 1))
        kind = _choose_type(block.dtype, block.shape[1:], ragged)
        return _assemble(kind, np.ravel(block), shapes, np.ones(len(block), bool))
    return _from_rows(values, ragged)


def _from_rows(values: Iterable[Any], ragged: bool | None) -> pa.Array:
    rows = [None if row is None else _as_numpy(row) for row in values]
    present = [row for row in rows if row is not None]
    if not present:
        return pa.nulls(len(rows))
    first = present[0]
    for i, row in enumerate(rows):
        if row is None:
            continue
        if row.dtype != first.dtype or row.ndim != first.ndim or (ragged is False and row.shape != first.shape):
            rule = "dtype and shape, or pass ragged=True" if ragged is False else "dtype and number of axes"
            raise ValueError(
                f"Row {i} is {row.dtype} {row.shape}, but an earlier row is {first.dtype} {first.shape}. "
                f"Give all rows one {rule}."
            )
    kind = _choose_type(first.dtype, first.shape, ragged or any(row.shape != first.shape for row in present))
    valid = np.array([row is not None for row in rows])
    shapes = np.zeros((len(rows), first.ndim), np.int64)
    shapes[valid] = [row.shape for row in present]
    if pa.types.is_fixed_size_list(kind.storage_type):  # here a null row takes room too
        present = [np.zeros_like(first) if row is None else row for row in rows]
    return _assemble(kind, _join(present), shapes, valid)


def _choose_type(dtype: np.dtype, shape: tuple[int, ...], ragged: bool | None) -> pa.DataType:
    if dtype.kind not in "biuf":
        raise TypeError(f"A tensor column holds bools, integers or floats, not {dtype}. Convert the values first.")
    element = pa.from_numpy_dtype(dtype)
    return ragged_type(element, len(shape)) if ragged else fixed_type(element, shape)


def _assemble(kind: pa.DataType, elements: np.ndarray, shapes: np.ndarray, valid: np.ndarray) -> pa.Array:
    count, ndim = shapes.shape
    nulls = None if valid.all() else pa.array(~valid)
    offsets = np.zeros(count + 1, np.int64)
    np.cumsum(shapes.prod(axis=1) * valid, out=offsets[1:])
    values = pa.array(elements)
    if is_ragged_type(kind):
        shape_lists = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * ndim, shapes.ravel())
        data = pa.LargeListArray.from_arrays(offsets, values)
        storage = pa.StructArray.from_arrays([data, shape_lists], ["data", "shape"], mask=nulls)
    elif pa.types.is_fixed_size_list(kind.storage_type):
        storage = pa.Array.from_buffers(kind.storage_type, count, [pa.array(valid).buffers()[1]], children=[values])
    elif pa.types.is_large_list(kind.storage_type):
        storage = pa.LargeListArray.from_arrays(offsets, values, mask=nulls)
    else:
        storage = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, mask=nulls)
    return pa.ExtensionArray.from_storage(kind, storage)


def _join(rows: list[np.ndarray]) -> np.ndarray:
    """All elements of `rows` in one flat array: a view, if they already lie one after another."""
    filled = [row for row in rows if row.size] or rows[:1]
    start = end = filled[0].ctypes.data
    for row in filled:
        if row.ctypes.data != end or not row.flags.c_contiguous:
            return np.concatenate(filled, axis=None)
        end += row.nbytes
    # Every byte of the span belongs to one of the rows, and the buffer keeps them all alive.
    return np.frombuffer(pa.foreign_buffer(start, end - start, base=filled), filled[0].dtype)


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _as_numpy(value: Any) -> np.ndarray:
    if _is_torch(value):
        if value.dtype == sys.modules["torch"].bfloat16:
            raise TypeError("Arrow columns cannot hold bfloat16. Convert to float16 or float32 first.")
        if value.device.type != "cpu":
            raise TypeError(f"Arrow columns live in main memory, but the tensor is on {value.device}. Call .cpu().")
        return value.numpy(force=True)
    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
