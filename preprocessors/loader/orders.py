"""The order in which an epoch visits its members. Each is a function from positions to members' places."""

import itertools
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from preprocessors.loader.permutation import permuted
from preprocessors.ops.rng import digest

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


class RunShuffled(BlockShuffled):
    """For rows that are costly to fetch one by one: its blocks are short runs, of which a window mixes very many.

    It also tells which runs to fetch together. It knows only where runs start, so any source that can fetch a
    stretch of rows will do.
    """

    def __init__(self, starts: np.ndarray, size: int, key: int, window: int, lanes: int) -> None:
        super().__init__(starts, size, key, window, lanes)
        self._cuts = np.union1d(self._laid, self._lanes)  # A run may be split between lanes.
        windows, bundles = [np.array([size])], [np.array([len(self._cuts) - 1])]
        for first, end in itertools.pairwise(np.searchsorted(self._cuts, np.union1d(self._lanes, [size])).tolist()):
            # A lane's windows are equal, since a short last one would mix poorly.
            count, each = -((first - end) // window), math.isqrt(min(window, end - first))
            edges = first + np.arange(count * each) * (end - first) // (count * each)
            bundles.append(edges)
            windows.append(self._cuts[edges[::each]])
        self._windows, self._bundles = np.unique(np.concatenate(windows)), np.unique(np.concatenate(bundles))

    def bundles_at(self, positions: np.ndarray) -> list[np.ndarray]:
        """Those of the windows that `positions` fall in: for each, the first and the end place of its runs."""
        offsets, lanes = np.divmod(positions, len(self._lanes))
        bundles = []
        for window in np.unique(np.searchsorted(self._windows, self._lanes[lanes] + offsets, "right")).tolist():
            first, end = np.searchsorted(self._bundles, np.searchsorted(self._cuts, self._windows[window - 1 :][:2]))
            edges = self._bundles[first : end + 1]
            cuts = self._cuts[edges[0] : edges[-1] + 1]
            blocks = np.searchsorted(self._laid, cuts[:-1], "right") - 1
            firsts = self._firsts[blocks] + cuts[:-1] - self._laid[blocks]
            bundles += np.split(np.stack([firsts, firsts + np.diff(cuts)], axis=1), edges[1:-1] - edges[0])
        return bundles


def in_even_windows(starts: np.ndarray, size: int, key: int, window: int, lanes: int) -> Order:
    """For blocks that are mixed as widely as there is room for. Unequal ones may give a lane a few more than others."""
    blocks = len(np.union1d(starts, [0, size])) - 1
    if not blocks:
        return sequential
    return RunShuffled(starts, int(size), key, window if blocks > window * lanes else blocks + 1, lanes)
