"""Is the training loop waiting for data, and if so, on what?"""

from collections import Counter
from time import perf_counter
from typing import Any

from preprocessors import timing
from preprocessors.loader.batches import Loaded
from preprocessors.processing import ROW_ID


class Stats:
    """Counts the batches that were handed over. Time between passes, such as for validation, is left out."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._stages = dict.fromkeys(timing.STAGES, 0.0)
        self._waiting = self._using = 0.0
        self._since = perf_counter()

    def resumed(self, in_a_pass: bool) -> None:
        """The caller asks for a batch."""
        now = perf_counter()
        self._using += (now - self._since) * in_a_pass
        self._since = now

    def handed_over(self, batch: Loaded) -> None:
        now = perf_counter()
        self._waiting += now - self._since
        self._since = now
        self._counts.update(batches=1, rows=len(batch.columns[ROW_ID]), skipped=len(batch.skipped))
        for stage, seconds in batch.seconds.items():
            self._stages[stage] += seconds

    def summary(self) -> dict[str, Any]:
        total = self._waiting + self._using
        counts = {name: self._counts[name] for name in ("batches", "rows", "skipped")}
        times = {"seconds": total, "waiting": self._waiting, "waiting_share": self._waiting / total if total else 0.0}
        return counts | times | {"stages": dict(self._stages)}
