"""Notice edits to a transform, in a tenth of the time that lowering it again would take."""

import gc
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from preprocessors.pipeline.rows.references import is_compiled

_SMALL = 64  # elements, of a tensor that is compared by value


class Settings:
    """Every object that the built-in steps hold. Those that run as written read their own on each call."""

    def __init__(self, transform: Any, as_written: Iterable[Any]) -> None:
        self._calls = list(as_written)
        self._holders: list[Any] = []
        self._arrays: list[np.ndarray | torch.Tensor] = []
        seen, queue = set(map(id, self._calls)), [transform]
        while queue:
            value = queue.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, np.ndarray | torch.Tensor):
                self._arrays.append(value)
            elif isinstance(value, dict | list | tuple):
                self._holders += [] if isinstance(value, tuple) else [value]
                queue += value.values() if isinstance(value, dict) else value
            elif is_compiled(value):
                queue.append(value.__wrapped__)
            elif callable(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
                queue += [vars(value), *(each for each in vars(type(value)).values() if isinstance(each, dict))]
        self._members, self._values = gc.get_referents(*self._holders), self._read()

    def have_changed(self) -> bool:
        members = gc.get_referents(*self._holders)
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            return True
        return self._read() != self._values

    def _read(self) -> list[Any]:
        switches = [getattr(step, "__dict__", {}).get("is_active") for step in self._calls]
        return [torch.get_default_dtype(), *switches, *map(_contents, self._arrays)]


def _contents(array: np.ndarray | torch.Tensor) -> Any:
    if isinstance(array, np.ndarray):
        return array.tobytes()
    return array.tolist() if array.numel() <= _SMALL else array.is_inference() or array._version
