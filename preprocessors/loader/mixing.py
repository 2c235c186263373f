"""The shuffled order of a mix. Its sources take turns, each in the order that it would have alone."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from preprocessors.loader import orders
from preprocessors.loader.batches import Request
from preprocessors.loader.permutation import permuted
from preprocessors.loader.ranks import Ranks
from preprocessors.loader.schedule import BatchSpan, Blocks, Epoch, Pace, Schedule
from preprocessors.loader.selection import Fixed
from preprocessors.ops.rng import digest
from preprocessors.sources import Bundles, Source
from preprocessors.sources.mix.interleaving import parts_at
from preprocessors.sources.mix.source import MixedSource
from preprocessors.sources.packed import PackedSource
from preprocessors.sources.shards.source import ShardedSource

_GROUP = 61  # turns that are shuffled together. It is prime, so that no rank keeps getting the same places in it.
_BATCH_SIZE = 256  # that the runs of a remote pack are made for, since the order must not depend on the real one


def shuffles_of(mixed: MixedSource, alone: Callable[[Source], bool | str]) -> tuple[bool | str, ...]:
    """How each part is shuffled. They share the cache, so one that would fit alone may not."""
    room = cache_share(mixed)
    return tuple(
        ("runs" if isinstance(part, PackedSource) else "blocks")
        if _is_cached(part) and part.nbytes > room and alone(part) is True
        else alone(part)
        for part in mixed.parts
    )


def cache_share(mixed: MixedSource) -> int:
    return max(1, mixed.options.cache_bytes // max(1, sum(map(_is_cached, mixed.parts))))


def _is_cached(part: Source) -> bool:
    return part.is_copied if isinstance(part, ShardedSource) else isinstance(part, PackedSource) and part.remote


@dataclass
class MixedSchedule(Schedule):
    """Its `blocks` hold what those of the parts are worked out from: the `cache_share`, and the lanes."""

    source: MixedSource
    shuffles: tuple[bool | str, ...] = ()

    def request(self, source: Source, step: BatchSpan) -> Request:
        turns: Any = step.epoch.members
        positions = np.asarray(step.epoch.pace.share(step.start, step.stop))
        return self._request(step, turns.announce(positions) if source.remote else None)

    def _ordered(self, number: int, key: int, blocks: Blocks | None) -> tuple[Any, orders.Order]:
        def round_of(part: int, turn: int) -> Epoch:
            source, shuffle = self.source.parts[part], self.shuffles[part]
            own = None
            if blocks and shuffle is not True:
                own = Blocks.of(shuffle, source, blocks.lanes, blocks.window, None, len(source), _BATCH_SIZE)
            seed = digest(self.seed, number, part)
            return Schedule(Fixed(source, None, True), True, own, source, seed, Ranks(), 1, False).epoch(turn)

        cached = functools.lru_cache(maxsize=4 * len(self.shuffles))(round_of)
        return _Turns(self.source, cached, digest(self.seed, number), blocks.lanes if blocks else 1), orders.sequential


@dataclass(frozen=True)
class _Turns:
    """Stands in for an epoch's `Members`. A turn gives a row to each lane, so each rank keeps to its own shards."""

    source: MixedSource
    round_of: Callable[[int, int], Epoch]
    key: int
    lanes: int
    edges = None

    @property
    def size(self) -> int:
        return len(self.source)

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, repeats = np.empty_like(positions), np.empty_like(positions)
        for part, turn, places, own in self._rounds(positions):
            rows[places], repeats[places] = self.source.numbers_of(part, self.round_of(part, turn).at(own)[0]), turn
        return rows, repeats

    def announce(self, positions: np.ndarray) -> dict[int, Bundles]:
        """As `BatchSpan.announce`, to each part."""
        bundles: dict[int, Bundles] = {}
        for part, turn, _, own in self._rounds(positions):
            epoch, last = self.round_of(part, turn), int(own.max())
            lane = replace(epoch, pace=Pace(1, Ranks(last % self.lanes, self.lanes), False, False))
            if BatchSpan(lane, last, last + 1).announce(self.source.parts[part]):
                earlier = bundles[part].runs if part in bundles else []
                bundles[part] = Bundles([*earlier, *epoch.bundles(own).runs], self.lanes)
        return bundles

    def _rounds(self, positions: np.ndarray) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        """Each part and round that has some of these, their places among them, and their positions in that round."""
        parts, counts = self._parts_at(positions)
        turns, own = np.divmod(counts, np.array(list(map(len, self.source.parts)))[parts])
        rounds = turns * len(self.source.parts) + parts
        by_round = np.argsort(rounds, kind="stable")
        for places in np.split(by_round, np.flatnonzero(np.diff(rounds[by_round])) + 1) if len(rounds) else ():
            yield int(parts[places[0]]), int(turns[places[0]]), places, own[places]

    def _parts_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `parts_at`. The rows that fill no whole turn come last."""
        whole, odd = np.divmod(self.source.counts, self.lanes)
        turns, lanes = np.divmod(positions, self.lanes)
        total, is_odd = int(whole.sum()), turns >= whole.sum()
        for size, chosen in (_GROUP, turns < total - total % _GROUP), (total % _GROUP, turns >= total - total % _GROUP):
            within = turns[chosen := chosen & ~is_odd] % _GROUP
            turns[chosen] += permuted(within, size, self.key) - within
        parts, counts = parts_at(turns, whole.tolist())
        counts = counts * self.lanes + lanes
        parts[is_odd], counts[is_odd] = parts_at(positions[is_odd] - total * self.lanes, odd.tolist())
        counts[is_odd] += whole[parts[is_odd]] * self.lanes
        return parts, counts
