"""Every use of an interface that Ray keeps private. A test in tests/ray_data fails when one changes.

Each is imported inside the function that uses it, under `_needed_for`, so that one that moves fails only its feature.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import itertools
import json
import random
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import ray
import ray.cloudpickle
from ray.data import ActorPoolStrategy, DataContext, DataIterator, Dataset
from ray.data.preprocessor import Preprocessor, SerializablePreprocessorBase

from preprocessors.errors import UnsupportedRay

_EXECUTION = "tvprep_execution"
_POLL_SECONDS = 0.02
_FILE_COLUMNS = {"ImageDatasource": "image", "BinaryDatasource": "bytes"}
_ANNOUNCEMENT = "tvprep_announcement"
_ROW_OPERATIONS = ("Filter", "Limit", "RandomShuffle", "RandomizeBlocks", "Repartition", "StreamingRepartition", "Sort")

# By this class, Ray's prepare_trainer for Transformers knows ready batches.
RayBatches: Any = getattr(ray.data.iterator, "_IterableFromIterator", object)


@contextlib.contextmanager
def _needed_for(feature: str) -> Iterator[None]:
    """A decorator. It explains a module or an attribute of Ray's that is missing, and lets other errors pass."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        owner = error.name if isinstance(error, ImportError) else _module_of(error.obj)
        if (owner or "").partition(".")[0] != "ray":
            raise
        raise UnsupportedRay.for_feature(feature, ray.__version__, error) from error


def _module_of(thing: Any) -> str:
    return thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", "")


def _kind(thing: Any) -> str | None:
    """The name of its class, if that is Ray's. Ray moves its classes far more often than it renames them."""
    return type(thing).__name__ if type(thing).__module__.startswith("ray.") else None


def _field(thing: Any, *names: str) -> Any:
    """By whichever of these names this release of Ray has for it, or None."""
    return next((getattr(thing, name) for name in names if hasattr(thing, name)), None)


class Task(NamedTuple):
    number: int  # the same when Ray runs the task again
    notes: dict[Any, Any]  # ours to fill; lasts as long as the task
    execution: str | None  # its name, where that is watched, and the stage was not fused into a shuffle


@_needed_for("Transforming a Dataset")
def current_task() -> Task | None:
    """None on the driver, and in an actor unless its pool is `on_task_threads`."""
    from ray.data._internal.execution.interfaces.task_context import TaskContext

    context = TaskContext.get_current()
    if context is None:
        return None
    return Task(context.task_idx, vars(context).setdefault("tvprep_notes", {}), context.kwargs.get(_EXECUTION))


def execution_name() -> str | None:
    """In a task of an execution that is watched. An actor's context is from before the execution had a name."""
    return getattr(current_task(), "execution", None) or DataContext.get_current().get_config(_EXECUTION)


def on_task_threads(pool: ActorPoolStrategy) -> ActorPoolStrategy:
    """A pool that calls its UDF on the task's own thread. The UDF must then take turns by itself."""
    pool = copy.copy(pool)
    vars(pool).update(enable_true_multi_threading=True, _enable_true_multi_threading=True)  # the latter since 2.58
    return pool


@_needed_for("Transforming a Dataset")
def in_worker() -> bool:
    return ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE


def execution_number() -> int:
    """In a task or actor: how many times the Dataset was executed before. Ray 2.53 does not count that."""
    return getattr(DataContext.get_current(), "_execution_idx", 0)


def known_columns(dataset: Dataset) -> dict[str, Any]:
    """Each column's type, or None for it, as far as is known without a task. Empty if nothing is."""
    schema = dataset.schema(fetch_if_missing=False)
    if schema is not None:
        return dict(zip(schema.names, schema.types, strict=True))
    source: Any = unchanged_datasource(dataset)  # these readers state no schema
    if (column := _FILE_COLUMNS.get(_kind(source) or "")) and getattr(source, "_partitioning", True) is None:
        return dict.fromkeys([column, *["path"] * source._include_paths])
    return {}


@_needed_for("Finding what a Dataset reads")
def unchanged_datasource(dataset: Dataset) -> Any:
    """What the Dataset reads, if it does nothing else."""
    return _datasource_of(dataset._logical_plan.dag)


