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

from preprocessors.pipeline.seeds import draw_seed
from preprocessors.processing import ROW_ID, BatchProcessor
from preprocessors.ray_data import batches, internals, mounts, skips, target_columns, wire_format
from preprocessors.ray_data.chunking import in_blocks, in_groups
from preprocessors.ray_data.datasource import ROWS_PER_TASK, own_mode, source_of
from preprocessors.ray_data.executions import Executions
from preprocessors.ray_data.feeding import Emit, Feeder, Transformed
from preprocessors.ray_data.lineage import check_none_is_lost, packed_targets
from preprocessors.ray_data.overlap import overlapped
from preprocessors.ray_data.packed import PackedDatasource, packs_of
from preprocessors.ray_data.resources import Resources
from preprocessors.ray_data.steady_types import SteadyTypes
from preprocessors.storage.format.columns import ARRAY, IMAGE

GPU_BATCH_SIZE = 256
_BATCHES_PER_CALL = 4  # to a GPU actor with a model, which waits only for the first of them
_THREADS_PER_CPU = 2  # fills a core that Ray leaves idle, as it does in the first second of an execution

BlockFunction = Callable[[pa.Table], Iterator[pa.Table]]


@dataclass(frozen=True)
class Stages:
    processor: BatchProcessor  # for the CPU, since the driver may have no GPU
    resources: Resources
    token: str  # under which skipped rows are counted
    error_column: str | None = None  # not for a training worker, which skips those rows
    keeps_paths: bool = False

    @property
    def feeder(self) -> Feeder:
        """For batches that are in hand."""
        return Feeder(self.processor, self.token, error_column=self.error_column)

    @property
    def inputs(self) -> list[str]:
        """All the columns that may be read."""
        return list(dict.fromkeys([*self.feeder.inputs(self.processor.pipeline.plan()), *self._target_inputs]))

    @property
    def outputs(self) -> list[str]:
        processor = self.processor
        labels = [processor.columns.label_column] if processor.pipeline.plan().mixes else []
        return [*processor.image_outputs, *labels, *processor.annotation_outputs(self._target_inputs)]

    @property
    def used_columns(self) -> set[str]:
        return {*self.inputs, *self.outputs}

    def processor_on(self, device: torch.device, **changes: Any) -> BatchProcessor:
        """For a training worker, whose device is not the preprocessor's."""
        decoder = self.resources.decoder if device.type == "cuda" else "cpu"
        return self.processor.with_options(device=device, decoder=decoder, **changes)

    def for_dataset(self, dataset: Dataset, inherit: bool = True) -> "Stages":
        """For the mode and the targets that `dataset` was packed with. With `inherit`, those are the default."""
        pipeline, stored, mode = self.processor.pipeline, packed_targets(dataset), own_mode(dataset)
        if pipeline.targets is None and inherit and pipeline.plan().moves:
            check_none_is_lost(dataset)
        if not stored and not mode:
            return self
        has_exif = any(getattr(source_of(each), "targets_upright", False) for each in internals.datasources(dataset))
        targets = {} if pipeline.targets is None and not inherit else pipeline.targets
        return replace(self, processor=self.processor.for_data(targets, stored, mode, has_exif))

    def without_stale_targets(self, dataset: Dataset) -> Dataset:
        """Packed targets that are not followed would not fit the image that replaces theirs."""
        processor = self.processor
        if not processor.stored or set(processor.columns.inputs).isdisjoint(processor.image_outputs):
            return dataset
        columns = list(internals.known_columns(dataset) or internals.trace(dataset).columns)
        stale = processor.roles(columns, processor.pipeline.plan()).stale.intersection(columns)
        return dataset.drop_columns(sorted(stale)) if stale else dataset

    def add_to(self, dataset: Dataset, name: str, emit: Emit | None, cpu_options: dict[str, Any]) -> Dataset:
        """`emit` makes rows of results that are still on their device, while the next ones are being prepared.

        Without it, the results become columns. `cpu_options` go to `map_batches`.
        """
        resources, cpus = self.resources, max(int(cpu_options.get("num_cpus", 1)), 1)
        feeder = replace(self.start(dataset, cpus), error_column=self.error_column, keeps_paths=self.keeps_paths)
        as_table = SteadyTypes(feeder, emit or _as_columns) if self.error_column else emit or _as_columns
        resources.check_cluster()
        gpu_rows = resources.batch_size or GPU_BATCH_SIZE
        dataset = self._shared_among_tasks(dataset, feeder)

        def transform(block: pa.Table) -> Iterator[pa.Table]:
            torch.set_num_threads(cpus)  # one worker serves tasks of any size
            if emit is None:
                return in_blocks(feeder, block, resources.batch_size, as_table)
            return overlapped(feeder, in_groups(feeder, block, resources.batch_size), as_table)

        def first_half(block: pa.Table) -> Iterator[pa.Table]:
            return wire_format.send(feeder, block, resources.batch_size, resources.decoder == "gpu")

        # CPU stages take whole blocks, because a batch size would stop Ray from fusing them with the read.
        if not resources.on_gpu:
            return map_blocks(dataset, name, transform, batch_size=None, compute=resources.compute, **cpu_options)
        return map_blocks(
            map_blocks(dataset, "PrepareImages", first_half, batch_size=None, **cpu_options),
            name,
            _SecondHalf(feeder, resources.decoder, gpu_rows, as_table),
            batch_size=gpu_rows * (_BATCHES_PER_CALL if emit else 1),
            compute=resources.compute or ActorPoolStrategy(),
            num_gpus=resources.num_gpus or 1,
            num_cpus=0,  # or a few actors could hold every CPU, and wait for ever for tasks that get none
        )

    def start(self, dataset: Dataset, cpus: int = 1) -> Feeder:
        """Check what can be checked on the driver, and give the feeder for tasks of `cpus` CPUs."""
        self._check(dataset)
        processor, options, traced = self.processor, self.processor.pipeline.options, internals.trace(dataset)
        mounts.send(dataset, options.filesystem)
        if options.skips:
            skips.start(dataset)
        processor = replace(processor.with_options(threads=cpus * _THREADS_PER_CPU), seeds_user_code=True)
        counts_rows, has_seed = False, processor.pipeline.seed is not None
        if not has_seed:  # fixed here, so that a task which is run again makes the same blocks
            processor = replace(processor.with_options(seed=draw_seed()), epoch=None)
            counts_rows = traced.repeats or not traced.columns.get(processor.columns.id_column or ROW_ID)
        inputs = [name for name in processor.columns.inputs if name in traced.columns]
        pictures = [name for name in inputs if is_picture(*traced.columns[name])]
        known, executions = internals.known_columns(dataset), Executions(dataset, self.token if has_seed else None)
        return Feeder(processor, self.token, known, executions, counts_rows, pictures, packs_of(dataset))

    def _shared_among_tasks(self, dataset: Dataset, feeder: Feeder) -> Dataset:
        """For Parquet files, in which a million paths would be one task."""
        columns, pipeline = self.processor.columns, self.processor.pipeline
        if not internals.reads_by_size(dataset):
            return dataset
        plan, has_ids = pipeline.plan(), (columns.id_column or ROW_ID) in feeder.known and not feeder.counts_rows
        draws_by_block = pipeline.runs_user_code(plan) or plan.mixes or (plan.draws and not has_ids)
        keeps_blocks = draws_by_block and pipeline.seed is not None  # Others would give that seed other pixels.
        if not keeps_blocks and any(batches.is_text(feeder.known.get(name)) for name in columns.inputs):
            unit = self.resources.batch_size or 1
            dataset = dataset.repartition(target_num_rows_per_block=-(-ROWS_PER_TASK // unit) * unit)
        if draws_by_block:  # Or the order in which files happen to be read would number the tasks.
            dataset.context.execution_options.preserve_order = True
        return dataset

    @property
    def _target_inputs(self) -> list[str]:
        """All that the targets may be read from, whichever of them the data has."""
        annotations = self.processor.annotations
        schema = annotations.schema([*annotations.columns, *annotations.notes, "labels"], None)
        return schema.columns if schema else []

    def _check(self, dataset: Dataset) -> None:
        columns, pipeline = internals.known_columns(dataset), self.processor.pipeline
        if columns:
            self.feeder.check_columns(list(columns), pipeline.plan())
            for name in self.processor.columns.inputs:
                if not batches.holds_images(columns[name]):
                    raise TypeError(
                        f"The column {name!r} holds {columns[name]}. Pass one of tensors, encoded bytes or paths."
                    )
            target_columns.check_types(self.processor.annotations.targets, columns)
        self.processor.annotations.check_needs(pipeline.plan())
        sent = [(f"step {step.name}", step.transform) for step in pipeline.plan().steps] + [("hook", pipeline.hook)]
        sent += [(f"class of {name!r}", declared) for name, declared in self.processor.annotations.targets.items()]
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
    feeder: Feeder
    decoder: str
    batch_size: int
    emit: Emit

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        tables = (table.slice(start, self.batch_size) for start in range(0, len(table), self.batch_size))
        groups = ([done] for own in tables if len((done := wire_format.receive(self._on_gpu, own)()).rows))
        return overlapped(self._on_gpu, groups, self.emit)

    @functools.cached_property
    def _on_gpu(self) -> Feeder:
        processor = self.feeder.processor.with_options(device="cuda", decoder=self.decoder, threads=None)
        return replace(self.feeder, processor=processor)


def _as_columns(done: Transformed, device: torch.device) -> pa.Table:
    return done.merged()


def is_picture(read: internals.Read, name: str) -> bool:
    columns = read.datasource.manifest.columns if isinstance(read.datasource, PackedDatasource) else ()
    kinds = [each.kind for each in columns if each.name == name and each.role == IMAGE]
    return any(kind.encoding == ARRAY and kind.is_picture for kind in kinds)


def map_blocks(dataset: Dataset, name: str, work: BlockFunction, **options: Any) -> Dataset:
    """Ray runs a class in actors and any other callable in tasks, and names the stage after the class."""
    stage = type(name, (_Stage,), {})
    internals.watch_executions(dataset, internals.BlockLimiter)
    internals.watch_executions(dataset, internals.CoreFiller)
    options |= {"batch_format": "pyarrow", "zero_copy_batch": True}
    if isinstance(options.get("compute"), ActorPoolStrategy):
        options["compute"] = internals.on_task_threads(options["compute"])
        return dataset.map_batches(stage, fn_constructor_args=(work,), **options)
    return dataset.map_batches(stage(work), **options)


_turns = threading.RLock()  # an actor may have several calls at once, and user code need not be thread-safe


@dataclass
class _Stage(internals.OurStage):
    work: BlockFunction

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        blocks = self.work(block)
        while True:
            with _turns:
                made = [*itertools.islice(blocks, 1)]
            if not made:
                return
            yield made.pop()
