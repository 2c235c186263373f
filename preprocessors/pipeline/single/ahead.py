"""A call's key, and what is set up for the keys of the next calls.

Drawing and wiring take about as long for one row as for a hundred, so they are done for the keys that torch's generator
is going to give. That changes no result: a call's draws follow from its key alone.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from preprocessors.errors import RowsRefused

Row = TypeVar("Row")
Size = tuple[int, int]
_GROWTH, _MOST = 16, 256  # keys at a time; other code takes some of them
_REST = 64  # calls that set up one row each, after the rows set up ahead have gone unused


class Key(NamedTuple):
    number: int
    salt: int | None  # that tells workers apart; None for a key that is counted and not drawn

    @classmethod
    def drawn(cls, salt: int) -> "Key":
        return cls(int(_words(()).item()) ^ salt, salt)

    def with_next(self, count: int) -> np.ndarray:
        keys = np.arange(count) + (self.number if self.salt is None else 0)
        if self.salt is not None:
            keys[0] = self.number
            keys[1:] = upcoming(count - 1) ^ self.salt if count > 1 else 0
        return keys


class Ahead(Generic[Row]):
    """`make` gives a row for each key, for images of one size. Each row goes to one caller, on any thread."""

    def __init__(self, make: Callable[[np.ndarray, Size], Sequence[Row]]) -> None:
        self._make, self._count, self._resting = make, 1, 0
        self._ready: tuple[Size, dict[int, Row]] = (0, 0), {}

    def take(self, key: Key, size: Size) -> Row:
        last_size, ready = self._ready
        if size == last_size and (row := ready.pop(key.number, None)) is not None:
            return row
        if self._count == _MOST and len(ready) > _MOST - 3:
            self._resting = _REST
        self._count = count = min(_GROWTH * self._count, _MOST) if size == last_size and not self._resting else 1
        self._resting, keys = max(self._resting - 1, 0), key.with_next(count)
        try:
            first, *others = self._make(keys, size)
        except RowsRefused:  # perhaps only for another key
            first, *others = self._make(keys[:1], size)
        self._ready = size, dict(zip(keys[1:].tolist(), others, strict=False))
        return first


def upcoming(count: int) -> np.ndarray:
    """The next keys, before their salt."""
    return _words((count,), torch.default_generator.clone_state()).numpy().astype(np.int64)


def _words(shape: tuple[int, ...], generator: Any = None) -> torch.Tensor:
    """Each is one word of the generator's stream, so those drawn ahead stay in step whatever else draws from it."""
    return torch.empty(shape, dtype=torch.int32, device="cpu").random_(generator=generator)
