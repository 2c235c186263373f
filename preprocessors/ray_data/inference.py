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

from preprocessors import files
from preprocessors.pipeline.arguments import explains_keywords
from preprocessors.pipeline.rows.collation import Nested, unwrapped
from preprocessors.pipeline.rows.user_code import describe
from preprocessors.ray_data import batches, internals, inversion, models, predictions
from preprocessors.ray_data.chains import declared_columns, lacks_input, may_use, members_of, needs_fitting
from preprocessors.ray_data.error_column import Causes, with_nulls
from preprocessors.ray_data.feeding import KEPT_PATHS, Transformed
from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor
from preprocessors.ray_data.resources import Resources
from preprocessors.targets import Declaration
from tensor_extension import is_tensor_type, to_numpy

if TYPE_CHECKING:
    from ray.train import Checkpoint, Result


@explains_keywords(concurrency="Pass compute=, such as ray.data.ActorPoolStrategy(size=4).")
def predict(
    dataset: Dataset,
    model: Callable[..., Any],
    *,
    preprocessor: "Preprocessor | Checkpoint | Result",
    columns: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    as_list: bool = False,
    prefix: str = "",
    inverse: bool | Mapping[str, Declaration] = False,
    fill: float | None = None,
    filesystem: files.FileSystem = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    num_gpus: float | None = None,
    num_cpus: float | None = None,
    compute: ActorPoolStrategy | TaskPoolStrategy | None = None,
) -> Dataset:
    """A lazy Dataset with the outputs of `model` beside the other columns of `dataset`.

    Args:
        preprocessor: A `TorchVisionPreprocessor`, a fitted `Chain`, or a checkpoint or Result of `TorchTrainer`.
        columns: The model's arguments. By default the transform's outputs.
        outputs: The keys to keep of what the model returns.
        as_list: Pass a list of images even where their sizes match.
        prefix: Goes before each new column's name.
        inverse: Take predictions back to the source images. A dict declares the outputs; True goes by torchvision's
            names.
        fill: As for `Pipeline.inverse`.
        num_cpus: For each task.
        filesystem, batch_size, device, num_gpus, compute: By default the preprocessor's.

    Notes:
        `model` is any callable on a batch, which is copied, or a function without arguments that builds one in each
        worker. It runs in inference mode on a thread of its own, and the modules that it is or holds are on the device
        and in eval mode. A worker keeps its last two models. With several views it gets an argument for each.

        A tensor or a list becomes the column "prediction". A dict, a named tuple, a ModelOutput or a list of dicts
        gives a column for each key. The transformed images are left out, and paths that they replaced come back. With
        `error_column`, a bad row never reaches the model, and gets nulls.

        `inverse=True` takes "boxes" for XYXY, "keypoints" for points, and "masks", "out", "aux" or the only tensor for
        heat maps if they are floats, and otherwise for masks. The preprocessor's targets come out in the same frame.

        In a `Chain`, the model runs with the last `TorchVisionPreprocessor`. A member is left out for data that has
        none of its input columns. Of a checkpoint's preprocessors, the one without random steps is taken.
    """
    batches.check_is_dataset(dataset)
    members = _members(preprocessor)
    ours = [i for i, member in enumerate(members) if isinstance(member, TorchVisionPreprocessor)]
    if not ours:
        raise TypeError(
            "preprocessor must be tvprep's TorchVisionPreprocessor, a Chain that holds one, or a checkpoint, "
            f"not a {type(preprocessor).__name__}. Wrap a transform as TorchVisionPreprocessor(['image'], transform)."
        )
    inputs = members[ours[-1]].output_columns if columns is None else batches.as_names(columns)
    outputs = None if outputs is None else batches.as_names(outputs)
    for i in ours:
        members[i] = _for_predictions(members[i], filesystem)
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
    published, errors = models.publish(model, inputs), fused.stages.error_column
    emit = _Predictor(published, after, inputs, outputs, images, as_list, prefix, back, errors)
    for member in members[: ours[-1]]:
        dataset = _through(member, dataset)
    if (known := internals.known_columns(dataset)) and not after:
        batches.require(inputs, [*known, *(name for name in fused.output_columns if name not in known)])
    cpu_options = {} if num_cpus is None else {"num_cpus": num_cpus}
    return replace(fused.stages, resources=resources).add_to(dataset, "Predict", emit, cpu_options)


