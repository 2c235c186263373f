"""Take columns of predictions back to the coordinates of their sources."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.tracking import records
from preprocessors.pipeline.tracking.annotations import conform_empty, notes_of
from preprocessors.ray_data import batches, target_columns
from preprocessors.ray_data.batches import RayBatch
from preprocessors.ray_data.target_columns import Targets
from preprocessors.targets import Boxes, ExtraImage, KeyPoints, Mask

_ROWS = 16  # at a time, since masks grow to the size of their sources


@dataclass(frozen=True)
class InversePlan:
    """From one result of a preprocessor to its source."""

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
            params = [dict(records.loaded(record) or {}).get(self.view) for record in params]
        return self.pipeline.inverse(predictions, params, targets=targets, fill=fill, name=name)


@dataclass(frozen=True)
class Restorer:
    way: InversePlan
    targets: Targets
    fill: float | None
    known: Mapping[str, Any]  # the types of the Dataset's columns

    def check(self, present: list[str]) -> None:
        assert self.way.params_column is not None
        batches.require([self.way.params_column, *self.targets], present)

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for start in range(0, len(block), _ROWS):
            yield self.apply(block.slice(start, _ROWS))

    def apply(self, batch: RayBatch) -> RayBatch:
        present = batches.column_names(batch)
        self.check(present)
        flags = [each.visibility for each in self.targets.values() if isinstance(each, KeyPoints)]
        beside = [*flags, *(note for name in self.targets for note in notes_of(name))]
        names = [*self.targets, *(name for name in beside if name and name in present)]
        cells = target_columns.read(batch, names, self.targets, self.known)
        rows = [
            {name: _channels_first(cell, self.targets.get(name)) for name, cell in zip(names, row, strict=True)}
            for row in zip(*cells.values(), strict=True)
        ]
        ids = batches.values_of(batch["row_id"]) if "row_id" in present else None
        restored = self.way.restore(
            rows,
            batch[self.way.params_column or ""],
            _in_stated_formats(self.targets, rows),
            self.fill,
            lambda row: f"Row {row} of the batch" if ids is None else f"Row {ids[row]}",
        )
        columns = {name: [row[name] for row in restored] for name in names}
        for own in columns.values():
            conform_empty(own)
        return batches.with_results(batch, target_columns.written(columns, "", batch, self.targets, self.known))


def own_targets(targets: Targets, prefix: str) -> Targets:
    """A preprocessor's declarations, for the columns that one of its views has made of them."""
    return {
        prefix + name: replace(each, visibility=prefix + each.visibility)
        if isinstance(each, KeyPoints) and each.visibility
        else each
        for name, each in targets.items()
    }


def _channels_first(cell: Any, declared: Any) -> Any:
    """A tensor's layout is not guessed from its size, which for a prediction may be any."""
    is_raster = isinstance(declared, Mask | ExtraImage) and isinstance(cell, np.ndarray) and cell.dtype.kind in "biuf"
    return torch.from_dlpack(np.ascontiguousarray(cell)) if is_raster else cell


def _in_stated_formats(targets: Targets, rows: Sequence[Mapping[str, Any]]) -> Targets:
    """The transform may have converted the boxes since they were declared."""
    stated = {name: rows[0].get(notes_of(name)[0]) for name in targets} if rows else {}
    return {
        name: replace(each, format=str(stated[name])) if isinstance(each, Boxes) and stated.get(name) else each
        for name, each in targets.items()
    }
