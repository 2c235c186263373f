"""The transform of one of torchvision's datasets, for a pipeline to run in its place."""

import functools
from collections.abc import Mapping
from typing import Any

from preprocessors.frontends import lower
from preprocessors.ops.steps import Step
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.sources.datasets import torchvision_datasets
from preprocessors.sources.datasets.parts import parts_of


class OwnTransform:
    """A source and its pipeline share one. The pipeline asks it before each batch, so that edits take effect.

    Where it gives no steps although the dataset has a transform, the source runs that as it is written.
    """

    def __init__(self, dataset: Any, has_targets: bool = False, has_rasters: bool = False) -> None:
        self._parts = parts_of(dataset)
        self._has_targets, self._has_rasters = has_targets, has_rasters
        self.is_compiled = False
        self.is_required = False  # by a source that cannot run it

    def __call__(self, after: Any) -> tuple[Step, ...]:
        """Its steps, which go before the transform `after`."""
        first, *others = map(self._steps_of, self._parts)
        # Views share one draw of it. Whether a raster fits the image shows only after it.
        fits = not isinstance(after, Mapping) and not (self._has_rasters and after is not None)
        self.is_compiled = fits and first is not None and all(steps == first for steps in others)
        if self.is_required and not self.is_compiled and (first != () or any(others)):
            raise ValueError("The dataset's transforms, as they are now, must run as written. Make a new Loader.")
        return (self.is_compiled and first) or ()

    def _steps_of(self, part: Any) -> tuple[Step, ...] | None:
        """None if a pipeline would give something else."""
        transform, is_joint = torchvision_datasets.transform_of(part)
        steps = lower(transform)
        if is_joint:  # Python code would get a dict by column, in place of the image and its target.
            return steps if torchvision_datasets.is_wrapped(part) and not _has_code(steps) else None
        return None if steps and self._has_targets else steps  # which it would move, and the dataset does not


@functools.lru_cache(maxsize=16)
def _has_code(steps: tuple[Step, ...]) -> bool:
    return bool(Plan(steps).calls)
