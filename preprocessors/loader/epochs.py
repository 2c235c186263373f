"""The passes over a source: their order, their batches, and the position among them."""

import functools
import logging
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from preprocessors.errors import all_rows_skipped
from preprocessors.loader import ranks, state
from preprocessors.loader.batches import BatchMaker, SourceMaker
from preprocessors.loader.buckets import buckets_of
from preprocessors.loader.mixing import MixedSchedule, cache_share, shuffles_of
from preprocessors.loader.pool import Budget
from preprocessors.loader.prefetch import Prefetcher
from preprocessors.loader.resident import ResidentSource
from preprocessors.loader.samplers import Sampled, Selection
from preprocessors.loader.schedule import BatchSpan, Blocks, Epoch, Schedule
from preprocessors.loader.seeds import Seed
from preprocessors.loader.selection import Fixed, Weighted
from preprocessors.loader.spans import Spans, Uncounted
from preprocessors.loader.state import Position
from preprocessors.loader.stats import Stats
from preprocessors.ops.buckets import Buckets
from preprocessors.ops.rng import digest
from preprocessors.pipeline.arguments import check_choice, check_count
from preprocessors.processing import ROW_ID, BatchProcessor
from preprocessors.sources import Source
from preprocessors.sources.mix.source import MixedSource
from preprocessors.sources.packed import PackedSource
from preprocessors.sources.shards.source import ShardedSource
from preprocessors.storage.machine import memory_bytes

logger = logging.getLogger("tvprep")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Which rows this rank takes, and in what order: the keywords of these names on `Loader`."""

    batch_size: int | None
    shuffle: bool | str = False
    drop_last: bool = False
    window: int | None = None
    shuffle_buffer: int | None = None
    indices: Any = None
    class_weights: Any = None
    sampler: Any = None
    batch_sampler: Any = None
    buckets: Buckets | None = None
    distributed: bool | None = None
    rank: int | None = None
    world_size: int | None = None
    even: bool = False  # no keyword: accelerate needs all ranks' batches to be of one size

    def __post_init__(self) -> None:
        if self.batch_sampler is None:
            if self.batch_size is None:
                raise ValueError("A Loader has no default batch_size. Pass it by name, such as batch_size=64.")
            check_count("batch_size", self.batch_size)
        elif self.batch_size is not None or self.drop_last or self.sampler is not None:
            raise ValueError("A batch_sampler decides the batches. Leave out batch_size, drop_last and sampler.")
        check_count("window", self.window)
        check_count("shuffle_buffer", self.shuffle_buffer)
        check_count("world_size", self.world_size)
        check_choice("shuffle", self.shuffle, (False, True, "blocks"))
        check_choice("distributed", self.distributed, (None, False, True))
        chosen = self.shuffle or self.buckets or self.indices is not None or self.class_weights is not None
        if self.any_sampler is not None and chosen:
            raise ValueError(
                "A sampler decides the rows and their order. Leave out shuffle, indices, class_weights and buckets."
            )

    @property
    def any_sampler(self) -> Any:
        return self.batch_sampler if self.sampler is None else self.sampler

    def ranks(self, undecided: bool = False) -> ranks.Ranks:
        """As they are now. With `undecided`, `distributed` need not have been said."""
        return ranks.find_ranks(self.distributed, self.rank, self.world_size, undecided or self.any_sampler is not None)


class Passes(ABC):
    """Each pass is the next epoch. A `Loader` runs one of these, and so does each of the trainer's shards.

    The members that it shares with `Loader` are described there.
    """

    _has_device = False

    def __init__(self, maker: BatchMaker, sampling: Sampling, budget: Budget) -> None:
        self.maker, self.sampling, self._budget = maker, sampling, budget
        self._spare: Prefetcher | None = None  # left by a finished pass, perhaps with the next one's first batches
        self._stats = Stats()
        self.last_step: int | None = None  # if the latest batch ended its pass, the rows of all ranks in that step

    @property
    @abstractmethod
    def seed(self) -> int: ...

    @property
    @abstractmethod
    def epoch(self) -> int: ...

    @abstractmethod
    def __len__(self) -> int: ...

    def __iter__(self) -> Generator[dict[str, Any], None, None]:
        self.settle_device()
        return self.one_pass(asks=False)

    def settle_device(self) -> None:
        """Where the first pass begins: a program may choose its GPU after it has made its Loaders."""
        if not self._has_device:
            self.maker.pipeline.use_current_device()
            if isinstance(self.maker.source, ResidentSource):
                self.maker.source.copy_to(self.maker.pipeline.result_device)
            self._has_device = True

    @abstractmethod
    def one_pass(self, asks: bool) -> Generator[Any, Any, None]:
        """With `asks`, it gives each batch's row numbers first, and the batch only if it is then sent True."""

    @abstractmethod
    def set_epoch(self, epoch: int) -> None: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, saved: Mapping[str, Any]) -> None: ...

    @property
    def skipped(self) -> int:
        return self.maker.pipeline.skipped

    def stats(self, reset: bool = False) -> dict[str, Any]:
        summary = self._stats.summary()
        if reset:
            self._stats = Stats()
        return summary

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spare": None, "_has_device": False}


