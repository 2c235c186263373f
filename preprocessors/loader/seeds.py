"""A Loader's seed: given, restored, or drawn from torch's generator and agreed among the ranks.

Ranks take rank 0's through the process group's store, so they must make their Loaders of one dataset in the same order.
Ranks without a process group use 0.
"""

import time
import weakref
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from preprocessors.loader.ranks import Ranks, in_group
from preprocessors.pipeline.seeds import draw_seed

_PATIENCE = 30  # seconds for rank 0 to propose a seed, after which any rank's will do
_turns: "weakref.WeakKeyDictionary[Any, Counter[str]]" = weakref.WeakKeyDictionary()  # by process group, and topic


class Seed:
    """`topic` tells this Loader from those of other data. Ranks must make those of one topic in the same order."""

    def __init__(self, given: int | None, topic: str) -> None:
        self.given, self._topic = given, topic
        self._drawn: tuple[int, int] | None = None  # with the seed that torch had then
        self._key: str | None = None  # in the process group's store
        self._settled: dict[Ranks, int] = {}

    def draw(self, among: Ranks) -> None:
        """Takes a number from torch's generator. The first one counts, unless torch is seeded before it is used."""
        drawn = draw_seed(), torch.initial_seed()
        if not self._settled and (self._drawn is None or self._drawn[1] != drawn[1]):
            self._drawn = drawn
        if self.given is None and among.size > 1 and in_group() and self._key is None:
            turns = _turns.setdefault(dist.group.WORLD, Counter())
            turns[self._topic] += 1  # not in the store, which outlives a group that is restarted
            self._key = f"tvprep/{self._topic}/seed/{turns[self._topic]}"
            if dist.get_rank() == 0:
                self._agree()

    def value(self, among: Ranks) -> int:
        if self.given is not None:
            return self.given
        if among not in self._settled:
            shared = among.size > 1 and in_group()
            if self._drawn is None or self._drawn[1] != torch.initial_seed() or (shared and self._key is None):
                self.draw(among)
            assert self._drawn is not None
            self._settled[among] = self._agree() if shared else self._drawn[0] if among.size == 1 else 0
        return self._settled[among]

    def _agree(self) -> int:
        """The first proposal stands. It is rank 0's, so that a run repeats however the ranks are seeded."""
        assert self._drawn is not None and self._key is not None
        store, deadline = dist.distributed_c10d._get_default_store(), time.monotonic() + _PATIENCE
        while dist.get_rank() and not store.check([self._key]) and time.monotonic() < deadline:
            time.sleep(0.02)
        return int(store.compare_set(self._key, "", str(self._drawn[0])))
