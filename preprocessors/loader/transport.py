"""Carry batches and exceptions from a forked worker to its parent."""

import contextlib
import functools
import io
import mmap
import os
import pickle
import threading
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from preprocessors.pipeline.backends.buffers import BufferPool
from preprocessors.targets.batches import wrapped

_ALIGNMENT = 64
_POPULATE_READ = 22  # Linux's MADV_POPULATE_READ
_WORTH_SHARING = 1 << 14  # smaller tensors are copied, so that keeping a label does not hold on to a slot
_PLAIN_DTYPES = {torch.int64: "i8", torch.float32: "f4", torch.float64: "f8", torch.uint8: "u1", torch.bool: "?"}
_inherited: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()  # by address


class Slots:
    """Memory for a batch each, shared with processes forked later. It takes no descriptors and no room in /dev/shm.

    Pages take memory only once they are written, so each has room for two batches of `batch_bytes`.
    """

    def __init__(self, count: int, batch_bytes: int) -> None:
        self.shape = os.getpid(), count, batch_bytes  # another process's must not be used
        self._maps = [mmap.mmap(-1, 2 * (batch_bytes + _ALIGNMENT)) for _ in range(count)]
        self._loans: dict[int, weakref.ref[np.ndarray]] = {}
        self._mapped: set[int] = set()
        self._lock = threading.Lock()

    def lend(self, worker: int, workers: int) -> tuple[int | None, np.ndarray]:
        """A slot, which is free again when the last view of it is gone. It is empty if the caller holds them all.

        A worker keeps to its own share where it can, since mapping and unmapping one takes milliseconds.
        """
        with self._lock:
            for number in sorted(range(len(self._maps)), key=lambda number: number % workers != worker):
                if number not in self._loans or self._loans[number]() is None:
                    self._loans[number] = weakref.ref(memory := np.frombuffer(self._maps[number], np.uint8))
                    return number, memory
        return None, np.empty(0, np.uint8)

    def for_writing(self, number: int | None) -> "Slot":
        """In a worker. A fork copies no page table of shared memory, and a fault for each page is ten times slower."""
        if number is None:
            return Slot(np.empty(0, np.uint8))
        if number not in self._mapped:
            self._mapped.add(number)
            with contextlib.suppress(OSError):  # before Linux 5.14
                self._maps[number].madvise(_POPULATE_READ, 0, self.shape[2])
        return Slot(np.frombuffer(self._maps[number], np.uint8))


class Slot:
    """One of them, as a worker fills it."""

    def __init__(self, memory: np.ndarray) -> None:
        self.memory, self.used = memory, 0

    def take(self, size: int) -> int | None:
        """Where `size` bytes can go."""
        if not _WORTH_SHARING <= size <= len(self.memory) - self.used:
            return None
        place, self.used = self.used, self.used + size + -size % _ALIGNMENT
        return place


class SlotPool(BufferPool):
    """Has kernels write a batch straight into its slot. Not where user code could keep a view of it."""

    slot: Slot | None = None
    slot_for_results: Slot | None = None

    def take_for_results(self, size: int) -> np.ndarray:
        slot = self.slot_for_results
        place = slot.take(size) if slot else None
        return slot.memory[place : place + size] if slot and place is not None else super().take(size)

    def take(self, size: int) -> np.ndarray:
        slot = self.slot
        is_batch = slot is not None and not slot.used and len(slot.memory) // 4 < size <= len(slot.memory) // 2
        if slot is not None and is_batch and slot.take(size) is not None:
            return slot.memory[:size]
        return super().take(size)


