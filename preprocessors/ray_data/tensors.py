"""An Arrow column as a Loader's batch has it: a tensor, or a list."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from tensor_extension import is_tensor_type, to_numpy


def from_arrow(column: pa.ChunkedArray) -> torch.Tensor | list[Any]:
    """A copy, since the caller may write into it and Ray's blocks are shared."""
    kind = column.type
    if is_tensor_type(kind):
        values = to_numpy(column)
        if isinstance(values, list):
            return [None if row is None else torch.tensor(row) for row in values]
        return torch.tensor(values)
    if (
        is_list_of_numbers(kind)
        and not column.null_count
        and len(column)
        and not (flat := pc.list_flatten(column)).null_count
    ):
        numbers, lengths = torch.tensor(flat.to_numpy()), pc.list_value_length(column).to_pylist()
        return numbers.view(len(lengths), lengths[0]) if len(set(lengths)) == 1 else list(numbers.split(lengths))
    return torch.tensor(column.to_numpy()) if _is_number(kind) and not column.null_count else column.to_pylist()


def is_list_of_numbers(kind: pa.DataType) -> bool:
    """Ray's iterators make tensors of these, such as of what OneHotEncoder gives."""
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and _is_number(kind.value_type)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
