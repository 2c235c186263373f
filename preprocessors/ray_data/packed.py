"""A packed dataset as a Ray Dataset."""

import bisect
import functools
import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata
from ray.data.datasource import ReadTask

from preprocessors.files import FileSystem, mount
from preprocessors.ray_data import internals
from preprocessors.ray_data.datasource import SourceDatasource, metadata_of, ranges, read_task, report_bad_rows
from preprocessors.ray_data.resources import in_waves
from preprocessors.ray_data.streams.order import current_pass
from preprocessors.ray_data.streams.scattered import read_in_place_of
from preprocessors.sources import SourceOptions
from preprocessors.sources.packed import PackedSource
from preprocessors.sources.shared.pack_lookup import Packs, open_shard
from preprocessors.storage.format.cells import array_rows, no_entries
from preprocessors.storage.format.columns import ARRAY, ENCODED, Column
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import BufferLayout
from preprocessors.storage.format.manifest import Manifest, ShardInfo
from preprocessors.storage.format.shards import damage
from tensor_extension import to_arrow

_BLOCK_BYTES = 112 << 20  # A core idles between tasks, so they are as long as one of Ray's blocks allows.
_HELD_SHARDS = 2
_PACK_KEY = "tvprep.pack"  # in the context, which a materialised Dataset and an iterator keep


def read_packed(
    path: str | os.PathLike[str], *, filesystem: FileSystem = None, on_error: str = "raise", **read_options: Any
) -> ray.data.Dataset:
    """A Dataset of the columns of the pack at `path`, and "row_id".

    Args:
        filesystem, on_error: As for `Pipeline`.
        read_options: For `ray.data.read_datasource`.

    Notes:
        Images are encoded bytes, or HWC uint8 tensors if packed raw. Every row's checksum is verified. Later stages use
        the pack's seek indexes, also after a filter, a map or a shuffle, on nodes that can see the pack.
    """
    source = PackedSource(mount(path, filesystem), SourceOptions(columns=(), on_error=on_error))
    return PackedDatasource(source).to_dataset(**read_options)


def packs_of(rows: ray.data.Dataset | ray.data.DataIterator) -> Packs:
    """Those that its files may have come from. A union has only its first member's context."""
    if isinstance(rows, ray.data.DataIterator):
        return Packs(tuple(filter(None, [rows.get_context().get_config(_PACK_KEY)])))
    read = [each.identity for each in internals.datasources(rows) if isinstance(each, PackedDatasource)]
    return Packs(tuple(dict.fromkeys(filter(None, [rows.context.get_config(_PACK_KEY), *read]))))


class PackedDatasource(SourceDatasource):
    """Its blocks are views of the shards, and a task needs only one shard's part of the manifest."""

    source: PackedSource

    @property
    def manifest(self) -> Manifest:
        return self.source.manifest

    @property
    def identity(self) -> tuple[str, str]:
        return self.source.directory.path, self.manifest.fingerprint

    def to_dataset(self, **read_options: Any) -> ray.data.Dataset:
        dataset = super().to_dataset(**read_options)
        dataset.context.set_config(_PACK_KEY, self.identity)
        return dataset

    @functools.cached_property
    def schema(self) -> pa.Schema:
        fields = [(column.name, _ray_type(column)) for column in self.manifest.columns]
        return pa.schema([*fields, ("row_id", pa.int64())], metadata_of(self.source))

    def default_blocks(self) -> int:
        if self.source.remote:  # Ray fuses a read with the next stage only if it has as many tasks as were asked for.
            return max(len(self.manifest.shards), 1)
        return max(min(in_waves(self.manifest.nbytes / _BLOCK_BYTES), self.manifest.rows), 1)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        starts = self.manifest.starts.tolist()
        if self.source.remote:  # Every task would download the whole of a shard.
            runs = [range(starts[some.start], starts[some.stop]) for some in ranges(len(starts) - 1, parallelism, 1)]
        else:
            runs = ranges(len(self.source), parallelism)
        source, tasks = self.source, list[ReadTask]()
        shared = ray.put(
            _Reader(source.directory, source.fingerprint, self.manifest.columns, self.schema, source.options.on_error)
        )
        for run in runs:
            parts = list(_by_shard(run, starts, self.manifest.shards))
            count = None if source.options.on_error == "skip" else len(run)
            size = sum(part.info.bytes * len(part.rows) // part.info.rows for part in parts)
            metadata = BlockMetadata(count, size, None, input_files=None)
            # With its class names, a schema can take megabytes.
            tasks.append(
                read_task(_read, (shared, parts), metadata, None if tasks else self.schema, per_task_row_limit)
            )
        return tasks


class _Part(NamedTuple):
    info: ShardInfo
    first: int  # the shard's first row in the dataset
    rows: range  # within the shard


class _Reader(NamedTuple):
    directory: Directory
    fingerprint: str
    columns: Sequence[Column]
    schema: pa.Schema
    on_error: str


def _by_shard(run: range, starts: list[int], shards: Sequence[ShardInfo]) -> Iterator[_Part]:
    for number in range(bisect.bisect_right(starts, run.start) - 1, bisect.bisect_left(starts, run.stop)):
        first, info = starts[number], shards[number]
        if rows := range(max(run.start - first, 0), min(run.stop - first, info.rows)):
            yield _Part(info, first, rows)


def _read(shared: ray.ObjectRef, parts: list[_Part]) -> Iterator[pa.Table]:
    directory, _, columns, schema, on_error = reader = ray.get(shared)
    if current_pass().order is not None:
        yield from _read_shuffled(reader, np.concatenate([np.array(part.rows) + part.first for part in parts]))
        return
    layout, task = BufferLayout(columns), internals.current_task()
    # A stage that is fused with this one looks for the seek indexes up to a block later.
    held = (task.notes if task else {}).setdefault(_PACK_KEY, deque[Any](maxlen=_HELD_SHARDS))
    for info, first, rows in parts:
        held.append(shard := open_shard(directory, info, layout))
        damaged = shard.damaged(rows.start, rows.stop).tolist()
        messages = [f"Row {first + row} ({directory}): {damage(info)}" for row in damaged]
        report_bad_rows(messages, len(rows) - len(damaged), on_error, str(directory))
        for before, end in itertools.pairwise([rows.start - 1, *damaged, rows.stop]):
            if end > before + 1:
                arrays = [_to_ray(column, shard.arrays[column.name][before + 1 : end]) for column in columns]
                yield pa.table([*arrays, np.arange(first + before + 1, first + end)], schema=schema)
        shard.check_unchanged()  # The blocks are views of it.


def _read_shuffled(reader: _Reader, in_order: np.ndarray) -> Iterator[pa.Table]:
    for some in read_in_place_of(in_order, reader.directory, reader.fingerprint):
        report_bad_rows(some.damaged, len(some.rows), reader.on_error, str(reader.directory))
        if len(some.rows):
            arrays = [_to_ray(column, some.columns[column.name]) for column in reader.columns]
            yield pa.table([*arrays, some.rows], schema=reader.schema)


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
