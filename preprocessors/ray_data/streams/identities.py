"""Know a row again in another run, wherever in the stream it comes.

Tasks that only move paths import this module, which therefore loads no torch: that takes seconds, and half a gigabyte.

A row is known by a "row_id" that one of our readers gave it, and otherwise by a hash of its values. A `map` may give
other values in each run, so before resuming by values the Dataset is run once more, to find the earlier rows.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from preprocessors.loader.streams.seen import with_ids
from tensor_extension import is_tensor_type, to_numpy

IDENTITY = "tvprep.identity"  # a column of them, where a task has worked them out
_ROW_ID = "row_id"
_SAMPLE = 1024  # bytes of a file that has a row id beside it
_ODD = np.uint64(0x9E3779B97F4A7C15)


def identities_of(table: pa.Table, id_column: str | None) -> np.ndarray:
    """int64: the ids, if they can be trusted, or else a hash of all values with any row id. States hold these."""
    if id_column:
        if id_column not in table.column_names:
            raise ValueError(f"There is no column {id_column!r} for id_column. The data has {table.column_names}.")
        return _hashes(table[id_column], None).view(np.int64)
    total, most = np.zeros(len(table), np.uint64), _SAMPLE if _ROW_ID in table.column_names else None
    for name in sorted(table.column_names):
        total = (total ^ _hashes(table[name], most)) * _ODD
        total ^= total >> np.uint64(32)
    has_ids = _ROW_ID in table.column_names and pa.types.is_integer(table[_ROW_ID].type)
    ids = _hashes(table[_ROW_ID], None).view(np.int64) if has_ids else np.full(len(table), -1)
    return with_ids(total.view(np.int64), ids)


def _hashes(column: pa.ChunkedArray, most: int | None) -> np.ndarray:
    kind = column.type
    if pa.types.is_integer(kind):  # Whether a block has a null must not change its other rows.
        return column.fill_null(0).to_numpy().astype(np.uint64)
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        cells: Any = (memoryview(cell.as_buffer()) if cell.is_valid else None for cell in column)
    else:
        cells = to_numpy(column) if is_tensor_type(kind) else column.to_pylist()
    return np.fromiter((_hash(cell, most) for cell in cells), np.uint64, len(column))


def _hash(cell: Any, most: int | None) -> int:
    if isinstance(cell, bytes | memoryview):
        return xxhash.xxh3_64_intdigest(cell[len(cell) // 2 :][:most] if most else cell, len(cell))
    if isinstance(cell, np.ndarray):
        return xxhash.xxh3_64_intdigest(cell.tobytes())
    if isinstance(cell, dict):  # which may hold a file
        cell = [_hash(member, most) for member in cell.values()]
    return xxhash.xxh3_64_intdigest(ascii(cell).encode())
