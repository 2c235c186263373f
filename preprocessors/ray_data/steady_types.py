"""With `error_column`, give every block the same columns and types, whichever of its rows are bad."""

from dataclasses import dataclass

import pyarrow as pa
import torch

from preprocessors.ray_data import batches
from preprocessors.ray_data.batches import RayBatch
from preprocessors.ray_data.blanks import on_blank, source_types
from preprocessors.ray_data.feeding import Emit, Feeder, Transformed
from tensor_extension import to_arrow, to_numpy


@dataclass
class SteadyTypes:
    """Around the function that makes a stage's tables."""

    feeder: Feeder
    emit: Emit
    schema: pa.Schema | None = None

    def __call__(self, done: Transformed, device: torch.device) -> pa.Table:
        table = self._table(done, device)
        if not done.all_are_bad:
            self.schema = table.schema
            return table
        self.schema = self.schema or on_blank(self.feeder, done, device, lambda made: self._table(made, device).schema)
        if self.schema is None:
            return table
        nulls = {field.name: pa.nulls(len(table), field.type) for field in self.schema}
        values = {name: table[name] for name in table.column_names if table[name].null_count < len(table)}
        return pa.table(nulls | values, metadata=table.schema.metadata)

    def _table(self, done: Transformed, device: torch.device) -> pa.Table:
        table = self.emit(done, device)
        names = [name for name in self._sized_by_source(done) if name in table.column_names]
        ragged = {
            name: to_arrow(to_numpy(table[name]), ragged=True)
            for name in names
            if batches.is_fixed_shape(table[name].type)
        }
        return batches.with_columns(table, ragged) if ragged else table

    def _sized_by_source(self, done: Transformed) -> list[str]:
        """The images and rasters whose sizes would match in some blocks, by chance. User code may set any size."""
        processor, plan = self.feeder.processor, self.feeder.processor.pipeline.plan()
        if plan.calls or any(map(batches.is_fixed_shape, source_types(self.feeder, done.rows).values())):
            return []
        rasters = [name for name, spec in processor.annotations.specs.items() if spec.is_raster]
        names = []
        for view in processor.image_outputs:
            if not plan.views.get(view, plan).sets_size:
                names += [view, *(processor.prefix(view) + raster for raster in rasters)]
        return names


def merged(feeder: Feeder, done: Transformed) -> RayBatch:
    """For a batch that is in hand. Only a table has types, but any kind needs the usual columns."""
    cpu = torch.device("cpu")
    if feeder.error_column and isinstance(done.rows, pa.Table):
        return SteadyTypes(feeder, lambda made, _: made.merged())(done, cpu)
    if done.all_are_bad:
        done = done._replace(results=on_blank(feeder, done, cpu, lambda made: made.results) or done.results)
    return done.merged()
