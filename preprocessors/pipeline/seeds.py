"""Seeds and row ids for callers who give none."""

import os
import secrets
import sys
import threading

import numpy as np
import torch

from preprocessors.ops.rng import digest


def draw_seed() -> int:
    """One number from torch's generator, which is what a DataLoader takes for a pass."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_()) % 2**53  # JSON is exact up to here


class RowCounter:
    """A running count. Copies of it in worker processes count from starts of their own."""

    _is_seeded = False

    def __init__(self) -> None:
        self._home = os.getpid()
        self._start = self._count = 0
        self._lock = threading.Lock()

    def seed(self, seed: int) -> None:
        """In a worker of ours, which gives each batch a start of its own."""
        self._start = self._count = digest(seed) >> 1
        self._is_seeded = True

    def start(self) -> int:
        """0 in the main program."""
        if self._is_seeded:
            return self._start
        worker = _worker(self._home)
        return 0 if worker is None else digest(worker) >> 1

    def take(self, count: int) -> np.ndarray:
        start = self.start()
        with self._lock:
            if start != self._start:
                self._start = self._count = start
            self._count += count
            return np.arange(self._count - count, self._count)

    def __getstate__(self) -> tuple[int, int, int]:
        return self._home, self._start, self._count

    def __setstate__(self, state: tuple[int, int, int]) -> None:
        self._home, self._start, self._count = state
        self._lock = threading.Lock()


_entropy: dict[int, int] = {}  # by process


def _worker(home: int) -> int | str | None:
    """What tells this worker from every other, and is the same when it is run again. None in the main program."""
    if info := torch.utils.data.get_worker_info():
        return f"{info.seed} {os.environ.get('RANK')}"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() or None
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized() and (context := ray.get_runtime_context()).worker.mode == ray.WORKER_MODE:
        return context.get_actor_id() or context.get_task_id()
    return None if os.getpid() == home else _entropy.setdefault(os.getpid(), secrets.randbits(63))
