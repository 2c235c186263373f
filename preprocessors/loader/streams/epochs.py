"""The passes over a stream, and the position among them."""

import contextlib
import zlib
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from preprocessors.errors import all_rows_skipped
from preprocessors.loader.batches import Request
from preprocessors.loader.epochs import Passes, Sampling, check_epoch, stop_after
from preprocessors.loader.pool import Budget
from preprocessors.loader.prefetch import Prefetcher
from preprocessors.loader.ranks import Ranks
from preprocessors.loader.schedule import Pace
from preprocessors.loader.streams import seen
from preprocessors.loader.streams.base import Buffer, Chunk, ChunkStream
from preprocessors.loader.streams.batching import batched, shuffled
from preprocessors.ops.rng import digest
from preprocessors.pipeline.rows.collation import take
from preprocessors.pipeline.seeds import draw_seed
from preprocessors.processing import ROW_ID, BatchProcessor
from preprocessors.targets.batches import rewrapped

_VERSION, _ORDER = 1, "stream"
_BY_NUMBER = ("indices", "class_weights", "sampler", "batch_sampler", "buckets", "window")
_SHARE_HINT = (
    "Give each rank its own iterator, from ray.train.get_dataset_shard() or streaming_split(equal=True), "
    "or pass distributed=False to give this one all the rows that its source gives."
)


@dataclass
class Progress:
    """Of one epoch, on this rank."""

    epoch: int
    restored: np.ndarray = field(default_factory=seen.NOTHING.copy)  # the identities of the rows before this run
    taken: list[np.ndarray] = field(default_factory=list)  # and of each batch since
    is_over: bool = False


@dataclass(eq=False)
class _Step:
    """A batch's rows, and a link to the next. Prefetching runs along the links, ahead of the loop."""

    rows: Chunk
    epoch: int
    number: int
    later: Iterator[Chunk] | None
    following: "_Step | None" = None

    def next(self) -> "_Step | None":
        if self.later is not None and (rows := next(self.later, None)) is not None:
            self.following = _Step(rows, self.epoch, self.number + 1, self.later)
        self.later = None
        return self.following


@dataclass(frozen=True)
class _Steps:
    batch_size: int
    seed: int
    rank: int

    def request(self, source: ChunkStream, step: _Step) -> Request:
        return Request(step.rows, None, step.epoch, hash((self.seed, step.epoch, step.number, self.rank)))

    def read_bytes(self, source: ChunkStream, step: _Step) -> int:
        return step.rows.nbytes

    def next_epoch(self, source: ChunkStream, step: _Step) -> None:
        """A stream is run only when it is asked for."""


