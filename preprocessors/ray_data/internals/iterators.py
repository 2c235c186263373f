"""Steer the execution behind an iterator, for one pass of a Loader."""

import copy
import random
from collections.abc import Callable
from typing import Any

import ray
from ray.data import DataContext, DataIterator, Dataset

from preprocessors.ray_data.internals.access import attribute, class_name, needed_for
from preprocessors.ray_data.internals.plans import datasources, unshuffled_inputs
from preprocessors.ray_data.internals.watchers import ExecutionWatcher, watch_executions

_ANNOUNCEMENT = "tvprep_announcement"


class _Announcer(ExecutionWatcher):
    """Tasks get the announcement as it was at the start, since a rank that leaves early makes the next one at once."""

    @needed_for("Loading a Dataset")
    def before_execution_starts(self, executor: Any) -> None:
        super().before_execution_starts(executor)
        value, order = executor._data_context.get_config(_ANNOUNCEMENT)
        for number, operator in enumerate(executor._topology):
            if hasattr(operator, "add_map_task_kwargs_fn"):
                operator.add_map_task_kwargs_fn({_ANNOUNCEMENT: value}.copy)
            elif order is not None and class_name(operator) == "InputDataBuffer":
                operator._input_data = _permuted(operator._input_data, order + number)


@needed_for("Loading a Dataset")
def announce(dataset: Dataset, value: Any, order: int | None) -> None:
    """To the tasks of the next execution. With an `order`, that permutes its files, read tasks and blocks in memory.

    It changes the Dataset, which must be a `private_copy` or a coordinator's.
    """
    dataset.context.set_config(_ANNOUNCEMENT, (value, order))
    watch_executions(dataset, _Announcer)
    for reader in _file_readers(dataset) if order is not None else ():
        listed = vars(reader).setdefault("tvprep_listed", (reader._paths_ref, reader._file_sizes_ref))
        reader._paths_ref, reader._file_sizes_ref = (ray.put(_permuted(ray.get(each), order)) for each in listed)


@needed_for("Loading a mix")
def change_inputs(dataset: Dataset, change: Callable[[Dataset, int | None], Dataset]) -> None:
    """Each that is not shuffled, with its bytes if those are known. In place, instead of the last call's changes."""
    plan = vars(dataset).setdefault("tvprep_plan", dataset._logical_plan)
    inputs = set(map(id, unshuffled_inputs(plan.dag)))

    def changed(step: Any) -> Any:
        if id(step) not in inputs:
            return step
        alone = Dataset._from_parent(dataset, type(plan)(step, dataset.context))
        return change(alone, step.infer_metadata().size_bytes)._logical_plan.dag

    dataset._logical_plan = type(plan)(plan.dag._apply_transform(changed), dataset.context)


@needed_for("Loading a Dataset")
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


@needed_for("Loading a Dataset")
def private_copy(rows: Dataset | DataIterator) -> Dataset:
    """With a context and file lists of its own. All Datasets that are made from one read share those."""
    dataset: Any = rows if isinstance(rows, Dataset) else vars(rows)["_base_dataset"]
    if _file_readers(dataset):
        return ray.get(ray.put(dataset))  # A plain pickle would pin every object that it refers to for ever.
    dataset = Dataset.copy(dataset)
    dataset._logical_plan = copy.copy(dataset._logical_plan)
    dataset = Dataset.copy(dataset, _deep_copy=True)
    dataset._logical_plan._context = dataset.context
    return dataset


@needed_for("Loading a Dataset")
def share_of(rows: Any) -> tuple[int, int] | None:
    """Which of how many it is, for an iterator from `streaming_split`."""
    return (rows._output_split_idx, rows.world_size()) if class_name(rows) == "StreamSplitDataIterator" else None


@needed_for("Loading a Dataset")
def splits_unequally(dataset: Dataset) -> bool:
    step = dataset._logical_plan.dag
    return class_name(step) == "StreamingSplit" and not attribute(step, "equal", "_equal")


@needed_for("Loading a Dataset")
def where_it_runs(rows: Any, function: Callable[[Dataset], Any]) -> Any:
    """The result of `function` on a Dataset, or on an iterator's, which after a split only Ray's coordinator has."""
    if share_of(rows):
        return ray.get(rows._coord_actor.__ray_call__.remote(lambda actor: function(actor._base_dataset)))
    return function(rows if isinstance(rows, Dataset) else rows._base_dataset)
