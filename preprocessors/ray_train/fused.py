"""The fused route: each worker runs a Loader of its own."""

import socket
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from preprocessors.loader import Loader
from preprocessors.loader.naming import Naming
from preprocessors.loader.ranks import Ranks
from preprocessors.loader.schedule import Pace
from preprocessors.ray_data import skips
from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor
from preprocessors.ray_train.columns import Columns, from_arrow, through_members
from preprocessors.ray_train.origins import FOLDER, Origin
from preprocessors.ray_train.recipe import TRAIN, Recipe
from preprocessors.ray_train.shard import Batching, Shard

LOADER_OPTIONS = (
    *("shuffle", "window", "threads", "processes", "prefetch_bytes"),
    *("cache_dir", "cache_bytes", "index_bytes", "resident"),
)
_WHOLE_BLOCK = 256  # rows for batch_size=None, which in Ray Data means a block at a time
_NOT_PASSED_ON = ("seed", "callable_layout")  # the Pipeline's options that a Loader does not take as they are


@dataclass(frozen=True)
class FusedFeed:
    """What the driver sends to the workers."""

    name: str
    origin: Origin
    recipe: Recipe
    seed: int  # for a preprocessor that has none
    split: bool
    options: Mapping[str, Any]  # for the Loader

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
        given = self._images.stages.views.pipeline.seed
        self._seed = position.get("seed", feed.seed) if given is None else int(given)
        self._within: dict[str, Any] | None = position.get("within")  # a Loader's state, part-way through `_epoch`
        self._loader: tuple[Any, Loader] | None = None  # with the settings that it was made for
        self._passing: Loader | None = None
        self._left: dict[str, Any] | None = None  # its state where the latest pass was left, if rows remained

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._left = None
        if self._within and self._within["epoch"] != epoch:
            self._within = None

    def position(self) -> dict[str, Any]:
        """Only training goes on part-way: half a validation pass would give wrong metrics."""
        within = self._passing.state_dict() if self._passing is not None else self._within or self._left
        if within and self._feed.name == TRAIN:
            return {"epoch": within["epoch"], "seed": self._seed, "within": within}
        return {**super().position(), "seed": self._seed}

    def steps(self, batching: Batching) -> int:
        return len(self._loader_for(batching))

    def one_pass(self, batching: Batching) -> Generator[Columns, None, None]:
        loader, epoch, recipe = self._loader_for(batching), self._epoch, self._feed.recipe
        if self._within:
            loader.load_state_dict(self._within)
        loader.set_epoch(epoch)
        results = recipe.results(self._feed.origin.columns)
        self._within, self._left, self._passing, skipped = None, None, loader, loader.skipped
        try:
            for batch in loader:
                for name, kind in self._feed.origin.lists.items():
                    if name in batch and name not in results:
                        batch[name] = from_arrow(pa.chunked_array([batch[name]], kind))
                yield through_members(batch, [*recipe.before, *recipe.after], results, epoch)
        finally:
            if self._epoch == epoch:  # unless the loop has set another
                state, pace = loader.state_dict(), Pace(loader.batch_size, self._ranks, batching.drop_last, True)
                remain = state["position"] and pace.stride(self._feed.origin.rows - state["position"])
                self._epoch, self._left = epoch + 1, state if remain else None
            self._passing = None
            if loader.skipped > skipped:
                skips.add(self._images.stages.views.token, loader.skipped - skipped)

    def _loader_for(self, batching: Batching) -> Loader:
        """Kept from pass to pass, for its prefetched batches and what it has learnt of the files."""
        feed, settings = self._feed, (batching.batch_size or _WHOLE_BLOCK, batching.drop_last, batching.device)
        if self._loader is None or self._loader[0] != settings:
            options: dict[str, Any] = _options_of(self._images) | {"shuffle": True, **feed.options}
            options |= dict(zip(("batch_size", "drop_last", "device"), settings, strict=True))
            options |= {"seed": self._seed, "rank": self._ranks.rank, "world_size": self._ranks.size}
            if feed.name != TRAIN:
                options["shuffle"] = False
            if batching.device.type == "cuda":
                options["decoder"] = self._images.stages.resources.decoder
            classes = feed.origin.classes if feed.origin.kind == FOLDER else None
            loader = Loader(feed.origin.path, classes=classes, **options)
            if loader.state_dict()["dataset"] != feed.origin.fingerprint:
                raise ValueError(
                    f"The worker on {socket.gethostname()} finds other rows in {feed.origin.shown} than the driver "
                    f"did, for the dataset {feed.name!r}. Give every node the same copy, and leave it unchanged."
                )
            self._loader = settings, loader
        return self._loader[1]


def _options_of(preprocessor: TorchVisionPreprocessor) -> dict[str, Any]:
    """Whatever the preprocessor makes its Pipeline with goes to the Loader too, under the same name."""
    views, make_pipeline = preprocessor.stages.views, preprocessor.stages.make_pipeline
    options = {name: value for name, value in make_pipeline.keywords.items() if name not in _NOT_PASSED_ON}
    pairs = () if views.pipeline.plan().views else tuple(zip(views.columns, views.outputs, strict=True))
    return options | {
        "transform": views.pipeline.transform,
        "columns": views.columns,
        "label_column": views.label_column,
        "params_column": views.annotations.params_column,
        "naming": Naming(pairs, views.id_column, views.epoch),
    }
