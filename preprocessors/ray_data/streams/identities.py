"""Know a row again in another run, wherever in the stream it comes."""

from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from preprocessors.loader.streams.seen import with_ids
from preprocessors.processing import ROW_ID
from preprocessors.ray_data import batches
from tensor_extension import is_tensor_type

IDENTITY = "tvprep.identity"  # a column of them, where a task has worked them out
_SAMPLE = 1024  # bytes of a file that has a row id beside it
_ODD = np.uint64(0x9E3779B97F4A7C15)


def identities_of(table: pa.Table, id_column: str | None) -> np.ndarray:
    """int64: the ids, if they can be trusted, or else a hash of all values with any row id. States hold these."""
    if id_column:
        batches.require([id_column], table.column_names)
        return _hashes(table[id_column], None).view(np.int64)
    total, most = np.zeros(len(table), np.uint64), _SAMPLE if ROW_ID in table.column_names else None
    for name in sorted(table.column_names):
        total = (total ^ _hashes(table[name], most)) * _ODD
        total ^= total >> np.uint64(32)
    has_ids = ROW_ID in table.column_names and pa.types.is_integer(table[ROW_ID].type)
    ids = _hashes(table[ROW_ID], None).view(np.int64) if has_ids else np.full(len(table), -1)
    return with_ids(total.view(np.int64), ids)


def _hashes(column: pa.ChunkedArray, most: int | None) -> np.ndarray:
    kind = column.type
    if pa.types.is_integer(kind):  # Whether a block has a null must not change its other rows.
        return column.fill_null(0).to_numpy().astype(np.uint64)
    is_plain = is_tensor_type(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    cells = batches.cells_of(column) if is_plain else column.to_pylist()
    return np.fromiter((_hash(cell, most) for cell in cells), np.uint64, len(column))


def _hash(cell: Any, most: int | None) -> int:
    if isinstance(cell, bytes | memoryview):
        return xxhash.xxh3_64_intdigest(cell[len(cell) // 2 :][:most] if most else cell, len(cell))
    if isinstance(cell, np.ndarray):
        return xxhash.xxh3_64_intdigest(cell.tobytes())
    if isinstance(cell, dict):  # which may hold a file
        cell = [_hash(member, most) for member in cell.values()]
    return xxhash.xxh3_64_intdigest(ascii(cell).encode())
