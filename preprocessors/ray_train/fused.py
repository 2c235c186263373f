"""The fused route: each worker runs a Loader of its own."""

import socket
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from preprocessors.loader.epochs import Epochs, Sampling
from preprocessors.loader.ranks import Ranks
from preprocessors.loader.schedule import Pace
from preprocessors.loader.stats import Stats
from preprocessors.ray_data.tensors import from_arrow
from preprocessors.ray_train.columns import Columns, through_members
from preprocessors.ray_train.feeds import Feed
from preprocessors.ray_train.origins import Origin
from preprocessors.ray_train.recipe import TRAIN
from preprocessors.ray_train.shard import Batching, Shard
from preprocessors.sources import open_source
from preprocessors.sources.datasets.compiling import split_transform


@dataclass(frozen=True)
class FusedFeed(Feed):
    origin: Origin

    def check_visible(self) -> None:
        if not self.origin.is_visible():
            raise FileNotFoundError(
                f"The worker on {socket.gethostname()} cannot see {self.origin.shown}, the dataset {self.name!r}. "
                "Put it on a shared file system or in an object store, or copy it to that path on every node."
            )


class FusedShard(Shard[Epochs]):
    _feed: FusedFeed

    def __init__(self, feed: FusedFeed, ranks: Ranks, position: Mapping[str, Any]) -> None:
        super().__init__(feed, feed.origin.classes, ranks, position)
        self._reached: dict[str, Any] | None = None  # the Loader's state after the latest batch

    def position(self) -> dict[str, Any]:
        return self._position(self._reached if self._is_part_way else self._restored_in(self._epoch))

    def stats(self) -> dict[str, Any]:
        """Those of this rank's Loader, since the batch size or the device last changed."""
        return Stats().summary() if self._loader is None else self._loader[1].stats()

    def steps(self, batching: Batching) -> int:
        loader, ranks = self._loader_for(batching), self._ranks
        if self._feed.name != TRAIN or self._feed.options.get("shuffle", True):
            return len(loader)
        last = Ranks(ranks.size - 1, ranks.size)  # which has the fewest
        return Pace(batching.rows, last, batching.drop_last, lockstep=False).steps(len(loader.maker.source))

    def one_pass(self, batching: Batching) -> Generator[Columns, None, None]:
        loader, recipe, origin = self._loader_for(batching), self._feed.recipe, self._feed.origin
        results = recipe.results(origin.columns)
        pace = Pace(batching.rows, self._ranks, batching.drop_last, lockstep=True)
        with self._counting_skips(loader), self._next_epoch() as epoch:
            if restored := self._restored_in(epoch):
                loader.load_state_dict(restored)
            loader.set_epoch(epoch)
            self._reached = loader.state_dict()
            self._rows_remain = common = bool(pace.stride(loader.rows_left()))
            for batch in loader:
                # An unshuffled Loader may end on a step that only some ranks take, where training would hang.
                if not common and self._feed.name == TRAIN:
                    continue
                self._reached = loader.state_dict()
                self._rows_remain = common = bool(pace.stride(loader.rows_left()))
                for name, kind in origin.lists.items():
                    if isinstance(batch.get(name), list) and name not in results:
                        batch[name] = from_arrow(pa.chunked_array([batch[name]], kind))
                yield through_members(batch, [*recipe.before, *recipe.after], results, epoch)
            self._restored, self._rows_remain = None, False

    def _new_loader(self, batching: Batching) -> Epochs:
        feed = self._feed
        processor = feed.processor_on(batching.device, seed=self._seed, callable_layout="CHW")
        reading = replace(
            feed.origin.options,
            columns=list(dict.fromkeys(processor.columns.inputs)),
            max_pixels=processor.pipeline.decoding.max_pixels,
            **feed.options_among("cache_dir", "cache_bytes", "index_bytes"),
        )
        source = open_source(feed.origin.location, reading).by_number()
        if source.fingerprint != feed.origin.fingerprint:
            raise ValueError(
                f"The worker on {socket.gethostname()} finds other rows in {feed.origin.shown} than the driver "
                f"did, for the dataset {feed.name!r}. Give every node the same copy, and leave it unchanged."
            )
        bare, steps = split_transform(source, processor.pipeline.transform)
        if bare is not source and not bare.targets:  # Their declarations were settled with the dataset as it is.
            source, processor.pipeline.source_steps = bare, steps
        order: dict[str, Any] = {"shuffle": True} | feed.options_among("shuffle", "window")
        order |= {"rank": self._ranks.rank, "world_size": self._ranks.size, "drop_last": batching.drop_last}
        if feed.name != TRAIN:
            order["shuffle"] = False
        budget = feed.budget("threads", "processes", "prefetch_bytes", "resident")
        return Epochs(source, processor, Sampling(batch_size=batching.rows, **order), budget)
