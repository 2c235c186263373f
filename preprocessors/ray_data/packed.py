"""Read and write packed datasets with Ray Data."""

import dataclasses
import functools
import itertools
import json
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import Block, BlockAccessor, BlockMetadata
from ray.data.datasource import Datasink, Datasource, ReadTask, WriteResult

from preprocessors.errors import SKIP_HINT, BadRowError
from preprocessors.files import FileSystem, mount
from preprocessors.ray_data import internals, skips
from preprocessors.ray_data.lineage import PACKED_SCHEMA, TARGETS_KEY, check_none_is_lost, packed_targets
from preprocessors.ray_data.packed_mode import MODE_KEY, packed_mode
from preprocessors.ray_data.resources import in_waves
from preprocessors.storage import PackOptions, describe
from preprocessors.storage.format.cells import array_rows
from preprocessors.storage.format.columns import ARRAY, ENCODED, Column
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.entries import no_entries
from preprocessors.storage.format.layout import Layout
from preprocessors.storage.format.manifest import ShardInfo, open_dataset
from preprocessors.storage.format.shards import Shard, damage
from preprocessors.storage.writing.datasets import Input, with_classes
from preprocessors.storage.writing.destination import claim, commit
from preprocessors.storage.writing.writer import Part, write_part
from tensor_extension import is_ragged_type, is_tensor_type, to_arrow, to_numpy

CLASSES_KEY = b"tvprep.classes"
_BLOCK_BYTES = 64 << 20
_log = logging.getLogger("tvprep")


def read_packed(
    path: str | os.PathLike[str], *, filesystem: FileSystem = None, on_error: str = "raise", **read_options: Any
) -> ray.data.Dataset:
    """A Dataset of the packed columns and "row_id". Images are encoded bytes, or HWC uint8 tensors if packed raw.

    Every row's checksum is verified; `on_error="skip"` logs and drops the rows that fail.
    Other options, such as `override_num_blocks`, go to `ray.data.read_datasource`.
    """
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}.")
    source = PackedDatasource(Directory(path, filesystem), on_error)
    if "parallelism" not in read_options and read_options.get("override_num_blocks") is None:
        # Ray would make 200 of any size, and a shuffle costs the square of their number.
        blocks = in_waves(source.manifest.nbytes / _BLOCK_BYTES)
        read_options["override_num_blocks"] = max(min(blocks, source.manifest.rows), 1)
    dataset = ray.data.read_datasource(source, **read_options)
    dataset.context.set_config(MODE_KEY, source.read_as)
    if on_error == "skip":
        skips.start(dataset)
    dataset.context.set_config(PACKED_SCHEMA, source.reader.schema)
    return dataset


