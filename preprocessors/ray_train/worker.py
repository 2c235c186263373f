"""Stand between the user's loop and Ray Train, in each worker."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ray.train
import ray.train.collective
from ray.train import Checkpoint

from preprocessors.loader.ranks import Ranks
from preprocessors.ray_data import checkpoints, internals
from preprocessors.ray_train.fused import FusedFeed, FusedShard
from preprocessors.ray_train.ledger import Ledger
from preprocessors.ray_train.recipe import TRAIN
from preprocessors.ray_train.shard import Shard
from preprocessors.ray_train.streamed import StreamedFeed, StreamedShard


@dataclass(frozen=True)
class WorkerSetup:
    feeds: Mapping[str, FusedFeed | StreamedFeed]
    pickled_preprocessors: bytes  # once, on the driver, so that every rank writes the same bytes

    def around(self, loop: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(loop)  # Ray passes the config only if the signature asks for it
        def loop_with_feeds(*config: Any) -> Any:
            _Worker(self).start()
            return loop(*config)

        return loop_with_feeds


class _Worker:
    def __init__(self, setup: WorkerSetup) -> None:
        context, checkpoint = ray.train.get_context(), ray.train.get_checkpoint()
        self._setup, self._ranks = setup, Ranks(context.get_world_rank(), context.get_world_size())
        self._restored = {} if checkpoint is None else checkpoints.positions_in(checkpoint)
        self._reports = 0 if checkpoint is None else checkpoints.reports_before(checkpoint)
        self._shards: dict[str, Shard[Any]] = {}
        train = setup.feeds.get(TRAIN)
        self._ledger = self._shared_ledger() if isinstance(train, StreamedFeed) and train.split else None

    def start(self) -> None:
        for feed in self._setup.feeds.values():
            if isinstance(feed, FusedFeed):
                feed.check_visible()  # now, and not an epoch later when validation begins
        internals.intercept_train_calls(self._shard, self._stamp)

    def _shared_ledger(self) -> Ledger:
        own = None if self._ranks.rank else Ledger.start()
        name: Any = ray.train.collective.broadcast_from_rank_zero(own and own.name)
        return own or Ledger(name)

    def _shard(self, name: str, from_ray: Callable[[], Any]) -> Any:
        feed = self._setup.feeds.get(name)
        if feed is None:
            return from_ray()
        if name not in self._shards:
            position = self._restored.get(name, {})
            if isinstance(feed, FusedFeed):
                self._shards[name] = FusedShard(feed, self._ranks, position)
            else:
                self._shards[name] = StreamedShard(feed, from_ray(), self._ranks, position, self._ledger)
        return self._shards[name]

    def _stamp(self, has_checkpoint: bool) -> Callable[[Checkpoint], None]:
        """With the positions as they are now, though an upload may end many steps later."""
        self._reports += 1
        others, positions = self._progress_of_others(has_checkpoint), dict(self._restored)
        for name, shard in self._shards.items() if has_checkpoint else ():
            positions[name] = shard.position(others) if isinstance(shard, StreamedShard) else shard.position()
        pickled, report, rank = self._setup.pickled_preprocessors, self._reports, self._ranks.rank
        return lambda checkpoint: checkpoints.add_to(checkpoint, pickled, positions, report, rank)

    def _progress_of_others(self, has_checkpoint: bool) -> list[Any] | None:
        """For the first rank that has a checkpoint, whose positions are the ones that are restored."""
        if not self._ledger:
            return []
        shard, rank = self._shards.get(TRAIN), self._ranks.rank
        own = shard.progress if isinstance(shard, StreamedShard) else lambda: None
        found = self._ledger.collect(self._reports, *self._ranks, has_checkpoint, own)
        return found and found[:rank] + found[rank + 1 :]
