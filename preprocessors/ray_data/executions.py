"""Number the executions of a Dataset, since each is an epoch."""

import functools
import itertools
import uuid

from ray.data import Dataset

from preprocessors.ray_data import internals

_READ = "tvprep.read"  # in the context that all Datasets made from one read share


class Executions:
    """Part of a stage. Ray pickles a stage anew for each execution, and gives a retried task the same copy.

    Ray's own count stands still for `materialize`, `split` and writes, so each copy claims the first free number.
    """

    def __init__(self, dataset: Dataset, token: str) -> None:
        if dataset.context.get_config(_READ) is None:
            dataset.context.set_config(_READ, uuid.uuid4().hex)
        self._series, self._copy = f"tvprep/executions/{dataset.context.get_config(_READ)}/{token}", ""

    def __getstate__(self) -> dict[str, str]:
        return {"_series": self._series, "_copy": uuid.uuid4().hex}

    @functools.cached_property
    def number(self) -> int:
        """In a task or an actor."""
        numbers = itertools.count(internals.execution_number())
        return next(n for n in numbers if internals.claim(f"{self._series}/{n}", self._copy))
