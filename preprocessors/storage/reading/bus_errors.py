"""Survive a mapped file that shrinks, or whose disk fails.

Linux reports either with SIGBUS, in the middle of whatever code touched the page. Our handler puts zeros in place of
the whole map and lets that code run on. So whoever guards a map must check, after using it, that it is not zeros now.
"""

import ctypes
import mmap
import platform
import signal
import sys
import weakref
from typing import Any

import pyarrow as pa

# The structures and constants below are those of these systems.
_SUPPORTED = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
_SA_SIGINFO, _MAP_FIXED = 4, 0x10


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _Signal(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("errno", ctypes.c_int), ("code", ctypes.c_int), ("address", ctypes.c_size_t))


_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_size_t
_libc.mmap.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_guarded: dict[object, range] = {}
_displaced = _Action()


def guard(mapped: pa.Buffer) -> weakref.finalize:
    """Guard the map of a whole file for as long as this buffer lives, or until the result is called."""
    global _displaced
    key = object()
    if _SUPPORTED:
        _guarded[key] = range(mapped.address, mapped.address + mapped.size)
        # Every time, since faulthandler, Ray and torch set handlers of their own whenever they start.
        _libc.sigaction(signal.SIGBUS, ctypes.byref(_OURS), ctypes.byref(before := _Action()))
        if before.handler != _OURS.handler:
            _displaced = before
    return weakref.finalize(mapped, _guarded.pop, key, None)


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_Signal), ctypes.c_void_p)
def _handle(number: int, pointer: Any, _: int) -> None:
    """Python may run here because a fault, unlike other signals, comes at a known place: a read of the map."""
    global _displaced
    is_fault, flags = pointer.contents.code > 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for span in _guarded.copy().values() if is_fault else ():
        if pointer.contents.address in span:
            if _libc.mmap(span.start, len(span), mmap.PROT_READ, flags, -1, 0) == span.start:
                return
            break
    # Not ours. The displaced handler gets it only once, as it may hand it back.
    before, _displaced = _displaced, _Action()
    _libc.sigaction(number, ctypes.byref(before), None)
    if not is_fault:  # A fault repeats itself.
        signal.raise_signal(number)


_OURS = _Action(ctypes.cast(_handle, ctypes.c_void_p), flags=_SA_SIGINFO)
