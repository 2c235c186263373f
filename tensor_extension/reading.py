"""From Arrow columns to NumPy and torch."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tensor_extension.types import is_ragged_type, is_tensor_type

if TYPE_CHECKING:
    import torch


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray | list[np.ndarray | None]:
    """A read-only view of a tensor `column`: one array, or a list if it is ragged or has nulls.

    Notes:
        It takes Ray's tensor types and Arrow's. Only bools, which Arrow keeps as bits, and one array that spans several
        chunks are copied.
    """
    if pa.types.is_null(column.type):
        return [None] * len(column)
    if not is_tensor_type(column.type):
        raise TypeError(f"A column of type {column.type} holds no tensors. Use its own to_numpy() method.")
    chunks = [chunk for chunk in (column.chunks if isinstance(column, pa.ChunkedArray) else [column]) if len(chunk)]
    if column.null_count or is_ragged_type(column.type):
        return [row for chunk in chunks for row in _rows(chunk)]
    blocks = [_block(chunk) for chunk in chunks or [pa.nulls(0, column.type)]]
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def to_torch(column: pa.Array | pa.ChunkedArray) -> "torch.Tensor | list[torch.Tensor | None]":
    """The same view of `column` as tensors. Clone one before changing it in place."""
    import torch  # Slow to load, and NumPy users do not need it.

    # Unlike from_numpy, DLPack takes read-only memory without a warning.
    arrays = to_numpy(column)
    if isinstance(arrays, np.ndarray):
        return torch.from_dlpack(arrays)
    return [None if row is None else torch.from_dlpack(row) for row in arrays]


def _block(chunk: pa.Array) -> np.ndarray:
    """The rows of a fixed-shape chunk without nulls."""
    block = _elements(chunk.storage.flatten()).reshape(len(chunk), *chunk.type.shape)
    permutation = getattr(chunk.type, "permutation", None)
    return block.transpose(0, *(axis + 1 for axis in permutation)) if permutation else block


def _rows(chunk: pa.Array) -> list[np.ndarray | None]:
    lists = chunk.storage
    if is_ragged_type(chunk.type):
        lists, shapes = lists.field("data"), lists.field("shape").to_pylist()
    else:
        shapes = [chunk.type.shape] * len(chunk)
    # `values` ignores the chunk's slice, and these bounds count from its start.
    if pa.types.is_fixed_size_list(lists.type):
        bounds = (lists.offset + np.arange(len(lists) + 1)) * lists.type.list_size
    else:
        bounds = lists.offsets.to_numpy()
    elements = _elements(lists.values[bounds[0] : bounds[-1]])
    edges = (bounds - bounds[0]).tolist()
    rows = [
        elements[edges[i] : edges[i + 1]].reshape(shapes[i]) if valid else None
        for i, valid in enumerate(chunk.is_valid().to_pylist())
    ]
    if permutation := getattr(chunk.type, "permutation", None):
        return [None if row is None else row.transpose(permutation) for row in rows]
    return rows


def _elements(values: pa.Array) -> np.ndarray:
    if values.null_count:
        # The elements under a null row may be null too. NumPy would turn the whole array into floats.
        values = pa.Array.from_buffers(values.type, len(values), [None, values.buffers()[1]], offset=values.offset)
    if pa.types.is_fixed_size_binary(values.type):  # how Ray stores arrays of text
        width = values.type.byte_width
        return np.frombuffer(values.buffers()[1], f"<U{width // 4}", len(values), values.offset * width)
    return values.to_numpy(zero_copy_only=False)