@_needed_for("Finding what a Dataset reads")
def datasources(dataset: Dataset) -> list[Any]:
    """All that it reads."""
    return [each for each in map(_datasource_of, dataset._logical_plan.dag.post_order_iter()) if each is not None]


def _datasource_of(step: Any) -> Any:
    return _field(step, "datasource", "_datasource")


@_needed_for("Finding what a Dataset reads")
def reads_by_size(dataset: Dataset) -> bool:
    """Whether it comes from a reader that makes a task for many megabytes, however many rows those are."""
    return any(_kind(step) == "ReadFiles" for step in dataset._logical_plan.dag.post_order_iter())


class OurStage:
    """Marks a UDF of ours, which leaves no target behind."""


def _is_ours(function: Any) -> bool:
    return isinstance(function, OurStage) or OurStage in getattr(function, "__mro__", ())


class Read(NamedTuple):
    schema: Any  # None if Ray does not know it
    datasource: Any  # None for data in memory


class Traced(NamedTuple):
    columns: dict[str, tuple[Read, str]]  # those whose cells are still as they were read, with their names then
    obscured: list[Read]  # whose rows have been through user code
    repeats: bool  # whether a row may come more than once


@_needed_for("Following a Dataset's columns")
def trace(dataset: Dataset) -> Traced:
    return _trace(dataset._logical_plan.dag)


def _trace(step: Any) -> Traced:
    if not step.input_dependencies or _kind(step) == "ReadFiles":
        try:
            read = Read(step.infer_schema(), _datasource_of(step))
        except TypeError:  # its blocks disagree, which whoever reads them reports by row
            return Traced({}, [], True)
        return Traced({name: (read, name) for name in getattr(read.schema, "names", ())}, [], read.datasource is None)
    inputs = [_trace(each) for each in step.input_dependencies]
    columns, obscured = inputs[0].columns, [read for each in inputs for read in each.obscured]
    function = _field(step, "fn", "_fn")
    if _kind(step) == "Union" and all(_is_alike(each.columns, columns) for each in inputs):
        return Traced(columns, obscured, True)
    if _kind(step) == "Zip":  # Ray renames the second's columns where they clash
        return Traced({name: at for each in inputs[::-1] for name, at in each.columns.items()}, obscured, True)
    if _is_ours(function):
        return Traced({}, [], inputs[0].repeats)
    if (kept := _kept_by(step, function, list(columns)) if len(inputs) == 1 else None) is None:
        return Traced({}, obscured + [read for each in inputs for read, _ in each.columns.values()], True)
    return Traced(
        {now: columns[before] for now, before in kept.items() if before in columns}, obscured, inputs[0].repeats
    )


def _kept_by(step: Any, function: Any, names: list[str]) -> dict[str, str] | None:
    """The columns that `step` hands on unchanged, each with its name before. None if that is not known."""
    kept, owner = dict(zip(names, names, strict=True)), getattr(function, "__self__", None)
    if _kind(step) == "Project":
        kept = kept if any(_kind(each) == "StarExpr" for each in step.exprs) else {}
        named: dict[str, str] = {}
        for each in step.exprs:
            inner = each.expr if _kind(each) == "AliasExpr" else each
            kept.pop(inner.name if getattr(each, "_is_rename", False) else each.name, None)
            named |= {each.name: inner.name} if _kind(inner) == "ColumnExpr" else {}
        return kept | named  # last, since one column may take the name that another gives up
    if inspect.isfunction(function) and function.__module__ == Dataset.__module__:  # add_column, drop_columns
        given = inspect.getclosurevars(function).nonlocals
        changed = given.get("cols", [given.get("col")])
    elif isinstance(owner, Preprocessor) and owner.get_input_columns() and owner.get_output_columns():
        changed = owner.get_output_columns()
    else:
        return kept if _kind(step) in (*_ROW_OPERATIONS, "StreamingSplit") else None
    return {name: name for name in names if name not in changed}


def _is_alike(one: dict[str, tuple[Read, str]], other: dict[str, tuple[Read, str]]) -> bool:
    def facts(columns: dict[str, tuple[Read, str]]) -> Any:
        return {name: (getattr(read.schema, "metadata", None), before) for name, (read, before) in columns.items()}

    return facts(one) == facts(other)


