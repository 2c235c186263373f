"""Apply a pipeline to the image columns of a batch, in the driver or in a task."""

import functools
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import pyarrow as pa

from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.arguments import name_row
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.results import Result, named_results
from preprocessors.pipeline.rows.generators import held_by, seed_generators
from preprocessors.pipeline.tracking.along import Along
from preprocessors.pipeline.tracking.annotations import Annotations, as_text, notes_of, prefix_of
from preprocessors.ray_data import batches, internals, skips, target_columns
from preprocessors.ray_data.batches import Batch, Cells
from preprocessors.ray_data.executions import Executions
from preprocessors.ray_data.target_columns import PerRow
from preprocessors.targets import Schema

Namer = Callable[[int], str]  # describes a position in a batch, for an error


class Applied(NamedTuple):
    rows: Batch  # those that were kept, with the columns that they came with
    results: dict[str, Any]  # by output column: one tensor, or a list. Images come first, then any targets.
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
    annotations: Annotations = Annotations()  # noqa: RUF009  (immutable)
    known: dict[str, Any] | None = None  # the types of a Dataset's columns, where Ray has them
    executions: Executions | None = None  # in a Dataset's stage
    counts_rows: bool = False  # whether draws go by a row's place in its task, since ids may repeat
    pictures: Collection[str] = ()  # the columns of pictures that were packed as pixels

    def apply(
        self,
        batch: Batch,
        cells: dict[str, Cells] | None = None,
        among_colour: tuple[str, ...] = (),
        run: Callable[..., Result] | None = None,
    ) -> Applied:
        """`cells` are the image columns, where the caller has read them already. `run` replaces `Pipeline.run`."""
        present, plan = batches.column_names(batch), self.pipeline.plan()
        self.check_columns(present, plan)
        cells = cells or {column: batches.cells_of(batch[column]) for column in self.columns}
        id_column = self.id_column or ("row_id" if "row_id" in present else None)
        given = None if id_column is None else batches.values_of(batch[id_column])
        ids = self._count_rows(len(cells[self.columns[0]])) if given is None or self.counts_rows else given
        if plan.shows_source and self.pipeline.callable_layout != "HWC":
            cells = cells | {name: list(map(_as_picture, cells[name])) for name in self.pictures}
        results: dict[str, tuple[Result, Namer]] = {}
        run, labels = run or self.pipeline.run, self.labels_of(batch, plan)
        for column, output, extras in zip(self.columns, self.outputs, self.extras_of(batch), strict=True):
            name = functools.partial(_name, batch, column, given)
            keys = self.pipeline.keys(ids, self._epoch(), column if plan.views else output)
            if self.executions and len(keys):
                self.seed_user_code(int(keys[0]))
            result = run(
                cells[column], keys, name, plan, among_colour=column in among_colour, labels=labels, extras=extras
            )
            results[output] = result, name
        return self.align(batch, results)

    def schema(self, columns: list[str]) -> Schema | None:
        return self.annotations.schema(columns, self.pipeline.plan()) if self.annotations.targets else None

    def extras_of(self, batch: Batch) -> list[Along]:
        """What goes along with each of `outputs`."""
        annotations, schema = self.annotations, self.schema(batches.column_names(batch))
        cells = target_columns.read(batch, schema.columns if schema else (), annotations.targets, self.known or {})
        if annotations.replay_column:
            cells[annotations.replay_column] = batches.objects_of(batch[annotations.replay_column])
        if schema:
            schema.noted = annotations.notes
        several = len(self.outputs) > 1
        undeclared = annotations.undeclared(batches.column_names(batch), schema)
        found = {
            name: batches.first_rasters(batch[name], 2)
            for name in undeclared
            if name not in (*self.columns, *self.image_outputs)
        }
        others = {name: cells for name, cells in found.items() if cells is not None}
        return [
            annotations.extras(schema, cells, self.columns[0], name if several else None, others)
            for name in self.outputs
        ]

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
        if self.pipeline.on_error == "skip" and internals.in_worker():
            causes = (f"{name(row.position)}: {row.cause}" for result, name in results.values() for row in result.bad)
            skips.note(f"{self.token} {self.pipeline.device}", len(kept), next(causes, None))
        each = {output: result for output, (result, _) in results.items()}
        columns = named_results(each, kept, self.label_column) | self._annotated(batch, each, kept)
        return Applied(batches.take(batch, kept) if bad else batch, columns, lambda row: name(int(kept[row])))

    def _annotated(self, batch: Batch, results: dict[str, Result], kept: np.ndarray) -> dict[str, Any]:
        annotations = self.annotations
        columns: dict[str, Any] = {}
        for view in annotations.views(results, kept, self.columns[0]) if annotations.targets else ():
            own = annotations.target_columns(view)
            columns |= target_columns.written(own, view.prefix, batch, annotations.targets, self.known or {})
        if annotations.params_column and (records := annotations.records(results, kept)):
            columns[annotations.params_column] = PerRow(map(as_text, records))
        if not len(kept):
            present = batches.column_names(batch)
            columns |= {name: PerRow([]) for name in self.annotation_outputs(present) if name not in present}
        return columns

    @property
    def image_outputs(self) -> list[str]:
        return list(self.pipeline.plan().views) or self.outputs

    def prefix(self, view: str) -> str:
        """What goes before the names of this view's targets."""
        return prefix_of(view, self.columns[0], len(self.outputs) == 1 and not self.pipeline.plan().views)

    def annotation_outputs(self, present: list[str]) -> list[str]:
        """The columns of targets and parameters that are written, for data with the columns `present`."""
        annotations, schema = self.annotations, self.schema(present)
        names = dict.fromkeys([*schema.columns, *annotations.notes] if schema else ())
        targets = [self.prefix(view) + name for view in self.image_outputs for name in names]
        return targets + ([annotations.params_column] if annotations.params_column else [])

    def labels_of(self, batch: Batch, plan: Plan | None = None) -> Any:
        """None unless the pipeline mixes them."""
        return batches.labels_of(batch[self.label_column]) if (plan or self.pipeline.plan()).mixes else None

    @property
    def inputs(self) -> list[str]:
        """Every column that must be there."""
        return self._inputs(self.pipeline.plan())

    def _inputs(self, plan: Plan) -> list[str]:
        labels = [self.label_column] if plan.mixes else []
        named = [name for name in (self.id_column, self.annotations.replay_column) if name]
        return [*self.columns, *named, *labels, *(() if self.annotations.optional else self.annotations.columns)]

    def check_columns(self, names: list[str], plan: Plan | None = None) -> None:
        batches.require(self._inputs(plan or self.pipeline.plan()), names)
        followed = [name for name in names if notes_of(name)[1] in names]  # by an earlier preprocessor
        if not followed or self.pipeline.targets is not None or set(self.columns).isdisjoint(self.image_outputs):
            return
        if any(node.op.moves for node in self.pipeline.plan().nodes):
            raise ValueError(
                f"The column {followed[0]!r} would no longer fit its image. Declare it in this preprocessor's "
                "targets= too, or pass targets={} if it belongs to another image."
            )

    def seed_user_code(self, key: int) -> None:
        """From a row's key, so that a task draws apart from all others, and the same when it is run again."""
        if code := self.pipeline.user_code(self.pipeline.plan()):
            seed_generators(key, held_by(step for _, step in code))

    def _epoch(self) -> int:
        if self.epoch is not None:
            return self.epoch
        if self.executions:
            return self.executions.number
        return internals.execution_number() if internals.in_worker() else 0

    def _count_rows(self, count: int) -> np.ndarray:
        task = internals.current_task()
        if task is None:
            return self.pipeline.rows.take(count)
        seen = task.notes[self.token] = task.notes.get(self.token, 0) + count
        return (task.number << 33) + np.arange(seen - count, seen)


def _as_picture(cell: np.ndarray) -> PIL.Image.Image:
    return PIL.Image.fromarray(cell[..., 0] if cell.shape[-1] == 1 else cell)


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
