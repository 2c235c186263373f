"""Which rows each rank takes at each step.

An epoch is one sequence of rows for all ranks. A step covers the next stretch of it, of which a rank takes every
`size`-th position. So one number says how far all ranks have come, whatever their count or batch size.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from preprocessors.loader import orders
from preprocessors.loader.batches import Request
from preprocessors.loader.ranks import Ranks
from preprocessors.loader.samplers import Sampled, Selection
from preprocessors.loader.selection import Members
from preprocessors.ops.rng import digest
from preprocessors.sources.base import Bundles, Source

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

    def share(self, start: int, stop: int) -> range:
        rank, size = self.ranks
        return range(start + (rank - start) % size, stop, size)

    def steps(self, size: int) -> int:
        """How many batches this rank gets of an epoch of `size` rows."""
        full = self.batch_size * self.ranks.size
        count = max(0, size // full - 1)
        start = count * full
        while stride := self.stride(size - start):
            count += bool(self.share(start, start + stride))
            start += stride
        return count


@dataclass(frozen=True, eq=False)
class Epoch:
    number: int
    members: Members
    order: orders.Order
    pace: Pace
    blocks: "Blocks | None" = None

    def step_at(self, start: int) -> "BatchSpan | None":
        stop = start + self.pace.stride(self.members.size - start)
        return BatchSpan(self, start, stop) if self.pace.share(start, stop) else None

    def step_ahead(self, source: Source) -> "BatchSpan | None":
        """The first step, to make before this epoch is asked for. Where that would fetch much, only its window is."""
        step = self.step_at(0)
        if step is None or not (self.blocks and self.blocks.run):
            return step
        source.will_need_bundles(self.bundles(self.pace.share(0, step.stop)[:1]))
        return None

    def bundles(self, positions: range) -> Bundles:
        assert isinstance(self.order, orders.RunShuffled) and self.blocks
        bundles = self.order.bundles_at(np.arange(positions.start, positions.stop, positions.step))
        last = np.array([0, 1])  # An end has no member, but the place before it has.
        return Bundles([self.members.at(places - last)[0] + last for places in bundles], self.blocks.lanes)

    def is_over_at(self, position: int) -> bool:
        """For every rank."""
        return not self.pace.stride(self.members.size - position)


class BatchSpan(NamedTuple):
    epoch: Epoch
    start: int
    stop: int

    def next(self) -> "BatchSpan | None":
        return self.epoch.step_at(self.stop)

    def rows(self) -> tuple[np.ndarray, np.ndarray | None]:
        """This rank's rows, and which repeat each is."""
        return self._at(self.epoch.pace.share(self.start, self.stop))

    def rows_soon(self, count: int) -> np.ndarray:
        """An even sample of this rank's next `count` rows."""
        share = self.epoch.pace.share(self.stop, self.epoch.members.size)
        return self._at(share[: count : max(1, count // _HINTS)])[0]

    def announce(self, source: Source) -> Bundles | None:
        """Tell a remote source what it will soon be asked for. Returns this step's bundles, if the order has any."""
        blocks = self.epoch.blocks
        if not source.remote:
            return None
        if blocks is None or not blocks.run:
            shards = blocks.window if blocks else _SHARDS_AHEAD
            source.will_need(self.rows_soon(shards * len(source) // len(source.shard_starts)))
            return None
        share, size = self.epoch.pace.share, self.epoch.members.size
        now, in_a_run = share(self.start, self.stop), blocks.run * min(1, size / len(source))
        ahead = len(now) + int(blocks.window * in_a_run)
        source.will_need_bundles(self.epoch.bundles(share(self.start, size)[: ahead : max(1, ahead // _HINTS)]))
        return self.epoch.bundles(now)

    def _at(self, positions: range) -> tuple[np.ndarray, np.ndarray | None]:
        return self.epoch.members.at(self.epoch.order(np.arange(positions.start, positions.stop, positions.step)))


class Blocks(NamedTuple):
    """What a block-shuffled order depends on, besides the seed."""

    window: int  # how many blocks are mixed at a time
    lanes: int
    run: int = 0  # the rows in a block, or 0 for whole shards

    @classmethod
    def of_shards(cls, source: Source, ranks: int, cache_bytes: int, window: int | None) -> "Blocks":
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
    selection: Selection
    shuffle: bool
    blocks: Blocks | None
    block_starts: np.ndarray
    seed: int
    ranks: Ranks
    batch_size: int
    drop_last: bool
    _latest: tuple[tuple[int, Blocks | None], Epoch] | None = field(default=None, init=False)

    @property
    def pace(self) -> Pace:
        return Pace(self.batch_size, Ranks() if self.sampled else self.ranks, self.drop_last, self.shuffle)

    @property
    def sampled(self) -> bool:
        return isinstance(self.selection, Sampled)

    def epoch(self, number: int, blocks: Blocks | None = None) -> Epoch:
        """`blocks` are those of another job, whose epoch this one finishes."""
        blocks = blocks or self.blocks
        if self.sampled or self._latest is None or self._latest[0] != (number, blocks):
            key = digest(self.seed, number, "rows", self.ranks.rank if self.sampled else 0)
            members = self.selection.members(number, key)
            order = self._order(members, digest(self.seed, number, "order"), blocks)
            self._latest = (number, blocks), Epoch(number, members, order, self.pace, blocks)
        return self._latest[1]

    def request(self, source: Source, step: BatchSpan) -> Request:
        number = step.epoch.number
        user_seed = hash((self.seed, number, step.start, self.ranks.rank))
        return Request(*step.rows(), number, user_seed, step.announce(source))

    def read_bytes(self, source: Source, step: BatchSpan) -> int:
        return source.nbytes * self.batch_size // len(source)

    def next_epoch(self, source: Source, step: BatchSpan) -> BatchSpan | None:
        return None if self.sampled else self.epoch(step.epoch.number + 1).step_ahead(source)

    def _order(self, members: Members, key: int, blocks: Blocks | None) -> orders.Order:
        if blocks is None:
            return orders.shuffled(members.size, key) if self.shuffle else orders.sequential
        starts = self.block_starts
        if blocks.run:
            end = members.size if members.rows is None else int(members.rows.max(initial=0)) + 1
            starts = np.union1d(starts, np.arange(0, end, blocks.run))
        starts = starts if members.rows is None else np.searchsorted(members.rows, starts)
        kind = orders.RunShuffled if blocks.run else orders.BlockShuffled
        return kind(starts, members.size, key, blocks.window, blocks.lanes)