class Epochs(Passes):
    """Over rows by number."""

    def __init__(self, source: Source, processor: BatchProcessor, sampling: Sampling, budget: Budget) -> None:
        if sampling.shuffle_buffer is not None:
            raise ValueError("shuffle_buffer= is for a stream, and shuffle=True mixes all of these rows. Leave it out.")
        self._shuffle = _choose_shuffle(sampling, source)
        self._mixed: tuple[bool | str, ...] = ()  # how each part is shuffled, where they take turns
        if self._shuffle and isinstance(source, MixedSource):
            shuffles = shuffles_of(source, functools.partial(_choose_shuffle, sampling))
            self._shuffle = all(each is True for each in shuffles) or "blocks"
            self._mixed = shuffles if sampling.indices is None and sampling.class_weights is None else ()
            if self._mixed and sampling.window:
                raise ValueError("window= is for one source. Those of a mix get theirs from cache_bytes=.")
        self._selection: Selection | Uncounted
        needs_numbers = sampling.indices is not None or sampling.buckets or budget.resident
        if sampling.any_sampler is not None:
            self._selection = Sampled(len(source), sampling.any_sampler, sampling.batch_size)
        elif sampling.class_weights is not None:
            self._selection = Weighted(source, sampling.indices, sampling.class_weights, processor.columns.label_column)
        elif isinstance(source, ShardedSource) and not (source.is_counted or needs_numbers):
            self._selection = Uncounted(source)
        else:
            self._selection = Fixed(source, sampling.indices, ascending=self._shuffle in ("blocks", "runs"))
        if budget.resident:
            if not processor.pipeline.options.on_gpu:
                raise ValueError("resident=True needs device='cuda'. Pass both, or neither.")
            source = ResidentSource(source)
        super().__init__(SourceMaker(source, processor), sampling, budget)

        seed = processor.pipeline.seed
        self._seed = Seed(None if seed is None else int(seed), "/".join(self._identity()))
        self._keyed = seed is not None  # whether a sampler is to draw from the seed
        self._last_schedule: Schedule | None = None
        self._place = self._start = Position(0)  # of the latest batch, and of the next pass
        self._epoch_was_set = False
        self._begun: Epoch | None = None
        if seed is None and sampling.any_sampler is None:
            self._seed.draw(sampling.ranks(undecided=True))

    @property
    def seed(self) -> int:
        return self._schedule().seed

    @property
    def epoch(self) -> int:
        return self._place.epoch

    def __len__(self) -> int:
        if self.sampling.batch_sampler is not None:
            return len(self._selection)
        if self.sampling.buckets:
            return self._schedule().epoch(self.epoch).pace.steps(len(self._selection))
        return self._schedule_for(self.sampling.ranks(), seed=0).pace.steps(len(self._selection))

    def one_pass(self, asks: bool) -> Generator[Any, Any, None]:
        yield from self._epoch(asks)
        while isinstance(self._selection, Sampled) and self._selection.has_more:
            yield from self._epoch(asks)

    def set_epoch(self, epoch: int) -> None:
        check_epoch(epoch)
        self._place = self._start = self._start if self._start.epoch == epoch else Position(int(epoch))
        self._epoch_was_set = True

    def rows_left(self) -> int:
        """Of the epoch, for all ranks, as far as that matters to the next step."""
        epoch = self._begun if self._begun and self._place is not self._start else None
        return (epoch or _epoch_at(self._start, self._schedule())).left_at(self._place.position)

    def state_dict(self) -> dict[str, Any]:
        saved = state.save(self._place, self.seed, *self._identity())
        if isinstance(self._selection, Sampled) and not self._selection.keyed:
            saved["generators"] = self._selection.start
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        place, seed = state.restore(saved, *self._identity())
        missed = range(0)
        if isinstance(self._selection, Sampled):
            is_own = not place.sampled or place.sampled[0] == self.sampling.ranks().rank
            missed = self._selection.restore(place.epoch, bool(place.position), saved.get("generators", {}), is_own)
            self._keyed = self._selection.keyed = "generators" not in saved
        self._place = self._start = place
        self._seed.given, self._last_schedule, self._spare, self._epoch_was_set = seed, None, None, False
        for number in missed:
            self._schedule().epoch(number)

    def _epoch(self, asks: bool) -> Generator[Any, Any, None]:
        self._stats.resumed(in_a_pass=False)
        if isinstance(self._selection, Sampled) and not self._selection.has_more:
            among = self.sampling.ranks()
            # A seed cannot say whether ranks are to draw alike. Their generators do.
            self._selection.keyed = self._keyed and (among.size == 1 or bool(self._start.position))
            if not self._selection.keyed:
                self._seed.draw(among)  # in every pass, so that the sampler finds what it would under a DataLoader
        schedule = self._schedule()
        epoch, place = self._begin(schedule)
        prefetcher, self._spare = self._spare, None
        if prefetcher is None or prefetcher.schedule is not schedule:
            prefetcher = Prefetcher(self.maker, schedule, self._budget)
        step = epoch.step_at(place.position)
        source, none_kept = self.maker.source, not place.position
        try:
            source.check_unchanged()
            while step:
                if asks and not (yield step.rows()[0]):
                    self._place, step, none_kept = _after(step, place), step.next(), False
                    continue
                batch = prefetcher.take(step)
                self.maker.pipeline.note_skipped(batch.skipped)
                following = step.next()
                goes_on = following or (isinstance(self._selection, Sampled) and self._selection.has_more)
                self.last_step = None if goes_on else step.stop - step.start
                self._place, step = _after(step, place), following
                none_kept = none_kept and not len(batch.columns[ROW_ID])
                if none_kept and not step:
                    raise all_rows_skipped(batch.skipped[0])
                self._stats.handed_over(batch)
                yield batch.columns
                self._stats.resumed(in_a_pass=True)
            if isinstance(source, PackedSource) and not source.remote:
                prefetcher.settle()  # Reading a shard at the moment that it is cut would end the process.
            source.check_unchanged()
        except BaseException as error:
            if step or not isinstance(error, GeneratorExit):
                stop_after(prefetcher, error)
                raise
        else:
            self._place = self._start
        self._spare = prefetcher

    def _begin(self, schedule: Schedule) -> tuple[Epoch, Position]:
        place = self._start
        epoch = _epoch_at(place, schedule)
        if place.position and epoch.is_over_at(place.position) and not self._epoch_was_set:
            place = Position(place.epoch + 1)
            epoch = schedule.epoch(place.epoch)
        self._begun, sampled = epoch, None
        if schedule.sampled:
            sampled = schedule.ranks.rank, epoch.members.size, epoch.members.fingerprint
            state.check_sampled(place, sampled)
        self._place, self._start, self._epoch_was_set = place, Position(place.epoch + 1), False
        return epoch, place._replace(blocks=place.blocks or schedule.blocks, sampled=sampled, legs=epoch.legs)

    def _schedule(self) -> Schedule:
        """For the ranks as they are now."""
        among = self.sampling.ranks()
        last = self._last_schedule
        if last is None or (last.ranks, last.even) != (among, self.sampling.even):
            seed = self.maker.pipeline.seed = self._seed.value(among)
            last = self._last_schedule = self._schedule_for(among, seed)
        return last

    def _schedule_for(self, among: ranks.Ranks, seed: int) -> Schedule:
        order = self._selection, bool(self._shuffle), self._blocks(among), self.maker.source
        sampling = self.sampling
        buckets = self._buckets if sampling.buckets else None
        setting = *order, seed, among, self._batch_size, bool(sampling.drop_last), sampling.even, buckets
        return MixedSchedule(*setting, shuffles=self._mixed) if self._mixed else Schedule(*setting)

    @property
    def _batch_size(self) -> int:
        return int(self.sampling.batch_size or 1)

    @functools.cached_property
    def _buckets(self) -> np.ndarray:
        return buckets_of(self.maker.source, self.sampling.buckets or ())

    def _blocks(self, among: ranks.Ranks) -> Blocks | None:
        source = self.maker.source
        if self._shuffle in (False, True):
            return None
        if self._mixed:
            return Blocks(cache_share(source), among.size)
        members = len(self._selection) if self._shuffle == "runs" else 0
        # Ranks that share one cache can share one wide window of row groups too, at no cost.
        is_shared = isinstance(source, ShardedSource) and source.always_copies and ranks.are_on_one_machine(among.size)
        setting = (
            1 if is_shared else among.size,
            source.options.cache_bytes,
            self.sampling.window,
            members,
            self._batch_size,
        )
        return Blocks.of(self._shuffle, source, *setting)

    def _identity(self) -> tuple[str, str]:
        """What a state must share with this Loader: the dataset, and the kind of order."""
        order = {False: "sequential", True: "random", "blocks": "blocks", "runs": "blocks"}[self._shuffle]
        buckets = f":{digest(ascii(self.sampling.buckets)) % 2**64:x}" if self.sampling.buckets else ""
        return self.maker.source.fingerprint, f"{order}:{self._selection.fingerprint}{buckets}{self._mixed or ''}"


