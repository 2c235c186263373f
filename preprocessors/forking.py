"""Forked processes, in which a user's dataset or transform runs without leaving a trace in it."""

import contextlib
import fcntl
import gc
import os
import pickle
import signal
import stat
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from numba.core.compiler_lock import global_compiler_lock
from torch.utils.data._utils import worker

Result = TypeVar("Result")
_place: tuple[int, int] | None = None  # in a forked process: its number, and how many there are


def become_worker(number: int, count: int) -> None:
    """The first thing that a forked process does."""
    global _place
    _place = number, count
    gc.freeze()  # the parent's garbage may hold CUDA memory, which a child must not free
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)  # nor do OpenCV's, and with 1 it would wait for them to end
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                _reopen(descriptor)


def _reopen(descriptor: int) -> None:
    """Processes share their position in an inherited file, such as a dataset's zip, and would read each other's."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode):
        own = os.open(f"/proc/self/fd/{descriptor}", flags)
        try:
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
        finally:
            os.close(own)


def worker_info(dataset: Any) -> Any:
    """What `get_worker_info()` would give in a DataLoader's worker."""
    if _place is None:
        return worker.get_worker_info()
    return worker.WorkerInfo(id=_place[0], num_workers=_place[1], seed=torch.initial_seed(), dataset=dataset)


class as_torch_worker:
    """Only around the dataset's own code: with an `info`, `default_collate` would put batches in /dev/shm."""

    def __init__(self, info: Any) -> None:
        self._info = info

    def __enter__(self) -> None:
        self._outer, worker._worker_info = worker._worker_info, self._info

    def __exit__(self, *_: object) -> None:
        worker._worker_info = self._outer


def in_forked_process(work: Callable[[], Result]) -> Result | None:
    """The result, or None if that fails.

    A dataset may open its file at the first row. Worker processes that inherited it would share one position in it.
    """
    reading, writing = os.pipe()
    with global_compiler_lock:  # Another thread could hold it for ever in the child.
        pid = os.fork()
    if not pid:
        try:
            become_worker(0, 1)
            with open(writing, "wb") as pipe:
                pickle.dump(work(), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    try:
        with open(reading, "rb") as pipe:
            return pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        return None
    finally:
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
