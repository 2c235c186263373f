"""The order of shards that are too many to count before the first batch.

The epoch takes them a span at a time, and counts the next span meanwhile. It depends on the seed and the listing
alone, so ranks agree on it whatever each has cached.
"""

from typing import NamedTuple

import numpy as np

from preprocessors.loader import orders
from preprocessors.loader.permutation import permuted
from preprocessors.ops.rng import digest
from preprocessors.sources.shards.source import SHARD_BITS, ShardedSource

_KEPT = 4  # spans
_SHARDS_IN_ORDER = 2


class _Span(NamedTuple):
    edges: np.ndarray  # the first row of each shard, and then the number of rows
    shards: np.ndarray
    order: orders.Order


class Spans:
    """From positions to the ids of rows. Without a `window` they keep their order."""

    def __init__(self, source: ShardedSource, key: int, window: int | None, lanes: int) -> None:
        self._source, self._key, self._window, self._lanes = source, key, window, lanes
        shards = np.arange(count := len(source.files))
        spans = -(-count // source.span(window or _SHARDS_IN_ORDER, lanes))
        self._shards = np.array_split(permuted(shards, count, key) if window else shards, spans)
        self._starts, self._latest = {0: 0}, 0  # the first position of each span, where it is known
        self._made: dict[int, _Span] = {}

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        ids, left = np.empty(len(positions), np.int64), np.arange(len(positions))
        while len(left):
            number = self._holding(int(positions[left].min()))
            inside = positions[left] < self._starts[number + 1]
            edges, shards, order = self._span(number)
            rows = order(positions[left[inside]] - self._starts[number])
            found = edges.searchsorted(rows, "right") - 1
            ids[left[inside]], left = shards[found] << SHARD_BITS | rows - edges[found], left[~inside]
        return ids

    def size_within(self, limit: int, wait: bool = True) -> int:
        """The epoch's size, or `limit` if that is less. Without `wait`, as far as it has been counted."""
        number = self._holding(limit - 1, wait)
        return limit if number + 1 in self._starts else self._starts[number]

    def count_after(self, position: int) -> None:
        for shards in self._shards[self._holding(position) + 1 :][:1]:
            self._source.will_count(shards.tolist())

    def landmark(self, position: int) -> tuple[int, int]:
        """A span and its start, from which another job finds `position` without counting those before."""
        number = self._holding(position - 1)
        return number, self._starts[number]

    def learn(self, number: int, start: int) -> None:
        if number > len(self._shards):
            raise ValueError(f"The state is damaged: there is no span {number}.")
        self._starts[number] = start

    def _holding(self, position: int, wait: bool = True) -> int:
        """The span that has it, or else the first that does not exist or has not been counted."""
        number, starts = self._latest, self._starts
        if not starts[number] <= position < starts.get(number + 1, -1):
            number = max(each for each, start in starts.copy().items() if start <= max(position, 0))
        while number < len(self._shards):
            if number + 1 not in starts:
                shards = self._shards[number].tolist()
                if not wait and not self._source.has_counted(shards):
                    break
                starts[number + 1] = starts[number] + sum(map(sum, self._source.pieces_of(shards)))
            if position < starts[number + 1]:
                self._latest = number
                break
            number += 1
        return number

    def _span(self, number: int) -> _Span:
        if (span := self._made.get(number)) is None:
            pieces = self._source.pieces_of(self._shards[number].tolist())
            edges = np.cumsum([0, *map(sum, pieces)])
            order: orders.Order = orders.sequential
            if self._window:
                starts = np.cumsum([0, *(rows for own in pieces for rows in own)])
                order = orders.in_even_windows(starts, edges[-1], digest(self._key, number), self._window, self._lanes)
            span = _Span(edges, self._shards[number], order)
            self._made = dict([*self._made.copy().items(), (number, span)][-_KEPT:])
        return span


class Uncounted:
    """The selection of every row of such shards."""

    fingerprint = "spans"

    def __init__(self, source: ShardedSource) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)
