"""Which rows each rank takes at each step.

An epoch is one sequence of rows for all ranks. A step covers the next stretch of it, of which a rank takes every
`size`-th position. So one number says how far all ranks have come, whatever their count or batch size.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from preprocessors.loader import orders
from preprocessors.loader.ranks import Ranks
from preprocessors.loader.selection import Members, Sampled, Selection
from preprocessors.ops.dice import digest

_HINTS = 256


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

    def step_at(self, start: int) -> "Step | None":
        stop = start + self.pace.stride(self.members.size - start)
        return Step(self, start, stop) if self.pace.share(start, stop) else None

    def is_over_at(self, position: int) -> bool:
        """For every rank."""
        return not self.pace.stride(self.members.size - position)


class Step(NamedTuple):
    epoch: Epoch
    start: int
    stop: int

    def next(self) -> "Step | None":
        return self.epoch.step_at(self.stop)

    def rows(self) -> tuple[np.ndarray, np.ndarray | None]:
        """This rank's rows, and which repeat each is."""
        return self._at(self.epoch.pace.share(self.start, self.stop))

    def rows_soon(self, count: int) -> np.ndarray:
        """An even sample of this rank's next `count` rows."""
        share = self.epoch.pace.share(self.stop, self.epoch.members.size)
        return self._at(share[: count : max(1, count // _HINTS)])[0]

    def _at(self, positions: range) -> tuple[np.ndarray, np.ndarray | None]:
        return self.epoch.members.at(self.epoch.order(np.arange(positions.start, positions.stop, positions.step)))


class Blocks(NamedTuple):
    """What a block-shuffled order depends on, besides the seed."""

    window: int
    lanes: int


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
            self._latest = (number, blocks), Epoch(number, members, order, self.pace)
        return self._latest[1]

    def _order(self, members: Members, key: int, blocks: Blocks | None) -> orders.Order:
        if blocks is None:
            return orders.shuffled(members.size, key) if self.shuffle else orders.sequential
        starts = self.block_starts if members.rows is None else np.searchsorted(members.rows, self.block_starts)
        return orders.BlockShuffled(starts, members.size, key, *blocks)
