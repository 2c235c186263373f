"""Hold a batch's launches back until all their tables are known, so that those reach the device in one copy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

_ALIGNMENT = 16  # Triton compiles again for a pointer that has less
_PADDING = np.zeros(_ALIGNMENT, np.uint8)
_DTYPES = {np.dtype(np.int64): torch.int64, np.dtype(np.float32): torch.float32}


class Table(NamedTuple):
    """Among a kernel's arguments, it stands for an array on the device."""

    number: int


class Queue:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._arrays: list[np.ndarray] = []
        self._launches: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []
        self._memories: list[torch.Tensor] = []

    def upload(self, array: np.ndarray) -> Table:
        """int64 or float32. It must not change until `flush`. Kernels may write to their copy."""
        self._arrays.append(array)
        return Table(len(self._arrays) - 1)

    def allocate(self, size: int) -> int:
        """The address of that many bytes, which last as long as the queue."""
        self._memories.append(torch.empty(size, dtype=torch.uint8, device=self._device))
        return self._memories[-1].data_ptr()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        self._launches.append((kernel[grid], arguments, options))

    def flush(self, upload: Callable[[np.ndarray], torch.Tensor]) -> None:
        """Call `upload` once, and launch everything in order."""
        parts: list[np.ndarray] = []
        lengths = []
        for array in self._arrays:
            parts += array.ravel().view(np.uint8), _PADDING[: -array.nbytes % _ALIGNMENT]
            lengths.append((array.nbytes + len(parts[-1])) // 8)
        pieces = upload(np.concatenate(parts).view(np.int64)).split_with_sizes(lengths)
        tables = [
            piece if array.itemsize == 8 else piece.view(_DTYPES[array.dtype])
            for piece, array in zip(pieces, self._arrays, strict=True)
        ]
        for kernel, arguments, options in self._launches:
            kernel(*[tables[each.number] if type(each) is Table else each for each in arguments], **options)
