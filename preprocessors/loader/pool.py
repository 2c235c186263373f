"""The threads, and perhaps processes, that make batches for one version of the transform."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from preprocessors import jit, timing
from preprocessors.codecs.memory import MemoryLimit
from preprocessors.loader.batches import BatchMaker, Loaded, Request
from preprocessors.loader.processes import Processes
from preprocessors.loader.ranks import default_threads, memory_share
from preprocessors.loader.transport import Slot, SlotPool, Slots, inherit
from preprocessors.pipeline.arguments import check_count
from preprocessors.pipeline.backends.buffers import BufferPool
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.streams import ahead_of_the_loop, on_side_stream

_NAME = "tvprep-loader"
_JOINED_BYTES, _MOST_JOINED = 16 << 20, 16  # A small batch costs more in Python than in kernels.
_MOST_PER_CORE = 4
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

    @property
    def memory(self) -> int:
        """Decoding may take as much again, and the model needs the rest."""
        return min(self.prefetch_bytes, memory_share() // 4)


class Sizes(NamedTuple):
    """What the first batch has shown."""

    batch_bytes: int
    read_bytes: int
    tiny_files: bool
    workers_per_core: int = 1  # more than one where a dataset mostly waits, as for a network


class Venue(Enum):
    """Where a batch is made. Code for single rows is never called by two threads at once, unless the caller asks."""

    THREADS = auto()
    PROCESSES = auto()
    PROCESSES_THEN_GPU = auto()  # the second half has Python code on whole batches, and a forked process has no CUDA
    LOOP = auto()  # the code for single rows cannot be parted from the GPU's work

    @classmethod
    def of(cls, maker: BatchMaker, plan: Plan, budget: Budget, tiny_files: bool = False) -> "Venue":
        batched, options = [step.batched for step in plan.calls], maker.pipeline.options
        for_each_row = not all(batched) or maker.pipeline.hook is not None or maker.holds_the_gil
        slow_files = tiny_files and not batched and budget.cores > 1
        ends_on_gpu = any(batched) and options.on_gpu
        if not budget.processes or not (for_each_row or slow_files):
            return cls.THREADS
        if options.decoder == "gpu" or budget.resident or (ends_on_gpu and plan.views):
            return cls.LOOP if for_each_row else cls.THREADS
        return cls.PROCESSES_THEN_GPU if ends_on_gpu else cls.PROCESSES

    @property
    def forks(self) -> bool:
        return self in (Venue.PROCESSES, Venue.PROCESSES_THEN_GPU)


class WorkerPool:
    """Each lane makes whole batches. Where memory allows fewer lanes than threads, the rest help within batches.

    Small batches are made `span` at a time, as one. Without `sizes` it has one lane, for the first batch.
    `slots` are those of an earlier pool, whose memory is faster than fresh.
    """

    def __init__(
        self, maker: BatchMaker, plan: Plan, budget: Budget, sizes: Sizes | None, slots: Slots | None = None
    ) -> None:
        self._venue = venue = Venue.of(maker, plan, budget, bool(sizes and sizes.tiny_files))
        self.span, fit, cores, memory = 1, 1, budget.cores, budget.memory
        if sizes and venue is not Venue.LOOP:
            each = max(1, sizes.batch_bytes + sizes.read_bytes)
            if venue is Venue.THREADS and maker.can_join(plan):
                self.span = max(1, min(min(_JOINED_BYTES, memory // 16) // each, _MOST_JOINED))
            fit = memory // (each * self.span)
        lanes = cores if venue.forks and sizes else max(1, min(cores, fit - 1))
        if venue.forks and sizes and budget.threads is None:
            lanes = max(lanes, min(cores * sizes.workers_per_core, fit - 1))
        self.depth = max(lanes + 1, min(2 * lanes, fit))
        self._pid, self._workers, self._maker, self._plan = os.getpid(), None, maker, plan
        self._kernels: set[Any] = set()  # those that workers have loaded
        self._working = self._waiting = 0.0  # their seconds
        self.slots: Slots | None = None
        limit = MemoryLimit(memory, max(cores, lanes), venue.forks)
        if venue.forks:
            inherit(maker.processor.annotations.targets.values())
            shape = (self.depth + _HELD, sizes.batch_bytes) if sizes else (0, 0)
            self.slots = slots = slots if slots and slots.shape == (self._pid, *shape) else Slots(*shape)
            self._workers = Processes(lanes, _worker(maker, plan, venue, lanes, limit), slots)
        else:
            pool = BufferPool(keep=(self.depth + _HELD) * len(maker.processor.columns.outputs) + lanes, limit=limit)
            device = maker.pipeline.result_device  # with its index, since each thread has a current one of its own
            named = device if device.type == "cuda" else maker.pipeline.options.device
            self._maker = maker.with_options(pool, threads=cores - lanes + 1, device=named)
        self._threads = ThreadPoolExecutor(lanes, _NAME)

    def submit(self, requests: list[Callable[[], Request]]) -> Future[list[Receive]]:
        """Up to `span` of one epoch."""
        if len(requests) > 1:
            return self._threads.submit(self._make_joined, requests)
        return self._threads.submit(lambda: [self._make(requests[0])])

    @property
    def forks(self) -> bool:
        return self._venue.forks

    @property
    def is_inherited(self) -> bool:
        """From before a fork, so that its threads and workers are another process's."""
        return self._pid != os.getpid()

    @property
    def workers_per_core(self) -> int:
        """As many as would keep a core busy."""
        return min(int(1 + self._waiting / (self._working or 1)), _MOST_PER_CORE)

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

    def _make_joined(self, requests: list[Callable[[], Request]]) -> list[Receive]:
        with contextlib.suppress(Exception):  # Made alone, each batch raises when it is due.
            if batches := self._maker.joined([request() for request in requests], self._plan):
                return [partial(_as_it_is, batch) for batch in batches]
        self.span = 1
        alone = [self._threads.submit(self._make, request) for request in requests]
        return [partial(_when_done, future) for future in alone]

    def _make(self, next_request: Callable[[], Request]) -> Receive:
        maker, plan, request = self._maker, self._plan, next_request()
        device, start = maker.pipeline.result_device, partial(maker.begin, request, plan)
        if self._workers:
            batch, learned, kernels, working, waiting = self._workers(request)
            maker.source.seek_indexes.learn(learned)
            self._kernels.update(kernels)
            self._working, self._waiting = self._working + working, self._waiting + waiting
            if self._venue is Venue.PROCESSES:
                return on_side_stream(device, partial(maker.on_device, batch))
            start = partial(maker.second_half, batch, request, plan)

        def begin() -> Receive:
            rest = start()
            return lambda: maker.on_device(rest())

        ahead = partial(ahead_of_the_loop, device, begin, plan)
        return (lambda: ahead()()) if self._venue is Venue.LOOP else ahead()


