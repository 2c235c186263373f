"""Batch inference, with the transform and the model in one process."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import ray
import torch
from ray.data import ActorPoolStrategy, Dataset, Preprocessor, TaskPoolStrategy
from ray.data.preprocessor import PreprocessorNotFittedException
from ray.data.preprocessors import Chain

from preprocessors.pipeline.rows.collation import Nested, unwrapped
from preprocessors.pipeline.rows.user_code import describe
from preprocessors.ray_data import batches, internals, inversion, models, predictions
from preprocessors.ray_data.chains import may_use, members_of, needs_fitting
from preprocessors.ray_data.feeding import Transformed
from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor
from preprocessors.ray_data.resources import Resources
from preprocessors.targets import Declaration
from tensor_extension import is_tensor_type, to_numpy

if TYPE_CHECKING:
    from ray.train import Checkpoint, Result


def predict(
    dataset: Dataset,
    model: Callable[..., Any],
    *,
    preprocessor: "Preprocessor | Checkpoint | Result",
    columns: Sequence[str] | None = None,
    as_list: bool = False,
    prefix: str = "",
    inverse: bool | Mapping[str, Declaration] = False,
    fill: float | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    num_gpus: float | None = None,
    num_cpus: float | None = None,
    compute: ActorPoolStrategy | TaskPoolStrategy | None = None,
) -> Dataset:
    """A lazy Dataset of the model's outputs beside the other columns. The transformed images are left out.

    A tensor or a list becomes the column "prediction". A dict, or a list of dicts, gives a column for each key.

    Args:
        model: A module, or a function without arguments that builds one in each worker. It runs in eval and
            inference mode.
        preprocessor: A `TorchVisionPreprocessor`, or a fitted `Chain` that holds one. Or a checkpoint or a Result
            of `TorchTrainer`, whose preprocessor without random steps is used.
        columns: The model's arguments, in order. By default the outputs of the last `TorchVisionPreprocessor`.
        as_list: Always pass a list of CHW tensors. By default that happens only where their sizes differ.
        prefix: Goes before the name of each new column.
        inverse: Take predictions back to the coordinates of their sources. A dict says what each output is. True
            goes by tv_tensors' classes and the names that torchvision's models use.
        fill: For the pixels of masks and heat maps that the model never saw, as in `Pipeline.inverse`.
        num_cpus: For each CPU task.

    `batch_size`, `device`, `num_gpus` and `compute` default to the preprocessor's.
    """
    members = _members(preprocessor)
    ours = [i for i, member in enumerate(members) if isinstance(member, TorchVisionPreprocessor)]
    if not ours:
        raise TypeError(
            "preprocessor must be tvprep's TorchVisionPreprocessor, a Chain that holds one, or a checkpoint, "
            f"not {preprocessor!r}."
        )
    inputs = members[ours[-1]].output_columns if columns is None else batches.as_names(columns)
    inversion.adapt(members, ours, dataset)
    back = inversion.plan(members, ours[-1], inputs, inverse, fill)
    fused, after = members[ours[-1]], members[ours[-1] + 1 :]
    if any(members[i].processor.pipeline.plan().mixes for i in ours):
        raise ValueError(
            "MixUp and CutMix would blend each image with another. Give predict a preprocessor without them."
        )
    resources = fused.stages.resources
    if device is not None and str(device) != str(resources.device):  # its other options are for its own device
        resources = Resources(device, batch_size=resources.batch_size)
    given: dict[str, Any] = {"batch_size": batch_size, "num_gpus": num_gpus, "compute": compute}
    resources = replace(resources, **{option: value for option, value in given.items() if value is not None})
    images = {name for i in ours for name in members[i].output_columns}
    emit = _Predictor(models.publish(model), after, inputs, images, as_list, prefix, back)
    for member in members[: ours[-1]]:
        dataset = member.transform(dataset)
    if (known := internals.known_columns(dataset)) and not after:
        batches.require(inputs, [*known, *(name for name in fused.output_columns if name not in known)])
    cpu_options = {} if num_cpus is None else {"num_cpus": num_cpus}
    return replace(fused.stages, resources=resources).add_to(dataset, "Predict", emit, cpu_options)


def _members(preprocessor: Any) -> list[Any]:
    train = sys.modules.get("ray.train")  # predict itself needs no Ray Train
    if train and isinstance(preprocessor, train.Checkpoint | train.Result):
        from preprocessors.ray_data.checkpoints import preprocessor_for_inference

        preprocessor = preprocessor_for_inference(preprocessor)
    if isinstance(preprocessor, Chain) and needs_fitting(preprocessor):
        raise PreprocessorNotFittedException("The Chain is not fitted. Call its `fit` before `predict`.")
    return members_of(preprocessor)


@dataclass
class _Predictor:
    model: ray.ObjectRef
    after: list[Preprocessor]  # the members of the Chain between the transform and the model
    inputs: list[str]
    images: set[str]
    as_list: bool
    prefix: str
    back: inversion.Inversion

    def __call__(self, applied: Transformed, device: torch.device) -> pa.Table:
        rows, results = self._through_later_members(self.back.with_annotations(applied, self.images, self.inputs))
        batches.require(self.inputs, [*rows.column_names, *results])
        inputs = [unwrapped(results[name]) if name in results else _tensors(rows[name], device) for name in self.inputs]
        model = models.load(self.model, device).eval()
        try:
            with torch.inference_mode():
                output = model(*(map(list, inputs) if self.as_list else inputs))
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(f"{_too_large(applied, device)} {error}") from error
        except Exception as error:
            error.add_note(f"Raised in the model, which received {' and '.join(map(_describe, inputs))}.")
            raise
        output = self.back.restore(output, rows, applied.name)
        added = {self.prefix + name: column for name, column in predictions.as_columns(output, len(rows)).items()}
        others = [name for name in rows.column_names if name not in (*self.images, *self.back.hidden)]
        if clashes := [name for name in added if name in others]:
            raise ValueError(f"The model's outputs {clashes} would replace columns of the data. Pass a prefix=.")
        return batches.with_columns(rows, added).select([*others, *added])

    def _through_later_members(self, applied: Transformed) -> tuple[pa.Table, dict[str, Any]]:
        """Images leave the device only for a member that may use them."""
        rows, results = batches.as_table(applied.rows), applied.results
        rows = rows.drop_columns([name for name in results if name in rows.column_names])
        for member in self.after:
            if may_use(member, results):
                rows, results = batches.with_results(rows, results), {}
            rows = batches.as_table(member.transform_batch(rows))
        return rows, results


def _tensors(column: pa.ChunkedArray, device: torch.device) -> torch.Tensor | list[torch.Tensor]:
    """Copies, since the model may write into them."""
    values = to_numpy(column) if is_tensor_type(column.type) else np.stack(column.to_numpy())
    if isinstance(values, list):
        return [torch.tensor(row, device=device) for row in values]
    return torch.tensor(values, device=device)


def _describe(argument: Any) -> str:
    return "a list of tensors, as their sizes differ" if isinstance(argument, list) else describe(argument)


def _too_large(applied: Transformed, device: torch.device) -> str:
    images = next(iter(applied.results.values()))
    images = images.leaves[0] if isinstance(images, Nested) else images
    row = max(range(len(images)), key=lambda row: images[row].numel())
    return (
        f"The model does not fit in the memory of {device} with a batch of {len(images)} images. The largest is "
        f"{applied.name(row)}, at {'×'.join(map(str, images[row].shape[-2:]))}. Pass a smaller batch_size."
    )
