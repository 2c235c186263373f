"""The Ray Data route: Ray moves paths or files, or else crops, and a Loader in each worker does the rest."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import DataIterator, Dataset

from preprocessors.loader.batches import Loaded, Request
from preprocessors.loader.epochs import Sampling
from preprocessors.loader.ranks import Ranks
from preprocessors.loader.streams.base import Buffer, Opened
from preprocessors.loader.streams.epochs import Progress, StreamEpochs
from preprocessors.loader.streams.seen import NOTHING, Withheld, as_text
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.processing import ROW_ID, BatchProcessor
from preprocessors.ray_data import batches, wire_format
from preprocessors.ray_data.feeding import Feeder
from preprocessors.ray_data.streams.facts import Facts
from preprocessors.ray_data.streams.identities import IDENTITY
from preprocessors.ray_data.streams.making import TableMaker
from preprocessors.ray_data.streams.order import Pass
from preprocessors.ray_data.streams.tables import TableStream
from preprocessors.ray_data.tensors import from_arrow
from preprocessors.ray_train import tasks
from preprocessors.ray_train.columns import Columns, results_of, through_members
from preprocessors.ray_train.feeds import Feed
from preprocessors.ray_train.ledger import Ledger
from preprocessors.ray_train.recipe import TRAIN
from preprocessors.ray_train.shard import Batching, Shard
from preprocessors.sources import SourceOptions


@dataclass(frozen=True)
class StreamedFeed(Feed):
    facts: Facts
    shuffles: bool
    decodes_in_tasks: bool

    @property
    def resumes(self) -> bool:
        """Whether it goes on in mid-epoch."""
        return self.name == TRAIN

    @property
    def kept(self) -> list[str]:
        """The image columns that later members read as they were stored."""
        return self.recipe.sources if self.recipe.readers_of_sources() else []

    def with_tasks(self, dataset: Dataset) -> Dataset:
        stages = replace(self.images, processor=replace(self.images.processor, adds_notes=False))
        feeder = stages.start(dataset)
        if self.resumes:
            ids = self.facts.trusted_ids(stages.processor.columns.id_column)
            dataset = tasks.without_seen_rows(dataset, ids, self.shuffles)
        if not self.decodes_in_tasks:
            return dataset
        unused = [name for name in self.recipe.sources if name not in self.kept]
        return tasks.with_first_half(dataset, feeder, stages.resources.decoder == "gpu", unused)


class StreamedShard(Shard[StreamEpochs]):
    _feed: StreamedFeed

    def __init__(
        self,
        feed: StreamedFeed,
        rows: Dataset | DataIterator,
        ranks: Ranks,
        position: Mapping[str, Any],
        ledger: Ledger | None = None,
    ) -> None:
        super().__init__(feed, feed.facts.classes, ranks, position)
        self._stream = _Share(feed, rows, self._ranks, ledger)
        self._reached: tuple[StreamEpochs, Progress] | None = None  # of the latest pass that gave a batch

    def progress(self) -> Progress | None:
        """Without the rows from before this run, which every rank knows."""
        return self._reached and Progress(self._reached[1].epoch, taken=[np.concatenate(self._reached[1].taken)])

    def position(self, others: Sequence[Progress | None] | None = ()) -> dict[str, Any]:
        """`others` is the progress of the other ranks, or None if one of them is to save that of all."""
        if not (self._reached and self._is_part_way and self._feed.resumes):
            return self._position(self._restored_in(self._epoch))
        loader, own = self._reached
        if others is None:
            return self._position({"epoch": own.epoch})
        taken = [other.taken if other and other.epoch == own.epoch else [] for other in others]
        if not self._stream.is_fixed_share:
            return self._position(loader.state_of(replace(own, taken=sum(taken, own.taken))))
        taken.insert(self._ranks.rank, own.taken)
        before = self._seen_by_ranks(own.epoch, loader) or [NOTHING] * len(taken)
        shares = [as_text(np.concatenate([old, *new])) for old, new in zip(before, taken, strict=True)]
        return self._position(loader.state_of(Progress(own.epoch, is_over=own.is_over)) | {"shares": shares})

    def stats(self) -> str:
        return self._stream.stats()

    def one_pass(self, batching: Batching) -> Generator[Columns, None, None]:
        loader, recipe = self._loader_for(batching), self._feed.recipe
        with self._counting_skips(loader), self._next_epoch() as epoch:
            loader.resume(self._start_of(epoch, loader))
            self._reached = None
            for batch in loader:
                self._reached, self._rows_remain = (loader, loader.progress), not loader.progress.is_over
                columns = self._stream.columns
                batch = batch if ROW_ID in columns else batches.without(batch, ROW_ID)
                yield through_members(batch, recipe.after, recipe.results(columns), epoch) if recipe.after else batch
            self._restored, self._rows_remain = None, False

    def _start_of(self, epoch: int, loader: StreamEpochs) -> Progress:
        if not (restored := self._restored_in(epoch)):
            return Progress(epoch)
        progress = loader.progress_in(restored)
        seen = self._seen_by_ranks(epoch, loader)
        if progress.is_over or not self._stream.is_fixed_share:
            return replace(progress, restored=np.concatenate(seen))
        if len(seen) != self._ranks.size:  # The rests of other shares would be unequal, and training would hang.
            raise ValueError(
                f"The checkpoint is from the middle of epoch {epoch}, whose rows were not in {self._ranks.size} fixed "
                "shares as dataset_config has them now. Use as many workers as then, or have it share the rows with "
                "streaming_split(equal=True). To go on now, set_epoch() to the next epoch."
            )
        return replace(progress, restored=seen[self._ranks.rank])

    def _seen_by_ranks(self, epoch: int, loader: StreamEpochs) -> list[np.ndarray]:
        """Before this run: the rows of each fixed share, or else those of all ranks as one."""
        if not (restored := self._restored_in(epoch)):
            return []
        shares = restored.get("shares") or [restored["seen"]]
        return [loader.progress_in(restored | {"seen": share}).restored for share in shares]

    def _settings(self, batching: Batching) -> tuple[Any, ...]:
        return *super()._settings(batching), batching.local_shuffle_buffer_size

    def _new_loader(self, batching: Batching) -> StreamEpochs:
        feed = self._feed
        buffer = feed.options.get("shuffle_buffer") if feed.shuffles else batching.local_shuffle_buffer_size
        sampling = Sampling(
            batch_size=batching.rows,
            shuffle=feed.shuffles or bool(buffer),
            shuffle_buffer=buffer,
            drop_last=batching.drop_last,
            distributed=False,
        )
        budget = feed.budget("threads", "processes", "prefetch_bytes")
        budget = replace(budget, processes=budget.processes and not feed.decodes_in_tasks)
        loader = StreamEpochs(self._stream, feed.processor_on(batching.device), sampling, budget)
        loader.use_seed(self._seed)
        return loader


class _Share(TableStream):
    """One rank's."""

    def __init__(self, feed: StreamedFeed, rows: Dataset | DataIterator, ranks: Ranks, ledger: Ledger | None) -> None:
        processor = feed.images.processor
        decoding = processor.pipeline.decoding
        options = SourceOptions(
            columns=() if feed.decodes_in_tasks else list(dict.fromkeys(processor.columns.inputs)),
            **{name: getattr(decoding, name) for name in ("mode", "exif", "max_pixels")},
            **feed.options_among("index_bytes"),
        )
        super().__init__(rows, options, feed.facts, processor.columns.id_column, feed.kept)
        self.feed, self._ledger, (self.rank, self.shares) = feed, ledger, ranks

    def maker(self, processor: BatchProcessor) -> TableMaker:
        return _CropMaker(self, processor) if self.feed.decodes_in_tasks else super().maker(processor)

    def open(self, epoch: int, order: int | None, seen: np.ndarray, buffer: Buffer | None) -> Opened:
        return super().open(epoch, order if self.feed.shuffles else None, seen, buffer)

    def _without(self, withheld: Withheld, this: Pass, buffer: Buffer | None) -> tuple[Opened, Any]:
        if not self.is_dealt:
            return super()._without(withheld, this, buffer)
        assert self._ledger
        if not self.rank:  # No execution starts before every rank has asked for it.
            self._ledger.withhold(withheld)
        return self._open(this._replace(ledger=self._ledger.name), None, buffer), self._ledger

    def _identities(self, block: pa.Table) -> np.ndarray:
        return block[IDENTITY].to_numpy() if self.feed.resumes else np.zeros(len(block), np.int64)


@dataclass(frozen=True)
class _CropMaker(TableMaker):
    """For rows that tasks have taken through the first half."""

    def _begin(self, request: Request, plan: Plan) -> Callable[[], Loaded]:
        rest = wire_format.receive(Feeder(self.processor, self.source.feed.images.token), request.rows.table)

        def finish() -> Loaded:
            rows, results = batches.as_table((done := rest()).rows), results_of(done)
            others = {name: from_arrow(rows[name]) for name in rows.column_names if name not in results}
            return Loaded(results | others, [], False)

        return finish
