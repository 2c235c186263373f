"""Make one batch: read its rows and run the pipeline."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from preprocessors.errors import BadRow, BadRowError
from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.buffers import BufferPool
from preprocessors.pipeline.plan import Plan
from preprocessors.storage import Source

ROW_ID = "row_id"
_STAND_INS = 16  # rows to try for the shapes of an empty batch


class Request(NamedTuple):
    rows: np.ndarray
    repeats: np.ndarray | None
    epoch: int
    key: int  # seeds what user code draws from


class Batch(NamedTuple):
    columns: dict[str, Any]
    skipped: list[BadRow]  # with row ids as positions


@dataclass(frozen=True)
class BatchMaker:
    source: Source
    pipe: Pipeline
    options: dict[str, Any]  # those that `pipe` was made with
    image_columns: int

    def make(self, request: Request, plan: Plan) -> Batch:
        batch = self._make(request, plan)
        if not len(batch.columns[ROW_ID]):
            return Batch(self._empty(request, plan) or batch.columns, batch.skipped)
        return batch

    def _make(self, request: Request, plan: Plan) -> Batch:
        pipe, source = self.pipe, self.source
        read = source.read(request.rows)
        pipe.check(read.bad, lambda position: source.name(request.rows[position]))
        skipped = {row.position: row.cause for row in read.bad}

        ids, repeats = request.rows[read.kept], None if request.repeats is None else request.repeats[read.kept]
        results = {
            column: pipe.run(
                images, pipe.keys(ids, request.epoch, column, repeats), lambda i: source.name(ids[i]), plan
            )
            for column, images in read.images.items()
        }
        kept = None
        if bad := [row for result in results.values() for row in result.bad]:
            skipped |= {int(read.kept[row.position]): row.cause for row in bad}
            kept = functools.reduce(np.intersect1d, [result.kept for result in results.values()])

        others = read.columns | {ROW_ID: torch.from_numpy(ids)}
        columns = {column: result.only(kept) for column, result in results.items()}
        columns |= {column: _only(values, kept) for column, values in others.items()}
        return Batch(columns, [BadRow(int(request.rows[i]), cause) for i, cause in sorted(skipped.items())])

    def _empty(self, request: Request, plan: Plan) -> dict[str, Any] | None:
        """Columns without rows that have the shapes and types of any other batch, so that a model can take them."""
        for row in np.linspace(0, len(self.source) - 1, _STAND_INS).astype(np.int64)[:, None]:
            try:
                columns = self._make(request._replace(rows=row, repeats=None), plan).columns
            except BadRowError:
                continue
            if len(columns[ROW_ID]):
                return {column: values[:0] for column, values in columns.items()}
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
        return batch._replace(columns={column: _moved(values, device) for column, values in batch.columns.items()})


def size_of(value: Any) -> int:
    """The bytes of the tensors in a batch."""
    if isinstance(value, dict | list | tuple):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def _only(values: Any, kept: np.ndarray | None) -> Any:
    if kept is None:
        return values
    return [values[i] for i in kept] if isinstance(values, list) else values[kept]


def _moved(value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_moved(member, device) for member in value)
    return value.to(device, non_blocking=True) if isinstance(value, torch.Tensor) else value
