"""Random permutations that take no memory."""

import numpy as np

from preprocessors.jit import brief_kernel

_ROUNDS = 8
_LEAST_HALF_BITS = 3  # narrower halves mix poorly


@brief_kernel
def permuted(places: np.ndarray, size: int, key: int) -> np.ndarray:
    """Where the permutation of `range(size)` named by `key` takes each of `places`.

    A Feistel network permutes the next power of four. Repeating it until the result is in range permutes the range.
    """
    bits = _LEAST_HALF_BITS
    while 1 << 2 * bits < size:
        bits += 1
    mask, out = (1 << bits) - 1, np.empty(len(places), np.int64)
    for i in range(len(places)):
        value = places[i]
        while True:
            left, right = value >> bits, value & mask
            for turn in range(_ROUNDS):
                z = np.uint64(key) + np.uint64(right * _ROUNDS + turn) * np.uint64(0x9E3779B97F4A7C15)
                z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
                z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
                left, right = right, (left + np.int64(z >> np.uint64(32))) & mask
            value = left << bits | right
            if value < size:
                break
        out[i] = value
    return out
