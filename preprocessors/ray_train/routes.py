"""Choose how each dataset reaches the workers."""

import logging
from dataclasses import dataclass

import pyarrow as pa
from ray.data import Dataset
from ray.train import DataConfig

from preprocessors.ops.steps import Call
from preprocessors.ray_data import internals
from preprocessors.ray_data.datasource import source_of
from preprocessors.ray_train.origins import Origin
from preprocessors.ray_train.recipe import Recipe
from preprocessors.sources import Source
from tensor_extension import is_tensor_type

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


def choose(dataset: Dataset, recipe: Recipe, config: DataConfig, decodes_in_tasks: bool) -> Route:
    if recipe.images is None:
        return Route(None, "it has no TorchVisionPreprocessor of tvprep's")
    if decodes_in_tasks:
        return Route(None, "decode_in_tasks is set")
    datasource = internals.unchanged_datasource(dataset)
    source = source_of(datasource)
    if source is None:
        return Route(None, "it is not a path, nor what read_packed or read_image_folder returned, unchanged")
    if not isinstance(source, Source):
        return Route(None, f"it is {source.description}, which cannot give its rows by number")
    if obstacle := _obstacle(source, datasource.schema, recipe, config):
        return Route(None, obstacle)
    return Route(Origin.of(source, datasource.schema), f"it is {source.description}, which each worker can read itself")


def has_own_splits(config: DataConfig) -> bool:
    return type(config).configure is not DataConfig.configure


def _obstacle(source: Source, schema: pa.Schema, recipe: Recipe, config: DataConfig) -> str | None:
    """Why a Loader would not give what Ray Data gives."""
    assert recipe.images is not None
    processor = recipe.images.processor
    options, plan = processor.pipeline.options, processor.pipeline.plan()
    first = next(iter(plan.steps), None)
    if has_own_splits(config):
        return "dataset_config shares out the rows in a way of its own"
    if feeders := recipe.feeders_of_images():
        return f"{type(feeders[0]).__name__} comes first in the Chain, and may change what the transform reads"
    if readers := recipe.readers_of_sources():
        return f"a later {type(readers[0]).__name__} in the Chain reads the stored images too"
    recipe.images.feeder.check_columns(schema.names, plan)
    if others := [name for name in processor.columns.inputs if name not in source.image_columns]:
        return f"{others[0]!r} is not stored as an image column"
    if processor.annotations.replay_column:
        return "the preprocessor replays its draws from a column"
    if source.options.on_error == "skip" and not options.skips:
        return "read_packed skips damaged rows, and the preprocessor is not to skip any"
    has_pixels = any(is_tensor_type(schema.field(name).type) for name in source.image_columns)
    if has_pixels and isinstance(first, Call) and options.callable_layout == "HWC":
        return f"{first.name} opens the transform and is to receive stored pixels as an HWC tensor"
    return None
