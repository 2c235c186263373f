"""Work space that each thread keeps between calls, since fresh memory costs a page fault for every 4 KiB."""

import threading

import numpy as np

_KEPT_BYTES = 1 << 22  # a buffer may be this large whatever it is used for
_PATIENCE = 64  # a larger one is let go after this many calls in a row that needed under a quarter of it


class Scratch(threading.local):
    """One buffer for each thread."""

    def __init__(self, dtype: type = np.uint8) -> None:
        self.buffer: np.ndarray = np.empty(0, dtype)
        self.idle = 0

    def take(self, size: int) -> np.ndarray:
        """At least `size` items, valid until this thread's next call."""
        buffer = self.buffer
        if buffer.nbytes > _KEPT_BYTES:
            self.idle = self.idle + 1 if 4 * size < len(buffer) else 0
        if len(buffer) < size or self.idle > _PATIENCE:
            self.buffer = buffer = np.empty(size + size // 4, buffer.dtype)
            self.idle = 0
        return buffer
