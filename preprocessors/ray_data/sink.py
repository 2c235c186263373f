"""Pack a Ray Dataset, with each block written by a task."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from ray.data import Dataset
from ray.data.block import Block, BlockAccessor
from ray.data.datasource import Datasink, WriteResult

from preprocessors.ray_data import internals
from preprocessors.ray_data.datasource import own_mode, source_of
from preprocessors.ray_data.lineage import check_none_is_lost, packed_targets
from preprocessors.sources.arrow_table import TableSource
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.options import PackOptions
from preprocessors.storage.writing.destination import claim, commit
from preprocessors.storage.writing.writer import WrittenPart


def pack_dataset(
    dataset: Dataset, path: str, options: PackOptions, overwrite: bool, threads: int | None, progress: bool
) -> None:
    """Each task has `threads` CPUs, by default one."""
    if options.targets is None:
        check_none_is_lost(dataset)
        if targets := packed_targets(dataset):
            options = replace(options, targets=targets, exif=True)
    options = replace(options, read_as=own_mode(dataset))
    left_out = ["row_id"] if source_of(internals.unchanged_datasource(dataset)) is not None else []  # It is no data.
    with claim(path, overwrite) as directory:
        sink = PackedDatasink(directory, options, threads, left_out)
        parts = sink.run(dataset, progress)
        modes = {part.options.read_as for part in parts}
        if len(modes) > 1 and (options.raw or (options.max_side and "RGBA" in modes)):  # Some are not as RGB would be.
            parts = replace(sink, options=replace(options, mode="RGB")).run(dataset, progress)
        commit(directory, parts, replace(options, read_as=modes.pop() if len(modes) == 1 else None))


@dataclass
class PackedDatasink(Datasink[tuple[int, list[WrittenPart]]]):
    """Writes shards, and collects what `commit` needs to make them a dataset."""

    directory: Directory
    options: PackOptions
    threads: int | None
    left_out: list[str]

    def run(self, dataset: Dataset, progress: bool) -> list[WrittenPart]:
        context, self._written = dataset.context, list[WrittenPart]()
        checkpoints = getattr(context, "checkpoint_config", None)  # since Ray 2.54
        settings = context.execution_options.preserve_order, context.enable_progress_bars, checkpoints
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

    def write(self, blocks: Iterable[Block], ctx: Any) -> tuple[int, list[WrittenPart]]:
        tables = (BlockAccessor.for_block(block).to_arrow() for block in blocks)
        return ctx.task_idx, [self._write(table, ctx.task_idx, i) for i, table in enumerate(tables) if len(table)]

    def on_write_complete(self, write_result: WriteResult[tuple[int, list[WrittenPart]]]) -> None:
        self._written = [block for _, own in sorted(write_result.write_returns, key=lambda r: r[0]) for block in own]

    def _write(self, table: pa.Table, task: int, block: int) -> WrittenPart:
        table = table.drop_columns([name for name in self.left_out if name in table.column_names])
        source = TableSource(table, self.options, is_block=True)
        source.place = f" of block {task}"
        # It looks at every row for the mode. The first colour image ends that.
        return source.write(self.directory, peek=len(table), threads=self.threads or 1, prefix=f"{task:06}-{block:04}-")
