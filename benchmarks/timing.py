"""Contenders take turns. Each has a process of its own, as these libraries disturb each other's threads.

Between its turns a contender is suspended with all that it started. So it warms up only once, and neither takes
time from the others nor gains from fetching ahead while they run.
"""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from benchmarks.job import Contender, Job
from benchmarks.matrix import Heat


class Failed(Exception):
    pass


def _serve(build: Contender, job: Job, heat: Heat, seconds: float, pipe: Connection, log: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with log.open("w") as file:
        for stream in 1, 2:
            os.dup2(file.fileno(), stream)
    with job.exits:
        one_pass = (lambda: build(job)()) if heat.first else build(job)
        if (count := sum(map(len, one_pass()))) < job.rows:
            raise Failed(f"A pass gave {count} of {job.rows} rows.")
        pipe.send(None)
        while pipe.recv():
            start = time.perf_counter()
            rows = sum(map(len, one_pass()))
            while time.perf_counter() - start < seconds and not (heat.first or heat.cold):
                rows += sum(map(len, one_pass()))
            pipe.send(rows / (time.perf_counter() - start))


class _Runner:
    def __init__(self, build: Contender, job: Job, heat: Heat, seconds: float, log: Path) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._log = log
        arguments = build, job, heat, seconds, theirs, log
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()

    def answer(self) -> float:
        while not self._pipe.poll(1) and self._process.is_alive():  # its own children may hold the pipe open
            pass
        with contextlib.suppress(EOFError):
            if self._pipe.poll():
                rate = self._pipe.recv()
                self._signal_all("suspend")
                return rate
        raise Failed("\n".join(self._log.read_text().splitlines()[-15:]))

    def tell(self, go: bool) -> None:
        self._signal_all("resume")
        self._pipe.send(go)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.tell(False)
        self._process.join(60)
        self._signal_all("kill")

    def _signal_all(self, method: str) -> None:
        """The contender's own process is the first to stop and the last to go on, as it holds the clock."""
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._process.pid)
            if method == "suspend":
                root.suspend()
            for process in [*root.children(recursive=True), root]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    getattr(process, method)()


def _files(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.is_file())


def _evict(folder: Path) -> None:
    os.sync()
    for path in _files(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def take_turns(contenders: Sequence[Contender], job: Job, heat: Heat, rounds: int, seconds: float) -> list[list[float]]:
    """Each contender's images a second in each round, over whole passes."""
    with contextlib.ExitStack() as stack:
        runners = []
        for number, build in enumerate(contenders):
            runners.append(runner := _Runner(build, job, heat, seconds, job.work.parent / f"{number}.log"))
            stack.callback(runner.close)
            runner.answer()
        os.sync()  # what they stored
        rates: list[list[float]] = [[] for _ in runners]
        for _ in range(rounds):
            for runner, own in zip(runners, rates, strict=True):
                if heat.cold:
                    _evict(job.work)
                runner.tell(True)
                own.append(runner.answer())
        return rates
