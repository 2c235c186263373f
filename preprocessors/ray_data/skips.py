"""Count, for the driver, the rows that tasks skip."""

import contextlib
from collections import Counter
from typing import Any

import ray

_NAME = "tvprep-skipped-rows"
_handles: dict[str, Any] = {}  # an actor lives as long as the handle that its creator got


class _Tally:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, token: str, count: int) -> int:
        self._counts[token] += count
        return self._counts[token]


def start() -> None:
    """One actor serves the whole job."""
    try:
        ray.get_actor(_NAME)
    except ValueError:
        tally: Any = ray.remote(_Tally)
        _handles[_NAME] = tally.options(name=_NAME, get_if_exists=True, num_cpus=0, max_restarts=-1).remote()


def add(token: str, count: int) -> int:
    """Returns the total so far. Rows are logged too, so a lost tally must not fail the job."""
    with contextlib.suppress(ValueError, ray.exceptions.RayActorError):
        if ray.is_initialized():
            total: Any = ray.get(ray.get_actor(_NAME).add.remote(token, count))
            return total
    return 0
