"""Apply a pipeline to the image columns of a batch, in the driver or in a task."""

import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from preprocessors.errors import BadImage
from preprocessors.files import read_file
from preprocessors.ops.dice import digest
from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.buffers import BufferPool
from preprocessors.pipeline.pipeline import name_row
from preprocessors.pipeline.user_code import seed_generators
from preprocessors.ray_data import batches, internals, skips
from preprocessors.ray_data.batches import Batch, Cells
from tensor_extension import is_ragged_type

_PIECE_BYTES = 16 << 20  # of output at a time; Ray gathers pieces into blocks
_FILE_BYTES = 4 << 20  # of files at a time, since they can decode to far more than the rows before did
_FIRST_ROWS, _MOST_ROWS = 4, 2048
_POOL = BufferPool(keep=10)  # a block of pieces, kept from task to task: fresh pages cost a sixth of the time
_PROCESS_OFFSET = secrets.randbits(62)


@dataclass
class Views:
    """`outputs[i]` is `pipeline` of `columns[i]`, with its own draw."""

    pipeline: Pipeline
    columns: list[str]
    outputs: list[str]
    id_column: str | None
    epoch: int | None
    token: str  # under which skipped rows are counted

    def check_columns(self, names: list[str]) -> None:
        for name in [*self.columns, self.id_column]:
            if name is not None and name not in names:
                raise MissingColumn(f"There is no column {name!r}. The data has {names}: pass one of those.")

    def apply(self, batch: Batch, cells: dict[str, Cells] | None = None, among_colour: tuple[str, ...] = ()) -> Batch:
        """`cells` are the image columns, where the caller has read them already."""
        names = batches.column_names(batch)
        self.check_columns(names)
        cells = cells or {name: batches.cells_of(batch[name]) for name in self.columns}
        count = len(cells[self.columns[0]])
        id_column = self.id_column or ("row_id" if "row_id" in names else None)
        ids = self._count_rows(count) if id_column is None else batches.values_of(batch[id_column])
        results, bad = {}, set()
        for column, output in zip(self.columns, self.outputs, strict=True):

            def name(row: int, column: str = column) -> str:
                place = f"Row {row} of the batch" if id_column is None else f"Row {ids[row]}"
                return name_row(f"{place}, column {column!r}", self._file_of(batch, column, row))

            keys = self.pipeline.keys(ids, self._epoch(), output)
            result = self.pipeline.run(cells[column], keys, name, among_colour=column in among_colour)
            self.pipeline.note_skipped([row for row in result.bad if row.position not in bad], name)
            bad |= {row.position for row in result.bad}
            results[output] = result
        kept = np.delete(np.arange(count), list(bad)) if bad else None
        return batches.with_results(batch, kept, {output: result.only(kept) for output, result in results.items()})

    def apply_in_pieces(self, block: pa.Table, batch_size: int | None) -> Iterator[pa.Table]:
        """A block of short paths can become gigabytes of floats, so it is never held whole."""
        self.check_columns(block.column_names)
        self._seed_user_code()
        self.pipeline.use_pool(_POOL)
        among_colour = tuple(name for name in self.columns if _has_colour_rows(block[name]))
        start, rows, skipped = 0, batch_size or _FIRST_ROWS, self.pipeline.skipped
        while start < len(block):
            cells = _read(block.slice(start, rows), self.columns, exactly=batch_size is not None)
            count = len(cells[self.columns[0]])
            piece: Any = self.apply(block.slice(start, count), cells, among_colour)
            start += count
            if len(piece):
                size = max(sum(piece[name].nbytes for name in self.outputs), 1)
                rows = batch_size or min(max(_PIECE_BYTES * len(piece) // size, 1), _MOST_ROWS)
                yield piece
            del piece, cells
        if self.pipeline.skipped > skipped:
            skips.add(self.token, self.pipeline.skipped - skipped)

    def _epoch(self) -> int:
        if self.epoch is not None:
            return self.epoch
        return internals.execution_number() if internals.in_worker() else 0

    def _count_rows(self, count: int) -> np.ndarray:
        task = internals.current_task()
        if task is None:  # the actors of a pool must not all count from 0
            return self.pipeline.count_rows(count) + (_PROCESS_OFFSET if internals.in_worker() else 0)
        seen = task.notes[self.token] = task.notes.get(self.token, 0) + count
        return (task.index << 33) + np.arange(seen - count, seen)

    def _seed_user_code(self) -> None:
        task = internals.current_task()
        if self.pipeline.plan().calls and not (task and task.notes.get("seeded")):
            seed = self.pipeline.seed
            seed_generators(
                secrets.randbits(63) if seed is None or not task else digest(seed, self._epoch(), task.index)
            )
            if task:
                task.notes["seeded"] = True

    def _file_of(self, batch: Batch, column: str, row: int) -> Any:
        for name in (column, "path"):
            if name in batches.column_names(batch):
                values = batch[name]
                value = values.iloc[row] if hasattr(values, "iloc") else values[row]
                value = value.as_py() if isinstance(value, pa.Scalar) else value
                value = value.get("path") if isinstance(value, dict) else value
                if isinstance(value, str | os.PathLike):
                    return value
        return None


class MissingColumn(KeyError, ValueError):
    """A KeyError, as from Ray's class, that prints as a sentence."""

    def __str__(self) -> str:
        return str(self.args[0])


def _has_colour_rows(column: pa.ChunkedArray) -> bool:
    rows = batches.cells_of(column) if is_ragged_type(column.type) else []
    return any(row is not None and row.ndim == 3 and min(row.shape[0], row.shape[2]) in (3, 4) for row in rows)


def _read(rows: pa.Table, columns: list[str], exactly: bool) -> dict[str, Cells]:
    """The cells of the first rows, with each path replaced by its file, once for all views of it."""
    cells = {name: batches.cells_of(rows[name]) for name in dict.fromkeys(columns)}
    lists = [column for column in cells.values() if isinstance(column, list)]
    size = 0
    for row in range(len(rows) if lists else 0):
        for column in lists:
            if isinstance(column[row], str):
                try:
                    column[row] = read_file(column[row])
                except BadImage:  # the pipeline meets it again, and names the row
                    continue
            cell = column[row]
            size += (
                cell.nbytes // 4
                if isinstance(cell, np.ndarray)
                else len(cell)
                if isinstance(cell, bytes | memoryview)
                else 0
            )
        if size >= _FILE_BYTES and not exactly:
            return {name: column[: row + 1] for name, column in cells.items()}
    return cells
