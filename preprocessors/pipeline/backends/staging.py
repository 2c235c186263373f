"""Host memory on its way to a device."""

import threading

import numpy as np
import torch

_CHUNK_BYTES = 1 << 23  # pinning is slow, and torch's pool reuses blocks of one size best
_ALIGNMENT = 16


class Staging:
    """Pinned memory that threads fill piece by piece, since a draft's size is not certain until it is decoded.

    torch's pool takes a chunk back only when the copy from it has finished.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._chunks: list[tuple[int, torch.Tensor]] = []  # each with its place in the upload
        self._free = np.empty(0, np.uint8)
        self._size = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> tuple[np.ndarray, int]:
        """`size` bytes to fill, and where they will be in the result of `upload`."""
        room = size + -size % _ALIGNMENT
        with self._lock:
            if room > len(self._free):
                chunk = _pinned(max(room, _CHUNK_BYTES), torch.uint8, self.device)
                self._chunks.append((self._size, chunk))
                self._free = chunk.numpy()
            piece, self._free = self._free[:size], self._free[room:]
            self._size += room
            return piece, self._size - room

    def upload(self) -> torch.Tensor:
        """Queue the copy of everything taken, on the current stream."""
        uploaded, end = torch.empty(self._size, dtype=torch.uint8, device=self.device), self._size
        for start, chunk in reversed(self._chunks):
            uploaded[start:end].copy_(chunk[: end - start], non_blocking=True)
            end = start
        return uploaded


def upload_table(table: np.ndarray, device: torch.device) -> torch.Tensor:
    """Queue the copy of an array, flattened. From memory that is not pinned, the host could have to wait."""
    pinned = _pinned(table.size, getattr(torch, table.dtype.name), device)
    pinned.numpy().reshape(table.shape)[:] = table
    return pinned.to(device, non_blocking=True)


def _pinned(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
