"""Memory between two pages that fault, which stops stray accesses that no bounds check sees."""

import ctypes
import mmap

import numpy as np

_ROOM = 1 << 25
_NO_ACCESS = 0


class Fenced:
    at_start = False  # whether arrays touch the fence before them, or the one after

    def __init__(self):
        memory = np.frombuffer(mmap.mmap(-1, _ROOM + 2 * mmap.PAGESIZE), np.uint8)
        for fence in (memory[: mmap.PAGESIZE], memory[-mmap.PAGESIZE :]):
            assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), mmap.PAGESIZE, _NO_ACCESS)
        self._room = memory[mmap.PAGESIZE : -mmap.PAGESIZE]

    def take(self, count, dtype=np.uint8):
        """Exactly this many items, valid until the next call."""
        size = count * np.dtype(dtype).itemsize
        assert size <= _ROOM
        return (self._room[:size] if self.at_start else self._room[_ROOM - size :]).view(dtype)

    def holding(self, data):
        array = self.take(len(data))
        array[:] = np.frombuffer(data, np.uint8)
        return array
