"""The Ray Data preprocessor."""

import copy
import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from ray.data import ActorPoolStrategy, Dataset, Preprocessor, TaskPoolStrategy
from ray.data.preprocessor import PreprocessorNotFittedException

from preprocessors import files
from preprocessors.codecs import Decoding
from preprocessors.ops.convert import NOT_FITTED, Cast
from preprocessors.ops.steps import Call, Step
from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.arguments import explains_keywords
from preprocessors.pipeline.seeds import draw_seed
from preprocessors.pipeline.tracking.annotations import Annotations
from preprocessors.pipeline.tracking.hooks import Hook
from preprocessors.processing import BatchProcessor, ColumnSpec
from preprocessors.ray_data import batches, fitting, internals, skips, steady_types, target_columns
from preprocessors.ray_data.internals import PlainPreprocessor
from preprocessors.ray_data.migration import migrated
from preprocessors.ray_data.resources import Resources
from preprocessors.ray_data.restoring import InversePlan, Restorer, own_targets
from preprocessors.ray_data.stages import Stages, map_blocks
from preprocessors.targets import Declaration

_IDENTIFIER = "preprocessors.ray_data.preprocessor.TorchVisionPreprocessor"  # in serialised ones, so it never changes


class TorchVisionPreprocessor(PlainPreprocessor, identifier=_IDENTIFIER):
    """A Ray Data preprocessor for image columns. Results are CHW.

    Args:
        columns: The image columns. Name one twice for two views.
        output_columns: Where the results go. By default they replace `columns`.
        batched: Call user code in `transform` on batches.
        batch_size: The rows in those batches. By default about 16 MiB of results, or 256 on a GPU.
        replay_column: Take the draws from an earlier `params_column`.
        id_column: Identifies rows for the seed; by default "row_id", if present.
        epoch: Pins the epoch of seeded draws.
        error_column: Keep each bad row, with null results and its cause in this column.
        num_gpus: Each GPU actor's share; by default 1.
        compute: The actor pool, such as `ActorPoolStrategy(size=4)`.
        label_column, targets, params_column: As for `Loader`.
        transform, batch_transform, hook, seed, layout, callable_layout, mode, exif, draft, max_pixels, filesystem,
            on_error, device, decoder: As for `Pipeline`.

    Notes:
        The first four arguments are those of Ray's class of this name. `transform_batch` takes a dict, a DataFrame, an
        Arrow table or an array, runs on the caller's CPU, and returns a new one of the same kind. `serialize` stores
        the arguments, with any lambdas, but not `filesystem`.

        A transform that returns a list or a dict makes a column for each member, such as "image_0". With several
        results, each has targets of its own, such as "a_boxes". Boxes, keypoints and instance masks come back as
        variable-shaped tensors, beside columns such as "boxes_format" and "boxes_canvas_size". In a `Chain`, give each
        preprocessor that moves pixels the targets, in the format that they have by then.

        Datasets made from one read share the count of executions. Without row ids, Ray's task index and a running count
        stand in, so another split into blocks draws differently. The global generators, and those that steps hold, are
        seeded from the rows. Draws go by a row's block in user code and in MixUp and CutMix.

        With `error_column`, every block has the same types, so images whose size may vary are variable-shaped. A row
        that has a cause already keeps it, and is not run. Such rows are not counted in `skipped`.

        A task uses two threads for each CPU that it reserves, and up to 96 that fetch remote files. `concurrency`, or a
        `num_cpus` other than the read's, stops Ray from fusing it with the read. Paths in memory or after a `map` take
        a task for each block, so repartition them if those are few. A batch that spans two blocks is copied. While it
        runs, the driver looks for finished tasks 50 times a second, and not 10.

        In `Chain.transform_batch`, Ray's Arrow-based members fail on a dict that holds images. Pass a table.
    """

    __module__ = "preprocessors"  # what a pickle names, wherever this file lies

    @explains_keywords()
    def __init__(
        self,
        columns: Sequence[str],
        transform: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        output_columns: Sequence[str] | None = None,
        batched: bool = False,
        *,
        batch_transform: Callable[..., Any] | None = None,
        batch_size: int | None = None,
        label_column: str = "label",
        targets: Mapping[str, Declaration] | None = None,
        hook: Hook | None = None,
        params_column: str | None = None,
        replay_column: str | None = None,
        seed: int | None = None,
        id_column: str | None = None,
        epoch: int | None = None,
        layout: str | None = None,
        callable_layout: str | None = None,
        mode: str | None = None,
        exif: bool | None = None,
        draft: bool = False,
        max_pixels: int = Decoding.max_pixels,
        filesystem: files.FileSystem = None,
        on_error: str = "raise",
        error_column: str | None = None,
        device: str | torch.device = "cpu",
        decoder: str = "cpu",
        num_gpus: float | None = None,
        compute: ActorPoolStrategy | TaskPoolStrategy | None = None,
    ) -> None:
        arguments: dict[str, Any] = {
            name: value for name, value in locals().items() if name not in ("self", "__class__")
        }
        super().__init__()
        if callable(columns):
            raise ValueError("The image columns come first, as in TorchVisionPreprocessor(['image'], transform).")
        inputs, outputs = batches.as_names(columns), batches.as_names(output_columns or columns)
        if len(inputs) != len(outputs):
            raise ValueError(f"The length of columns should match the length of output_columns: {inputs} vs {outputs}.")
        if len(set(outputs)) < len(outputs):
            raise ValueError(f"Two results would go to one column: {outputs}. Give each its own in output_columns.")
        if isinstance(transform, Mapping):
            if len(inputs) > 1 or output_columns or batched:
                raise ValueError("A dict of transforms takes one column and names its own outputs. Drop the rest.")
            outputs = list(transform)[:1]
        if transform is None and batch_transform is None:
            raise ValueError("There is nothing to do. Pass transform or batch_transform; v2.ToImage() only decodes.")
        if batched and batch_transform is not None:
            raise ValueError("batched=True already calls transform on batches. Drop it, or drop batch_transform.")
        if not isinstance(epoch, int | np.integer | None):
            raise ValueError(f"epoch must be an integer or None, not {epoch!r}.")
        if error_column is not None and on_error != "raise":
            raise ValueError(f"error_column keeps bad rows, so it cannot go with on_error={on_error!r}. Pass one.")
        root = files.root_of(filesystem)
        arguments["filesystem"] = root and str(root)  # as plain text, so that no pickle holds its credentials
        pipeline = Pipeline(
            None if batched else transform,
            batch_transform=cast(Any, transform) if batched else batch_transform,
            targets=targets,
            hook=hook,
            seed=seed,
            mode=mode,
            layout=layout,
            exif=exif,
            draft=draft,
            max_pixels=max_pixels,
            filesystem=arguments["filesystem"],
            on_error=on_error if error_column is None else "skip",
            callable_layout=callable_layout if transform is not None else callable_layout or "CHW",
        )
        annotations = Annotations(pipeline.targets or {}, params_column, replay_column, staying=pipeline.staying)
        if targets is not None:  # or else the dataset may bring some
            annotations.check_needs(pipeline.plan())
        spec = ColumnSpec(tuple(inputs), tuple(outputs), id_column, label_column)
        processor = BatchProcessor(pipeline, spec, annotations, epoch, adds_notes=True)
        self._token = uuid.uuid4().hex
        resources = Resources(device, decoder, num_gpus, compute, batch_size)
        self.stages = Stages(processor, resources, self._token, error_column)
        if error_column is not None and (
            not isinstance(error_column, str) or error_column in {"", *self.stages.used_columns}
        ):
            raise ValueError(f"error_column must be the name of a column of its own, not {error_column!r}.")
        # Copies, since the caller may go on to use its lists for something else.
        self._arguments: dict[str, Any] = arguments | {"columns": inputs, "output_columns": output_columns and outputs}
        self._arguments["targets"] = copy.copy(targets)

    def __getstate__(self) -> dict[str, Any]:
        """The public arguments, so that no stored preprocessor depends on how this package is laid out."""
        return {name: value for name, value in super().__getstate__().items() if name != "stages"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state if "_arguments" in state else migrated(state))

    @functools.cached_property
    def stages(self) -> Stages:
        """Of a copy. They wait for its first use, since a transform that refers to it is restored only after it."""
        return replace(TorchVisionPreprocessor(**self._arguments).stages, token=self._token)

    @property
    def processor(self) -> BatchProcessor:
        return self.stages.processor

    @property
    def columns(self) -> list[str]:
        return list(self.processor.columns.inputs)

    @property
    def output_columns(self) -> list[str]:
        return self.processor.image_outputs

    @property
    def torchvision_transform(self) -> Any:
        return self._arguments["transform"]

    @property
    def batched(self) -> bool:
        return self._arguments["batched"]

    @property
    def skipped(self) -> int:
        """The rows dropped so far, over all executions."""
        return self.processor.pipeline.skipped + skips.total(self.stages.token)

    def fit_status(self) -> Preprocessor.FitStatus:
        """That of its `FitNormalize` steps, which another preprocessor that shares them may have fitted."""
        if (plan := self.processor.pipeline.plan()).unfitted:
            return self.FitStatus.NOT_FITTED
        return self.FitStatus.FITTED if fitting.steps_to_fit(plan) else self.FitStatus.NOT_FITTABLE

    def explain(self, sample: Any = None) -> str:
        """The plan for cells like `sample`, or by default for encoded images."""
        plan = self.processor.pipeline.explain(sample)
        if self.stages.resources.on_gpu:
            return f"{plan}\nIn a Dataset, GPU actors run everything after the last user code on single rows."
        return plan

    def inverse(
        self,
        data: Any,
        params: Any = None,
        *,
        targets: Mapping[str, Declaration] | None = None,
        view: str | None = None,
        fill: float | None = None,
    ) -> Any:
        """Take predictions back to the coordinates of their source images.

        Args:
            data: A Dataset or a batch with `params_column`, or a list beside `params`.
            view: Which of several results the predictions are for.
            params, targets, fill: As for `Pipeline.inverse`.

        Notes:
            The result is of the same kind as `data`. Coordinates are taken to be on the transformed image, unless a
            column such as "boxes_canvas_size" gives another canvas.
        """
        way = self.inverse_plan(view)
        if params is not None:
            return way.restore(data, params, targets, fill)
        if way.params_column is None:
            raise ValueError("inverse needs each row's draws. Make the preprocessor with params_column='params'.")
        if targets is None:
            targets = own_targets(
                self.processor.annotations.targets, self.processor.prefix(view or self.output_columns[0])
            )
        if not Annotations(targets).targets:
            raise ValueError("Say which columns hold the predictions, such as targets={'found': Boxes('XYXY')}.")
        if isinstance(data, pa.Table | pd.DataFrame | Mapping):
            return Restorer(way, targets, fill, {}, self.stages.error_column).apply(data)
        if not isinstance(data, Dataset):
            raise TypeError(f"inverse takes a Dataset, a batch, or predictions and their params, not {type(data)}.")
        restorer = Restorer(way, targets, fill, internals.known_columns(data), self.stages.error_column)
        if restorer.known:
            restorer.check(list(restorer.known))
            target_columns.check_types(targets, restorer.known)
        return map_blocks(data, "Inverse", restorer, batch_size=None)

    def with_stages(self, stages: Stages) -> "TorchVisionPreprocessor":
        """A copy for use in this process, whose skipped rows count as this one's."""
        other = copy.copy(self)
        other.stages = stages
        return other

    def with_annotations(self, annotations: Annotations) -> "TorchVisionPreprocessor":
        return self.with_stages(replace(self.stages, processor=self.processor.with_annotations(annotations)))

    def with_a_seed(self) -> "TorchVisionPreprocessor":
        """One whose draws do not depend on the process that runs it."""
        if self._arguments["seed"] is not None:
            return self
        other = copy.copy(self)
        other._arguments = self._arguments | {"seed": draw_seed(), "epoch": None}
        return other

    def signature(self) -> tuple[Any, ...]:
        """Equal for preprocessors that give the same results."""
        pipeline = self.processor.pipeline
        options = pipeline.options, pipeline.targets, pipeline.hook, pipeline.seed, self.stages.error_column
        return self.columns, self.output_columns, pipeline.plan().steps, options

    def inverse_plan(self, view: str | None = None) -> InversePlan:
        """Raises for a transform that no row could be taken back through."""
        processor, pipeline = self.processor, self.processor.pipeline.replace(threads=1)
        several = len(processor.columns.outputs) > 1 or bool(pipeline.plan().views)
        if view not in self.output_columns and (view is not None or len(self.output_columns) > 1):
            raise ValueError(f"Each result has an inverse of its own. Set view= to one of {self.output_columns}.")
        view = view or self.output_columns[0]
        if isinstance(pipeline.transform, Mapping):
            pipeline.transform = pipeline.transform[view]
        for step in pipeline.plan().steps:
            if isinstance(step, Call):
                raise ValueError(
                    f"Nothing can be restored: the step {step.name} runs as written, and may move pixels. "
                    "Register it as an operation."
                )
        return InversePlan(pipeline, processor.annotations.params_column, view if several else None)

    def __repr__(self) -> str:
        extra = self._arguments["batch_transform"]
        return (
            f"{type(self).__name__}(columns={self.columns}, output_columns={self.output_columns}, "
            f"transform={self.torchvision_transform!r}{'' if extra is None else f', batch_transform={extra!r}'})"
        )

    # With its columns declared, a Chain fits its other members without running this one. That is
    # right only if no row is dropped.
    def get_input_columns(self) -> list[str]:
        return [] if self._arguments["on_error"] == "skip" else self.stages.inputs

    def get_output_columns(self) -> list[str]:
        errors = filter(None, [self.stages.error_column])
        return [] if self._arguments["on_error"] == "skip" else [*self.stages.outputs, *errors]

    def fit_dataset(self, dataset: Dataset) -> None:
        batches.check_is_dataset(dataset)
        stages = self.stages.for_dataset(dataset)
        for number, step in enumerate(fitting.steps_to_fit(self.processor.pipeline.plan())):
            fitting.fit(step, stages, dataset)
            suffix = f"#{number}" if number else ""
            self.stats_ |= {f"mean{suffix}": step.mean, f"std{suffix}": step.std}
        if self.processor.pipeline.plan().unfitted:  # in a branch
            raise ValueError(NOT_FITTED)

    def transform_dataset(self, dataset: Dataset, batch_size: int | None, resources: dict[str, Any]) -> Dataset:
        batches.check_is_dataset(dataset)
        plan = self.processor.pipeline.plan()
        for view in plan.views.values() or [plan]:
            _check_storable(view.steps)
        stages = self.stages.for_dataset(dataset)
        dataset = stages.without_stale_targets(dataset)
        if batch_size is not None:
            stages = replace(stages, resources=replace(stages.resources, batch_size=batch_size))
        return stages.add_to(dataset, type(self).__name__, None, resources)

    def transform_local(self, batch: Any) -> Any:
        feeder, plan = self.stages.feeder, self.processor.pipeline.plan()
        if plan.unfitted:
            raise PreprocessorNotFittedException(NOT_FITTED)
        if isinstance(batch, np.ndarray):
            if feeder.error_column:
                raise ValueError(
                    f"An array has no place for error_column. Pass a dict: {{{self.columns[0]!r}: array}}."
                )
            return feeder.transform(dict.fromkeys(self.columns, batch), plan).merged()[self.output_columns[0]]
        if not isinstance(batch, pa.Table | pd.DataFrame | Mapping):
            raise ValueError(
                f"transform_batch takes a dict, a DataFrame, an Arrow table or an array, not {type(batch)}."
            )
        return steady_types.merged(feeder, feeder.transform(batch, plan))


def _check_storable(steps: tuple[Step, ...]) -> None:
    for step in reversed(steps):
        if isinstance(step, Call):
            return
        for op in reversed(step.ops):
            if isinstance(op, Cast):
                if op.dtype == torch.bfloat16:
                    raise ValueError(batches.BFLOAT16)
                return
