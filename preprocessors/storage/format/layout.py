"""Describe the Arrow buffers of any columns to the kernels, which can then find a row's bytes in each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from preprocessors.storage.format.columns import ENCODED, Column, is_list

Key = tuple[str, ...]  # a column, the struct fields within it, and "validity", "offsets" or "values"


class _Buffer(NamedTuple):
    key: Key
    parent: Key | None  # the offsets that lead here
    scale: int
    bits: int
    memory: pa.Buffer | None
    limit: int = 0


class BufferLayout:
    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        buffers = list(self._buffers([None] * len(columns)))
        self.step = {buffer.key: i for i, buffer in enumerate(buffers)}
        lines = [(self.step[b.parent] if b.parent else -1, b.scale, b.bits, b.key[-1] == "offsets") for b in buffers]
        self.steps = np.array(lines, np.int64).reshape(-1, 4)
        encoded = [column.name for column in columns if column.kind.encoding == ENCODED]
        self.file_steps = [self.step[name, field, "values"] for name in encoded for field in ("data", "index")]
        self.file_steps += [self.step[column.name, "data", "item", "values"] for column in columns if column.is_flat]

    def table(self, arrays: Sequence[pa.Array]) -> np.ndarray:
        """Where the buffers of a shard's columns lie, as the kernels take it."""
        buffers = self._buffers(arrays)
        lines = [(b.memory.address, b.memory.size * 8 // b.bits, b.limit) if b.memory else (0, 0, 0) for b in buffers]
        return np.array([*lines, (0, 0, 0)], np.int64)

    def _buffers(self, arrays: Sequence[pa.Array | None]) -> Iterator[_Buffer]:
        for column, array in zip(self.columns, arrays, strict=True):
            yield from _walk(column.kind.stored_type, array, (column.name,), None, 1)


def is_storable(kind: pa.DataType) -> bool:
    try:
        list(_walk(kind, None, (), None, 1))
    except ValueError:
        return False
    return True


def _walk(kind: pa.DataType, array: pa.Array | None, key: Key, parent: Key | None, scale: int) -> Iterator[_Buffer]:
    """The buffers of a type, in Arrow's order. Where `array` is missing or of the null type, they have no memory."""
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType) or types.is_dictionary(kind):
        raise ValueError(f"{kind} cannot be stored")
    if types.is_null(kind):
        return
    if array is not None and types.is_null(array.type):
        array = None
    own = [None] * 3 if array is None else array.buffers()
    yield _Buffer((*key, "validity"), parent, scale, 1, own[0] if array is not None and array.null_count else None)

    offsets = (*key, "offsets")
    if types.is_struct(kind):
        for i, field in enumerate(kind):
            yield from _walk(field.type, None if array is None else array.field(i), (*key, field.name), parent, scale)
    elif types.is_fixed_size_list(kind):
        items = None if array is None else array.values
        yield from _walk(kind.value_type, items, (*key, "item"), parent, scale * kind.list_size)
    elif is_list(kind) or types.is_map(kind):
        items = None if array is None else array.values
        bits = 64 if types.is_large_list(kind) else 32
        yield _Buffer(offsets, parent, scale, bits, own[1], 0 if items is None else len(items))
        yield from _walk(kind.field(0).type, items, (*key, "item"), offsets, 1)
    elif kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        bits = 32 if kind in (pa.string(), pa.binary()) else 64
        yield _Buffer(offsets, parent, scale, bits, own[1], own[2].size if own[2] else 0)
        yield _Buffer((*key, "values"), offsets, 1, 8, own[2])
    else:
        yield _Buffer((*key, "values"), parent, scale, kind.bit_width, own[1])  # ValueError unless of fixed width
