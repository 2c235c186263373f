"""The Ray Data preprocessor."""

import copy
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from ray import cloudpickle
from ray.data import Dataset

from preprocessors.codecs import Decoding
from preprocessors.ops.convert import Cast
from preprocessors.ops.lower import Call, Step
from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.pipeline import check_count
from preprocessors.ray_data import batches, skips
from preprocessors.ray_data.internals import StatelessPreprocessor
from preprocessors.ray_data.views import Views


class TorchVisionPreprocessor(StatelessPreprocessor):
    """Apply a torchvision transform to image columns, with fused kernels. Results are CHW.

    The first four arguments are those of Ray's class of this name.

    Args:
        columns: Columns of tensors, encoded bytes, paths or {bytes, path} structs. Name one twice for two views.
        transform: Any callable on one image.
        output_columns: Where the results go; by default they replace `columns`.
        batched: User code in `transform` is called on batches. Native steps still draw for each row.
        batch_transform: Runs after `transform`. User code in it receives one NCHW tensor.
        batch_size: The rows in each of those batches. By default, about 16 MB of results.
        id_column: Names the rows for a seed; by default "row_id", where there is one.
        epoch: Pins the epoch of seeded draws. By default each execution of the Dataset is the next one.
        callable_layout: "HWC" or "CHW": what a function that opens the transform expects of an HWC column.

    `seed`, `layout`, `mode`, `exif`, `draft`, `max_pixels` and `on_error` are as in `Pipeline`.
    """

    def __init__(
        self,
        columns: Sequence[str],
        transform: Callable[..., Any] | None = None,
        output_columns: Sequence[str] | None = None,
        batched: bool = False,
        *,
        batch_transform: Callable[..., Any] | None = None,
        batch_size: int | None = None,
        seed: int | None = None,
        id_column: str | None = None,
        epoch: int | None = None,
        layout: str | None = None,
        callable_layout: str | None = None,
        mode: str = "RGB",
        exif: bool = True,
        draft: bool = False,
        max_pixels: int = Decoding.max_pixels,
        on_error: str = "raise",
    ) -> None:
        super().__init__()
        inputs, outputs = _names(columns), _names(output_columns or columns)
        if len(inputs) != len(outputs):
            raise ValueError(f"The length of columns should match the length of output_columns: {inputs} vs {outputs}.")
        if len(set(outputs)) < len(outputs):
            raise ValueError(f"Two results would go to one column: {outputs}. Give each its own in output_columns.")
        if transform is None and batch_transform is None:
            raise ValueError("There is nothing to do. Pass transform or batch_transform; v2.ToImage() only decodes.")
        if batched and batch_transform is not None:
            raise ValueError("batched=True already calls transform on batches. Drop it, or drop batch_transform.")
        check_count("batch_size", batch_size)
        pipeline = Pipeline(
            None if batched else transform,
            batch_transform=transform if batched else batch_transform,
            seed=seed,
            mode=mode,
            layout=layout,
            exif=exif,
            draft=draft,
            max_pixels=max_pixels,
            on_error=on_error,
            callable_layout=callable_layout if transform is not None else callable_layout or "CHW",
        )
        _check_storable(pipeline.plan().steps)
        self._views = Views(pipeline, inputs, outputs, id_column, epoch, token=uuid.uuid4().hex)
        self._batched, self._batch_size = batched, batch_size

    @property
    def columns(self) -> list[str]:
        return self._views.columns

    @property
    def output_columns(self) -> list[str]:
        return self._views.outputs

    @property
    def torchvision_transform(self) -> Callable[..., Any] | None:
        pipeline = self._views.pipeline
        return pipeline.batch_transform if self._batched else pipeline.transform

    @property
    def batched(self) -> bool:
        return self._batched

    @property
    def skipped(self) -> int:
        """The rows dropped so far under `on_error="skip"`, over all calls and executions."""
        return self._views.pipeline.skipped + skips.add(self._views.token, 0)

    def explain(self, sample: Any = None) -> str:
        """The plan for cells like `sample`, or by default for encoded images."""
        return self._views.pipeline.explain(sample)

    def __repr__(self) -> str:
        extra = None if self._batched else self._views.pipeline.batch_transform
        return (
            f"{type(self).__name__}(columns={self.columns}, output_columns={self.output_columns}, "
            f"transform={self.torchvision_transform!r}{'' if extra is None else f', batch_transform={extra!r}'})"
        )

    # With its columns declared, a Chain fits its other members without running this one. That is
    # right only if no row is dropped.
    def get_input_columns(self) -> list[str]:
        ids = [self._views.id_column] if self._views.id_column else []
        return [] if self._skips else [*self.columns, *ids]

    def get_output_columns(self) -> list[str]:
        return [] if self._skips else self.output_columns

    def transform_dataset(self, dataset: Dataset, batch_size: int | None, resources: dict[str, Any]) -> Dataset:
        check_count("batch_size", batch_size)
        self._check_schema(dataset)
        _check_picklable(self._views.pipeline.plan().steps)
        if self._skips:
            skips.start()
        views = copy.copy(self._views)
        views.pipeline = views.pipeline.with_threads(max(int(resources.get("num_cpus", 1)), 1))
        rows = batch_size or self._batch_size

        def TorchVisionPreprocessor(block: pa.Table) -> Iterator[pa.Table]:  # Ray names the stage after it
            yield from views.apply_in_pieces(block, rows)

        # Whole blocks, because a batch size here would stop Ray from fusing this stage with the read.
        return dataset.map_batches(
            TorchVisionPreprocessor, batch_size=None, batch_format="pyarrow", zero_copy_batch=True, **resources
        )

    def transform_local(self, batch: Any) -> Any:
        if isinstance(batch, np.ndarray):
            return self._views.apply(dict.fromkeys(self.columns, batch))[self.output_columns[0]]
        if not isinstance(batch, pa.Table | pd.DataFrame | Mapping):
            raise ValueError(
                f"transform_batch takes a dict, a DataFrame, an Arrow table or an array, not {type(batch)}."
            )
        return self._views.apply(batch)

    @property
    def _skips(self) -> bool:
        return self._views.pipeline.on_error == "skip"

    def _check_schema(self, dataset: Dataset) -> None:
        """As far as Ray knows it without running anything."""
        schema = dataset.schema(fetch_if_missing=False)
        if schema is None or not schema.names:
            return
        self._views.check_columns(schema.names)
        for name, kind in zip(schema.names, schema.types, strict=True):
            if name in self.columns and not batches.holds_images(kind):
                raise TypeError(f"The column {name!r} holds {kind}. Pass one of tensors, encoded bytes or paths.")


def _names(columns: Sequence[str]) -> list[str]:
    names = [columns] if isinstance(columns, str) else list(columns) if isinstance(columns, Sequence) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"Columns are a list of names, such as ['image'], not {columns!r}.")
    return names


def _check_storable(steps: tuple[Step, ...]) -> None:
    for step in reversed(steps):
        if isinstance(step, Call):
            return
        for op in reversed(step.ops):
            if isinstance(op, Cast):
                if op.dtype == torch.bfloat16:
                    raise ValueError(batches.BFLOAT16)
                return


def _check_picklable(steps: tuple[Step, ...]) -> None:
    for step in steps:
        try:
            cloudpickle.dumps(step.transform)
        except Exception as error:
            raise TypeError(
                f"The step {step.name} cannot be pickled, so it cannot be sent to Ray's workers: {error}. "
                "Create locks, files and connections inside the step, not outside it."
            ) from error