class InSlot:
    """Arrives as bytes. A pipe takes several times as long for a photo."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return _bytes_in, (torch.from_dlpack(np.frombuffer(self._data, np.uint8)),)


def _bytes_in(tensor: torch.Tensor) -> bytes:
    return tensor.numpy().tobytes()


def inherit(values: Iterable[Any]) -> None:
    """Before a fork. The classes among `values` then travel by address, so they need no importable name."""
    _inherited.update({id(value): value for value in values if isinstance(value, type)})


def dumps(value: Any, slot: Slot | None = None) -> bytes:
    """A pickle whose tensors lie in `slot`, as far as they fit."""
    file = io.BytesIO()
    _Pickler(file, slot or Slot(np.empty(0, np.uint8))).dump(value)
    return file.getvalue()


def loads(data: bytes, memory: np.ndarray) -> Any:
    return _Unpickler(io.BytesIO(data), memory).load()


def portable(error: BaseException) -> Any:
    """What unpickles as `error`, of its own class even if that is local or has a constructor of its own."""
    error.add_note("In a Loader's worker process:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    nowhere = np.empty(0, np.uint8)
    for candidate in (error, _Rebuilt(error, error.args, vars(error))):
        try:
            if str(loads(dumps(candidate), nowhere)) == str(error):
                return candidate
        except Exception:
            continue
    return _Rebuilt(error, (str(error),), {"__notes__": error.__notes__})


class _Rebuilt:
    def __init__(self, error: BaseException, args: tuple[Any, ...], state: dict[str, Any]) -> None:
        self._parts = [(id(kind), kind.__qualname__) for kind in type(error).__mro__], args, state

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(lineage: list[tuple[int, str]], args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    """A class from before the fork has the same address in both processes. For a later one, its nearest base does."""
    known: list[type[BaseException]] = [BaseException]
    for kind in known:
        known += [child for child in kind.__subclasses__() if (id(child), child.__qualname__) in lineage]
    kind = min(known, key=lambda kind: lineage.index((id(kind), kind.__qualname__)))
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, slot: Slot) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._slot, self._start = slot, slot.memory.ctypes.data

    def reducer_override(self, value: Any) -> Any:
        """Unlike `persistent_id`, this is not called for each number, string and list."""
        if isinstance(value, type):
            return (_inherited_class, (id(value),)) if id(value) in _inherited else NotImplemented
        if isinstance(value, tv_tensors.TVTensor):  # torch would pickle the whole buffer that it is a view of.
            return wrapped, (value.as_subclass(torch.Tensor), type(value), vars(value))
        return self._reduced(value.detach()) if type(value) is torch.Tensor else NotImplemented

    def _reduced(self, value: torch.Tensor) -> tuple[Any, ...]:
        size, slot, offset = value.nbytes, self._slot, value.data_ptr() - self._start
        if 0 < size < _WORTH_SHARING and value.dtype in _PLAIN_DTYPES and value.is_contiguous():
            return _small_tensor, (bytearray(value.numpy(force=True).data), _PLAIN_DTYPES[value.dtype], *value.shape)
        strides = value.stride() if value.is_contiguous() else torch.empty_like(value, device="meta").stride()
        layout = size, value.dtype, tuple(value.shape), strides
        if size and 0 <= offset <= slot.used - size and strides == value.stride():
            return _tensor, (offset, *layout)
        place = slot.take(size)
        where = bytearray(size) if place is None else place, *layout
        _tensor(*where, memory=slot.memory).copy_(value)
        return _tensor, where


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, memory: np.ndarray) -> None:
        super().__init__(file)
        self._memory = memory

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(_tensor, memory=self._memory) if found is _tensor else found


def _inherited_class(address: int) -> type:
    return _inherited[address]


def _small_tensor(data: bytearray, dtype: str, *shape: int) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, data))


def _tensor(
    place: int | bytearray, size: int, dtype: torch.dtype, shape: Any, strides: Any, *, memory: np.ndarray
) -> torch.Tensor:
    if not size:
        return torch.empty(shape, dtype=dtype)
    data = memory[place : place + size] if isinstance(place, int) else np.frombuffer(place, np.uint8)
    return torch.from_numpy(data).view(dtype).as_strided(shape, strides)
