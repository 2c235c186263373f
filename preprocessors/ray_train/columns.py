"""A worker's batch, which is a dict of tensors and lists as from a Loader, to and from Ray's kinds of batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from ray.data import Preprocessor

from preprocessors.pipeline.rows.collation import Nested, map_tensors
from preprocessors.ray_data import batches
from preprocessors.ray_data.chains import declared_columns, may_use
from preprocessors.ray_data.feeding import Feeder, Transformed
from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor
from preprocessors.ray_data.target_columns import PerRow
from preprocessors.ray_data.tensors import from_arrow

Columns = dict[str, Any]


def results_of(done: Transformed) -> Columns:
    return {name: list(values) if isinstance(values, PerRow) else values for name, values in done.results.items()}


def to_table(columns: Columns) -> pa.Table:
    arrays = {
        name: PerRow(values) if isinstance(values, list) else values
        for name, values in columns.items()
        if _holds_tensors(values)
    }
    table = pa.table({name: pa.nulls(len(values)) if name in arrays else values for name, values in columns.items()})
    return batches.with_results(table, arrays)


def through_members(columns: Columns, members: Sequence[Preprocessor], images: Sequence[str], epoch: int) -> Columns:
    """Apply the other members of a Chain. `images` leave their device only for one that may use them."""
    for member in members:
        if not len(next(iter(columns.values()))):
            break
        if isinstance(member, TorchVisionPreprocessor):
            columns, images = _through_ours(columns, member, epoch), [*images, *member.stages.used_columns]
            continue
        aside = {name: columns[name] for name in images if name in columns and not may_use(member, [name])}
        given = to_table({name: values for name, values in columns.items() if name not in aside})
        table, declared = batches.as_table(member.transform_batch(given)), declared_columns(member)
        kept = {name for name in columns if declared is not None and name not in declared}
        columns = aside | {
            name: columns[name] if name in kept else from_arrow(table[name]) for name in table.column_names
        }
    return columns


def _through_ours(columns: Columns, member: TorchVisionPreprocessor, epoch: int) -> Columns:
    stages, processor = member.stages, member.processor
    on_cpu = {name: map_tensors(columns[name], torch.Tensor.cpu) for name in stages.inputs if name in columns}
    processor = processor if processor.epoch is not None else replace(processor, epoch=epoch)
    done = Feeder(processor, stages.token).transform(columns | on_cpu)
    return {name: done.rows[name] for name in done.rows if name not in processor.columns.inputs} | results_of(done)


def _holds_tensors(values: Any) -> bool:
    return isinstance(values, torch.Tensor | Nested) or any(
        isinstance(value, torch.Tensor | np.ndarray) for value in values
    )
