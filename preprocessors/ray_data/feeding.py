"""Feed Ray's batches to a `BatchProcessor`, in the driver, a task, an actor or a training worker."""

import functools
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import pyarrow as pa
import torch

from preprocessors.pipeline.arguments import name_row
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.processing import ROW_ID, Batch, BatchProcessor, Results
from preprocessors.processing.processor import Namer
from preprocessors.ray_data import batches, internals, skips, target_columns
from preprocessors.ray_data.batches import RayBatch
from preprocessors.ray_data.error_column import Causes, with_nulls
from preprocessors.ray_data.executions import Executions
from preprocessors.ray_data.target_columns import PerRow
from preprocessors.sources.shared.pack_lookup import Packs
from preprocessors.targets.specs import notes_of

KEPT_PATHS = "tvprep.paths."  # goes before the name of a column of paths that a result has replaced


class Transformed(NamedTuple):
    rows: RayBatch  # those that were kept, with the columns that they came with
    results: dict[str, Any]  # by output column: one tensor, or a list. Images come first, then any targets.
    name: Namer
    good: np.ndarray | None = None  # where bad rows are kept too: the positions of the others, which have results

    @property
    def all_are_bad(self) -> bool:
        return self.good is not None and not len(self.good)

    def merged(self) -> RayBatch:
        return batches.with_results(self.rows, with_nulls(self.results, self.good, batches.count(self.rows)))


Emit = Callable[[Transformed, torch.device], pa.Table]  # makes a stage's rows, of results on that device