@_needed_for("Sharing a value within the cluster")
def agree(key: str, proposal: str) -> str:
    """The first proposal that any process of the cluster made for `key`."""
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, proposal, overwrite=False)
    return internal_kv._internal_kv_get(key).decode()


@_needed_for("Sharing a value within the cluster")
def post_number(key: str, number: int | None) -> None:
    """For any process of the cluster to read. Asking an actor would make Ray start more workers. None removes it."""
    from ray.experimental import internal_kv

    if number is None:
        internal_kv._internal_kv_del(key)
    else:
        internal_kv._internal_kv_put(key, str(number))


@_needed_for("Sharing a value within the cluster")
def posted_number(key: str) -> int:
    from ray.experimental import internal_kv

    return int(internal_kv._internal_kv_get(key) or 0)


@_needed_for("Sharing a value within the cluster")
def posted_keys(prefix: str) -> list[str]:
    from ray.experimental import internal_kv

    return [key.decode() for key in internal_kv._internal_kv_list(prefix)]


class ExecutionWatcher:
    """Gives each execution a name, and tells it to the tasks. It keeps no state, since one may serve several."""

    def began(self, name: str) -> None:
        pass

    def ended(self, name: str) -> None:
        """An exception fails the execution, unlike one from Ray's own last hook."""

    @_needed_for("Transforming a Dataset")
    def before_execution_starts(self, executor: Any) -> None:
        name = vars(executor).setdefault(_EXECUTION, uuid.uuid4().hex)  # one for all watchers
        executor._data_context.set_config(_EXECUTION, name)
        for operator in executor._topology:
            if hasattr(operator, "add_map_task_kwargs_fn"):
                operator.add_map_task_kwargs_fn({_EXECUTION: name}.copy)
        self.began(name)

    @_needed_for("Transforming a Dataset")
    def on_execution_step(self, executor: Any) -> None:
        if all(_field(operator, "has_completed", "completed")() for operator in executor._topology):
            self.ended(vars(executor)[_EXECUTION])

    def after_execution_succeeds(self, executor: Any) -> None:
        pass

    def after_execution_fails(self, executor: Any, error: Exception) -> None:
        pass


class BlockLimiter(ExecutionWatcher):
    """Has Ray end a block at `least_block_bytes`, in a stage of ours and in those that are fused after it.

    A projection would otherwise gather all of a task's output into one block. The rows are the same without this.
    """

    def before_execution_starts(self, executor: Any) -> None:
        size = least_block_bytes(executor._data_context)
        with contextlib.suppress(AttributeError):
            for operator in filter(lambda each: size and hasattr(each, "get_map_transformer"), executor._topology):
                steps = zip(
                    operator._logical_operators, operator.get_map_transformer().get_transform_fns(), strict=False
                )
                for _, step in itertools.dropwhile(lambda pair: not _is_ours(_field(pair[0], "fn", "_fn")), steps):
                    if step.output_block_size_option is None or step.target_max_block_size:
                        step.override_target_max_block_size(size)


def least_block_bytes(context: DataContext) -> int | None:
    """Below Ray's target, so that a block can have a round number of rows without taking more memory."""
    return context.target_max_block_size and context.target_max_block_size * 3 // 4


class CoreFiller(ExecutionWatcher):
    """Ends two waits of Ray's that leave cores idle. The rows are the same without it.

    Ray runs one task at a time for a second, since it has not waited to hear what the cluster has. And it looks
    for finished tasks only ten times a second, and needs two looks to start the next.
    """

    def before_execution_starts(self, executor: Any) -> None:
        _poll_every(_POLL_SECONDS)
        for _ in range(10):
            if self._knows_the_cluster(executor):
                return
            time.sleep(0.002)

    def on_execution_step(self, executor: Any) -> None:
        self._knows_the_cluster(executor)

    def after_execution_succeeds(self, executor: Any) -> None:
        _poll_every(None)

    def after_execution_fails(self, executor: Any, error: Exception) -> None:
        _poll_every(None)

    def _knows_the_cluster(self, executor: Any) -> bool:
        with contextlib.suppress(AttributeError):
            if not executor._resource_manager.get_global_limits().object_store_memory:
                executor._resource_manager._global_limits_last_update_time = 0
                return False
        return True


