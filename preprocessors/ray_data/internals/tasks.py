"""What a task knows of itself."""

import copy
from typing import Any, NamedTuple

import ray
import ray.cloudpickle
from ray.data import ActorPoolStrategy, DataContext

from preprocessors.ray_data.internals.access import needed_for

EXECUTION = "tvprep_execution"


class Task(NamedTuple):
    number: int  # the same when Ray runs the task again
    notes: dict[Any, Any]  # ours to fill; lasts as long as the task
    execution: str | None  # its name, where that is watched, and the stage was not fused into a shuffle


@needed_for("Transforming a Dataset")
def current_task() -> Task | None:
    """None on the driver, and in an actor unless its pool is `on_task_threads`."""
    from ray.data._internal.execution.interfaces.task_context import TaskContext

    context = TaskContext.get_current()
    if context is None:
        return None
    return Task(context.task_idx, vars(context).setdefault("tvprep_notes", {}), context.kwargs.get(EXECUTION))


def execution_name() -> str | None:
    """In a task of an execution that is watched. An actor's context is from before the execution had a name."""
    return getattr(current_task(), "execution", None) or DataContext.get_current().get_config(EXECUTION)


def on_task_threads(pool: ActorPoolStrategy) -> ActorPoolStrategy:
    """A pool that calls its UDF on the task's own thread. The UDF must then take turns by itself."""
    pool = copy.copy(pool)
    vars(pool).update(enable_true_multi_threading=True, _enable_true_multi_threading=True)  # the latter since 2.58
    return pool


@needed_for("Transforming a Dataset")
def in_worker() -> bool:
    return ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE


def execution_number() -> int:
    """In a task or actor: how many times the Dataset was executed before. Ray 2.53 does not count that."""
    return getattr(DataContext.get_current(), "_execution_idx", 0)
