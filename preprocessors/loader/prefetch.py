"""Keep batches ready ahead of the caller, and drop them when the transform is edited."""

import logging
import sys
from collections import deque
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

from preprocessors.loader.batches import BatchMaker, Loaded, Request
from preprocessors.loader.edits import Watch
from preprocessors.loader.pool import Budget, Receive, Sizes, Venue, WorkerPool
from preprocessors.loader.transport import Slots
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.rows.collation import tensors_in
from preprocessors.processing import ROW_ID

logger = logging.getLogger("tvprep")

_EDITS_TO_WARN = 20


class Step(Protocol):
    """Says which rows one batch has."""

    def next(self) -> "Step | None":
        """Within the epoch."""


class Steps(Protocol):
    @property
    def batch_size(self) -> int: ...

    def request(self, source: Any, step: Any) -> Request: ...

    def read_bytes(self, source: Any, step: Any) -> int:
        """About how much the rows of a whole batch take before they are transformed."""

    def next_epoch(self, source: Any, step: Any) -> Step | None:
        """Its first step, if that may be made before it is asked for."""


class Prefetcher:
    """The first batch of each version of the transform is made alone, while the caller waits.

    That shows how large a batch is, and which kernels it needs. It also shows what steps on threads change in
    themselves, since the caller cannot be editing them meanwhile.
    """

    _is_finalizing = staticmethod(sys.is_finalizing)  # By then threads have ended, and modules' names may be None.

    def __init__(self, maker: BatchMaker, schedule: Steps, budget: Budget) -> None:
        self._pool: WorkerPool | None = None
        self._queue: deque[tuple[Step, Future[list[Receive]], int]] = deque()  # with its place in that list
        self._maker, self._budget, self.schedule = maker, budget, schedule
        self._plan: Plan | None = None
        self._sizes: Sizes | None = None
        self._slots: Slots | None = None  # of the last worker processes, for the next ones
        self._watch: Watch | None = None  # None between passes with user code
        self._runs_code = False  # ahead of the loop
        self._edits = 0

    def take(self, step: Step) -> Loaded:
        plan = self._maker.pipeline.plan()
        if self._pool and self._pool.is_inherited:
            self.stop()
        if edit := "the transform" if plan is not self._plan else self._watch and self._watch.edited():
            self._edits += 1
            if self._edits == _EDITS_TO_WARN:
                logger.warning("The Loader cannot prefetch while %s changes before every batch.", edit)
            self.stop()
            self._plan, self._sizes, self._watch = plan, None, None
        else:
            self._edits = 0
        if self._watch is None:
            self._watch = self._watching(plan)
        batch = self._prefetched(step) if self._sizes else self._first(step, plan, self._watch)
        if self._ends_with_the_pass and not step.next():
            self.stop()
            self._watch = None
        return batch

    def stop(self, wait: bool = True) -> None:
        pool, self._pool = self._pool, None
        self._queue.clear()
        if pool and not self._is_finalizing():
            pool.stop(wait)
            if pool.forks and self._sizes:
                self._slots, self._sizes = pool.slots, self._sizes._replace(workers_per_core=pool.workers_per_core)

    def settle(self) -> None:
        """Wait for the batches that are in the making."""
        futures.wait([future for _, future, _ in self._queue])

    def __del__(self) -> None:
        self.stop()

    @property
    def _ends_with_the_pass(self) -> bool:
        """User code is to see the program as it is in each pass, and a forked process holds its pipes open."""
        return self._runs_code or bool(self._pool and self._pool.forks)

    def _watching(self, plan: Plan) -> Watch:
        venue = Venue.of(self._maker, plan, self._budget)
        # Code that runs on the loop's own thread sees every edit by itself.
        code = [] if venue is Venue.LOOP else self._maker.pipeline.user_code(plan, batched=venue is Venue.PROCESSES)
        self._runs_code = bool(code) or plan.registered or self._maker.runs_user_code
        if code and not venue.forks:
            self._sizes = None
        return Watch(code)

    def _first(self, step: Step, plan: Plan, watch: Watch) -> Loaded:
        self._pool = pool = WorkerPool(self._maker, plan, self._budget, None)
        source, rows = self._maker.source, self.schedule.batch_size
        batch = pool.submit([partial(self.schedule.request, source, step)]).result()[0]()
        watch.ignore_changes()
        self.stop()
        pool.load_kernels()
        made = sum(tensor.nbytes for tensor in tensors_in(batch.columns)) * rows // max(1, len(batch.columns[ROW_ID]))
        self._sizes = Sizes(made, self.schedule.read_bytes(source, step), batch.tiny_files, pool.workers_per_core)
        if self._edits <= 1:  # after two in a row, the next batch is likely to be edited too
            self._fill(step, after=True)
        return batch

    def _prefetched(self, step: Step) -> Loaded:
        if self._queue and self._queue[0][0] != step:
            while self._queue:
                self._queue.pop()[1].cancel()
        if not self._queue:
            self._fill(step)
        _, future, place = self._queue.popleft()
        receive = future.result()[place]
        self._fill(self._queue[-1][0] if self._queue else step, after=True)
        if self._pool and self._pool.forks and not step.next():
            self._pool.load_kernels()
        return receive()

    def _fill(self, step: Step, after: bool = False) -> None:
        """Queue batches from `step` on, or from the one after it."""
        assert self._plan is not None
        while not self._pool or len(self._queue) <= (self._pool.depth - 1) * self._pool.span:
            if (first := self._after(step) if after else step) is None:
                return
            self._pool = self._pool or WorkerPool(self._maker, self._plan, self._budget, self._sizes, self._slots)
            steps = [first]
            while len(steps) < self._pool.span and (following := steps[-1].next()):
                steps.append(following)
            future = self._pool.submit([partial(self.schedule.request, self._maker.source, each) for each in steps])
            self._queue.extend((each, future, place) for place, each in enumerate(steps))
            step, after = steps[-1], True

    def _after(self, step: Step) -> Step | None:
        """Runs on into the next epoch, where its workers may."""
        if (following := step.next()) or self._ends_with_the_pass:
            return following
        return self.schedule.next_epoch(self._maker.source, step)
