"""Batch memory: where each image goes, and a pool that saves the page faults of fresh memory."""

import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

from preprocessors.codecs.memory import MemoryLimit, is_reserved
from preprocessors.images import ADDRESS, CHANNEL_STRIDE, HEIGHT, PIXEL_STRIDE, ROW_STRIDE, WIDTH

_ALIGNMENT = 64
_WORTH_POOLING = 1 << 17  # below this, malloc reuses memory itself

Images = torch.Tensor | list[torch.Tensor]


class BufferPool:
    """Lends out memory, which comes back when the last array or tensor that views it is gone.

    `limit` is for the decoding that fills it.
    """

    def __init__(self, keep: int = 2, limit: MemoryLimit | None = None) -> None:
        self.limit = limit or MemoryLimit()
        self._free: deque[_Return] = deque(maxlen=keep)

    def take(self, size: int) -> np.ndarray:
        """`size` aligned bytes."""
        pooled = size >= _WORTH_POOLING and not is_reserved()
        memory = self._reuse(size) if pooled else None
        if memory is None:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
        return np.asarray(_Lease(memory, size, self._free if pooled else None))

    def take_for_results(self, size: int) -> np.ndarray:
        """Memory that no step will see."""
        return self.take(size)

    def _reuse(self, size: int) -> np.ndarray | None:
        # No lock: a lease may end in any thread at any moment, and each deque call is atomic.
        for _ in range(len(self._free)):
            try:
                returned = self._free.pop()
            except IndexError:
                break
            if size <= len(returned.memory) - _ALIGNMENT <= 2 * size:
                return returned.memory
            self._free.appendleft(returned)
        return None


class _Return(weakref.ref[Any]):
    """Carries a lease's memory back. A finalizer in Python would swallow a Ctrl-C that arrived while it ran."""

    memory: np.ndarray


class _Lease:
    """The base of every view of a lent buffer."""

    def __init__(self, memory: np.ndarray, size: int, free: deque[_Return] | None) -> None:
        self._return = _Return(self, None if free is None else free.append)
        self._return.memory = memory
        address = -(-memory.__array_interface__["data"][0] // _ALIGNMENT) * _ALIGNMENT
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}


def dense_views(sizes: np.ndarray, channels: int, itemsize: int, channels_last: bool) -> tuple[np.ndarray, int]:
    """Views of images that lie one after another from address 0, and the bytes that they take."""
    views = np.empty((len(sizes), 6), np.int64)
    views[:, HEIGHT : WIDTH + 1] = sizes
    areas = sizes[:, 0] * sizes[:, 1]
    ends = areas.cumsum()
    views[:, ADDRESS] = (ends - areas) * (channels * itemsize)
    views[:, PIXEL_STRIDE] = channels if channels_last else 1
    views[:, ROW_STRIDE] = sizes[:, 1] * channels if channels_last else sizes[:, 1]
    views[:, CHANNEL_STRIDE] = 1 if channels_last else areas
    return views, int(ends[-1]) * channels * itemsize


def dense_images(elements: torch.Tensor, sizes: np.ndarray, channels: int, channels_last: bool) -> Images:
    """What `dense_views` describes: one NCHW tensor, or CHW tensors where the sizes differ."""
    if (sizes == sizes[0]).all():
        height, width = sizes[0].tolist()
        if channels_last:
            return elements.view(-1, height, width, channels).permute(0, 3, 1, 2)
        return elements.view(-1, channels, height, width)
    views = dense_views(sizes, channels, 1, channels_last)[0].tolist()
    return [elements.as_strided((channels, h, w), (plane, row, pixel), at) for at, h, w, row, pixel, plane in views]


def stacked(tensors: list[torch.Tensor]) -> torch.Tensor:
    """`torch.stack`, without a copy where they lie one after another in one buffer."""
    first, last = tensors[0], tensors[-1]
    start, step = first.data_ptr(), first.nbytes
    in_line = all(each.data_ptr() == start + i * step and each.is_contiguous() for i, each in enumerate(tensors))
    if step and in_line and first.untyped_storage().data_ptr() == last.untyped_storage().data_ptr():
        return first.as_strided((len(tensors), *first.shape), (first.numel(), *first.stride()))
    return torch.stack(tensors)