def _poll_every(seconds: float | None) -> None:
    """For all of this process's executions. None is Ray's own interval."""
    with contextlib.suppress(AttributeError, KeyError):
        state: Any = sys.modules["ray.data._internal.execution.streaming_executor_state"]
        own = vars(state).setdefault("_tvprep_own_interval", state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S)
        state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = min(seconds or own, own)


@_needed_for("Transforming a Dataset")
def watch_executions(dataset: Dataset, watcher: type[ExecutionWatcher]) -> None:
    context: Any = dataset.context
    if hasattr(context, "custom_execution_callback_classes"):
        if watcher not in context.custom_execution_callback_classes:
            context.custom_execution_callback_classes.append(watcher)
        return
    callbacks = importlib.import_module("ray.data._internal.execution.execution_callback")  # before Ray 2.55
    if watcher not in map(type, callbacks.get_execution_callbacks(context)):
        callbacks.add_execution_callback(watcher(), context)


class Ordering(NamedTuple):
    readers: list[Any]  # the datasource of each input, or None for data in memory
    may_change: bool  # whether it has the same rows in whatever order they are read
    shuffles: bool  # whether the user has shuffled or interleaved them
    sorts: bool
    unites: bool


@_needed_for("Loading a Dataset")
def ordering(dataset: Dataset) -> Ordering:
    steps = list(dataset._logical_plan.dag.post_order_iter())
    return Ordering(
        [_datasource_of(step) for step in steps if not step.input_dependencies],
        not any(_goes_by_position(step) for step in steps if step.input_dependencies),
        _is_shuffled(dataset._logical_plan.dag),
        any(map(_sorts, steps)),
        "Union" in map(_kind, steps),
    )


def _is_shuffled(step: Any) -> bool:
    if _kind(step) in ("RandomShuffle", "Mix"):
        return True
    return bool(step.input_dependencies) and not _sorts(step) and all(map(_is_shuffled, step.input_dependencies))


def _sorts(step: Any) -> bool:
    """`groupby` may partition by its keys instead."""
    return _kind(step) == "Sort" or (_kind(step) == "Repartition" and bool(_field(step, "keys", "_keys")))


def _goes_by_position(step: Any) -> bool:
    """As `limit`, `zip`, a seeded `random_sample` and `streaming_train_test_split` do."""
    function = _field(step, "fn", "_fn")
    if inspect.isfunction(function) and function.__module__.startswith("ray."):
        return {"col", "cols"}.isdisjoint(inspect.getclosurevars(function).nonlocals)  # add_column, drop_columns
    maps = ("Project", "MapRows", "MapBatches", "FlatMap", "Download", "ReadFiles", "Union", "Mix", "StreamingSplit")
    if _kind(step) == "Limit" or _kind(step) not in (*_ROW_OPERATIONS, *maps):
        return True
    return _counts_rows(_field(step, "exprs", "predicate_expr", "_predicate_expr"))


def _counts_rows(expression: Any) -> bool:
    if isinstance(expression, list | tuple):
        return any(map(_counts_rows, expression))
    kind = _kind(expression) or ""
    return kind in ("MonotonicallyIncreasingIdExpr", "RandomExpr") or (
        kind.endswith("Expr") and _counts_rows([*vars(expression).values()])
    )


def reads_a_row_a_file(datasource: Any) -> bool:
    return _kind(datasource) in _FILE_COLUMNS


class _Announcer(ExecutionWatcher):
    """Tasks get the announcement as it was at the start, since a rank that leaves early makes the next one at once."""

    @_needed_for("Loading a Dataset")
    def before_execution_starts(self, executor: Any) -> None:
        super().before_execution_starts(executor)
        value, order = executor._data_context.get_config(_ANNOUNCEMENT)
        for number, operator in enumerate(executor._topology):
            if hasattr(operator, "add_map_task_kwargs_fn"):
                operator.add_map_task_kwargs_fn({_ANNOUNCEMENT: value}.copy)
            elif order is not None and _kind(operator) == "InputDataBuffer":
                operator._input_data = _permuted(operator._input_data, order + number)


