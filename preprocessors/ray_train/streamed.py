"""The Ray Data route: tasks decode and crop, uint8 travels, and the worker finishes each batch on its device."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import torch
from ray.data import DataIterator, Dataset

from preprocessors.loader.ranks import default_threads
from preprocessors.pipeline.backends.buffers import BufferPool
from preprocessors.pipeline.streams import ahead_of_the_loop
from preprocessors.ray_data import batches, internals, wire_format
from preprocessors.ray_data.feeding import Feeder, Transformed
from preprocessors.ray_data.stages import Stages
from preprocessors.ray_train.columns import Columns, from_arrow, results_of, through_members
from preprocessors.ray_train.recipe import Recipe
from preprocessors.ray_train.shard import Batching, Shard

_HELD = 3  # batches besides those prefetched: one in the making, the caller's, and the one before it


@dataclass(frozen=True)
class StreamedFeed:
    """What the driver sends to the workers."""

    recipe: Recipe
    classes: list[str] | None
    epoch_key: str  # under which the workers tell the tasks the epoch, since nothing else gets past a split

    @property
    def stages(self) -> Stages:
        """As from a Loader, tv_tensors carry their format and canvas, so no column is added for those."""
        assert self.recipe.images is not None
        return replace(self.recipe.images, processor=replace(self.recipe.images.processor, adds_notes=False))

    def first_half(self, dataset: Dataset) -> Dataset:
        stages, key = self.stages, self.epoch_key
        feeder, keeps_files = stages.start(dataset), stages.resources.decoder == "gpu"
        processor = feeder.processor
        unused = [] if self.recipe.readers_of_sources() else self.recipe.sources

        def prepare_images(block: pa.Table) -> Iterator[pa.Table]:
            epoch = _epoch_of_this_execution(key) if processor.epoch is None else processor.epoch
            now = replace(feeder, processor=replace(processor, epoch=epoch))
            for chunk in wire_format.send(now, block, None, keeps_files):
                yield chunk.drop_columns([name for name in unused if name not in processor.columns.outputs])

        return dataset.map_batches(prepare_images, batch_size=None, batch_format="pyarrow", zero_copy_batch=True)


def _epoch_of_this_execution(key: str) -> int:
    """As its first task found it, since a rank that leaves a pass early posts the next epoch while the others go on."""
    posted, task = internals.posted_number(key), internals.current_task()
    return int(internals.agree(f"{key}/{task.execution}", str(posted))) if task and task.execution else posted


class StreamedShard(Shard):
    def __init__(self, feed: StreamedFeed, rows: DataIterator, position: Mapping[str, Any]) -> None:
        super().__init__(feed.classes, position)
        self._feed, self._rows = feed, rows

    def stats(self) -> str:
        return self._rows.stats()

    def one_pass(self, batching: Batching) -> Generator[Columns, None, None]:
        ahead = max(batching.prefetch_batches, 0)
        feeder = self._feeder_on(batching.device, ahead)
        pipeline = feeder.processor.pipeline
        tables: Any = self._rows.iter_batches(
            prefetch_batches=batching.prefetch_batches,
            batch_size=batching.rows,
            batch_format="pyarrow",
            drop_last=batching.drop_last,
            local_shuffle_buffer_size=batching.local_shuffle_buffer_size,
            local_shuffle_seed=batching.local_shuffle_seed,
        )
        pending: deque[Future[Callable[[], Columns]]] = deque()
        with self._next_epoch() as epoch:
            internals.post_number(self._feed.epoch_key, epoch)
            with ThreadPoolExecutor(1, "tvprep-finish") as thread, contextlib.closing(iter(tables)) as tables:
                for table in tables:
                    begin = partial(self._begin, feeder, table, epoch)
                    pending.append(thread.submit(ahead_of_the_loop, pipeline.result_device, begin, pipeline.plan()))
                    if len(pending) > ahead:
                        yield pending.popleft().result()()
                while pending:
                    yield pending.popleft().result()()

    def _feeder_on(self, device: torch.device, ahead: int) -> Feeder:
        stages = self._feed.stages
        processor = stages.processor_on(device, threads=default_threads())
        processor.pipeline.use_pool(BufferPool(keep=(ahead + _HELD) * len(processor.columns.outputs)))
        return Feeder(processor, stages.token)

    def _begin(self, feeder: Feeder, table: pa.Table, epoch: int) -> Callable[[], Columns]:
        rest = wire_format.receive(feeder, table)
        return lambda: self._columns(rest(), epoch)

    def _columns(self, done: Transformed, epoch: int) -> Columns:
        rows, results = batches.as_table(done.rows), results_of(done)
        others = {name: from_arrow(rows[name]) for name in rows.column_names if name not in results}
        return through_members(results | others, self._feed.recipe.after, list(results), epoch)
