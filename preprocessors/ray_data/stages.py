"""Add the stages that run a preprocessor to a Dataset: CPU tasks, and for CUDA a pool of GPU actors after them."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import torch
from ray import cloudpickle
from ray.data import ActorPoolStrategy, Dataset

from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.seeds import draw_seed
from preprocessors.ray_data import batches, internals, parcels, reach, skips, target_columns
from preprocessors.ray_data.executions import Executions
from preprocessors.ray_data.packed import PackedDatasource
from preprocessors.ray_data.pieces import in_pieces
from preprocessors.ray_data.resources import Resources
from preprocessors.ray_data.views import Applied, Views
from preprocessors.storage.format.columns import ARRAY, IMAGE

GPU_BATCH_SIZE = 256
_THREADS_PER_CPU = 2  # fills a core that Ray leaves idle, as it does in the first second of an execution

Work = Callable[[pa.Table], Iterator[pa.Table]]


@dataclass
class Stages:
    views: Views  # its pipeline is for the CPU, since one for CUDA cannot even be unpickled without a GPU
    make_pipeline: functools.partial[Pipeline]  # makes the same pipeline for other devices
    resources: Resources

    def add_to(
        self,
        dataset: Dataset,
        name: str,
        emit: Callable[[Applied, torch.device], pa.Table],
        cpu_options: dict[str, Any],
    ) -> Dataset:
        """`emit` makes rows of results that are still on their device. `cpu_options` go to `map_batches`."""
        resources, cpus = self.resources, max(int(cpu_options.get("num_cpus", 1)), 1)
        views = self.start(dataset, cpus)
        resources.check_cluster()

        def transform(block: pa.Table) -> Iterator[pa.Table]:
            torch.set_num_threads(cpus)  # one worker serves tasks of any size
            for piece in in_pieces(views, block, resources.batch_size):
                yield emit(piece, torch.device("cpu"))

        def first_half(block: pa.Table) -> Iterator[pa.Table]:
            return parcels.send(views, block, resources.batch_size, resources.decoder)

        # CPU stages take whole blocks, because a batch size would stop Ray from fusing them with the read.
        if not resources.on_gpu:
            return map_blocks(dataset, name, transform, batch_size=None, compute=resources.compute, **cpu_options)
        return map_blocks(
            map_blocks(dataset, "PrepareImages", first_half, batch_size=None, **cpu_options),
            name,
            _SecondHalf(views, self.make_pipeline, resources.decoder, emit),
            batch_size=resources.batch_size or GPU_BATCH_SIZE,
            compute=resources.compute or ActorPoolStrategy(),
            num_gpus=resources.num_gpus or 1,
            num_cpus=0,  # or a few actors could hold every CPU, and wait for ever for tasks that get none
        )

    def start(self, dataset: Dataset, cpus: int = 1) -> Views:
        """Check what can be checked on the driver, and give the views for tasks of `cpus` CPUs."""
        self._check(dataset)
        reach.send(dataset, self.views.pipeline.filesystem)
        if self.views.pipeline.on_error == "skip":
            skips.start(dataset)
        views, traced = self.views, internals.trace(dataset)
        pictures = [name for name in views.columns if name in traced.columns and _is_picture(*traced.columns[name])]
        views = replace(
            views,
            pipeline=views.pipeline.with_threads(cpus * _THREADS_PER_CPU),
            known=internals.known_columns(dataset),
            executions=Executions(dataset, views.token),
            pictures=pictures,
        )
        if views.pipeline.seed is None:  # fixed here, so that a task which is run again makes the same blocks
            views.pipeline.seed, views.epoch = draw_seed(), None
            views.counts_rows = traced.repeats or not traced.columns.get(views.id_column or "row_id")
        return views

    def _check(self, dataset: Dataset) -> None:
        columns = internals.known_columns(dataset)
        if columns:
            self.views.check_columns(list(columns))
            for name in self.views.columns:
                if not batches.holds_images(columns[name]):
                    raise TypeError(
                        f"The column {name!r} holds {columns[name]}. Pass one of tensors, encoded bytes or paths."
                    )
            target_columns.check_types(self.views.annotations.targets, columns)
        pipeline = self.views.pipeline
        self.views.annotations.check_needs(pipeline.plan())
        sent = [(f"step {step.name}", step.transform) for step in pipeline.plan().steps] + [("hook", pipeline.hook)]
        sent += [(f"class of {name!r}", declared) for name, declared in self.views.annotations.targets.items()]
        for what, code in sent:
            try:
                cloudpickle.dumps(code)
            except Exception as error:
                raise TypeError(
                    f"The {what} cannot be pickled, so it cannot be sent to Ray's workers: {error}. "
                    "Create locks, files and connections inside it, not outside."
                ) from error


@dataclass
class _SecondHalf:
    views: Views
    make_pipeline: Callable[..., Pipeline]
    decoder: str
    emit: Callable[[Applied, torch.device], pa.Table]

    def __call__(self, batch: pa.Table) -> Iterator[pa.Table]:
        applied = parcels.receive(self._on_gpu, batch, self.decoder)
        if len(applied.rows):
            yield self.emit(applied, self._on_gpu.pipeline.result_device)

    @functools.cached_property
    def _on_gpu(self) -> Views:
        return replace(self.views, pipeline=self.make_pipeline(device="cuda", decoder=self.decoder))


def _is_picture(read: internals.Read, name: str) -> bool:
    columns = read.datasource.manifest.columns if isinstance(read.datasource, PackedDatasource) else ()
    return any(each.name == name and each.role == IMAGE and each.kind.encoding == ARRAY for each in columns)


def map_blocks(dataset: Dataset, name: str, work: Work, **options: Any) -> Dataset:
    """Ray runs a class in actors and any other callable in tasks, and names the stage after the class."""
    stage = type(name, (_Stage,), {})
    options |= {"batch_format": "pyarrow", "zero_copy_batch": True}
    if isinstance(options.get("compute"), ActorPoolStrategy):
        options["compute"] = internals.on_task_threads(options["compute"])
        return dataset.map_batches(stage, fn_constructor_args=(work,), **options)
    return dataset.map_batches(stage(work), **options)


_turns = threading.RLock()  # an actor may have several calls at once, and user code need not be thread-safe


@dataclass
class _Stage(internals.OurStage):
    work: Work

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        blocks = self.work(block)
        while True:
            with _turns:
                made = [*itertools.islice(blocks, 1)]
            if not made:
                return
            yield made.pop()
