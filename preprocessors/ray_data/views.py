"""Apply a pipeline to the image columns of a batch, in the driver or in a task."""

import functools
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from preprocessors.ops.dice import digest
from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.arguments import name_row
from preprocessors.pipeline.results import Result, named_results
from preprocessors.pipeline.user_code import seed_generators
from preprocessors.ray_data import batches, internals, skips
from preprocessors.ray_data.batches import Batch, Cells

Namer = Callable[[int], str]  # describes a position in a batch, for an error

_PROCESS_OFFSET = secrets.randbits(62)


class Applied(NamedTuple):
    rows: Batch  # those that were kept, with the columns that they came with
    results: dict[str, Any]  # by output column: one tensor, or a list
    name: Namer

    def merged(self) -> Batch:
        return batches.with_results(self.rows, self.results)


@dataclass
class Views:
    """`outputs[i]` is `pipeline` of `columns[i]`, with its own draw.

    A pipeline with a dict of transforms has one column, and its results go to the columns that the dict names.
    """

    pipeline: Pipeline
    columns: list[str]
    outputs: list[str]
    id_column: str | None
    label_column: str
    epoch: int | None
    token: str  # under which skipped rows are counted

    def apply(
        self,
        batch: Batch,
        cells: dict[str, Cells] | None = None,
        among_colour: tuple[str, ...] = (),
        run: Callable[..., Result] | None = None,
    ) -> Applied:
        """`cells` are the image columns, where the caller has read them already. `run` replaces `Pipeline.run`."""
        present = batches.column_names(batch)
        self.check_columns(present)
        cells = cells or {column: batches.cells_of(batch[column]) for column in self.columns}
        id_column = self.id_column or ("row_id" if "row_id" in present else None)
        given = None if id_column is None else batches.values_of(batch[id_column])
        ids = self._count_rows(len(cells[self.columns[0]])) if given is None else given
        results: dict[str, tuple[Result, Namer]] = {}
        run, labels = run or self.pipeline.run, self.labels_of(batch)
        for column, output in zip(self.columns, self.outputs, strict=True):
            name = functools.partial(_name, batch, column, given)
            keys = self.pipeline.keys(ids, self._epoch(), column if self.pipeline.plan().views else output)
            results[output] = run(cells[column], keys, name, among_colour=column in among_colour, labels=labels), name
        return self.align(batch, results)

    def align(self, batch: Batch, results: dict[str, tuple[Result, Namer]]) -> Applied:
        """Drop, log and count each row that is bad in any view."""
        bad: set[int] = set()
        for result, name in results.values():
            self.pipeline.note_skipped([row for row in result.bad if row.position not in bad], name)
            bad |= {row.position for row in result.bad}
        first, name = results[self.outputs[0]]
        kept = np.setdiff1d(first.kept, list(bad)) if bad else first.kept
        if bad and internals.in_worker():
            skips.add(self.token, len(bad))
        images = named_results({output: result for output, (result, _) in results.items()}, kept, self.label_column)
        return Applied(batches.take(batch, kept) if bad else batch, images, lambda row: name(int(kept[row])))

    def labels_of(self, batch: Batch) -> Any:
        """None unless the pipeline mixes them."""
        return batches.labels_of(batch[self.label_column]) if self.pipeline.plan().mixes else None

    @property
    def inputs(self) -> list[str]:
        """Every column that must be there."""
        labels = [self.label_column] if self.pipeline.plan().mixes else []
        return [*self.columns, *([self.id_column] if self.id_column else []), *labels]

    def check_columns(self, names: list[str]) -> None:
        batches.require(self.inputs, names)

    def seed_user_code(self) -> None:
        """Once in each task, since a worker's generators may be in the same state as another's."""
        task = internals.current_task()
        if self.pipeline.plan().calls and not (task and task.notes.get("seeded")):
            seed = self.pipeline.seed
            seed_generators(
                secrets.randbits(63) if seed is None or not task else digest(seed, self._epoch(), task.number)
            )
            if task:
                task.notes["seeded"] = True

    def _epoch(self) -> int:
        if self.epoch is not None:
            return self.epoch
        return internals.execution_number() if internals.in_worker() else 0

    def _count_rows(self, count: int) -> np.ndarray:
        task = internals.current_task()
        if task is None:  # the actors of a pool must not all count from 0
            return self.pipeline.count_rows(count) + (_PROCESS_OFFSET if internals.in_worker() else 0)
        seen = task.notes[self.token] = task.notes.get(self.token, 0) + count
        return (task.number << 33) + np.arange(seen - count, seen)


def _name(batch: Batch, column: str, ids: Any, row: int) -> str:
    place = f"Row {row} of the batch" if ids is None else f"Row {ids[row]}"
    return name_row(f"{place}, column {column!r}", _file_of(batch, column, row))


def _file_of(batch: Batch, column: str, row: int) -> Any:
    for name in (column, "path"):
        if name in batches.column_names(batch):
            values = batch[name]
            value = values.iloc[row] if hasattr(values, "iloc") else values[row]
            value = value.get("path") if isinstance(value, dict | pa.StructScalar) else value
            value = value.as_py() if isinstance(value, pa.StringScalar) else value
            if isinstance(value, str | os.PathLike):
                return value
    return None
