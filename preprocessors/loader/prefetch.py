"""Keep batches ready ahead of the caller, and drop them when the transform is edited."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from functools import partial

from preprocessors.loader.batches import ROW_ID, Batch, BatchMaker, Request, size_of
from preprocessors.loader.crew import Budget, Crew, needs_processes, prepare
from preprocessors.loader.edits import Watch
from preprocessors.loader.generators import reseed, seeded
from preprocessors.loader.schedule import Schedule, Step
from preprocessors.pipeline.backends.buffers import BufferPool
from preprocessors.storage import Source

logger = logging.getLogger("tvprep")

_EDITS_TO_WARN = 20


class Prefetcher:
    """The first batch of each version of the transform is made while the caller waits.

    That shows how large a batch is, and loads the kernels before any fork. It also shows what the steps change in
    themselves, since the caller cannot be editing them meanwhile.
    """

    def __init__(self, maker: BatchMaker, schedule: Schedule, budget: Budget) -> None:
        self._crew: Crew | None = None
        self._queue: deque[tuple[Step, Future[Callable[[], Batch]]]] = deque()
        self._maker, self._budget, self.schedule = maker, budget, schedule
        self._watch: Watch | None = None
        self._pool = BufferPool()  # for batches made while the caller waits
        self._edits = self._batch_bytes = 0
        self._tiny_files = False

    def take(self, step: Step) -> Batch:
        plan = self._maker.pipe.plan()
        if self._crew and self._crew.is_inherited:
            self.stop()
        if self._watch is None or (edit := self._watch.change(plan)):
            self._edits += 1
            if self._watch and self._edits == _EDITS_TO_WARN:
                logger.warning("The Loader cannot prefetch while %s changes before every batch.", edit)
            self.stop()
            watch = Watch(plan, self._maker.pipe.hook)
            batch = self._make_now(step, watch)
            self._watch = watch
            if self._edits == 1:  # after two in a row, the next batch is likely to be edited too
                self._fill(self._after(step))
            return batch
        self._edits = 0
        if self._queue and self._queue[0][0] != step:
            while self._queue:
                self._queue.pop()[1].cancel()
        if not self._queue:
            self._fill(step)
        receive = self._queue.popleft()[1].result()
        self._fill(self._after(self._queue[-1][0] if self._queue else step))
        return receive()

    def stop(self, wait: bool = True) -> None:
        crew, self._crew = self._crew, None
        self._queue.clear()
        if crew:
            crew.stop(wait)

    def settle(self) -> None:
        """Wait for the batches that are in the making."""
        futures.wait([future for _, future in self._queue])

    def __del__(self) -> None:
        self.stop()

    def _make_now(self, step: Step, watch: Watch) -> Batch:
        maker = self._maker.with_options(self._pool, threads=self._budget.threads)
        request = _request(maker.source, self.schedule, step)
        forks = needs_processes(maker, watch.plan, self._budget)
        with seeded(request.key) if forks else contextlib.nullcontext():  # as in a worker
            reseed(watch.generators() if forks else [], request.key)
            batch = prepare(maker, partial(maker.make, plan=watch.plan), lambda: request)()
        watch.accept(for_good=not forks)
        self._tiny_files = batch.tiny_files
        self._batch_bytes = size_of(batch.columns) * self.schedule.batch_size // max(1, len(batch.columns[ROW_ID]))
        return batch

    def _fill(self, step: Step | None) -> None:
        source = self._maker.source
        if step and self._crew is None:
            assert self._watch is not None
            read_bytes = source.nbytes * self.schedule.batch_size // len(source)
            self._crew = Crew(self._maker, self._watch, self._budget, self._batch_bytes, read_bytes, self._tiny_files)
            self._pool = BufferPool()  # lets go of the first batch's memory
        while step and self._crew and len(self._queue) < self._crew.depth:
            self._queue.append((step, self._crew.submit(partial(_request, source, self.schedule, step))))
            step = self._after(step) if len(self._queue) < self._crew.depth else None

    def _after(self, step: Step) -> Step | None:
        """Runs on into the next epoch, unless user code would be called for an epoch that may never come."""
        if (following := step.next()) or self.schedule.sampled or (self._watch and self._watch.code):
            return following
        return self.schedule.epoch(step.epoch.number + 1).step_ahead(self._maker.source)


def _request(source: Source, schedule: Schedule, step: Step) -> Request:
    number = step.epoch.number
    return Request(
        *step.rows(), number, hash((schedule.seed, number, step.start, schedule.ranks.rank)), step.announce(source)
    )
