"""Carry batches and exceptions from a forked worker to its parent."""

import io
import mmap
import pickle
import threading
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from preprocessors.targets.batches import wrapped

_ALIGNMENT = 64
_WORTH_SHARING = 1 << 14  # smaller tensors are copied, so that keeping a label does not hold on to a slot
_inherited: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()  # by address


class Slots:
    """Memory for a batch each, shared with processes forked later. It takes no descriptors and no room in /dev/shm."""

    def __init__(self, count: int, size: int) -> None:
        self._maps = [mmap.mmap(-1, max(size, 1)) for _ in range(count)]
        self._loans: dict[int, weakref.ref[np.ndarray]] = {}
        self._lock = threading.Lock()

    def lend(self) -> tuple[int | None, np.ndarray]:
        """A slot, which is free again when the last view of it is gone. It is empty if the caller holds them all."""
        with self._lock:
            for number in range(len(self._maps)):
                if number not in self._loans or self._loans[number]() is None:
                    self._loans[number] = weakref.ref(memory := self.memory(number))
                    return number, memory
        return None, self.memory(None)

    def memory(self, number: int | None) -> np.ndarray:
        return np.empty(0, np.uint8) if number is None else np.frombuffer(self._maps[number], np.uint8)


def inherit(values: Iterable[Any]) -> None:
    """Before a fork. The classes among `values` then travel by address, so they need no importable name."""
    _inherited.update({id(value): value for value in values if isinstance(value, type)})


def dumps(value: Any, memory: np.ndarray) -> bytes:
    """A pickle whose tensors lie in `memory`, as far as they fit."""
    file = io.BytesIO()
    _Pickler(file, memory).dump(value)
    return file.getvalue()


def loads(data: bytes, memory: np.ndarray) -> Any:
    return _Unpickler(io.BytesIO(data), memory).load()


def portable(error: BaseException) -> Any:
    """What unpickles as `error`, of its own class even if that is local or has a constructor of its own."""
    error.add_note("In a Loader's worker process:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    nowhere = np.empty(0, np.uint8)
    for candidate in (error, _Rebuilt(error, error.args, vars(error))):
        try:
            if str(loads(dumps(candidate, nowhere), nowhere)) == str(error):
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
    def __init__(self, file: io.BytesIO, memory: np.ndarray) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._memory, self._used = memory, 0

    def reducer_override(self, value: Any) -> Any:
        """torch would pickle the whole buffer that a tv_tensor is a view of."""
        if not isinstance(value, tv_tensors.TVTensor):
            return NotImplemented
        return wrapped, (value.as_subclass(torch.Tensor), type(value), vars(value))

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, type) and id(value) in _inherited:
            return id(value)
        if type(value) is not torch.Tensor:
            return None
        size, strides = value.nbytes, torch.empty_like(value, device="meta").stride()
        place: int | bytearray = self._used
        if _WORTH_SHARING <= size <= len(self._memory) - self._used:
            self._used += size + -size % _ALIGNMENT
        else:
            place = bytearray(size)
        where = place, size, value.dtype, tuple(value.shape), strides
        _tensor(self._memory, *where).copy_(value.detach())
        return where


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, memory: np.ndarray) -> None:
        super().__init__(file)
        self._memory = memory

    def persistent_load(self, where: Any) -> Any:
        return _inherited[where] if isinstance(where, int) else _tensor(self._memory, *where)


def _tensor(
    memory: np.ndarray, place: int | bytearray, size: int, dtype: torch.dtype, shape: Any, strides: Any
) -> torch.Tensor:
    if not size:
        return torch.empty(shape, dtype=dtype)
    data = memory[place : place + size] if isinstance(place, int) else np.frombuffer(place, np.uint8)
    return torch.from_numpy(data).view(dtype).as_strided(shape, strides)
