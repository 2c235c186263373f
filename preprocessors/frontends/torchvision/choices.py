"""Transforms that choose among others: the random containers, and the auto-augment policies."""

import functools
import math
from fractions import Fraction
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.frontends.registry import NotNative, lower
from preprocessors.frontends.torchvision.warps import warping
from preprocessors.ops.base import Op
from preprocessors.ops.containers import Maybe, OneOf, branch
from preprocessors.ops.policies import POLICY_OPERATIONS, PolicyEntry, SubPolicy
from preprocessors.ops.warp import Warping
from preprocessors.ops.weighted_sum import WeightedSum, chain_of

Table = tuple[PolicyEntry, ...]


def random_apply(transform: Any) -> Op:
    steps = tuple(step for member in transform.transforms for step in lower(member))
    return Maybe((steps,), float(transform.p))


def random_choice(transform: Any) -> Op:
    branches = tuple(map(lower, transform.transforms))
    weights = (1.0,) * len(branches) if transform.p is None else tuple(map(float, transform.p))
    if len(weights) != len(branches) or min(weights, default=-1) < 0 or not sum(weights) > 0:
        raise ValueError(f"RandomChoice needs a weight for each of its {len(branches)} transforms, not {transform.p}.")
    return OneOf(branches, weights)


def rand_augment(policy: Any) -> tuple[Op, ...]:
    table, level = _table(policy, policy.num_magnitude_bins), policy.magnitude
    return (_any_of(table, warping(policy), level, level + 1 or None),) * policy.num_ops


def trivial_augment(policy: Any) -> Op:
    return _any_of(_table(policy, policy.num_magnitude_bins), warping(policy), None, None)


def auto_augment(policy: Any) -> Op:
    policies = policy._policies if isinstance(policy, v2.AutoAugment) else policy.policies
    turns = tuple(tuple(map(tuple, each)) for each in policies)
    return _sub_policies(_table(policy, 10), warping(policy), turns)


def aug_mix(policy: Any) -> Op:
    one = _any_of(_table(policy, policy._PARAMETER_MAX), warping(policy), None, policy.severity)
    chain = chain_of(one, policy.chain_depth)
    return WeightedSum((chain,) * policy.mixture_width, float(policy.alpha))


def _table(policy: Any, bins: int) -> Table:
    """torchvision's own magnitudes, so that a table that the user has edited is followed."""
    if not isinstance(policy, v2.Transform):
        kind = next(base for base in type(policy).__mro__ if "_augmentation_space" in vars(base))
        return _v1_table(kind.__name__, getattr(policy, "all_ops", True), bins)
    space = policy._AUGMENTATION_SPACE if getattr(policy, "all_ops", True) else policy._PARTIAL_AUGMENTATION_SPACE
    return _v2_table(tuple(space.items()), bins)


@functools.lru_cache(maxsize=32)
def _v2_table(space: tuple[tuple[str, Any], ...], bins: int) -> Table:
    return tuple(_entry(name, at(bins, 1, 1), at(bins, 2, 2), signed) for name, (at, signed) in space)


@functools.lru_cache(maxsize=32)
def _v1_table(kind: str, all_ops: bool, bins: int) -> Table:
    policy = getattr(v1, kind)()
    policy.all_ops = all_ops
    sizes: list[Any] = [(), ()] if kind == "TrivialAugmentWide" else [[(1, 1)], [(2, 2)]]
    unit, double = (policy._augmentation_space(bins, *size) for size in sizes)
    scales = dict.fromkeys(unit, 1) | {"Solarize": 255}
    return tuple(
        _entry(name, values.double() / scales[name], double[name][0].double() / scales[name], signed)
        for name, (values, signed) in unit.items()
    )


def _entry(name: str, at_unit_size: torch.Tensor | None, at_double: Any, signed: bool) -> PolicyEntry:
    if name not in POLICY_OPERATIONS:
        raise NotNative(f"its table has the unknown operation {name!r}")
    if at_unit_size is None:
        return PolicyEntry(name, (), signed, False)
    magnitudes, relative = at_unit_size.flatten().tolist(), not torch.equal(at_unit_size, at_double)
    return PolicyEntry(name, tuple(map(_exact_share, magnitudes) if relative else magnitudes), signed, relative)


def _exact_share(rounded: float) -> float:
    """The fraction behind a float32 share. Its rounding would cost a pixel where it gives a whole number of them."""
    exact = float(Fraction(rounded).limit_denominator(1000))
    return exact if math.isclose(exact, rounded, rel_tol=2**-22) else rounded


@functools.lru_cache(maxsize=64)
def _any_of(table: Table, warping: Warping, start: int | None, stop: int | None) -> Op:
    """Any operation of the table, at any of these bins."""
    branches = tuple(branch(entry.name, *entry.ops(warping, slice(start, stop))) for entry in table)
    return OneOf(branches, (1.0,) * len(table))


@functools.lru_cache(maxsize=32)
def _sub_policies(table: Table, warping: Warping, policies: tuple[Any, ...]) -> Op:
    entries = {entry.name: entry for entry in table}
    numbers: dict[tuple[int, str, int], int] = {}  # by turn too, so that a repeated step draws its sign anew
    longest = max(map(len, policies))
    turns = tuple(
        tuple((numbers.setdefault((turn, name, at or 0), len(numbers)), p) for turn, (name, p, at) in enumerate(policy))
        + ((-1, 0.0),) * (longest - len(policy))
        for policy in policies
    )
    return SubPolicy(
        tuple(branch(name, *entries[name].ops(warping, slice(at, at + 1))) for _, name, at in numbers), turns
    )
