"""The fused route: each worker runs a Loader of its own."""

import socket
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from preprocessors.loader.epochs import Epochs, Sampling
from preprocessors.loader.pool import Budget
from preprocessors.loader.ranks import Ranks
from preprocessors.loader.schedule import Pace
from preprocessors.loader.stats import Stats
from preprocessors.ray_data import skips
from preprocessors.ray_train.columns import Columns, from_arrow, through_members
from preprocessors.ray_train.origins import Origin
from preprocessors.ray_train.recipe import TRAIN, Recipe
from preprocessors.ray_train.shard import Batching, Shard
from preprocessors.sources import open_source

LOADER_OPTIONS = (
    *("shuffle", "window", "threads", "processes", "prefetch_bytes"),
    *("cache_dir", "cache_bytes", "index_bytes", "resident"),
)


@dataclass(frozen=True)
class FusedFeed:
    """What the driver sends to the workers."""

    name: str
    origin: Origin
    recipe: Recipe
    seed: int  # for a preprocessor that has none
    split: bool
    options: Mapping[str, Any]  # for the Loader

    def options_among(self, *names: str) -> dict[str, Any]:
        return {name: self.options[name] for name in names if name in self.options}

    def check_visible(self) -> None:
        if not self.origin.is_visible():
            raise FileNotFoundError(
                f"The worker on {socket.gethostname()} cannot see {self.origin.shown}, the dataset {self.name!r}. "
                "Put it on a shared file system or in an object store, or copy it to that path on every node."
            )


class FusedShard(Shard):
    def __init__(self, feed: FusedFeed, ranks: Ranks, position: Mapping[str, Any]) -> None:
        super().__init__(feed.origin.classes, position)
        assert feed.recipe.images is not None
        self._feed, self._images, self._ranks = feed, feed.recipe.images, ranks if feed.split else Ranks()
        given = self._images.processor.pipeline.seed
        self._seed = position.get("seed", feed.seed) if given is None else int(given)
        # A Loader's state part-way through an epoch. It is kept until a pass ends, so that a peek does not use it up.
        self._restored: dict[str, Any] | None = position.get("within")
        self._loader: tuple[Any, Epochs] | None = None  # with the settings that it was made for
        self._reached: dict[str, Any] | None = None  # its state after the latest batch
        self._rows_remain = False  # after that batch

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._rows_remain = False

    def position(self) -> dict[str, Any]:
        """Only training goes on part-way: half a validation pass would give wrong metrics."""
        within = self._reached if self._pass or self._rows_remain else self._restored_in(self._epoch)
        if within and self._feed.name == TRAIN:
            return {"epoch": within["epoch"], "seed": self._seed, "within": within}
        return {**super().position(), "seed": self._seed}

    def stats(self) -> dict[str, Any]:
        """Those of this rank's Loader, since the batch size or the device last changed."""
        return Stats().summary() if self._loader is None else self._loader[1].stats()

    def steps(self, batching: Batching) -> int:
        loader, rows, ranks = self._loader_for(batching), self._feed.origin.rows, self._ranks
        if self._feed.name != TRAIN or self._feed.options.get("shuffle", True):
            return len(loader)
        last = Ranks(ranks.size - 1, ranks.size)  # which has the fewest
        return Pace(batching.rows, last, batching.drop_last, lockstep=False).steps(rows)

    def one_pass(self, batching: Batching) -> Generator[Columns, None, None]:
        loader, recipe, origin = self._loader_for(batching), self._feed.recipe, self._feed.origin
        results, skipped = recipe.results(origin.columns), loader.skipped
        pace = Pace(batching.rows, self._ranks, batching.drop_last, lockstep=True)
        try:
            with self._next_epoch() as epoch:
                if restored := self._restored_in(epoch):
                    loader.load_state_dict(restored)
                loader.set_epoch(epoch)
                self._reached = loader.state_dict()
                self._rows_remain = common = bool(pace.stride(origin.rows - self._reached["position"]))
                for batch in loader:
                    # An unshuffled Loader may end on a step that only some ranks take, where training would hang.
                    if not common and self._feed.name == TRAIN:
                        continue
                    self._reached = loader.state_dict()
                    self._rows_remain = common = bool(pace.stride(origin.rows - self._reached["position"]))
                    for name, kind in origin.lists.items():
                        if isinstance(batch.get(name), list) and name not in results:
                            batch[name] = from_arrow(pa.chunked_array([batch[name]], kind))
                    yield through_members(batch, [*recipe.before, *recipe.after], results, epoch)
                self._restored, self._rows_remain = None, False
        finally:
            if loader.skipped > skipped:
                skips.add(self._images.token, loader.skipped - skipped)

    def _restored_in(self, epoch: int) -> dict[str, Any] | None:
        return self._restored if self._restored and self._restored["epoch"] == epoch else None

    def _loader_for(self, batching: Batching) -> Epochs:
        """Kept from pass to pass, for its prefetched batches and what it has learnt of the files."""
        feed, settings = self._feed, (batching.rows, batching.drop_last, batching.device)
        if self._loader is None or self._loader[0] != settings:
            loader = self._epochs(batching)
            if loader.state_dict()["dataset"] != feed.origin.fingerprint:
                raise ValueError(
                    f"The worker on {socket.gethostname()} finds other rows in {feed.origin.shown} than the driver "
                    f"did, for the dataset {feed.name!r}. Give every node the same copy, and leave it unchanged."
                )
            self._loader = settings, loader
        return self._loader[1]

    def _epochs(self, batching: Batching) -> Epochs:
        feed, given = self._feed, self._images.processor
        processor = self._images.processor_on(batching.device, seed=self._seed, callable_layout="CHW")
        processor = replace(processor, epoch=None if given.pipeline.seed is None else given.epoch, adds_notes=False)
        reading = replace(
            feed.origin.options,
            columns=list(dict.fromkeys(processor.columns.inputs)),
            max_pixels=processor.pipeline.decoding.max_pixels,
            **feed.options_among("cache_dir", "cache_bytes", "index_bytes"),
        )
        source = open_source(feed.origin.location, reading).by_number()
        order = {"shuffle": True} | feed.options_among("shuffle", "window")
        order |= {"rank": self._ranks.rank, "world_size": self._ranks.size, "drop_last": batching.drop_last}
        if feed.name != TRAIN:
            order["shuffle"] = False
        budget = Budget(**feed.options_among("threads", "processes", "prefetch_bytes", "resident"))
        return Epochs(source, processor, Sampling(batch_size=batching.rows, **order), budget)