def _epoch_at(place: Position, schedule: Schedule) -> Epoch:
    epoch = schedule.epoch(place.epoch, place.blocks, place.legs, place.position)
    if place.span and isinstance(epoch.order, Spans):
        epoch.order.learn(*place.span)
    return epoch


def _after(step: BatchSpan, place: Position) -> Position:
    order = step.epoch.order
    return place._replace(position=step.stop, span=order.landmark(step.stop) if isinstance(order, Spans) else None)


def check_epoch(epoch: int) -> None:
    if not isinstance(epoch, int | np.integer) or epoch < 0:
        raise ValueError(f"epoch must be an integer from 0 up, not {epoch!r}.")


def stop_after(prefetcher: Prefetcher, cause: BaseException) -> None:
    try:
        prefetcher.stop(wait=not isinstance(cause, KeyboardInterrupt))
    except KeyboardInterrupt:
        if not isinstance(cause, GeneratorExit):
            raise
        # A `break` closes the pass in a finalizer, which would swallow it.
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()


def _choose_shuffle(sampling: Sampling, source: Source) -> bool | str:
    """It cannot go by this machine's memory, since all ranks must choose alike."""
    shuffle = sampling.shuffle or sampling.class_weights is not None
    if shuffle and isinstance(source, ShardedSource) and not source.reads_anywhere:
        return "blocks"
    if shuffle in (False, "blocks") or not isinstance(source, PackedSource):
        return shuffle
    if source.remote:
        return "runs" if source.nbytes > source.options.cache_bytes else True
    if source.nbytes > memory_bytes():
        logger.info("The dataset is larger than memory. If its disk is slow to seek, pass shuffle='blocks'.")
    return True
