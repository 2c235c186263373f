"""Random numbers as a pure function of the row, so that nothing else can change a draw."""

import functools
import hashlib
import numbers
from typing import Any, NamedTuple

import numpy as np

from preprocessors.jit import brief_kernel, helper


class RowRng(NamedTuple):
    """One step's source of randomness for a batch."""

    keys: np.ndarray  # int64 (N,), from `row_keys`
    salt: int  # names the step

    def uniform(self, count: int) -> np.ndarray:
        """float64 (N, count) in [0, 1)."""
        out = np.empty((len(self.keys), count))
        _fill_uniform(self.keys, self.salt, out)
        return out


@functools.lru_cache(maxsize=1024)
def digest(*parts: int | str | bytes) -> int:
    """An int64 that is the same in every process and release."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True)


def row_keys(seed: int, epoch: int, column: str, ids: Any, repeats: np.ndarray | None = None) -> np.ndarray:
    """One key for each row id. Ids are integers, text or bytes."""
    keys = _as_int64(ids)
    _fill_keys(keys, np.zeros_like(keys) if repeats is None else repeats, digest(int(seed), int(epoch), column))
    return keys


def _as_int64(ids: Any) -> np.ndarray:
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and ids.ndim == 1:
        return ids.astype(np.int64)
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    return np.array([_id_bits(value) % 2**64 for value in values], np.uint64).view(np.int64)


def _id_bits(value: Any) -> int:
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, str | bytes):
        return digest(value)
    raise TypeError(f"Row ids must be integers, text or bytes, not {value!r}.")


@helper
def _mix(state: Any, value: Any) -> Any:
    """SplitMix64's output function on a Weyl step."""
    z = np.uint64(state) + (np.uint64(value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@helper
def roll(key: int, salt: int, number: int) -> Any:
    """One of `RowRng.uniform`'s numbers, for a kernel that cannot tell how many it will need."""
    return np.int64(_mix(_mix(key, salt), number) >> np.uint64(11)) * 2.0**-53


@brief_kernel
def _fill_keys(ids: np.ndarray, repeats: np.ndarray, stream: int) -> None:
    for row in range(len(ids)):
        ids[row] = np.int64(_mix(_mix(stream, ids[row]), repeats[row]))


@brief_kernel
def _fill_uniform(keys: np.ndarray, salt: int, out: np.ndarray) -> None:
    for row in range(out.shape[0]):
        for i in range(out.shape[1]):
            out[row, i] = roll(keys[row], salt, i)
