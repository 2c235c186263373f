"""Pack a Ray Dataset, with each block written by a task."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa
from ray.data import Dataset
from ray.data.block import Block, BlockAccessor
from ray.data.datasource import Datasink, WriteResult

from preprocessors.ray_data import internals
from preprocessors.ray_data.datasource import own_mode, source_of
from preprocessors.ray_data.lineage import check_none_is_lost, packed_targets
from preprocessors.sources import SourceOptions
from preprocessors.sources.arrow_table import TableSource
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.options import PackOptions
from preprocessors.storage.writing.destination import claim, commit
from preprocessors.storage.writing.writer import ShardWriter, WrittenPart


class _WrittenBlock(NamedTuple):
    part: WrittenPart
    classes: list[str] | None
    read_as: str | None


def pack_dataset(
    dataset: Dataset,
    path: str,
    reading: SourceOptions,
    options: PackOptions,
    overwrite: bool,
    threads: int | None,
    progress: bool,
) -> None:
    """Each task has `threads` CPUs, by default one."""
    if options.targets is None:
        check_none_is_lost(dataset)
        if targets := packed_targets(dataset):
            options = replace(options, targets=targets, exif=True)
    options = replace(options, read_as=own_mode(dataset))
    left_out = ["row_id"] if source_of(internals.unchanged_datasource(dataset)) is not None else []  # It is no data.
    with claim(path, overwrite) as directory:
        sink = PackedDatasink(directory, replace(reading, **options.row_options()), options, threads, left_out)
        blocks = sink.run(dataset, progress)
        modes = {block.read_as for block in blocks}
        if len(modes) > 1 and (options.raw or (options.max_side and "RGBA" in modes)):  # Some are not as RGB would be.
            blocks = replace(sink, reading=replace(sink.reading, mode="RGB")).run(dataset, progress)
        named = [block.classes for block in blocks if block.classes is not None]
        if any(classes != named[0] for classes in named):
            raise ValueError("Parts of the dataset number their classes differently. Pass classes= to renumber them.")
        options = replace(options, read_as=modes.pop() if len(modes) == 1 else None)
        commit(directory, [block.part for block in blocks], options, next(iter(named), None))


@dataclass
class PackedDatasink(Datasink[tuple[int, list[_WrittenBlock]]]):
    """Writes shards, and collects what `commit` needs to make them a dataset."""

    directory: Directory
    reading: SourceOptions
    options: PackOptions
    threads: int | None
    left_out: list[str]

    def run(self, dataset: Dataset, progress: bool) -> list[_WrittenBlock]:
        context, self._written = dataset.context, list[_WrittenBlock]()
        settings = context.execution_options.preserve_order, context.enable_progress_bars, context.checkpoint_config
        try:
            # Otherwise rows would be numbered in the order in which tasks happen to finish.
            context.execution_options.preserve_order = True
            context.enable_progress_bars = progress and context.enable_progress_bars
            # Ray would leave out the rows of a failed run's finished tasks, which no manifest lists. Receipts resume.
            context.checkpoint_config = None
            dataset.write_datasink(self, ray_remote_args={"num_cpus": self.threads} if self.threads else None)
        finally:
            context.execution_options.preserve_order, context.enable_progress_bars, context.checkpoint_config = settings
        return self._written

    def write(self, blocks: Iterable[Block], ctx: Any) -> tuple[int, list[_WrittenBlock]]:
        tables = (BlockAccessor.for_block(block).to_arrow() for block in blocks)
        return ctx.task_idx, [self._write(table, ctx.task_idx, i) for i, table in enumerate(tables) if len(table)]

    def on_write_complete(self, write_result: WriteResult[tuple[int, list[_WrittenBlock]]]) -> None:
        self._written = [block for _, own in sorted(write_result.write_returns, key=lambda r: r[0]) for block in own]

    def _write(self, table: pa.Table, task: int, block: int) -> _WrittenBlock:
        source = TableSource(table.drop_columns([n for n in self.left_out if n in table.column_names]), self.reading)
        source.place = f" of block {task}"
        rows = source.snapshots(source.complete(self.options), peek=len(table))  # The first colour image ends that.
        writer = ShardWriter(self.directory, rows.options, self.threads or 1, source.place, f"{task:06}-{block:04}-")
        return _WrittenBlock(writer.write(rows.starting_at), source.classes, rows.options.read_as)
