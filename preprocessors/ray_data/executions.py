"""Number the executions of a Dataset, since each is an epoch."""

import functools
import itertools
import uuid
from typing import Any

from ray.data import Dataset

from preprocessors.ray_data import internals

_READ = "tvprep.read"  # in the context that all Datasets made from one read share


class Executions:
    """Part of a stage. Ray pickles a stage anew for each execution, and gives a retried task the same copy.

    Ray's own count stands still for `materialize`, `split` and writes, so each copy claims the first free number.
    The stages of one `token` share the count, and within an execution the number. Without one, none is shared.
    """

    def __init__(self, dataset: Dataset, token: str | None) -> None:
        internals.watch_executions(dataset, internals.ExecutionWatcher)
        if dataset.context.get_config(_READ) is None:
            dataset.context.set_config(_READ, uuid.uuid4().hex)
        self._series = f"tvprep/executions/{dataset.context.get_config(_READ)}/{token or uuid.uuid4().hex}"
        self._shares, self._copy = token is not None, ""

    def __getstate__(self) -> dict[str, Any]:
        return {"_series": self._series, "_shares": self._shares, "_copy": uuid.uuid4().hex}

    @functools.cached_property
    def number(self) -> int:
        """In a task or an actor."""
        numbers, task = itertools.count(internals.execution_number()), internals.current_task()
        claimant = task.execution if self._shares and task and task.execution else self._copy
        return next(n for n in numbers if internals.agree(f"{self._series}/{n}", claimant) == claimant)
