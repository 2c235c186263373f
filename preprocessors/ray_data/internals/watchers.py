"""Hooks into the executions of a Dataset."""

import contextlib
import importlib
import itertools
import sys
import time
import uuid
from typing import Any

from ray.data import DataContext, Dataset

from preprocessors.ray_data.internals.access import attribute, needed_for
from preprocessors.ray_data.internals.plans import is_ours
from preprocessors.ray_data.internals.tasks import EXECUTION

_POLL_SECONDS = 0.02


class ExecutionWatcher:
    """Gives each execution a name, and tells it to the tasks. It keeps no state, since one may serve several."""

    def began(self, name: str) -> None:
        pass

    def ended(self, name: str) -> None:
        """An exception fails the execution, unlike one from Ray's own last hook."""

    @needed_for("Transforming a Dataset")
    def before_execution_starts(self, executor: Any) -> None:
        name = vars(executor).setdefault(EXECUTION, uuid.uuid4().hex)  # one for all watchers
        executor._data_context.set_config(EXECUTION, name)
        for operator in executor._topology:
            if hasattr(operator, "add_map_task_kwargs_fn"):
                operator.add_map_task_kwargs_fn({EXECUTION: name}.copy)
        self.began(name)

    @needed_for("Transforming a Dataset")
    def on_execution_step(self, executor: Any) -> None:
        if all(attribute(operator, "has_completed", "completed")() for operator in executor._topology):
            self.ended(vars(executor)[EXECUTION])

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
                for _, step in itertools.dropwhile(lambda pair: not is_ours(attribute(pair[0], "fn", "_fn")), steps):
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


@needed_for("Transforming a Dataset")
def watch_executions(dataset: Dataset, watcher: type[ExecutionWatcher]) -> None:
    context: Any = dataset.context
    if hasattr(context, "custom_execution_callback_classes"):
        if watcher not in context.custom_execution_callback_classes:
            context.custom_execution_callback_classes.append(watcher)
        return
    callbacks = importlib.import_module("ray.data._internal.execution.execution_callback")  # before Ray 2.55
    if watcher not in map(type, callbacks.get_execution_callbacks(context)):
        callbacks.add_execution_callback(watcher(), context)
