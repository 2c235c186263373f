"""Worker processes, for steps that hold the GIL.

They are forked, so steps need not be picklable and scripts need no main guard. `multiprocessing` is not used to
start them, because it refuses to inside a daemonic process.

They are forked for each pass and after an edit, and their generators are seeded for each batch. A forked process cannot
use CUDA, so with `resident=True` or `decoder="gpu"` Python steps run on the loop's thread, with no prefetching.
"""

import contextlib
import ctypes
import functools
import os
import queue
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from preprocessors.forking import become_worker
from preprocessors.loader import transport

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
Handler = Callable[[Any, transport.Slot], Any]
_parent_ends: weakref.WeakSet[Connection] = weakref.WeakSet()  # of every Loader's workers


class Processes:
    """Call it from up to `count` threads at once. Each worker runs `start()` once, to get its function."""

    def __init__(self, count: int, start: Callable[[], Handler], slots: transport.Slots) -> None:
        self._count, self._slots, self._pids = count, slots, []
        self._idle: queue.SimpleQueue[tuple[int, int, Connection]] = queue.SimpleQueue()
        _cached_properties(len(sys.modules))  # here, since looking for them would copy many pages in each worker
        try:
            for number in range(count):
                _flush()
                # Another thread could hold numba's lock for ever in the child. It also keeps other Loaders from
                # forking while `theirs` is open here, whose workers would then hide this one's end.
                with global_compiler_lock:
                    ours, theirs = Pipe()
                    _parent_ends.add(ours)
                    if pid := os.fork():
                        theirs.close()
                if not pid:
                    _serve(theirs, start, slots, number, count)
                self._pids.append(pid)
                self._idle.put((number, pid, ours))
        except BaseException:
            self.stop()
            raise

    def __call__(self, request: Any) -> Any:
        number, pid, connection = worker = self._idle.get()
        slot, memory = self._slots.lend(number, self._count)
        try:
            connection.send_bytes(transport.dumps((request, slot)))
            reply = connection.recv_bytes()
        except (EOFError, OSError):
            raise RuntimeError(
                f"The Loader's worker process {pid} died: a step crashed or exited, or memory ran out. "
                "Pass processes=False to run the steps in this process."
            ) from None
        finally:
            self._idle.put(worker)
        result = transport.loads(reply, memory)
        if isinstance(result, BaseException):
            raise result
        return result

    def stop(self) -> None:
        pids, self._pids = self._pids, []
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for pid in pids:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def close(self) -> None:
        """After `stop`, once no thread is calling."""
        while not self._idle.empty():
            self._idle.get()[2].close()


def _serve(
    connection: Connection, start: Callable[[], Handler], slots: transport.Slots, number: int, count: int
) -> NoReturn:
    """Ends when the parent does, which closes the connection."""
    try:
        for end in _parent_ends:
            end.close()
        become_worker(number, count)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _unlock_cached_properties()
        _keep_freed_memory()
        work = None
        while True:
            request, number = transport.loads(connection.recv_bytes(), np.empty(0, np.uint8))
            try:
                work = work or start()
                slot = slots.for_writing(number)
                reply = transport.dumps(work(request, slot), slot)
            except BaseException as error:
                reply = transport.dumps(transport.portable(error))
            _flush()
            connection.send_bytes(reply)
    finally:
        os._exit(0)


def _keep_freed_memory() -> None:
    """Or else each batch that user code stacks has fresh pages, which take longer than filling them."""
    with contextlib.suppress(AttributeError):  # musl
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _unlock_cached_properties() -> None:
    """Python 3.11 gives each one lock for all instances, which another Loader's thread may have held at the fork."""
    for member in _cached_properties(len(sys.modules)):
        vars(member)["lock"] = threading.RLock()


@functools.lru_cache(maxsize=1)
def _cached_properties(modules: int) -> list[Any]:
    """Ours, for as long as there are this many `modules`."""
    if sys.version_info >= (3, 12):
        return []
    ours = [module for name, module in list(sys.modules.items()) if name.startswith("preprocessors.")]
    kinds = {value for module in ours for value in vars(module).values() if isinstance(value, type)}
    return [member for kind in kinds for member in vars(kind).values() if isinstance(member, functools.cached_property)]


def _flush() -> None:
    """Buffered output would be written twice after a fork, and not at all after a kill."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
