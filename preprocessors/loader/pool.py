"""The threads, and perhaps processes, that make batches for one version of the transform."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from preprocessors import jit
from preprocessors.codecs.memory import MemoryLimit
from preprocessors.loader.batches import BatchMaker, Loaded, Request
from preprocessors.loader.processes import Processes
from preprocessors.loader.ranks import default_threads
from preprocessors.loader.transport import Slots, inherit
from preprocessors.pipeline.arguments import check_count
from preprocessors.pipeline.backends.buffers import BufferPool
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.streams import ahead_of_the_loop, on_side_stream

_NAME = "tvprep-loader"
_WORTH_FORKING = 2000  # rows of tiny files
_HELD = 2  # the caller's batch, and the one before it until the loop variable is assigned

Receive = Callable[[], Loaded]  # hands a batch over, on the thread that will use it


@dataclass(frozen=True)
class Budget:
    """The cores and memory to make batches with: the keywords of these names on `Loader`."""

    threads: int | None = None
    processes: bool = True
    prefetch_bytes: int = 2 << 30
    resident: bool = False

    def __post_init__(self) -> None:
        check_count("threads", self.threads)
        check_count("prefetch_bytes", self.prefetch_bytes)

    @property
    def cores(self) -> int:
        return self.threads or default_threads()


class Sizes(NamedTuple):
    """What the first batch has shown."""

    batch_bytes: int
    read_bytes: int
    tiny_files: bool


def needs_processes(maker: BatchMaker, plan: Plan, budget: Budget, tiny_files: bool = False) -> bool:
    """Whether there is Python code for each row, and nothing that needs CUDA, which a forked process cannot use."""
    batched = [step.batched for step in plan.calls]
    slow_files = tiny_files and not batched and budget.cores > 1 and len(maker.source) >= _WORTH_FORKING
    for_each_row = not all(batched) or maker.pipeline.hook is not None or slow_files
    on_gpu = maker.pipeline.options.decoder == "gpu" or budget.resident
    on_gpu |= any(batched) and maker.pipeline.options.on_gpu
    return budget.processes and hasattr(os, "fork") and for_each_row and not on_gpu


class WorkerPool:
    """Each lane makes whole batches. Where memory allows fewer lanes than threads, the rest help within batches.

    Without `sizes` it has one lane, for the first batch.
    """

    def __init__(self, maker: BatchMaker, plan: Plan, budget: Budget, sizes: Sizes | None) -> None:
        fit = budget.prefetch_bytes // max(1, sizes.batch_bytes + sizes.read_bytes) if sizes else 1
        forks = needs_processes(maker, plan, budget, bool(sizes and sizes.tiny_files))
        lanes = budget.cores if forks and sizes else max(1, min(budget.cores, fit - 1))
        self.depth = max(lanes + 1, min(2 * lanes, fit))
        self._pid, self._workers, self._maker, self._plan = os.getpid(), None, maker, plan
        self._kernels: set[Any] = set()  # those that workers have loaded
        limit = MemoryLimit(budget.prefetch_bytes, budget.cores, forks)
        if forks:
            inherit(maker.processor.annotations.targets.values())
            # Pages take memory only once they are written.
            slots = Slots(self.depth + _HELD, 2 * sizes.batch_bytes) if sizes else Slots(0, 0)
            self._workers = Processes(lanes, partial(_start_worker, maker, plan, lanes, limit), slots)
        else:
            pool = BufferPool(keep=(self.depth + _HELD) * len(maker.processor.columns.outputs) + lanes, limit=limit)
            self._maker = maker.with_options(pool, threads=budget.cores - lanes + 1)
        self._threads = ThreadPoolExecutor(lanes, _NAME)

    def submit(self, request: Callable[[], Request]) -> Future[Receive]:
        if self._workers:
            return self._threads.submit(_in_worker, self._workers, self._maker, self._kernels, request)
        return self._threads.submit(_on_thread, self._maker, self._plan, request)

    @property
    def is_inherited(self) -> bool:
        """From before a fork, so that its threads and workers are another process's."""
        return self._pid != os.getpid()

    def load_kernels(self) -> None:
        """Those that its workers used, so that later ones are forked with them."""
        jit.load(tuple(self._kernels))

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


def _on_thread(maker: BatchMaker, plan: Plan, request: Callable[[], Request]) -> Receive:
    def begin() -> Receive:
        rest = maker.begin(request(), plan)
        return lambda: maker.on_device(rest())

    return ahead_of_the_loop(maker.pipeline.result_device, begin, plan)


def _in_worker(workers: Processes, maker: BatchMaker, kernels: set[Any], request: Callable[[], Request]) -> Receive:
    batch, learned, loaded = workers(request())
    maker.source.learn(learned)
    kernels.update(loaded)
    return on_side_stream(maker.pipeline.result_device, lambda: maker.on_device(batch))


def _start_worker(
    maker: BatchMaker, plan: Plan, workers: int, limit: MemoryLimit
) -> Callable[[Request], tuple[Loaded, Any, set[Any]]]:
    maker = maker.with_options(BufferPool(4, limit), seeds_user_code=True, threads=1, device="cpu")
    told = jit.loaded()
    maker.source.share_memory(workers)

    def make(request: Request) -> tuple[Loaded, Any, set[Any]]:
        batch, loaded = maker.begin(request, plan)(), jit.loaded() - told
        told.update(loaded)
        return batch, maker.source.learned(), loaded

    return make
