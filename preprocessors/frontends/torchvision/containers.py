"""Transforms that hold other transforms."""

from typing import Any

from preprocessors.frontends.registry import lower
from preprocessors.ops.base import Op
from preprocessors.ops.containers import Maybe, OneOf


def random_apply(transform: Any) -> Op:
    steps = tuple(step for member in transform.transforms for step in lower(member))
    return Maybe((steps,), float(transform.p))


def random_choice(transform: Any) -> Op:
    branches = tuple(map(lower, transform.transforms))
    weights = (1.0,) * len(branches) if transform.p is None else tuple(map(float, transform.p))
    if len(weights) != len(branches) or min(weights, default=-1) < 0 or not sum(weights) > 0:
        raise ValueError(f"RandomChoice needs a weight for each of its {len(branches)} transforms, not {transform.p}.")
    return OneOf(branches, weights)