def _members(preprocessor: Any) -> list[Any]:
    train = sys.modules.get("ray.train")  # predict itself needs no Ray Train
    if train and isinstance(preprocessor, train.Checkpoint | train.Result):
        from preprocessors.ray_data.checkpoints import preprocessor_for_inference

        preprocessor = preprocessor_for_inference(preprocessor)
    if isinstance(preprocessor, Preprocessor) and needs_fitting(preprocessor):
        name = type(preprocessor).__name__
        raise PreprocessorNotFittedException(f"The {name} is not fitted. Call its `fit` before `predict`.")
    return members_of(preprocessor)


def _for_predictions(member: TorchVisionPreprocessor, filesystem: files.FileSystem) -> TorchVisionPreprocessor:
    processor = member.processor
    if filesystem is not None:
        root = files.root_of(filesystem)
        processor = processor.with_options(filesystem=root and str(root))
    return member.with_stages(replace(member.stages, processor=processor, keeps_paths=True))


def _through(member: Preprocessor, dataset: Dataset) -> Dataset:
    """A member before the model's stage. It is left out for data that has none of its columns."""
    if isinstance(member, TorchVisionPreprocessor) or declared_columns(member) is None:
        return member.transform(dataset)
    if known := internals.known_columns(dataset):
        return dataset if lacks_input(member, known) else member.transform(dataset)

    def transform(rows: Any) -> Any:
        return rows if lacks_input(member, rows.column_names) else member.transform_batch(rows)

    return dataset.map_batches(transform, batch_size=None, batch_format="pyarrow")


@dataclass
class _Predictor:
    model: ray.ObjectRef
    after: list[Preprocessor]  # the members of the Chain between the transform and the model
    inputs: list[str]
    outputs: list[str] | None
    images: set[str]
    as_list: bool
    prefix: str
    back: inversion.Inversion
    error_column: str | None

    def __call__(self, applied: Transformed, device: torch.device) -> pa.Table:
        rows, results = self._through_later_members(self.back.with_annotations(applied, self.images, self.inputs))
        good = None
        if self.error_column:  # A later member may have dropped rows, or lost the type of a column of nulls.
            causes = Causes.of(rows, self.error_column)
            rows, good = batches.with_results(rows, {self.error_column: causes}), causes.good
        given = rows if good is None else rows.take(good)
        found = self._predict(given, results, applied, device) if len(given) else {}
        added = {self.prefix + name: column for name, column in with_nulls(found, good, len(rows)).items()}
        paths = {name.removeprefix(KEPT_PATHS): name for name in rows.column_names if name.startswith(KEPT_PATHS)}
        others = [name for name in rows.column_names if name not in (*self.images, *self.back.hidden, *paths.values())]
        if clashes := [name for name in added if name in others]:
            raise ValueError(f"The model's outputs {clashes} would replace columns of the data. Pass a prefix=.")
        table: pa.Table = batches.with_results(rows, {name: rows[hidden] for name, hidden in paths.items()} | added)
        return table.select([*dict.fromkeys([*paths, *others, *added])])

    def _predict(
        self, rows: pa.Table, results: dict[str, Any], applied: Transformed, device: torch.device
    ) -> dict[str, pa.Array]:
        batches.require(self.inputs, [*rows.column_names, *results])
        inputs = [unwrapped(results[name]) if name in results else _tensors(rows[name], device) for name in self.inputs]
        model = models.load(self.model, device)
        try:
            output = model(*(map(list, inputs) if self.as_list else inputs))
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(f"{_too_large(applied, device)} {error}") from error
        except Exception as error:
            received = " and ".join(map(_describe, inputs))
            error.add_note(f"Raised in the model, which received {received}.{self._remedies(inputs)}")
            raise
        output = output if self.outputs is None else predictions.chosen(output, self.outputs)
        return predictions.as_columns(self.back.restore(output, rows, applied.name), len(rows))

    def _remedies(self, inputs: list[Any]) -> str:
        """For the steps that a transform most often lacks."""
        text = ""
        if not self.as_list and any(isinstance(each, list) for each in inputs):
            text += " If it takes one tensor, give the images one size, as with Resize and then CenterCrop."
        first = inputs[0][0] if isinstance(inputs[0], list) else inputs[0]
        if getattr(first, "dtype", None) == torch.uint8:
            text += " If it takes floats, end the transform with ToDtype(torch.float32, scale=True) and Normalize."
        return text

    def _through_later_members(self, applied: Transformed) -> tuple[pa.Table, dict[str, Any]]:
        """Images leave the device only for a member that may use them."""
        rows, results = batches.as_table(applied.rows), applied.results
        rows = rows.drop_columns([name for name in results if name in rows.column_names])
        for member in self.after:
            if lacks_input(member, [*rows.column_names, *results]):
                continue
            if may_use(member, results):
                rows, results = applied._replace(rows=rows, results=results).merged(), {}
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