@_needed_for("Loading a Dataset")
def announce(dataset: Dataset, value: Any, order: int | None) -> None:
    """To the tasks of the next execution. With an `order`, that permutes its files, read tasks and blocks in memory.

    It changes the Dataset, which must be a `private_copy` or a coordinator's.
    """
    dataset.context.set_config(_ANNOUNCEMENT, (value, order))
    watch_executions(dataset, _Announcer)
    for reader in _file_readers(dataset) if order is not None else ():
        listed = vars(reader).setdefault("tvprep_listed", (reader._paths_ref, reader._file_sizes_ref))
        reader._paths_ref, reader._file_sizes_ref = (ray.put(_permuted(ray.get(each), order)) for each in listed)


@_needed_for("Loading a Dataset")
def announcement() -> Any:
    """None outside a task of such an execution."""
    from ray.data._internal.execution.interfaces.task_context import TaskContext

    return (context := TaskContext.get_current()) and context.kwargs.get(_ANNOUNCEMENT)


def latest_announcement() -> Any:
    """For a stage that was fused into a shuffle, whose tasks get only the context."""
    return DataContext.get_current().get_config(_ANNOUNCEMENT, (None, None))[0]


def _permuted(values: Any, key: Any) -> list[Any]:
    return random.Random(key).sample(values, len(values))


def _file_readers(dataset: Dataset) -> list[Any]:
    return [each for each in datasources(dataset) if hasattr(each, "_paths_ref") and hasattr(each, "_file_sizes_ref")]


@_needed_for("Loading a Dataset")
def private_copy(rows: Dataset | DataIterator) -> Dataset:
    """With a context and file lists of its own. All Datasets that are made from one read share those."""
    dataset: Any = rows if isinstance(rows, Dataset) else vars(rows)["_base_dataset"]
    if _file_readers(dataset):
        return ray.cloudpickle.loads(ray.cloudpickle.dumps(dataset))
    dataset = Dataset.copy(dataset)
    dataset._logical_plan = copy.copy(dataset._logical_plan)
    dataset = Dataset.copy(dataset, _deep_copy=True)
    dataset._logical_plan._context = dataset.context
    return dataset


@_needed_for("Loading a Dataset")
def share_of(rows: Any) -> tuple[int, int] | None:
    """Which of how many it is, for an iterator from `streaming_split`."""
    return (rows._output_split_idx, rows.world_size()) if _kind(rows) == "StreamSplitDataIterator" else None


@_needed_for("Loading a Dataset")
def splits_unequally(dataset: Dataset) -> bool:
    step = dataset._logical_plan.dag
    return _kind(step) == "StreamingSplit" and not _field(step, "equal", "_equal")


@_needed_for("Loading a Dataset")
def where_it_runs(rows: Any, function: Callable[[Dataset], Any]) -> Any:
    """The result of `function` on a Dataset, or on an iterator's, which after a split only Ray's coordinator has."""
    if share_of(rows):
        return ray.get(rows._coord_actor.__ray_call__.remote(lambda actor: function(actor._base_dataset)))
    return function(rows if isinstance(rows, Dataset) else rows._base_dataset)


@_needed_for("TorchTrainer")
def is_split(config: Any, name: str) -> bool:
    """Whether a `DataConfig` shares this dataset among the workers, or gives each all of it."""
    return config._datasets_to_split == "all" or name in config._datasets_to_split


@_needed_for("TorchTrainer")
def split_exactly(config: Any, name: str, dataset: Dataset, count: int, nodes: Any) -> list[DataIterator]:
    """As `DataConfig.configure` does, but with every row."""
    from ray.train import DataConfig

    whole = copy.copy(config)
    whole._datasets_to_split = []
    configured: Any = DataConfig.configure(whole, {name: dataset}, 1, None, None)[0][name]
    return configured._base_dataset.streaming_split(
        count, locality_hints=nodes if config._enable_shard_locality else None
    )


