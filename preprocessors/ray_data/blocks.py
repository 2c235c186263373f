"""Gather a task's chunks into whole blocks. Ray would leave them in pieces, for the reader to join by copying."""

import itertools
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from preprocessors.pipeline.backends.buffers import BufferPool
from preprocessors.ray_data.batches import is_fixed_shape
from preprocessors.ray_data.datasource import ROUND_ROWS
from tensor_extension import to_arrow, to_numpy

_SLICED_AT = 1.5  # times the target size. Ray cuts up a block of that size, and adds to one below the target.
_ALIGNMENT = 64
_BLOCKS = BufferPool(keep=2)  # Ray holds each block until it has the next.


class BlockWriter(BufferPool):
    """Gives each dense column of `outputs` one array for a block, of just over `size` bytes, or else of all `rows`.

    It is also a pool for the pipeline, so that kernels write into the block. It does that only with `in_place`, which
    says that a chunk has one result, and that no user code may keep it.
    """

    def __init__(self, pool: BufferPool, outputs: Collection[str], rows: int, size: int | None, in_place: bool) -> None:
        super().__init__(0, pool.limit)
        self._pool, self._outputs, self._rows, self._size, self._in_place = pool, outputs, rows, size, in_place
        self._schema = pa.schema([])
        self._forms: dict[str, tuple[tuple[int, ...], np.dtype]] = {}  # of a row of each dense column
        self._capacity, self._filled, self._is_lent = rows, 0, False
        self._arrays: dict[str, np.ndarray] = {}
        self._others: list[pa.Table] = []

    @property
    def room(self) -> int:
        """The most rows that the next chunk should have."""
        return self._capacity - self._filled if self._in_place else self._rows

    def take(self, size: int) -> np.ndarray:
        if self._in_place and len(self._forms) == 1 and not self._is_lent:
            (free,) = (array[self._filled :] for array in self._open().values())
            if 0 < size <= free.nbytes and size % free[0].nbytes == 0:
                self._is_lent = True
                return free.reshape(-1).view(np.uint8)[:size]
        return self._pool.take(size)

    def add(self, chunk: pa.Table) -> Iterator[pa.Table]:
        """The blocks that this chunk completes."""
        self._is_lent = False
        if chunk.schema != self._schema or any(chunk[name].null_count for name in self._forms):
            yield from self.flush()
            self._lay_out(chunk)
        if not self._forms or (not self._filled and len(chunk) >= self._capacity):
            self._arrays = {}  # The chunk may lie there.
            yield chunk
            return
        while len(chunk):
            part, chunk = chunk[: self._capacity - self._filled], chunk[self._capacity - self._filled :]
            for name, array in self._open().items():
                # numpy copies nothing where they are the same memory.
                array[self._filled : self._filled + len(part)] = to_numpy(part[name])
            self._others.append(part.drop_columns(list(self._forms)))
            self._filled += len(part)
            if self._filled == self._capacity:
                yield from self.flush()

    def flush(self) -> Iterator[pa.Table]:
        """The rows that are left."""
        arrays, others, filled = self._arrays, self._others, self._filled
        self._arrays, self._others, self._filled = {}, [], 0
        if filled:
            rest = pa.concat_tables(others).combine_chunks()
            columns = [to_arrow(arrays[name][:filled]) if name in arrays else rest[name] for name in self._schema.names]
            yield pa.table(columns, schema=self._schema)

    def _lay_out(self, chunk: pa.Table) -> None:
        dense = [name for name in self._outputs if name in chunk.column_names and _is_dense(chunk[name])]
        rows = {name: np.asarray(to_numpy(chunk[name][:1])[0]) for name in dense}
        self._schema, self._forms = chunk.schema, {name: (row.shape, row.dtype) for name, row in rows.items()}
        fitting = _round_count(self._size * len(chunk) / chunk.nbytes) if self._size and dense else self._rows
        self._capacity = min(fitting, self._rows)

    def _open(self) -> dict[str, np.ndarray]:
        if not self._arrays:
            sizes = [self._capacity * int(np.prod(shape)) * dtype.itemsize for shape, dtype in self._forms.values()]
            starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
            memory = _BLOCKS.take(starts[-1])
            for (name, (shape, dtype)), start in zip(self._forms.items(), starts, strict=False):
                self._arrays[name] = np.ndarray((self._capacity, *shape), dtype, memory, start)
        return self._arrays


def _is_dense(column: pa.ChunkedArray) -> bool:
    return is_fixed_shape(column.type) and not column.null_count


def _round_count(fitting: float) -> int:
    """The roundest number of rows that Ray leaves as one block, so that few batches span two."""
    unit = ROUND_ROWS
    while (count := (int(fitting) // unit + 1) * unit) >= _SLICED_AT * fitting and unit > 1:
        unit //= 2
    return count
