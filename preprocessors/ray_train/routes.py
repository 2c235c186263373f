"""Choose how each dataset reaches the workers."""

import logging
from dataclasses import dataclass

from ray.data import Dataset
from ray.train import DataConfig

from preprocessors.ops.steps import Call
from preprocessors.ray_data import internals
from preprocessors.ray_train.origins import Origin
from preprocessors.ray_train.recipe import Recipe

_log = logging.getLogger("tvprep.train")
_log.setLevel(_log.level or logging.INFO)


@dataclass(frozen=True)
class Route:
    origin: Origin | None  # None for the Ray Data route
    reason: str

    def announce(self, name: str) -> None:
        """Shown by default, like Ray Train's own lines, also in a program that has not set up logging."""
        handler = logging.NullHandler() if _log.hasHandlers() else logging.StreamHandler()
        _log.addHandler(handler)
        route = "fused" if self.origin else "Ray Data"
        _log.info("The dataset %r takes the %s route, because %s.", name, route, self.reason)
        _log.removeHandler(handler)


def choose(dataset: Dataset, recipe: Recipe, config: DataConfig) -> Route:
    if recipe.images is None:
        return Route(None, "it has no TorchVisionPreprocessor of tvprep's")
    origin = Origin.of(internals.unchanged_datasource(dataset))
    if origin is None:
        return Route(None, "it is not a path, nor what read_packed or read_image_folder returned, unchanged")
    if obstacle := _obstacle(origin, recipe, config):
        return Route(None, obstacle)
    return Route(origin, f"it is {origin.kind}, which each worker can read itself")


def _obstacle(origin: Origin, recipe: Recipe, config: DataConfig) -> str | None:
    """Why a Loader would not give what Ray Data gives."""
    assert recipe.images is not None
    processor = recipe.images.processor
    options, plan = processor.pipeline.options, processor.pipeline.plan()
    first = next(iter(plan.steps), None)
    if type(config).configure is not DataConfig.configure:
        return "dataset_config shares out the rows in a way of its own"
    if feeders := recipe.feeders_of_images():
        return f"{type(feeders[0]).__name__} comes first in the Chain, and may change what the transform reads"
    if readers := recipe.readers_of_sources():
        return f"a later {type(readers[0]).__name__} in the Chain reads the stored images too"
    recipe.images.feeder.check_columns(origin.columns, plan)
    if others := [name for name in processor.columns.inputs if name not in origin.image_columns]:
        return f"{others[0]!r} is not stored as an image column"
    if processor.annotations.replay_column:
        return "the preprocessor replays its draws from a column"
    if origin.skips and not options.skips:
        return "read_packed skips damaged rows, and the preprocessor is not to skip any"
    if origin.has_pixels and isinstance(first, Call) and options.callable_layout == "HWC":
        return f"{first.name} opens the transform and is to receive stored pixels as an HWC tensor"
    return None