class StreamEpochs(Passes):
    def __init__(self, stream: ChunkStream, processor: BatchProcessor, sampling: Sampling, budget: Budget) -> None:
        _check_options(sampling, budget)
        super().__init__(stream.maker(processor), sampling, budget)
        self._stream = stream
        self._check_ranks()
        self.use_seed(draw_seed() if processor.pipeline.seed is None else int(processor.pipeline.seed))
        self.progress = self._start = Progress(0)  # of the latest pass, and of the next
        self._epoch_was_set = False
        self._empty: dict[str, Any] | None = None

    @property
    def seed(self) -> int:
        return self._steps.seed

    @property
    def epoch(self) -> int:
        return self.progress.epoch

    def __len__(self) -> int:
        if (count := self._stream.count) is None:
            raise TypeError("The rows of a stream are not counted beforehand, so the Loader has no length.")
        return Pace(self._steps.batch_size, Ranks(), self.sampling.drop_last, lockstep=False).steps(count)

    def set_epoch(self, epoch: int) -> None:
        check_epoch(epoch)
        self.resume(self._start if self._start.epoch == epoch else Progress(int(epoch)))

    def resume(self, progress: Progress) -> None:
        """Make the next pass the rest of that epoch. Of a shared stream, it has the rows that all ranks have had."""
        self.progress = self._start = progress
        self._epoch_was_set = True

    def state_dict(self) -> dict[str, Any]:
        return self.state_of(self.progress)

    def state_of(self, progress: Progress) -> dict[str, Any]:
        rows = seen.NOTHING if progress.is_over else np.concatenate([progress.restored, *progress.taken])
        state = {"version": _VERSION, "dataset": self._stream.fingerprint, "order": _ORDER, "seed": self.seed}
        return state | {"epoch": progress.epoch, "is_over": progress.is_over, "seen": seen.as_text(rows)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        progress = self.progress_in(saved)
        if len(progress.restored) and self._stream.shares > 1:
            raise ValueError(
                "The state is from the middle of an epoch, and has only one rank's rows of a dataset that is shared "
                "out anew in each run. Use set_epoch() to start an epoch afresh, or have tvprep's TorchTrainer "
                "feed the loop: it saves the rows of all ranks."
            )
        self.use_seed(saved["seed"])
        self.progress, self._start, self._epoch_was_set = progress, progress, False

    def progress_in(self, saved: Mapping[str, Any]) -> Progress:
        if not isinstance(saved, Mapping) or (saved.get("version"), saved.get("order")) != (_VERSION, _ORDER):
            raise ValueError(
                f"This is not a state that was saved from a stream: {saved!r:.200}. "
                "Open the dataset as it was opened then, or use set_epoch() to start an epoch afresh."
            )
        if saved.get("dataset") != self._stream.fingerprint:
            raise ValueError(
                f"The state is of another dataset: its fingerprint is {saved.get('dataset')!r}, and this one's "
                f"{self._stream.fingerprint!r}. Open the one that it was saved from, or use set_epoch()."
            )
        with contextlib.suppress(KeyError, TypeError, ValueError, zlib.error):
            if [type(saved[name]) for name in ("seed", "epoch", "is_over")] == [int, int, bool] and saved["epoch"] >= 0:
                return Progress(saved["epoch"], seen.from_text(saved["seen"]), [], saved["is_over"])
        raise ValueError(f"The state is damaged: {saved!r:.400}.")

    def one_pass(self, asks: bool) -> Generator[Any, Any, None]:
        self._stats.resumed(in_a_pass=False)
        self._check_ranks()
        start = self._start
        start = Progress(start.epoch + 1) if start.is_over and not self._epoch_was_set else start
        self.progress = progress = Progress(start.epoch, start.restored, [], start.is_over)
        self._start, self._epoch_was_set = Progress(start.epoch + 1), False
        if not progress.is_over:
            yield from self._pass(progress, asks)
        if self.progress is progress:
            self.progress = self._start

    def _pass(self, progress: Progress, asks: bool) -> Generator[Any, Any, None]:
        sampling, stream = self.sampling, self._stream
        order = digest(self.seed, progress.epoch, "order") if sampling.shuffle else None
        chosen = Buffer(sampling.shuffle_buffer, np.inf) if sampling.shuffle_buffer else None
        chunks, buffer = stream.open(progress.epoch, order, progress.restored, chosen)
        mixed = chunks if order is None else shuffled(chunks, buffer, digest(order, stream.rank))
        prefetcher, self._spare = self._spare or Prefetcher(self.maker, self._steps, self._budget), None
        later, none_kept = batched(mixed, self._steps.batch_size, sampling.drop_last), not len(progress.restored)
        later = stream.read_ahead(later, self.maker.pipeline.options.filesystem)
        try:
            step = None if (first := next(later, None)) is None else _Step(first, progress.epoch, 0, later)
            while step:
                if asks and not (yield np.arange(len(step.rows))):
                    progress.taken.append(step.rows.identities.copy())
                    step, none_kept = step.next(), False
                    continue
                batch = prefetcher.take(step)
                self.maker.pipeline.note_skipped(batch.skipped)
                rows, step = step.rows.identities.copy(), step.next()
                progress.taken.append(rows)
                self.last_step = None if step else len(rows)
                progress.is_over, none_kept = not step, none_kept and not len(batch.columns[ROW_ID])
                if none_kept and not step and batch.skipped:
                    raise all_rows_skipped(batch.skipped[0])
                self._stats.handed_over(batch)
                yield batch.columns if self.maker.collator else self._alike_when_empty(batch.columns)
                self._stats.resumed(in_a_pass=True)
        except BaseException as error:
            stop_after(prefetcher, error)
            raise
        finally:
            chunks.close()
        progress.is_over, self._spare = True, prefetcher

    def _alike_when_empty(self, columns: dict[str, Any]) -> dict[str, Any]:
        if not len(columns[ROW_ID]):
            return dict(self._empty or columns)
        self._empty = self._empty or {name: rewrapped(take(own, []), own) for name, own in columns.items()}
        return columns

    def use_seed(self, seed: int) -> None:
        self.maker.pipeline.seed, self._spare = seed, None
        self._steps = _Steps(int(self.sampling.batch_size or 0), seed, self._stream.rank)

    def _check_ranks(self) -> None:
        """A stream is never shared out here: each rank would have to run all of it, and trust it to repeat itself."""
        sampling, stream = self.sampling, self._stream
        among = sampling.ranks(undecided=True)
        if among.size > 1 and stream.shares == 1:
            raise ValueError(f"There are {among.size} ranks, and a Loader cannot share out a stream. {_SHARE_HINT}")
        if among.size > 1 and sampling.shuffle and not stream.has_equal_shares:
            raise ValueError(f"The ranks would take unequal numbers of steps. {_SHARE_HINT}")


def _check_options(sampling: Sampling, budget: Budget) -> None:
    given = [f"{name}=" for name in _BY_NUMBER if getattr(sampling, name) is not None]
    given += ["shuffle='blocks'"] * (sampling.shuffle == "blocks") + ["resident=True"] * budget.resident
    if given:
        raise ValueError(
            f"{given[0]} needs rows by number, and these come in a stream. Leave it out, and choose the rows in the "
            "Dataset; or pack them."
        )