class PackedDatasource(Datasource):
    numbers_rows = True  # Its "row_id" is no data.

    def __init__(self, directory: Directory, on_error: str) -> None:
        super().__init__()
        self.directory, self.manifest, self.on_error = directory, open_dataset(directory), on_error
        self.classes = self.manifest.classes
        self.reader = _Reader(directory, self.manifest.columns, self.classes, on_error)

    @property
    def read_as(self) -> str | None:
        return self.manifest.packing.get("read_as")

    def estimate_inmemory_data_size(self) -> int:
        return self.manifest.nbytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        manifest, tasks = self.manifest, []
        reader = self.reader
        for info, first in zip(manifest.shards, manifest.starts.tolist(), strict=False):
            # Every task would download the whole of a remote shard.
            pieces = 1 if self.directory.remote else min(info.rows, math.ceil(parallelism * info.rows / manifest.rows))
            for start, stop in itertools.pairwise(info.rows * i // pieces for i in range(pieces + 1)):
                count = None if self.on_error == "skip" else stop - start
                metadata = BlockMetadata(count, info.bytes // pieces, None, input_files=None)
                read = functools.partial(reader.read, info, first, start, stop)
                tasks.append(ReadTask(read, metadata, reader.schema, per_task_row_limit))
        return tasks


@dataclasses.dataclass
class _Reader:
    directory: Directory
    columns: Sequence[Column]
    classes: list[str] | None
    on_error: str

    @functools.cached_property
    def schema(self) -> pa.Schema:
        fields = [(column.name, _ray_type(column)) for column in self.columns]
        metadata = {} if self.classes is None else {CLASSES_KEY: json.dumps(self.classes)}
        if targets := {c.name: (c.role, dataclasses.asdict(c.declaration)) for c in self.columns if c.declaration}:
            metadata[TARGETS_KEY] = json.dumps(targets)
        return pa.schema([*fields, ("row_id", pa.int64())], metadata or None)

    def read(self, info: ShardInfo, first: int, start: int, stop: int) -> Iterator[pa.Table]:
        """Rows `start` to `stop` of a shard whose own first row is `first` in the dataset."""
        shard = Shard.open(self.directory, info, Layout(self.columns))
        damaged = shard.damaged(start, stop).tolist()
        messages = [f"Row {first + row} ({self.directory}): {damage(info)}" for row in damaged]
        for message in messages:
            if self.on_error == "raise":
                raise BadRowError(f"{message} {SKIP_HINT}")
            _log.warning("Skipped %s", message)
        if self.on_error == "skip":
            skips.note(str(self.directory), stop - start - len(damaged), next(iter(messages), None))
        for before, end in itertools.pairwise([start - 1, *damaged, stop]):
            if end > before + 1:
                arrays = [_to_ray(column, shard.arrays[column.name][before + 1 : end]) for column in self.columns]
                yield pa.table([*arrays, np.arange(first + before + 1, first + end)], schema=self.schema)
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


def pack_dataset(
    dataset: ray.data.Dataset,
    path: str | os.PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    progress: bool = True,
    filesystem: FileSystem = None,
    **options: Any,
) -> dict[str, Any]:
    """As `storage.pack`, with each block written by a Ray task that has `threads` CPUs, by default one."""
    if options.get("targets") is None:
        check_none_is_lost(dataset)
        if targets := packed_targets(dataset):
            options |= {"targets": targets, "exif": True}
    chosen, context = PackOptions.of(options), dataset.context
    if threads is not None and threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}.")
    if chosen.mode is None and (mode := packed_mode(dataset)) and (mode == "L" or chosen.quality is None):
        chosen = dataclasses.replace(chosen, read_as=mode)
    path, checkpoints = mount(path, filesystem), context.checkpoint_config
    settings = context.execution_options.preserve_order, context.enable_progress_bars
    with claim(path, overwrite) as directory:
        sink = PackedDatasink(directory, chosen, classes, threads or 1)
        if getattr(internals.unchanged_datasource(dataset), "numbers_rows", False):
            sink.left_out = ["row_id"]
        try:
            # Otherwise rows would be numbered in the order in which tasks happen to finish.
            context.execution_options.preserve_order = True
            context.enable_progress_bars = progress and context.enable_progress_bars
            # Ray would leave out the rows of a failed run's finished tasks, which no manifest lists. Receipts resume.
            context.checkpoint_config = None
            dataset.write_datasink(sink, ray_remote_args={"num_cpus": threads} if threads else None)
        finally:
            context.execution_options.preserve_order, context.enable_progress_bars = settings
            context.checkpoint_config = checkpoints
        commit(directory, sink.parts, chosen)
    return describe(path)


class PackedDatasink(Datasink[tuple[int, list[Part]]]):
    """Writes shards, and collects what `commit` needs to make them a dataset."""

    def __init__(self, directory: Directory, options: PackOptions, classes: Sequence[str] | None, threads: int) -> None:
        self._directory, self._options, self._classes, self._threads = directory, options, classes, threads
        self.parts: list[Part] = []
        self.left_out: list[str] = []

    def write(self, blocks: Iterable[Block], ctx: Any) -> tuple[int, list[Part]]:
        tables = (BlockAccessor.for_block(block).to_arrow() for block in blocks)
        return ctx.task_idx, [self._write(table, ctx.task_idx, i) for i, table in enumerate(tables) if len(table)]

    def on_write_complete(self, write_result: WriteResult[tuple[int, list[Part]]]) -> None:
        self.parts = [part for _, parts in sorted(write_result.write_returns, key=lambda r: r[0]) for part in parts]

    def _write(self, table: pa.Table, task: int, block: int) -> Part:
        images = self._options.columns
        cells = {name: _cells(table[name], name in images) for name in table.column_names if name not in self.left_out}
        own_classes = json.loads((table.schema.metadata or {}).get(CLASSES_KEY, "null"))
        rows = Input(len(table), lambda i: {k: cell(i) for k, cell in cells.items()}, own_classes, f" of block {task}")
        # A ragged column stays ragged even if its rows happen to match.
        ragged = {
            f.name: (None,) * f.type.ndim for f in table.schema if is_ragged_type(f.type) and f.name not in images
        }
        options = dataclasses.replace(self._options, shapes={**ragged, **self._options.shapes})
        prefix = f"{task:06}-{block:04}-"
        return write_part(
            with_classes(rows, self._classes), self._directory, options, prefix=prefix, threads=self._threads
        )


def _cells(column: pa.ChunkedArray, is_image: bool) -> Callable[[int], Any]:
    """How to get a row's value. Arrow scalars keep their exact type."""
    if is_tensor_type(column.type):
        arrays = to_numpy(column)
        return arrays.__getitem__ if isinstance(arrays, list) else lambda i: arrays[i, ...]
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    column = column.cast(
        {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(column.type, column.type)
    )
    return (lambda i: column[i].as_py()) if is_image else column.__getitem__
