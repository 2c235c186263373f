"""Transforms that hold other transforms."""

from collections.abc import Iterable
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.frontends.registry import flattens, lower, lowers
from preprocessors.ops.base import Op
from preprocessors.ops.containers import Maybe, OneOf, Shuffled


@flattens(v1.Compose, v2.Compose)
def _compose(transform: Any) -> Iterable[Any]:
    return transform.transforms


@flattens(torch.nn.Sequential)
def _sequential(transform: Any) -> Iterable[Any]:
    return transform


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
