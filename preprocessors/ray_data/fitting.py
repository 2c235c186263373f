"""Find the mean and std for `FitNormalize`. Each task sums up its own pixels, and only a few numbers leave it."""

import functools
import graphlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from ray.data import Dataset
from torchvision import transforms as v1

from preprocessors.frontends.tvprep import FitNormalize
from preprocessors.ops.steps import Step
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.rows.collation import tensors_in
from preprocessors.processing import BatchProcessor
from preprocessors.ray_data.feeding import Transformed
from preprocessors.ray_data.stages import Stages

_ROUNDING = float(np.finfo(np.float32).eps)


class Moments(NamedTuple):
    """Of some pixels, in float64, for each channel."""

    pixels: int
    mean: np.ndarray
    squares: np.ndarray  # the sum of the squared distances from the mean, which unlike plain squares loses no digits

    @classmethod
    def of(cls, image: torch.Tensor) -> "Moments":
        values = image.movedim(-3, 0).to("cpu", torch.float64, copy=True).flatten(1).numpy(force=True)
        mean = values.mean(axis=1)
        values -= mean[:, None]
        return cls(values.shape[1], mean, np.einsum("ij,ij->i", values, values))

    def joined(self, other: "Moments") -> "Moments":
        """A grey image counts in every channel, as Normalize would repeat it in each."""
        if len(counts := {len(self.mean), len(other.mean)} - {1}) > 1:
            raise ValueError(f"FitNormalize gets images of {sorted(counts)} channels. Convert them to one mode first.")
        pixels, apart = self.pixels + other.pixels, other.mean - self.mean
        share = other.pixels / pixels
        return Moments(pixels, self.mean + apart * share, self.squares + other.squares + apart**2 * self.pixels * share)


def steps_to_fit(plan: Plan) -> list[FitNormalize]:
    """Each comes after those whose results reach it."""
    order = graphlib.TopologicalSorter[FitNormalize]()
    for view in plan.views.values() or [plan]:
        own = [*dict.fromkeys(step.transform for step in view.steps if type(step.transform) is FitNormalize)]
        for number, step in enumerate(own):
            order.add(step, *own[:number])
    return list(order.static_order())


def fit(step: FitNormalize, stages: Stages, dataset: Dataset) -> None:
    """One pass over `dataset`, whose draws are the same every time."""
    processor = _up_to(step, stages.processor)
    processor = replace(processor.with_options(seed=processor.pipeline.seed or 0), epoch=processor.epoch or 0)
    measure = functools.partial(_measure, processor.image_outputs)
    if stages.error_column:  # Its bad rows are skipped here, and do not count as that.
        stages = replace(stages, error_column=None, token=f"{stages.token}-fit")
    sums = replace(stages, processor=processor).add_to(dataset, "FitNormalize", measure, {})
    total = _total(Moments(row["pixels"], np.array(row["mean"]), np.array(row["squares"])) for row in sums.iter_rows())
    std = np.sqrt(total.squares / total.pixels)
    if not np.isfinite(std).all():
        raise ValueError("FitNormalize gets pixels that are NaN or infinite. Replace those in a step before it.")
    is_constant = std <= _ROUNDING * np.abs(total.mean)  # such as an opaque alpha, which is then only shifted
    step.mean, step.std = total.mean.tolist(), np.where(is_constant, 1, std).tolist()


def _up_to(step: FitNormalize, processor: BatchProcessor) -> BatchProcessor:
    """One whose results are what reaches `step`."""
    plan = processor.pipeline.plan()
    neutral = FitNormalize()  # which refuses what `step` will
    neutral.mean, neutral.std = [0.0], [1.0]

    def before(steps: Sequence[Step], batched: bool) -> Any:
        kept = itertools.takewhile(lambda each: each.transform is not step, steps)
        return v1.Compose([each.transform for each in kept if each.batched == batched])

    views = {name: view.steps for name, view in (plan.views or {"": plan}).items()}
    views = {name: steps for name, steps in views.items() if any(each.transform is step for each in steps)}
    on_rows = {name: before(steps, False) for name, steps in views.items()}
    on_batches = v1.Compose([before(next(iter(views.values())), True), neutral])
    return processor.with_options(transform=on_rows if plan.views else on_rows[""], batch_transform=on_batches)


def _measure(outputs: list[str], done: Transformed, device: torch.device) -> pa.Table:
    found = _total(Moments.of(image) for name in outputs for image in _images(done.results[name]))
    return pa.table({"pixels": [found.pixels], "mean": [found.mean.tolist()], "squares": [found.squares.tolist()]})


def _images(results: Any) -> Iterable[torch.Tensor]:
    """One at a time, so that the float64 copy stays in the cache."""
    for tensor in tensors_in(results):
        yield from tensor if tensor.ndim > 3 else [tensor]


def _total(parts: Iterable[Moments]) -> Moments:
    total = functools.reduce(Moments.joined, parts, Moments(0, np.zeros(1), np.zeros(1)))
    if not total.pixels:
        raise ValueError("No image reaches FitNormalize. Fit on a Dataset that has rows.")
    return total
