"""RandomApply, RandomChoice and RandomOrder."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.ops.base import Op
from preprocessors.ops.lower import Native, lower, lowers
from preprocessors.ops.pixels import Choose
from preprocessors.ops.rng import RowRng


@dataclass(frozen=True)
class Maybe(Choose):
    """The one branch, with probability `p`."""

    p: float

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return (rng.uniform(1) < self.p) - 1


@dataclass(frozen=True)
class OneOf(Choose):
    weights: tuple[float, ...]

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        edges = np.cumsum(self.weights)
        return np.searchsorted(edges / edges[-1], rng.uniform(1), side="right")


@dataclass(frozen=True)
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


@lowers(v1.RandomApply, v2.RandomApply)
def _random_apply(transform: Any) -> tuple[Op, ...]:
    steps = tuple(step for member in transform.transforms for step in lower(member))
    return (Maybe((steps,), float(transform.p)),)


@lowers(v1.RandomChoice, v2.RandomChoice)
def _random_choice(transform: Any) -> tuple[Op, ...]:
    branches = tuple(map(lower, transform.transforms))
    weights = (1.0,) * len(branches) if transform.p is None else tuple(map(float, transform.p))
    if len(weights) != len(branches) or min(weights, default=-1) < 0 or not sum(weights) > 0:
        raise ValueError(f"RandomChoice needs a weight for each of its {len(branches)} transforms, not {transform.p}.")
    return (OneOf(branches, weights),)


@lowers(v1.RandomOrder, v2.RandomOrder)
def _random_order(transform: Any) -> tuple[Op, ...]:
    return (Shuffled(tuple(map(lower, transform.transforms))),)
