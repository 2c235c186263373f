"""Make one batch: read its rows and run the pipeline."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from preprocessors import timing
from preprocessors.errors import BadRow, BadRowError
from preprocessors.images import Encoded
from preprocessors.loader.naming import Naming
from preprocessors.loader.padding import SIZE, Padding
from preprocessors.loader.stored_targets import cells_of, left_out
from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.backends.buffers import BufferPool
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.results import Result, named_results
from preprocessors.pipeline.rows.collation import map_tensors, take
from preprocessors.pipeline.tracking.annotations import Annotations, as_text, rewrapped
from preprocessors.storage import Rows, Source
from preprocessors.storage.reading.source import Bundles
from preprocessors.targets.undeclared import RASTERS

ROW_ID = "row_id"
_TINY_BYTES = 1 << 13
_STAND_INS = 16  # rows to try for the shapes of an empty batch


class Request(NamedTuple):
    rows: np.ndarray
    repeats: np.ndarray | None
    epoch: int
    key: int  # seeds what user code draws from
    bundles: Bundles | None = None


class Batch(NamedTuple):
    columns: dict[str, Any]
    skipped: list[BadRow]  # with row ids as positions
    seconds: Mapping[str, float] = {}  # that each stage of making it took
    tiny_files: bool = False  # whether decoding its files was mostly Python


@dataclass(frozen=True)
class BatchMaker:
    source: Source
    pipe: Pipeline
    options: dict[str, Any]  # those that `pipe` was made with
    image_columns: int
    label_column: str
    annotations: Annotations
    padding: Padding | None
    naming: Naming

    def begin(self, request: Request, plan: Plan) -> Callable[[], Batch]:
        """Read the rows and run the steps on single ones. The result does the rest."""
        with timing.timed() as watch:
            rest = self._begin(request, plan)

        def finish() -> Batch:
            with timing.timed(watch):
                batch = rest()
                columns = batch.columns if len(batch.columns[ROW_ID]) else self._empty(request, plan) or batch.columns
            return batch._replace(columns=columns, seconds=watch.seconds)

        return finish

    def _begin(self, request: Request, plan: Plan) -> Callable[[], Batch]:
        pipe, source = self.pipe, self.source
        with timing.stage(timing.READ):
            read = source.read_bundled(request.rows, request.bundles) if request.bundles else source.read(request.rows)
        pipe.check(read.bad, lambda position: source.name(request.rows[position]))

        ids, repeats = request.rows[read.kept], None if request.repeats is None else request.repeats[read.kept]
        labels, rests = self._labels(read.columns, plan), {}
        schema = self.annotations.schema(read.columns, plan)
        cells = cells_of(source, schema, read.columns)
        stale = left_out(schema, source.targets, read.columns)
        undeclared = [name for name in self.annotations.undeclared(read.columns, schema) if name not in stale]
        others = {name: read.columns[name] for name in undeclared if _may_hold_rasters(read.columns[name])}
        for column, output in self.naming.pairs or zip(read.images, read.images, strict=True):
            keys = pipe.keys(self.naming.ids(ids, read.columns), self.naming.epoch_or(request.epoch), output, repeats)
            images, extras = read.images[column], self.annotations.extras(schema, cells, column, None, others)
            rests[output] = pipe.begin(images, keys, lambda i: source.name(ids[i]), plan, labels=labels, extras=extras)
        return lambda: self._finish(request, plan, read, schema, {output: rest() for output, rest in rests.items()})

    def _finish(self, request: Request, plan: Plan, read: Rows, schema: Any, results: dict[str, Result]) -> Batch:
        source, ids, skipped = self.source, request.rows[read.kept], {row.position: row.cause for row in read.bad}
        kept = None
        if bad := [row for result in results.values() for row in result.bad]:
            skipped |= {int(read.kept[row.position]): row.cause for row in bad}
            kept = functools.reduce(np.intersect1d, [result.kept for result in results.values()])

        stale = left_out(schema, source.targets, read.columns).union(schema.columns if schema else ())
        others = {column: values for column, values in read.columns.items() if column not in stale}
        others[ROW_ID] = torch.from_numpy(ids)
        columns = named_results(results, kept, self.label_column)
        if schema or self.padding or self.annotations.params_column:
            kept_ids = _only(ids, kept)
            columns |= self._annotated(
                results, kept, next(iter(read.images), ""), others, lambda i: source.name(kept_ids[i])
            )
        if clash := sorted(others.keys() & plan.views):
            raise ValueError(f"The view {clash[0]!r} has the name of a column of the dataset. Give it another.")
        columns |= {column: _only(values, kept) for column, values in others.items() if column not in columns}
        left_out_rows = [BadRow(int(request.rows[i]), cause) for i, cause in sorted(skipped.items())]
        return Batch(columns, left_out_rows, tiny_files=any(map(_are_tiny_files, read.images.values())))

    def _annotated(
        self,
        results: dict[str, Result],
        kept: np.ndarray | None,
        source: str,
        others: Mapping[str, Any],
        name: Callable[[int], str],
    ) -> dict[str, Any]:
        """The columns of targets and parameters, and of images that are padded."""
        annotations, records = self.annotations, self.annotations.records(results, kept)
        columns: dict[str, Any] = {}
        for view in annotations.views(results, kept, source):
            if self.padding and len(view.images):
                view, sizes = self.padding.apply(view, annotations, name, self.pipe.channels_last)
                columns |= {view.name: view.images, SIZE.format(view.name): sizes}
                for record in records:
                    (record if view.is_alone else record[view.name])["padded"] = list(view.images.shape[-2:])
            columns |= annotations.target_columns(view)
        if annotations.params_column:
            columns[annotations.params_column] = list(map(as_text, records))
        if clash := sorted(others.keys() & columns.keys() - {annotations.params_column}):
            raise ValueError(f"The dataset's column {clash[0]!r} has the name of one that the Loader makes. Rename it.")
        return columns

    def _labels(self, columns: dict[str, Any], plan: Plan) -> Any:
        """None unless the plan mixes them."""
        if (plan.mixes or plan.views) and self.image_columns > 1:
            raise ValueError("MixUp, CutMix and a dict of transforms take one image column. Name one in columns=.")
        if plan.mixes and self.label_column not in columns:
            raise ValueError(
                f"There is no column {self.label_column!r} to mix. Set label_column= to one of {[*columns]}."
            )
        return columns[self.label_column] if plan.mixes else None

    def _empty(self, request: Request, plan: Plan) -> dict[str, Any] | None:
        """Columns without rows that have the shapes and types of any other batch, so that a model can take them."""
        for row in np.linspace(0, len(self.source) - 1, _STAND_INS).astype(np.int64)[:, None]:
            try:
                columns = self._begin(request._replace(rows=row, repeats=None, bundles=None), plan)().columns
            except BadRowError:
                continue
            if len(columns[ROW_ID]):
                return {column: rewrapped(take(values, []), values) for column, values in columns.items()}
        return None

    def with_options(self, pool: BufferPool, **changes: Any) -> "BatchMaker":
        """One with a pipeline of its own, for the same transform and seed."""
        old, options = self.pipe, self.options | changes
        pipe = Pipeline(old.transform, batch_transform=old.batch_transform, seed=old.seed, **options)
        pipe.use_pool(pool)
        return replace(self, pipe=pipe, options=options)

    def on_device(self, batch: Batch) -> Batch:
        device = self.pipe.result_device
        if device.type == "cpu":
            return batch
        return batch._replace(columns=map_tensors(batch.columns, lambda tensor: tensor.to(device, non_blocking=True)))


def _may_hold_rasters(values: Any) -> bool:
    if isinstance(values, torch.Tensor):
        return values.ndim > 2
    return any(isinstance(value, RASTERS) for value in values[:2])


def _are_tiny_files(images: Any) -> bool:
    """JPEGs are decoded many to a compiled call, and other files one by one. The first stands for all."""
    if not isinstance(images, Encoded) or not len(images):
        return False
    return len(images.files[0]) < _TINY_BYTES and bytes(images.files[0][:2]) != b"\xff\xd8"


def _only(values: Any, kept: np.ndarray | None) -> Any:
    return values if kept is None else take(values, kept)
