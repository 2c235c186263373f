"""Take columns of predictions back to the coordinates of their sources."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.tracking import records
from preprocessors.ray_data import batches, target_columns
from preprocessors.ray_data.batches import RayBatch
from preprocessors.ray_data.error_column import Causes, with_nulls
from preprocessors.targets import Targets, specs_of
from preprocessors.targets.batches import conform_empty
from preprocessors.targets.specs import LABELS, TargetSpec, notes_of

_ROWS = 16  # at a time, since masks grow to the size of their sources


@dataclass(frozen=True)
class InversePlan:
    """Takes predictions on one result of a preprocessor back to its source."""

    pipeline: Pipeline  # with only that view's transform
    params_column: str | None
    view: str | None  # its key in each row's parameters, where there are several

    def restore(
        self,
        predictions: Any,
        params: Any,
        targets: Targets | None,
        fill: float | None,
        name: Callable[[int], str] = "Sample {}".format,
    ) -> list[Any]:
        if isinstance(params, pa.Array | pa.ChunkedArray) or hasattr(params, "iloc"):
            params = batches.objects_of(params)
        if self.view is not None and not isinstance(params, Mapping | str):
            params = records.in_view(params, self.view)
        return self.pipeline.inverse(predictions, params, targets=targets, fill=fill, name=name)


@dataclass(frozen=True)
class Restorer:
    """The stage that does so for columns."""

    plan: InversePlan
    targets: Targets
    fill: float | None
    known: Mapping[str, Any]  # the types of the Dataset's columns
    error_column: str | None

    def check(self, present: list[str]) -> None:
        assert self.plan.params_column is not None
        batches.require([self.plan.params_column, *self.targets], present)

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for start in range(0, len(block), _ROWS):
            yield self.apply(block.slice(start, _ROWS))

    def apply(self, batch: RayBatch) -> RayBatch:
        """Rows that `error_column` marks have no parameters, and get nulls."""
        self.check(batches.column_names(batch))
        good = Causes.of(batch, self.error_column).good if self.error_column else None
        if isinstance(batch, pa.Table) and good is not None and not len(good):
            names = self._columns(batch.column_names)
            return batches.with_columns(batch, target_columns.nulls(batch, names, self.targets, self.known))
        columns = self._restored(batch if good is None else batches.take(batch, good))
        return batches.with_results(batch, with_nulls(columns, good, batches.count(batch)))

    def _columns(self, present: list[str]) -> list[str]:
        beside = [own for name, spec in specs_of(self.targets).items() for own in (spec.visibility, *notes_of(name))]
        return [*self.targets, *(name for name in beside if name in present)]

    def _restored(self, batch: RayBatch) -> dict[str, Any]:
        present = batches.column_names(batch)
        specs, names = specs_of(self.targets), self._columns(present)
        cells = target_columns.read(batch, names, self.targets, self.known)
        rows = [
            {name: _channels_first(cell, specs.get(name, LABELS)) for name, cell in zip(names, row, strict=True)}
            for row in zip(*cells.values(), strict=True)
        ]
        ids = batches.values_of(batch["row_id"]) if "row_id" in present else None
        restored = self.plan.restore(
            rows,
            batch[self.plan.params_column or ""],
            specs,
            self.fill,
            lambda row: f"Row {row} of the batch" if ids is None else f"Row {ids[row]}",
        )
        columns = {name: [row[name] for row in restored] for name in names}
        for own in columns.values():
            conform_empty(own)
        return target_columns.written(columns, "", batch, self.targets, self.known)


def own_targets(targets: Targets, prefix: str) -> Targets:
    """A preprocessor's declarations, for the columns that one of its views has made of them."""
    return {prefix + name: spec.renamed(lambda column: prefix + column) for name, spec in specs_of(targets).items()}


def _channels_first(cell: Any, spec: TargetSpec) -> Any:
    """As a tensor, a raster is CHW. An array's layout would be read from its size, and a prediction has any."""
    is_array = spec.is_raster and isinstance(cell, np.ndarray) and cell.dtype.kind in "biuf"
    return torch.from_dlpack(np.ascontiguousarray(cell)) if is_array else cell
