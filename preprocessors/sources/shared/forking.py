"""Look at a user's dataset without leaving a trace in it."""

import contextlib
import gc
import os
import pickle
import signal
from collections.abc import Callable
from typing import TypeVar

import torch
from numba.core.compiler_lock import global_compiler_lock

Result = TypeVar("Result")


def in_forked_process(work: Callable[[], Result]) -> Result | None:
    """The result, or None if that fails.

    A dataset may open its file at the first row. Worker processes that inherited it would share one position in it.
    """
    reading, writing = os.pipe()
    with global_compiler_lock:  # Another thread could hold it for ever in the child.
        pid = os.fork()
    if not pid:
        try:
            gc.freeze()  # the parent's garbage may hold CUDA memory, which a child must not free
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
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
