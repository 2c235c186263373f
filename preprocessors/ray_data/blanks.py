"""Learn the columns and types of results from a blank image, where there are only bad rows to go by."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from preprocessors import codecs
from preprocessors.errors import BadRowError
from preprocessors.pipeline.rows.samples import as_chw
from preprocessors.ray_data import batches
from preprocessors.ray_data.error_column import Causes
from preprocessors.ray_data.feeding import Feeder, Transformed
from preprocessors.targets.specs import LABELS
from tensor_extension import is_ragged_type, is_tensor_type

_SMALL, _LARGE = 256, 2048  # sides; a transform may refuse an image that is smaller than its crop
_log = logging.getLogger("tvprep")
_T = TypeVar("_T")


def on_blank(feeder: Feeder, bad: Transformed, device: torch.device, use: Callable[[Transformed], _T]) -> _T | None:
    """None if the transform or the model refuses one, which must not fail the job for the bad rows' sake."""
    processor = feeder.processor.with_options(device=device, on_error="raise")
    processor = replace(processor, annotations=replace(processor.annotations, replay_column=None), epoch=0)
    feeder = replace(feeder, processor=processor, token="blank")  # so that the stage's own rows keep their numbers
    first = batches.take(bad.rows, np.zeros(1, np.int64))
    row = batches.with_results(first, {str(feeder.error_column): Causes([None])})
    try:
        with contextlib.suppress(BadRowError):
            return use(_transformed(feeder, row, _SMALL))
        return use(_transformed(feeder, row, _LARGE))
    except Exception as error:
        _log.warning("The null results of some bad rows have no type, since a blank image failed too: %r", error)
        return None


def source_types(feeder: Feeder, rows: batches.RayBatch) -> dict[str, Any]:
    """Of the image columns. On a GPU actor the rows no longer show them."""
    inputs = feeder.processor.columns.inputs
    return {name: feeder.known.get(name) or getattr(rows[name], "type", None) for name in inputs}


def _transformed(feeder: Feeder, row: batches.RayBatch, side: int) -> Transformed:
    """`row`, with blank images and without instances."""
    processor, options = feeder.processor, feeder.processor.pipeline.options
    images = {name: [_image(kind, side, options.layout)] for name, kind in source_types(feeder, row).items()}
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
