"""Give rows that are all bad the columns and types of any others, so that all blocks of a Dataset agree.

Those depend on the transform, and on the model. Where no good row has shown them yet, a blank image does.
"""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import torch

from preprocessors import codecs
from preprocessors.errors import BadRowError
from preprocessors.pipeline.rows.samples import as_chw
from preprocessors.ray_data import batches
from preprocessors.ray_data.error_column import Causes
from preprocessors.ray_data.feeding import Emit, Feeder, Transformed
from preprocessors.targets.specs import LABELS
from tensor_extension import is_ragged_type, is_tensor_type

_SMALL, _LARGE = 256, 2048  # sides; a transform may refuse an image that is smaller than its crop
_log = logging.getLogger("tvprep")
_T = TypeVar("_T")


@dataclass
class SteadyTypes:
    """Around the function that makes a stage's tables."""

    feeder: Feeder
    emit: Emit
    schema: pa.Schema | None = None

    def __call__(self, done: Transformed, device: torch.device) -> pa.Table:
        table = self.emit(done, device)
        if not done.all_are_bad:
            self.schema = table.schema
            return table
        self.schema = self.schema or _on_blank(self.feeder, done, device, lambda made: self.emit(made, device).schema)
        if self.schema is None:
            return table
        nulls = {field.name: pa.nulls(len(table), field.type) for field in self.schema}
        values = {name: table[name] for name in table.column_names if table[name].null_count < len(table)}
        return pa.table(nulls | values, metadata=table.schema.metadata)


def with_usual_results(feeder: Feeder, done: Transformed) -> Transformed:
    """For a batch that is in hand."""
    if not done.all_are_bad:
        return done
    usual = _on_blank(feeder, done, torch.device("cpu"), lambda made: made.results)
    return done._replace(results=usual or done.results)


def _on_blank(feeder: Feeder, bad: Transformed, device: torch.device, use: Callable[[Transformed], _T]) -> _T | None:
    """None if the transform or the model refuses one, which must not fail the job for the bad rows' sake."""
    processor = feeder.processor.with_options(device=device, on_error="raise")
    processor = replace(processor, annotations=replace(processor.annotations, replay_column=None), epoch=0)
    feeder = replace(feeder, processor=processor, token="blank")  # so that the stage's own rows keep their numbers
    row = batches.with_results(
        batches.take(bad.rows, np.zeros(1, np.int64)), {str(feeder.error_column): Causes([None])}
    )
    try:
        with contextlib.suppress(BadRowError):
            return use(_transformed(feeder, row, _SMALL))
        return use(_transformed(feeder, row, _LARGE))
    except Exception as error:
        _log.warning("The null results of some bad rows have no type, since a blank image failed too: %r", error)
        return None


def _transformed(feeder: Feeder, row: batches.RayBatch, side: int) -> Transformed:
    """`row`, with blank images and without instances."""
    processor, options = feeder.processor, feeder.processor.pipeline.options
    kinds = {name: feeder.known.get(name) or getattr(row[name], "type", None) for name in processor.columns.inputs}
    images = {name: [_image(kind, side, options.layout)] for name, kind in kinds.items()}
    (first,) = images[processor.columns.inputs[0]]
    height, width = (side, side) if isinstance(first, bytes) else as_chw(first, options.layout, True).shape[-2:]
    batch, specs, notes = feeder.read(row, images), processor.annotations.specs, processor.annotations.notes
    cells = dict(batch.cells)
    for name in batch.roles.schema.columns if batch.roles.schema else ():
        spec = specs.get(name, LABELS)
        cells[name] = [None if name in notes else spec.blank(cells[name][0], (height, width), options.decoding)]
    return feeder.written(row, processor.begin(batch._replace(cells=cells, rasters={}))())


def _image(kind: Any, side: int, layout: str | None) -> bytes | np.ndarray:
    """A black one, as a column of this type would hold it."""
    if is_ragged_type(kind):
        shape = (1,) * kind.ndim + ((3, side, side) if layout == "CHW" or kind.ndim == 2 else (side, side, 3))
        return np.zeros(shape[-kind.ndim :], kind.storage_type["data"].type.value_type.to_pandas_dtype())
    if is_tensor_type(kind):
        return np.zeros(kind.shape, kind.storage_type.value_type.to_pandas_dtype())
    return codecs.encode_jpeg(np.zeros((side, side, 3), np.uint8), quality=50)