@_needed_for("TorchTrainer")
def intercept_train_calls(
    shard: Callable[[str, Callable[[], Any]], Any], stamp: Callable[[bool], Callable[[Any], None]]
) -> None:
    """In a Train worker, have `ray.train.get_dataset_shard` ask `shard`, which gets the name and Ray's own answer.

    `ray.train.report` tells `stamp` whether it has a checkpoint, and gives that to the function which `stamp` returns.
    """
    from ray.train.v2._internal.execution import train_fn_utils  # tasks need not load Ray Train

    class Intercepting(train_fn_utils.DistributedTrainFnUtils):
        def get_dataset_shard(self, dataset_info: Any) -> Any:
            return shard(dataset_info.dataset_name, functools.partial(super().get_dataset_shard, dataset_info))

        def report(self, metrics: Any, checkpoint: Any = None, *rest: Any, **options: Any) -> None:
            add_to, upload = stamp(checkpoint is not None), options.get("checkpoint_upload_fn")
            if checkpoint is not None:

                def upload_and_add(*arguments: Any) -> Any:
                    assert upload is not None
                    add_to(uploaded := upload(*arguments))
                    return uploaded

                if upload and options["checkpoint_upload_mode"].name != "NO_UPLOAD":
                    options["checkpoint_upload_fn"] = upload_and_add
                else:
                    add_to(checkpoint)
            super().report(metrics, checkpoint, *rest, **options)

    train_fn_utils.set_train_fn_utils(Intercepting())


@_needed_for("Looking into Ray's own TorchVisionPreprocessor")
def transform_in(rays_preprocessor: Any) -> Any:
    return rays_preprocessor._torchvision_transform


def may_add_gpus() -> bool:
    return may_add("GPU")


@_needed_for("Waiting for an autoscaler")
def may_add(resource: str) -> bool:
    """Whether an autoscaler might add a node with it. Ray's own do not publish their node types, so any might."""
    from ray._private import ray_constants, state
    from ray.experimental import internal_kv

    limits = state.state.get_max_resources_from_cluster_config()
    if limits is not None:
        return limits.get(resource, 0) > 0
    status = json.loads(internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    if kinds := status.get("autoscaler_report", {}).get("active_nodes"):
        # On a fixed cluster, KubeRay's too, the first autoscaler only watches, and makes up a type for each node.
        return any(not kind.startswith("node_") for kind in kinds)
    return any("ray.io/node-group" in node["Labels"] for node in ray.nodes())  # The second makes no such report.


@_needed_for("Serialising a preprocessor")
def _registrar() -> Callable[..., Any]:
    from ray.data.preprocessors.version_support import SerializablePreprocessor

    return SerializablePreprocessor


class PlainPreprocessor(SerializablePreprocessorBase):
    """Connects Ray's hooks to plain methods, and serialises a subclass as itself, by its attributes."""

    fit_dataset: ClassVar[Callable[..., None]]
    transform_dataset: ClassVar[Callable[..., Dataset]]
    transform_local: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls, identifier: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        with contextlib.suppress(UnsupportedRay):  # until it is serialised
            _registrar()(version=1, identifier=identifier or f"{cls.__module__}.{cls.__qualname__}")(cls)

    def fit_status(self) -> Preprocessor.FitStatus:
        return self.FitStatus.NOT_FITTABLE

    @property
    def _is_fittable(self) -> bool:  # type: ignore[override]
        return self.fit_status() != self.FitStatus.NOT_FITTABLE

    def _fit(self, ds: Dataset) -> Preprocessor:
        self.fit_dataset(ds)
        return self

    def _transform(self, ds: Dataset, batch_size: int | None = None, *args: Any, **resources: Any) -> Dataset:
        resources |= dict(zip(("num_cpus", "memory", "concurrency"), args, strict=False))
        return self.transform_dataset(ds, batch_size, {key: at for key, at in resources.items() if at is not None})

    def _transform_batch(self, data: Any) -> Any:
        return self.transform_local(data)

    def _transform_arrow(self, table: Any) -> Any:
        return self.transform_local(table)

    def _get_serializable_fields(self) -> dict[str, Any]:
        _registrar()
        # Unpickling the class imports and so registers it, before Ray looks its identifier up.
        return {"class": type(self), "state": self.__getstate__()}

    def _set_serializable_fields(self, fields: dict[str, Any], version: int) -> None:
        self.__setstate__(fields["state"])
