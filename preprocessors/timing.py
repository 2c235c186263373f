"""Where the time goes while a batch is made."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from time import perf_counter, process_time

STAGES = READ, DECODE, KERNELS, USER_CODE, TARGETS, OTHER = "read", "decode", "kernels", "user code", "targets", "other"


class Stopwatch:
    """The thread that started it is always in one stage. Threads that help it `add` their own time."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self._stage: str | None = None
        self._since, self._lock = perf_counter(), threading.Lock()

    def add(self, stage: str, seconds: float) -> None:
        with self._lock:
            self.seconds[stage] += seconds

    def switch(self, stage: str | None) -> str | None:
        """Returns the stage that ends. In None, no time is counted."""
        now, ending = perf_counter(), self._stage
        if ending:
            self.add(ending, now - self._since)
        self._stage, self._since = stage, now
        return ending


running: ContextVar[Stopwatch | None] = ContextVar("running", default=None)


@contextlib.contextmanager
def timed(watch: Stopwatch | None = None) -> Iterator[Stopwatch]:
    """Counts the seconds in each stage, on `watch` or a new one."""
    token = running.set(watch := watch or Stopwatch())
    try:
        with stage(OTHER):
            yield watch
    finally:
        running.reset(token)


def busy_and_idle() -> tuple[float, float]:
    """Two clocks: this process's time on a core, and the time in which it neither had one nor was waiting for one."""
    queued = 0.0
    with contextlib.suppress(OSError), open("/proc/self/schedstat", "rb", buffering=0) as file:
        queued = int(file.read().split()[1]) / 1e9
    return (busy := process_time()), perf_counter() - busy - queued


class stage:  # a class, since it is entered several times for each batch and a generator takes five times as long
    def __init__(self, name: str | None) -> None:
        self._name, self._watch = name, running.get()

    def __enter__(self) -> None:
        self._outer = self._watch.switch(self._name) if self._watch else None

    def __exit__(self, *_: object) -> None:
        if self._watch:
            self._watch.switch(self._outer)
