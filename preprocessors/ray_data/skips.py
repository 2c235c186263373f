"""Count, for the driver, the rows that tasks skip, and fail a job that skips what it should not."""

import contextlib
import os
import socket
import threading
from typing import Any

import ray
from ray.data import Dataset
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from preprocessors import files
from preprocessors.errors import Unreachable, all_rows_skipped
from preprocessors.ray_data import internals

_NAME, _COUNTS = "tvprep-skipped-rows", "tvprep/skipped"
_adding = threading.Lock()
_handles: dict[str, Any] = {}  # an actor lives as long as the handle that its creator got
_kept: set[tuple[str, str]] = set()  # the executions and stages for which this process has reported a good row


class _Tally:
    def __init__(self) -> None:
        # For each stage of each running execution: None once it has kept a row, and until then an error for it.
        self._verdicts: dict[str, dict[str, Exception | None]] = {}

    def begin(self, execution: str) -> None:
        """After a restart it knows of none, and so judges none by a part of its rows."""
        self._verdicts[execution] = {}

    def note(self, execution: str, stage: str, error: Exception | None) -> None:
        verdicts = self._verdicts.get(execution, {})
        verdicts[stage] = error and verdicts.get(stage, error)

    def end(self, execution: str) -> Exception | None:
        return next(filter(None, self._verdicts.pop(execution, {}).values()), None)

    def sees(self, path: str) -> bool:
        return os.path.exists(path)


class _RefuseAllSkipped(internals.ExecutionWatcher):
    def began(self, name: str) -> None:
        _ask("begin", name)

    def ended(self, name: str) -> None:
        if error := _ask("end", name):
            raise error


def start(dataset: Dataset) -> None:
    """For a Dataset with a stage that skips rows. One actor, on the driver's node, serves the whole job."""
    internals.watch_executions(dataset, _RefuseAllSkipped)
    try:
        ray.get_actor(_NAME)
    except ValueError:
        tally: Any = ray.remote(_Tally)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        options = {"get_if_exists": True, "num_cpus": 0, "max_restarts": -1, "scheduling_strategy": here}
        _handles[_NAME] = tally.options(name=_NAME, **options).remote()


def add(token: str, count: int) -> None:
    """Each process keeps its own count with the cluster, where that outlives any worker or actor."""
    if ray.is_initialized():
        key = f"{_COUNTS}/{token}/{ray.get_runtime_context().get_worker_id()}"
        with _adding:
            internals.post_number(key, internals.posted_number(key) + count)


def total(token: str) -> int:
    return (
        sum(map(internals.posted_number, internals.posted_keys(f"{_COUNTS}/{token}/"))) if ray.is_initialized() else 0
    )


def note(stage: str, kept: int, skipped: str | None) -> None:
    """In a task, before it hands on any of these rows. `skipped` names one that it did not keep, and the cause."""
    execution = internals.execution_name()
    if execution and (kept or skipped) and (execution, stage) not in _kept:
        _ask("note", execution, stage, None if kept else all_rows_skipped(skipped or ""))
        if kept:
            _kept.add((execution, stage))


def check_node_sees(path: str) -> None:
    """For a file that a task cannot read. If only the driver's node has it, the row is not to blame."""
    if not files.is_uri(path) and not os.path.exists(path) and _ask("sees", path):
        raise Unreachable(
            f"The worker on {socket.gethostname()} cannot see {path}, which the driver's node has. "
            "Put the files on a shared file system or in an object store, or copy them to that path on every node."
        )


def _ask(method: str, *arguments: Any) -> Any:
    """Rows are logged too, so a lost tally must not fail the job."""
    with contextlib.suppress(ValueError, ray.exceptions.RayActorError):
        if ray.is_initialized():
            return ray.get(getattr(ray.get_actor(_NAME), method).remote(*arguments))
    return None
