"""Stand between the user's loop and Ray Train, in each worker."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ray.train
from ray.train import Checkpoint

from preprocessors.loader.ranks import Ranks
from preprocessors.ray_data import checkpoints, internals
from preprocessors.ray_train.fused import FusedFeed, FusedShard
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
        self._shards: dict[str, Shard] = {}

    def start(self) -> None:
        for feed in self._setup.feeds.values():
            if isinstance(feed, FusedFeed):
                feed.check_visible()  # now, and not an epoch later when validation begins
        internals.intercept_train_calls(self._shard, self._stamp)

    def _shard(self, name: str, from_ray: Callable[[], Any]) -> Any:
        feed = self._setup.feeds.get(name)
        if feed is None:
            return from_ray()
        if name not in self._shards:
            position = self._restored.get(name, {})
            if isinstance(feed, FusedFeed):
                self._shards[name] = FusedShard(feed, self._ranks, position)
            else:
                self._shards[name] = StreamedShard(feed, from_ray(), position)
        return self._shards[name]

    def _stamp(self) -> Callable[[Checkpoint], None]:
        """With the positions as they are now, though an upload may end many steps later."""
        positions = self._restored | {name: shard.position() for name, shard in self._shards.items()}
        self._reports += 1
        pickled, report, rank = self._setup.pickled_preprocessors, self._reports, self._ranks.rank
        return lambda checkpoint: checkpoints.add_to(checkpoint, pickled, positions, report, rank)