def _as_it_is(batch: Loaded) -> Loaded:
    return batch


def _when_done(future: Future[Receive]) -> Loaded:
    return future.result()()


class _Reply(NamedTuple):
    batch: Loaded
    seek_indexes: list[Any]  # and `kernels`: those that the parent does not know
    kernels: set[Any]
    working: float  # seconds
    waiting: float


def _worker(
    maker: BatchMaker, plan: Plan, venue: Venue, workers: int, limit: MemoryLimit
) -> Callable[[], Callable[[Request, Slot], _Reply]]:
    """What starts one. Most is prepared before the fork, since a worker copies every page that it touches."""
    pool = SlotPool(4, limit)
    maker = maker.with_options(pool, seeds_user_code=True, threads=1, device="cpu")
    in_place = not (maker.pipeline.runs_user_code(plan) or maker.collator)
    told = jit.loaded()
    maker.find_generators()

    def start() -> Callable[[Request, Slot], _Reply]:
        maker.source.seek_indexes.share(workers)
        return make

    def make(request: Request, slot: Slot) -> _Reply:
        pool.slot, (busy, idle) = slot if in_place else None, timing.busy_and_idle()
        pool.slot_for_results = None if maker.collator else slot
        batch = maker.begin(request, plan)() if venue is Venue.PROCESSES else maker.first_half(request, plan)
        told.update(loaded := jit.loaded() - told)
        busy, idle = (now - before for now, before in zip(timing.busy_and_idle(), (busy, idle), strict=True))
        reading = batch.seconds.get(timing.READ, 0)
        idle = max(0, min(idle, reading))
        # Loading kernels takes far longer than any later batch will.
        return _Reply(batch, maker.source.seek_indexes.take_news(), loaded, reading - idle if loaded else busy, idle)

    return start
