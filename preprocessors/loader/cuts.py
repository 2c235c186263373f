"""Batches of an epoch that are not all of one size: a batch sampler's, or those of aspect-ratio buckets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from preprocessors.loader.selection import earlier_alike


@dataclass(frozen=True, eq=False)
class Cuts:
    """Takes the place of a `Pace`."""

    size: int  # of the epoch
    positions: np.ndarray  # this rank's, batch after batch
    edges: np.ndarray  # of its batches among those
    marks: np.ndarray  # how many rows all ranks have had before each step, and after the last

    @classmethod
    def at(cls, edges: np.ndarray) -> "Cuts":
        """For a rank that has all of the epoch to itself."""
        return cls(int(edges[-1]), np.arange(edges[-1]), edges, edges)

    def stride(self, left: int) -> int:
        following = self.marks.searchsorted(start := self.size - left, "right")
        return int(self.marks[following]) - start if following < len(self.marks) else 0

    def share(self, start: int, stop: int) -> np.ndarray:
        first, end = np.minimum(self.marks.searchsorted([start, stop]), len(self.edges) - 1)
        return self.positions[self.edges[first] : self.edges[end]]

    def steps(self, size: int) -> int:
        return len(self.edges) - 1


class Leg(NamedTuple):
    """A part of an epoch that one kind of job ran. From these, a later job knows which rows are left."""

    ranks: int
    batch_size: int
    drop_last: bool
    start: int  # the position


def by_bucket(buckets: np.ndarray, legs: Sequence[Leg], rank: int, lockstep: bool) -> Cuts:
    """For the last of `legs`. `buckets` has the bucket of the row at each position."""
    left = np.arange(len(buckets))
    for leg, following in zip(legs, [*legs[1:], None], strict=True):
        lanes = _lanes(left, buckets[left].astype(np.int64), leg, lockstep)
        steps = np.arange(max(len(edges) for _, edges in lanes))
        marks = leg.start + np.sum([edges[np.minimum(steps, len(edges) - 1)] for _, edges in lanes], axis=0)
        if following:
            done = marks.searchsorted(following.start)
            left = np.setdiff1d(left, np.concatenate([own[: edges[: done + 1][-1]] for own, edges in lanes]), True)
    return Cuts(len(buckets), *lanes[rank], marks)


def _lanes(positions: np.ndarray, buckets: np.ndarray, leg: Leg, lockstep: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """The positions and edges of each rank."""
    ranks = _ranks(positions, buckets, leg.ranks)
    groups = np.split(np.argsort(ranks, kind="stable"), np.bincount(ranks, minlength=leg.ranks).cumsum()[:-1])
    lanes = [_batches(positions[own], buckets[own], leg) for own in groups]
    counts = [len(edges) - 1 for _, edges in lanes]
    steps = min(counts) if leg.drop_last else min(max(counts), *map(len, groups))
    kept = steps + 1 if lockstep or leg.drop_last else None
    return [(own, _split(edges, steps)[:kept]) for own, edges in lanes]


def _ranks(positions: np.ndarray, buckets: np.ndarray, count: int) -> np.ndarray:
    """Each rank gets an equal part of each bucket, so that the number of steps does not depend on the order.

    As far as that allows, a position stays with the rank whose shards hold it.
    """
    ranks = positions % count
    groups = buckets * count + ranks
    due = np.bincount(np.sort(buckets) * count + np.arange(len(buckets)) % count, minlength=groups.max(initial=0) + 1)
    surplus = np.flatnonzero(earlier_alike(groups) >= due[groups])
    lacking = np.maximum(due - np.bincount(groups, minlength=len(due)), 0)
    ranks[surplus[np.argsort(buckets[surplus], kind="stable")]] = np.repeat(np.arange(len(due)) % count, lacking)
    return ranks


def _batches(positions: np.ndarray, buckets: np.ndarray, leg: Leg) -> tuple[np.ndarray, np.ndarray]:
    """A batch is due when its last row comes."""
    grouped = np.argsort(buckets, kind="stable")
    starts = np.flatnonzero(earlier_alike(buckets)[grouped] % leg.batch_size == 0)
    sizes = np.diff(starts, append=len(grouped))
    due = np.argsort(grouped[starts + sizes - 1])
    due = due[sizes[due] == leg.batch_size] if leg.drop_last else due
    edges = np.concatenate([[0], sizes[due].cumsum()])
    return positions[grouped[np.arange(edges[-1]) + np.repeat(starts[due] - edges[:-1], sizes[due])]], edges


def _split(edges: np.ndarray, count: int) -> np.ndarray:
    """With the largest batches halved, the last ones first, until there are `count`."""
    while len(edges) <= count:
        largest = len(edges) - 2 - np.diff(edges)[::-1].argmax()
        edges = np.insert(edges, largest + 1, edges[largest : largest + 2].sum() // 2)
    return edges
