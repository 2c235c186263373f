"""A packed dataset as a Ray Dataset."""

import functools
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata
from ray.data.datasource import ReadTask

from preprocessors.files import FileSystem, mount
from preprocessors.ray_data.datasource import SourceDatasource, metadata_of, ranges, report_bad_rows
from preprocessors.ray_data.resources import in_waves
from preprocessors.sources import SourceOptions
from preprocessors.sources.packed import PackedSource
from preprocessors.storage.format.cells import array_rows, no_entries
from preprocessors.storage.format.columns import ARRAY, ENCODED, Column
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import BufferLayout
from preprocessors.storage.format.manifest import Manifest, ShardInfo
from preprocessors.storage.format.shards import ShardReader, damage
from tensor_extension import to_arrow

_BLOCK_BYTES = 64 << 20


def read_packed(
    path: str | os.PathLike[str], *, filesystem: FileSystem = None, on_error: str = "raise", **read_options: Any
) -> ray.data.Dataset:
    """A Dataset of the packed columns and "row_id". Images are encoded bytes, or HWC uint8 tensors if packed raw.

    Every row's checksum is verified; `on_error="skip"` logs and drops the rows that fail.
    Other options, such as `override_num_blocks`, go to `ray.data.read_datasource`.
    """
    source = PackedSource(mount(path, filesystem), SourceOptions(columns=(), on_error=on_error))
    return PackedDatasource(source).to_dataset(**read_options)


class PackedDatasource(SourceDatasource):
    """Its blocks are views of the shards, and a task needs only one shard's part of the manifest."""

    source: PackedSource

    @property
    def manifest(self) -> Manifest:
        return self.source.manifest

    @functools.cached_property
    def schema(self) -> pa.Schema:
        fields = [(column.name, _ray_type(column)) for column in self.manifest.columns]
        return pa.schema([*fields, ("row_id", pa.int64())], metadata_of(self.source))

    def default_blocks(self) -> int:
        return max(min(in_waves(self.manifest.nbytes / _BLOCK_BYTES), self.manifest.rows), 1)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        manifest, directory, on_error, tasks = self.manifest, self.source.directory, self.source.options.on_error, []
        read = functools.partial(_read, directory, manifest.columns, self.schema, on_error)
        for info, first in zip(manifest.shards, manifest.starts.tolist(), strict=False):
            # Every task would download the whole of a remote shard.
            pieces = 1 if directory.remote else min(info.rows, math.ceil(parallelism * info.rows / len(self.source)))
            for rows in ranges(info.rows, pieces):
                count = None if on_error == "skip" else len(rows)
                metadata = BlockMetadata(count, info.bytes // pieces, None, input_files=None)
                task = functools.partial(read, info, first, rows)
                tasks.append(ReadTask(task, metadata, self.schema, per_task_row_limit))
        return tasks


def _read(
    directory: Directory,
    columns: Sequence[Column],
    schema: pa.Schema,
    on_error: str,
    info: ShardInfo,
    first: int,
    rows: range,
) -> Iterator[pa.Table]:
    """These rows of a shard whose own first row is `first` in the dataset."""
    shard = ShardReader.open(directory, info, BufferLayout(columns))
    damaged = shard.damaged(rows.start, rows.stop).tolist()
    messages = [f"Row {first + row} ({directory}): {damage(info)}" for row in damaged]
    report_bad_rows(messages, len(rows) - len(damaged), on_error, str(directory))
    for before, end in itertools.pairwise([rows.start - 1, *damaged, rows.stop]):
        if end > before + 1:
            arrays = [_to_ray(column, shard.arrays[column.name][before + 1 : end]) for column in columns]
            yield pa.table([*arrays, np.arange(first + before + 1, first + end)], schema=schema)
    shard.check_unchanged()  # The blocks are views of it.


def _ray_type(column: Column) -> pa.DataType:
    kind = column.kind
    if kind.encoding == ARRAY:
        return to_arrow(np.zeros((0, *(n or 0 for n in kind.shape)), kind.dtype), ragged=kind.is_ragged).type
    return pa.large_binary() if kind.encoding == ENCODED else kind.type


def _to_ray(column: Column, stored: pa.Array) -> pa.Array:
    if column.has_entries and stored.null_count:
        if column.kind.encoding != ARRAY:
            return stored.cast(column.kind.type).fill_null([])
        return to_arrow([no_entries(column) if row is None else row for row in array_rows(stored)], ragged=True)
    if stored.null_count == len(stored):
        return pa.nulls(len(stored), _ray_type(column))
    if column.kind.encoding == ARRAY:
        return to_arrow(array_rows(stored), ragged=column.kind.is_ragged)
    return stored.flatten()[0] if column.kind.encoding == ENCODED else stored.cast(column.kind.type)
