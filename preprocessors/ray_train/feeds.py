"""What the driver sends to the workers for a dataset, on either route."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from preprocessors.loader.pool import Budget
from preprocessors.processing import BatchProcessor
from preprocessors.ray_data.stages import Stages
from preprocessors.ray_train.recipe import Recipe

LOADER_OPTIONS = (
    *("shuffle", "window", "shuffle_buffer", "threads", "processes", "prefetch_bytes"),
    *("cache_dir", "cache_bytes", "index_bytes", "resident"),
)


@dataclass(frozen=True)
class Feed:
    name: str
    recipe: Recipe
    seed: int  # for a preprocessor that has none
    split: bool
    options: Mapping[str, Any]  # for the Loader

    @property
    def images(self) -> Stages:
        assert self.recipe.images is not None
        return self.recipe.images

    def options_among(self, *names: str) -> dict[str, Any]:
        return {name: self.options[name] for name in names if name in self.options}

    def budget(self, *names: str) -> Budget:
        return Budget(**self.options_among(*names))

    def processor_on(self, device: torch.device, **changes: Any) -> BatchProcessor:
        """As from a Loader, tv_tensors carry their format and canvas, so no column is added for those."""
        given = self.images.processor
        epoch = None if given.pipeline.seed is None else given.epoch
        return replace(self.images.processor_on(device, **changes), epoch=epoch, adds_notes=False)
