"""The memory of decoding: work space that threads keep, and a limit on what all of them use at once."""

import contextlib
import fcntl
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import ClassVar

import numpy as np

_KEPT_BYTES = 1 << 22  # a buffer may be this large whatever it is used for
_PATIENCE = 64  # a larger one is let go after this many calls in a row that needed under a quarter of it
_LEAST_SHARE = 1 << 24  # enough for a photo of two megapixels


class Scratch(threading.local):
    """One buffer for each thread, kept between calls since fresh memory costs a page fault for every 4 KiB."""

    instances: ClassVar[set["Scratch"]] = set()

    def __init__(self, dtype: type = np.uint8) -> None:
        self.buffer: np.ndarray = np.empty(0, dtype)
        self.idle = 0
        self.instances.add(self)

    def take(self, size: int) -> np.ndarray:
        """At least `size` items, valid until this thread's next call. They hold zeros, or what it left there."""
        buffer = self.buffer
        if buffer.nbytes > _KEPT_BYTES:
            self.idle = self.idle + 1 if 4 * size < len(buffer) else 0
        if len(buffer) < size or self.idle > _PATIENCE:
            self.buffer = buffer = np.zeros(size + size // 4, buffer.dtype)
            self.idle = 0
        return buffer

    def trim(self) -> None:
        if self.buffer.nbytes > _KEPT_BYTES:
            self.buffer = np.empty(0, self.buffer.dtype)


class MemoryLimit:
    """`size` bytes for `decoders` threads or, with `forks`, for that many processes of one thread each.

    A file that needs no more than one decoder's `share` is decoded at once. Larger ones wait until they fit
    together, and one that needs more than `size` waits until it is alone.
    """

    def __init__(self, size: int = sys.maxsize, decoders: int = 1, forks: bool = False) -> None:
        self.size, self.share = size, max(size // decoders, _LEAST_SHARE)
        self._free, self._freed = size, threading.Condition()
        self._file = None
        if forks:
            with tempfile.TemporaryFile() as file:
                self._file = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._file)

    def reserved(self, size: int) -> contextlib.AbstractContextManager[None]:
        size = min(size, self.size)
        return self._among_threads(size) if self._file is None else self._among_processes(self._file, size)

    @contextlib.contextmanager
    def _among_threads(self, size: int) -> Iterator[None]:
        with self._freed:
            self._freed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._freed:
                self._free += size
                self._freed.notify_all()

    @contextlib.contextmanager
    def _among_processes(self, file: int, size: int) -> Iterator[None]:
        """Lock that many bytes of an empty file. Unlike a semaphore, they come back when their process is killed."""
        starts = range(0, self.size - size + 1, size)
        for start in starts:
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, size, start)
                break
        else:
            fcntl.lockf(file, fcntl.LOCK_EX, size, starts[os.getpid() % len(starts)])
        try:
            yield
        finally:
            fcntl.lockf(file, fcntl.LOCK_UN)


class Reservation:
    """A block in which this thread's calls of `reserve` count against `limit`, each with `extra` bytes more.

    It is `covered` where an enclosing block, perhaps on another thread, has already waited for the memory.
    """

    def __init__(self, limit: MemoryLimit, extra: int = 0, covered: bool = False) -> None:
        self._limit, self._extra, self.covered = limit, extra, covered
        self.held: contextlib.ExitStack | None = None

    def __enter__(self) -> None:
        self.resize(0)
        self._token = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self._release()

    def resize(self, size: int) -> None:
        self._release()  # first, since threads that wait while they hold memory could wait for each other
        if size + self._extra > self._limit.share:
            self.held = contextlib.ExitStack()
            if not self.covered:
                self.held.enter_context(self._limit.reserved(size + self._extra))

    def _release(self) -> None:
        if self.held:
            for scratch in Scratch.instances:
                scratch.trim()
            self.held.close()
            self.held = None


_current: ContextVar[Reservation | None] = ContextVar("reservation", default=None)


def reserve(size: int) -> None:
    """Wait until this thread may use `size` bytes, in place of its last request."""
    if reservation := _current.get():
        reservation.resize(size)


def is_reserved() -> bool:
    """Whether this thread holds more than its share."""
    return bool((reservation := _current.get()) and (reservation.held or reservation.covered))
