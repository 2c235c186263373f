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
from preprocessors.pipeline.streams import on_side_stream
from preprocessors.ray_data import internals, parcels
from preprocessors.ray_data.stages import Stages
from preprocessors.ray_data.views import Views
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
        assert self.recipe.images is not None
        return self.recipe.images.stages

    def first_half(self, dataset: Dataset) -> Dataset:
        stages, key = self.stages, self.epoch_key
        views, decoder = stages.start(dataset), stages.resources.decoder
        unused = [] if self.recipe.readers_of_sources() else self.recipe.sources

        def prepare_images(block: pa.Table) -> Iterator[pa.Table]:
            now = views if views.epoch is not None else replace(views, epoch=internals.posted_number(key))
            for piece in parcels.send(now, block, None, decoder):
                yield piece.drop_columns([name for name in unused if name not in views.outputs])

        return dataset.map_batches(prepare_images, batch_size=None, batch_format="pyarrow", zero_copy_batch=True)


class StreamedShard(Shard):
    def __init__(self, feed: StreamedFeed, rows: DataIterator, position: Mapping[str, Any]) -> None:
        super().__init__(feed.classes, position)
        self._feed, self._rows = feed, rows

    def stats(self) -> str:
        return self._rows.stats()

    def one_pass(self, batching: Batching) -> Generator[Columns, None, None]:
        ahead = max(batching.prefetch_batches, 0)
        views = self._views_on(batching.device, ahead)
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
                    finish = partial(self._finish, views, table, epoch)
                    pending.append(thread.submit(on_side_stream, views.pipeline.result_device, finish))
                    if len(pending) > ahead:
                        yield pending.popleft().result()()
                while pending:
                    yield pending.popleft().result()()

    def _views_on(self, device: torch.device, ahead: int) -> Views:
        stages = self._feed.stages
        decoder = stages.resources.decoder if device.type == "cuda" else "cpu"
        pipeline = stages.make_pipeline(device=device, decoder=decoder, threads=default_threads())
        pipeline.use_pool(BufferPool(keep=(ahead + _HELD) * len(stages.views.outputs)))
        return replace(stages.views, pipeline=pipeline)

    def _finish(self, views: Views, table: pa.Table, epoch: int) -> Columns:
        recipe = self._feed.recipe
        applied = parcels.receive(views, table, self._feed.stages.resources.decoder)
        rows, results = applied.rows, results_of(applied)
        assert isinstance(rows, pa.Table)
        # As from a Loader: tv_tensors carry their format and canvas, so no column is added for those.
        notes = [note for note in views.annotations.notes if note not in rows.column_names]
        unasked = {views.prefix(view) + note for view in views.image_outputs for note in notes}
        results = {name: values for name, values in results.items() if name not in unasked}
        others = {name: from_arrow(rows[name]) for name in rows.column_names if name not in results}
        return through_members(results | others, recipe.after, list(results), epoch)