@dataclass(frozen=True)
class Feeder:
    processor: BatchProcessor
    token: str  # under which skipped rows are counted
    known: Mapping[str, Any] = field(default_factory=dict)  # the types of a Dataset's columns, where Ray has them
    executions: Executions | None = None  # in a Dataset's stage
    counts_rows: bool = False  # whether draws go by a row's place in its task, since ids may repeat
    pictures: Collection[str] = ()  # the columns of pictures that were packed as pixels
    packs: Packs = field(default_factory=Packs)  # which may have the seek indexes of the files
    error_column: str | None = None
    keeps_paths: bool = False  # for rows that would otherwise have nothing to be told apart by

    def transform(self, rows: RayBatch, plan: Plan | None = None) -> Transformed:
        return self.written(rows, self.processor.begin(self.read(rows, plan=plan))())

    def read(
        self,
        rows: RayBatch,
        images: dict[str, Any] | None = None,
        among_colour: Collection[str] = (),
        plan: Plan | None = None,
    ) -> Batch:
        """`images` are the image columns, where the caller has read them already. `plan` saves making it again."""
        processor, present = self.processor, batches.column_names(rows)
        annotations, inputs, plan = processor.annotations, processor.columns.inputs, plan or processor.pipeline.plan()
        self.check_columns(present, plan)
        roles = processor.roles(present, plan)
        images = images or {column: batches.cells_of(rows[column]) for column in inputs}
        if plan.shows_source and processor.pipeline.options.callable_layout != "HWC":
            images = images | {name: list(map(_as_picture, images[name])) for name in self.pictures}
        if self.error_column and any(causes := Causes.of(rows, self.error_column)):
            images = {name: causes.only_good(own) for name, own in images.items()}
        if self.packs.known and ROW_ID in present:
            numbers, decoding = batches.values_of(rows[ROW_ID]), processor.pipeline.decoding
            images = {name: self.packs.encoded(own, numbers, decoding) or own for name, own in images.items()}
        cells = target_columns.read(rows, roles.schema.columns if roles.schema else (), annotations.targets, self.known)
        if annotations.replay_column:
            cells[annotations.replay_column] = batches.objects_of(rows[annotations.replay_column])
        if roles.labels:
            cells[roles.labels] = batches.labels_of(rows[roles.labels])
        first = {name: batches.first_rasters(rows[name], 2) for name in roles.undeclared}
        rasters = {name: own for name, own in first.items() if own is not None}
        given = None if roles.ids is None else batches.values_of(rows[roles.ids])
        ids = self._count_rows(len(images[inputs[0]])) if given is None or self.counts_rows else given
        name = functools.partial(_name, rows, given)
        return Batch(roles, images, cells, rasters, ids, name, self._epoch(), among_colour=among_colour)

    def written(self, rows: RayBatch, results: Results, among: np.ndarray | None = None) -> Transformed:
        """`results` as columns. Bad rows are marked in `error_column`, or else dropped, logged and counted.

        `among` has the positions of the rows that were run, if the others were marked before.
        """
        processor, columns = self.processor, self._columns(rows, results)
        if self.keeps_paths and "path" not in batches.column_names(rows):
            replaced = [name for name in processor.columns.inputs if name in columns]
            paths = {KEPT_PATHS + name: batches.paths_in(self._typed(rows, name)) for name in replaced}
            rows = batches.with_columns(rows, {name: own for name, own in paths.items() if own is not None})
        if self.error_column:
            causes = Causes.of(rows, self.error_column)
            causes.add(results, among)
            return Transformed(
                batches.with_results(rows, {self.error_column: causes}), columns, results.name, causes.good
            )
        if results.kept is not None:
            rows = batches.take(rows, results.kept)
        processor.pipeline.note_skipped(results.skipped)
        if processor.pipeline.options.skips and internals.in_worker():
            if results.skipped:
                skips.add(self.token, len(results.skipped))
            stage = f"{self.token} {processor.pipeline.options.device}"
            skips.note(stage, batches.count(rows), next(iter(results.skipped), None))
        return Transformed(rows, columns, results.name)

    def inputs(self, plan: Plan) -> list[str]:
        """Every column that must be there."""
        columns, annotations = self.processor.columns, self.processor.annotations
        named = [columns.id_column, annotations.replay_column, plan.mixes and columns.label_column]
        targets = () if annotations.optional else annotations.columns
        return [*columns.inputs, *(name for name in named if isinstance(name, str)), *targets]

    def check_columns(self, names: list[str], plan: Plan) -> None:
        batches.require(self.inputs(plan), names)
        processor = self.processor
        followed = [name for name in names if notes_of(name)[1] in names]  # by an earlier preprocessor
        if not followed or processor.pipeline.targets is not None or not any(node.op.moves for node in plan.nodes):
            return
        if not set(processor.columns.inputs).isdisjoint(processor.image_outputs):
            raise ValueError(
                f"The column {followed[0]!r} would no longer fit its image. Declare it in this preprocessor's "
                "targets= too, or pass targets={} if it belongs to another image."
            )

    def _columns(self, rows: RayBatch, results: Results) -> dict[str, Any]:
        processor, columns, present = self.processor, dict(results.images), batches.column_names(rows)
        for prefix, targets in results.targets.items():
            columns |= target_columns.written(targets, prefix, rows, processor.annotations.targets, self.known)
        if results.params and processor.annotations.params_column:
            columns[processor.annotations.params_column] = PerRow(results.params)
        if not len(next(iter(results.images.values()))):
            replaced = processor.annotation_outputs(present)
            replaced += [processor.columns.label_column] if processor.pipeline.plan().mixes else []
            columns |= {name: PerRow([]) for name in replaced if self.error_column or name not in present}
        return columns

    def _typed(self, rows: pa.Table, name: str) -> pa.ChunkedArray:
        """A block whose paths are all missing may have no type for them."""
        is_untyped = pa.types.is_null(rows[name].type) and isinstance(self.known.get(name), pa.DataType)
        return rows[name].cast(self.known[name]) if is_untyped else rows[name]

    def _epoch(self) -> int:
        if self.processor.epoch is not None:
            return self.processor.epoch
        if self.executions:
            return self.executions.number
        return internals.execution_number() if internals.in_worker() else 0

    def _count_rows(self, count: int) -> np.ndarray:
        task = internals.current_task()
        if task is None:
            return self.processor.pipeline.count_rows(count)
        seen = task.notes[self.token] = task.notes.get(self.token, 0) + count
        return (task.number << 33) + np.arange(seen - count, seen)


def _as_picture(cell: np.ndarray | None) -> PIL.Image.Image | None:
    return None if cell is None else PIL.Image.fromarray(cell[..., 0] if cell.shape[-1] == 1 else cell)


def _name(rows: RayBatch, ids: Any, column: str, row: int) -> str:
    place = f"Row {row} of the batch" if ids is None else f"Row {ids[row]}"
    return name_row(f"{place}, column {column!r}", _file_of(rows, column, row))


def _file_of(rows: RayBatch, column: str, row: int) -> Any:
    for name in (column, "path"):
        if name in batches.column_names(rows):
            values = rows[name]
            value = values.iloc[row] if hasattr(values, "iloc") else values[row]
            value = value.get("path") if isinstance(value, dict | pa.StructScalar) else value
            value = value.as_py() if isinstance(value, pa.StringScalar) else value
            if isinstance(value, str | os.PathLike):
                return value
    return None
