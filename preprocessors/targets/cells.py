"""Parse a cell, which may be a tensor, an array, or nested lists from Python or Arrow."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from preprocessors.errors import BadImage


def as_array(value: Any, floats: type = np.float32) -> np.ndarray:
    """A cell as a new array of numbers. Python's floats become `floats`."""
    if isinstance(value, torch.Tensor):
        value = value.as_subclass(torch.Tensor)
        return np.array((value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True))
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    try:
        array = np.array([] if value is None else value)
    except ValueError:
        raise BadImage("its entries differ in length. Give each the same number of values.") from None
    if array.dtype.kind not in "biuf":
        raise BadImage(
            f"it holds {'nulls or objects' if array.dtype == object else array.dtype}, not numbers. Correct it."
        )
    from_python = array.dtype == np.float64 and not isinstance(value, np.ndarray)
    return array.astype(floats if from_python else array.dtype.newbyteorder("="), copy=False)


def as_coordinates(value: Any) -> np.ndarray:
    """With a signed dtype, which can hold a point that has left the picture."""
    array = as_array(value)
    return array.astype(np.int64) if array.dtype.kind in "bu" else array


def as_labels(cell: Any) -> Any:
    """Numbers become a new tensor. Names and anything else stay as they are."""
    if isinstance(cell, torch.Tensor):
        return cell.clone()
    if cell is None or (isinstance(cell, list | tuple) and not cell):
        return torch.zeros(0, dtype=torch.int64)
    try:
        return torch.from_numpy(as_array(cell, np.float64))
    except BadImage:
        return cell.tolist() if isinstance(cell, np.ndarray) else cell


def from_lists(cell: Any, dtype: Any) -> Any:
    """Nested lists as an array of `dtype`, unless that is None."""
    if dtype is None or not isinstance(cell, list) or None in cell:
        return cell
    try:
        return np.array(cell, dtype)
    except (TypeError, ValueError):  # ragged, or with nulls: reading the target reports that, and names the row
        return cell


def number_type(arrow_type: Any) -> Any:
    """The NumPy dtype of what nested Arrow lists hold, or None if it is no number."""
    while hasattr(arrow_type, "value_type"):
        arrow_type = arrow_type.value_type
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    return numpy_dtype(arrow_type) if arrow_type is not None and any(test(arrow_type) for test in tests) else None


@functools.cache
def numpy_dtype(arrow_type: pa.DataType) -> np.dtype:
    """In some releases of pyarrow, `to_pandas_dtype` needs pandas."""
    return pa.array([], arrow_type).to_numpy(zero_copy_only=False).dtype
