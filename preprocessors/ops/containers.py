"""Random choices among branches."""

import numpy as np

from preprocessors.ops.base import Op
from preprocessors.ops.pixels import Choose
from preprocessors.ops.rng import RowRng
from preprocessors.ops.steps import Native


class Maybe(Choose):
    """The one branch, with probability `p`."""

    p: float

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return (rng.uniform(1) < self.p) - 1


class OneOf(Choose):
    weights: tuple[float, ...]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        edges = np.cumsum(self.weights)
        return np.searchsorted(edges / edges[-1], rng.uniform(1), side="right")


class Several(Choose):
    """`count` different branches, drawn by weight. Each of those then acts with its own chance."""

    weights: tuple[float, ...]
    chances: tuple[float, ...]
    count: int

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        rolls = rng.uniform(self.count + len(self.branches))
        with np.errstate(divide="ignore", invalid="ignore"):  # The first to finish of exponential waits.
            chosen = (-np.log1p(-rolls[:, self.count :]) / self.weights).argsort(axis=1)[:, : self.count]
        return np.where(rolls[:, : self.count] < np.array(self.chances)[chosen], chosen, -1)


class Shuffled(Choose):
    """Every branch, in any order."""

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return rng.uniform(len(self.branches)).argsort(axis=1)


def branch(name: str, *ops: Op) -> tuple[Native, ...]:
    """Ops that come from no transform of the user's, as a branch."""
    return (Native(name, ops, None),)


def maybe(p: float, *ops: Op) -> tuple[Op, ...]:
    """For the transforms that take a `p` of their own."""
    return ops if p >= 1 else (Maybe((branch("", *ops),), float(p)),)
