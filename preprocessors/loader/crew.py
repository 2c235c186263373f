"""The threads, and perhaps processes, that make batches for one version of the transform."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from preprocessors.loader.batches import Batch, BatchMaker, Request
from preprocessors.loader.edits import Watch
from preprocessors.loader.generators import reseed
from preprocessors.loader.resident import ResidentSource
from preprocessors.loader.transport import Slots, inherit
from preprocessors.loader.workers import Workers
from preprocessors.pipeline.backends.buffers import BufferPool
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.rows.user_code import seed_generators
from preprocessors.pipeline.streams import on_side_stream
from preprocessors.storage.reading.mapping import confirming_reads

_NAME = "tvprep-loader"
_WORTH_FORKING = 2000  # rows of tiny files
_HELD = 2  # the caller's batch, and the one before it until the loop variable is assigned


class Budget(NamedTuple):
    threads: int
    processes: bool
    prefetch_bytes: int


def needs_processes(maker: BatchMaker, plan: Plan, budget: Budget, tiny_files: bool = False) -> bool:
    """Whether there is Python code for each row, and nothing that needs CUDA, which a forked process cannot use."""
    batched = [step.batched for step in plan.calls]
    slow_files = tiny_files and not batched and budget.threads > 1 and len(maker.source) >= _WORTH_FORKING
    for_each_row = not all(batched) or maker.pipe.hook is not None or slow_files
    on_gpu = maker.options["decoder"] == "gpu" or isinstance(maker.source, ResidentSource)
    on_gpu |= any(batched) and maker.pipe.device.type == "cuda"
    return budget.processes and hasattr(os, "fork") and for_each_row and not on_gpu


class Crew:
    """Each lane makes whole batches. Where memory allows fewer lanes than threads, the rest help within batches."""

    def __init__(
        self, maker: BatchMaker, watch: Watch, budget: Budget, batch_bytes: int, read_bytes: int, tiny_files: bool
    ) -> None:
        plan, fit = watch.plan, budget.prefetch_bytes // max(1, batch_bytes + read_bytes)
        forks = needs_processes(maker, plan, budget, tiny_files)
        lanes = budget.threads if forks else max(1, min(budget.threads, fit - 1))
        if plan.calls and all(step.batched for step in plan.calls) and not forks:
            lanes = 1  # such a step then sees the batches in order, and need not be thread-safe
        self.depth = max(lanes + 1, min(2 * lanes, fit))
        self._pid, self._workers = os.getpid(), None
        make: Callable[[Request], Batch]
        if forks:
            inherit(maker.annotations.targets.values())
            slots = Slots(self.depth + _HELD, 2 * batch_bytes)  # pages take memory only once they are written
            make = self._workers = Workers(lanes, partial(_start_worker, maker, watch, lanes), slots)
        else:
            pool = BufferPool(keep=(self.depth + _HELD) * maker.image_columns + lanes)
            make = partial(maker.with_options(pool, threads=budget.threads - lanes + 1).make, plan=plan)
        self._prepare = partial(prepare, maker, make)
        self._threads = ThreadPoolExecutor(lanes, _NAME)

    def submit(self, request: Callable[[], Request]) -> Future[Callable[[], Batch]]:
        return self._threads.submit(self._prepare, request)

    @property
    def is_inherited(self) -> bool:
        """From before a fork, so that its threads and workers are another process's."""
        return self._pid != os.getpid()

    def stop(self, wait: bool = True) -> None:
        if self.is_inherited:
            return
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._workers:
            self._workers.stop()
        if wait and not threading.current_thread().name.startswith("tvprep"):  # the collector can run on any thread
            with contextlib.suppress(RuntimeError):  # at the interpreter's exit
                self._threads.shutdown()
            if self._workers:
                self._workers.close()


def prepare(maker: BatchMaker, make: Callable[[Request], Batch], request: Callable[[], Request]) -> Callable[[], Batch]:
    """Make a batch now. The result hands it over, on the thread that will use it."""
    with confirming_reads():
        return on_side_stream(maker.pipe.result_device, lambda: maker.on_device(make(request())))


def _start_worker(maker: BatchMaker, watch: Watch, workers: int) -> Callable[[Request], Batch]:
    maker, generators = maker.with_options(BufferPool(keep=4), threads=1, device="cpu"), watch.generators()
    maker.source.share_memory(workers)

    def make(request: Request) -> Batch:
        seed_generators(request.key)
        reseed(generators, request.key)
        with confirming_reads():
            return maker.make(request, watch.plan)

    return make
