"""Which rows each rank takes at each step.

An epoch is one sequence of rows for all ranks. A step covers the next stretch of it, of which a rank takes every
`size`-th position. So one number says how far all ranks have come, whatever their count or batch size.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from preprocessors.loader import orders
from preprocessors.loader.batches import Request
from preprocessors.loader.cuts import Cuts, Leg, by_bucket
from preprocessors.loader.ranks import Ranks
from preprocessors.loader.samplers import Sampled, Selection
from preprocessors.loader.selection import Members
from preprocessors.loader.spans import Spans, Uncounted
from preprocessors.ops.rng import digest
from preprocessors.sources.base import Bundles, Source
from preprocessors.sources.shards.source import ShardedSource

Positions = range | np.ndarray
_HINTS = 256
_SHARDS_AHEAD = 2  # of a remote dataset that is not read by blocks
_WINDOW = 16  # shards
_RANKS_TO_A_CACHE = 8
# A batch of 256 from this many runs has nine tenths of the classes that a full shuffle gives it, at the worst.
_LEAST_RUNS, _RUNS_TO_A_ROW = 1024, 4
_MOST_WINDOW_BYTES = 2 << 30  # The first batch waits for a whole window.


@dataclass(frozen=True)
class Pace:
    batch_size: int
    ranks: Ranks
    drop_last: bool
    lockstep: bool  # all ranks take the same number of steps

    def stride(self, left: int) -> int:
        """How many of the `left` positions the next step covers. 0 ends the epoch."""
        size = self.ranks.size
        full = self.batch_size * size
        if left < (full if self.drop_last else size if self.lockstep else 1):
            return 0
        if self.lockstep and not self.drop_last and self.batch_size > 1 and full < left < full + size:
            return (left + 1) // 2  # a full step would leave some rank nothing for the last one
        return min(left, full)

    def share(self, start: int, stop: int) -> Positions:
        rank, size = self.ranks
        return range(start + (rank - start) % size, stop, size)

    def steps(self, size: int) -> int:
        """How many batches this rank gets of an epoch of `size` rows."""
        full = self.batch_size * self.ranks.size
        count = max(0, size // full - 1)
        start = count * full
        while stride := self.stride(size - start):
            count += bool(len(self.share(start, start + stride)))
            start += stride
        return count


class EvenPace(Pace):
    """All ranks take full batches, and the epoch's first rows fill up the last ones.

    Laid end to end in the order of the ranks, a step's batches have those repeats last, where accelerate cuts them off.
    """

    def stride(self, left: int) -> int:
        full = self.batch_size * self.ranks.size
        return 0 if self.drop_last and left < full else min(left, full)

    def share(self, start: int, stop: int) -> Positions:
        full, first = self.batch_size * self.ranks.size, start + self.batch_size * self.ranks.rank
        if not 0 < stop - start <= full or (self.lockstep and stop - start == full):
            return super().share(start, stop)  # A shuffled rank keeps to its own shards.
        return np.arange(first, first + self.batch_size) % stop


@dataclass(frozen=True, eq=False)
class Epoch:
    number: int
    members: Members
    order: orders.Order
    pace: Pace | Cuts
    blocks: "Blocks | None" = None
    legs: tuple[Leg, ...] = ()  # of one that is cut by bucket

    def at(self, positions: Positions) -> tuple[np.ndarray, np.ndarray | None]:
        """The rows there, and which repeat each is."""
        return self.members.at(self.order(_as_array(positions)))

    def size_within(self, limit: int, wait: bool = True) -> int:
        """The size, or `limit` if that is less. Not all shards may have been counted."""
        return self.order.size_within(limit, wait) if isinstance(self.order, Spans) else min(limit, self.members.size)

    def left_at(self, position: int) -> int:
        """How many positions follow, as far as that matters to the next step."""
        if isinstance(self.pace, Cuts):
            return self.members.size - position
        return self.size_within(position + (self.pace.batch_size + 1) * self.pace.ranks.size) - position

    def step_at(self, start: int) -> "BatchSpan | None":
        stop = start + self.pace.stride(self.left_at(start))
        return BatchSpan(self, start, stop) if len(self.pace.share(start, stop)) else None

    def step_ahead(self, source: Source) -> "BatchSpan | None":
        """The first step, to make before this epoch is asked for. Where that would fetch much, only its window is."""
        step = self.step_at(0)
        if step is None or not (self.blocks and self.blocks.run):
            return step
        source.will_need_bundles(self.bundles(self.pace.share(0, step.stop)[:1]))
        return None

    def bundles(self, positions: Positions) -> Bundles:
        assert isinstance(self.order, orders.RunShuffled) and self.blocks
        bundles = self.order.bundles_at(_as_array(positions))
        last = np.array([0, 1])  # An end has no member, but the place before it has.
        return Bundles([self.members.at(places - last)[0] + last for places in bundles], self.blocks.lanes)

    def is_over_at(self, position: int) -> bool:
        """For every rank."""
        return not self.pace.stride(self.left_at(position))


class BatchSpan(NamedTuple):
    epoch: Epoch
    start: int
    stop: int

    def next(self) -> "BatchSpan | None":
        return self.epoch.step_at(self.stop)

    def rows(self) -> tuple[np.ndarray, np.ndarray | None]:
        """This rank's rows, and which repeat each is."""
        return self.epoch.at(self.epoch.pace.share(self.start, self.stop))

    def rows_soon(self, count: int) -> np.ndarray:
        """An even sample of this rank's next `count` rows."""
        epoch, end = self.epoch, self.epoch.members.size
        if isinstance(epoch.order, Spans) and isinstance(epoch.pace, Pace):
            end = epoch.size_within(self.stop + count * epoch.pace.ranks.size, wait=False)
        share = epoch.pace.share(self.stop, end)
        return epoch.at(share[: count : max(1, count // _HINTS)])[0]

    def announce(self, source: Source) -> Bundles | None:
        """Tell a remote source what it will soon be asked for. Returns this step's bundles, if the order has any."""
        blocks = self.epoch.blocks
        if isinstance(self.epoch.order, Spans):
            self.epoch.order.count_after(self.start)
        if not source.remote:
            return None
        if blocks is None or not blocks.run:
            shards = blocks.window if blocks else _SHARDS_AHEAD
            source.will_need(self.rows_soon(shards * source.shard_rows))
            return None
        share, size = self.epoch.pace.share, self.epoch.members.size
        now, in_a_run = share(self.start, self.stop), blocks.run * min(1, size / len(source))
        ahead = len(now) + int(blocks.window * in_a_run)
        source.will_need_bundles(self.epoch.bundles(share(self.start, size)[: ahead : max(1, ahead // _HINTS)]))
        return self.epoch.bundles(now)


def _as_array(positions: Positions) -> np.ndarray:
    return np.arange(positions.start, positions.stop, positions.step) if isinstance(positions, range) else positions


class Blocks(NamedTuple):
    """What a block-shuffled order depends on, besides the seed."""

    window: int  # how many blocks are mixed at a time
    lanes: int
    run: int = 0  # the rows in a block, or 0 for whole shards

    @classmethod
    def of(
        cls, shuffle: Any, source: Source, ranks: int, cache: int, window: int | None, members: int, batch_size: int
    ) -> "Blocks":
        if shuffle == "runs":
            return cls.of_runs(source, ranks, cache, window, members, batch_size)
        return cls.of_shards(source, ranks, cache, window)

    @classmethod
    def of_shards(cls, source: Source, ranks: int, cache_bytes: int, window: int | None) -> "Blocks":
        if isinstance(source, ShardedSource):
            return cls(window or max(1, source.pieces_within(_share_of(cache_bytes, ranks))), ranks)
        fitting = _share_of(cache_bytes * len(source.shard_starts) // max(1, source.nbytes), ranks)
        return cls(window or (max(1, min(_WINDOW, fitting)) if source.remote else _WINDOW), ranks)

    @classmethod
    def of_runs(
        cls, source: Source, ranks: int, cache_bytes: int, window: int | None, members: int, batch_size: int
    ) -> "Blocks":
        """Runs as long as a good mix allows, since each takes a request or two. `window` is in shards."""
        room = min(_share_of(cache_bytes, ranks), _MOST_WINDOW_BYTES) * len(source) // source.nbytes
        room = max(1, window * len(source) // len(source.shard_starts) if window else room)
        lane = max(1, members // ranks)
        rows = lane // math.ceil(lane / room)  # in each of a lane's windows
        run = max(1, rows // max(_LEAST_RUNS, _RUNS_TO_A_ROW * batch_size))
        return cls(room // run, ranks, run)


def _share_of(cache: int, ranks: int) -> int:
    """The cache has to hold the last window, the present one and the next, for each rank on the machine."""
    return cache // (3 * min(ranks, _RANKS_TO_A_CACHE))


@dataclass
class Schedule:
    selection: Selection | Uncounted
    shuffle: bool
    blocks: Blocks | None
    source: Source
    seed: int
    ranks: Ranks
    batch_size: int
    drop_last: bool
    even: bool = False
    buckets: np.ndarray | None = None  # that of each row
    _latest: tuple[tuple[Any, ...], Epoch] | None = field(default=None, init=False)

    @property
    def pace(self) -> Pace:
        ranks = Ranks() if self.sampled else self.ranks
        kind = EvenPace if self.even and ranks.size > 1 else Pace
        return kind(self.batch_size, ranks, self.drop_last, self.shuffle)

    @property
    def sampled(self) -> bool:
        return isinstance(self.selection, Sampled)

    def epoch(self, number: int, blocks: Blocks | None = None, legs: tuple[Leg, ...] = (), start: int = 0) -> Epoch:
        """`blocks` and `legs` are those of other jobs, whose epoch this one finishes from `start` on."""
        blocks = blocks or self.blocks
        leg = Leg(self.ranks.size, self.batch_size, self.drop_last, start)
        if self.buckets is not None and (not legs or legs[-1]._replace(start=start) != leg):
            legs = (*legs, leg)
        if self.sampled or self._latest is None or self._latest[0] != (number, blocks, legs):
            key = digest(self.seed, number, "rows", self.ranks.rank if self.sampled else 0)
            members, order = self._ordered(number, key, blocks)
            self._latest = (number, blocks, legs), self._cut(Epoch(number, members, order, self.pace, blocks, legs))
        return self._latest[1]

    def _ordered(self, number: int, key: int, blocks: Blocks | None) -> tuple[Members, orders.Order]:
        order_key = digest(self.seed, number, "order")
        if isinstance(self.selection, Uncounted):  # `Spans` knows the size.
            return Members(0), Spans(self.selection.source, order_key, *(blocks[:2] if blocks else (None, 1)))
        members = self.selection.members(number, key)
        return members, self._order(members, order_key, blocks)

    def _cut(self, epoch: Epoch) -> Epoch:
        if (edges := epoch.members.edges) is not None:
            self.batch_size = int(np.diff(edges).max(initial=1))  # for the prefetcher's buffers
            return replace(epoch, pace=Cuts.at(edges))
        if self.buckets is None:
            return epoch
        buckets = self.buckets[epoch.at(range(epoch.members.size))[0]]
        return replace(epoch, pace=by_bucket(buckets, epoch.legs, self.ranks.rank, self.shuffle))

    def request(self, source: Source, step: BatchSpan) -> Request:
        return self._request(step, step.announce(source))

    def _request(self, step: BatchSpan, bundles: Any) -> Request:
        number = step.epoch.number
        user_seed = hash((self.seed, number, step.start, self.ranks.rank))
        return Request(*step.rows(), number, user_seed, bundles)

    def read_bytes(self, source: Source, step: BatchSpan) -> int:
        return source.nbytes * self.batch_size // source.about_rows

    def next_epoch(self, source: Source, step: BatchSpan) -> BatchSpan | None:
        return None if self.sampled else self.epoch(step.epoch.number + 1).step_ahead(source)

    def _order(self, members: Members, key: int, blocks: Blocks | None) -> orders.Order:
        if blocks is None:
            return orders.shuffled(members.size, key) if self.shuffle else orders.sequential
        starts = self.source.shard_starts
        if blocks.run:
            end = members.size if members.rows is None else int(members.rows.max(initial=0)) + 1
            starts = np.union1d(starts, np.arange(0, end, blocks.run))
        starts = starts if members.rows is None else np.searchsorted(members.rows, starts)
        if isinstance(self.source, ShardedSource):
            return orders.in_even_windows(starts, members.size, key, blocks.window, blocks.lanes)
        kind = orders.RunShuffled if blocks.run else orders.BlockShuffled
        return kind(starts, members.size, key, blocks.window, blocks.lanes)
