"""The order in which an epoch visits its members. Each is a function from positions to members' places."""

from collections.abc import Callable
from functools import partial

import numpy as np

from preprocessors.loader.permutation import permuted
from preprocessors.ops.dice import digest

Order = Callable[[np.ndarray], np.ndarray]


def sequential(positions: np.ndarray) -> np.ndarray:
    return positions


def shuffled(size: int, key: int) -> Order:
    return partial(permuted, size=size, key=key)


class BlockShuffled:
    """Takes blocks in a random order, and mixes the members of about `window` blocks at a time.

    The shuffled blocks are laid end to end and cut into `lanes` stretches. Positions go round the lanes as they go
    round the ranks, so that each rank needs only its own share of the blocks.
    """

    def __init__(self, starts: np.ndarray, size: int, key: int, window: int, lanes: int) -> None:
        edges = np.union1d(starts, [0, size])
        count = len(edges) - 1
        blocks = permuted(np.arange(count), count, key)
        self._firsts = edges[blocks]
        self._laid = np.concatenate([[0], np.diff(edges)[blocks].cumsum()])
        lengths = (size - np.arange(lanes) + lanes - 1) // lanes
        self._lanes, self._key = lengths.cumsum() - lengths, key
        self._windows = np.union1d(self._laid[::window], [*self._lanes, size])

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        offsets, lanes = np.divmod(positions, len(self._lanes))
        laid = self._lanes[lanes] + offsets
        windows = np.searchsorted(self._windows, laid, "right") - 1
        for window in np.unique(windows).tolist():
            inside, (start, stop) = windows == window, self._windows[window : window + 2].tolist()
            laid[inside] = start + permuted(laid[inside] - start, stop - start, digest(self._key, window))
        blocks = np.searchsorted(self._laid, laid, "right") - 1
        return self._firsts[blocks] + laid - self._laid[blocks]
