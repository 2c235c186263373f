"""timm's RandAugment, AutoAugment and AugMix."""

from typing import Any

from preprocessors.frontends.registry import NotNative
from preprocessors.frontends.timm.operations import operation
from preprocessors.ops.base import Op
from preprocessors.ops.containers import Several, branch, maybe
from preprocessors.ops.convert import ExpectPIL
from preprocessors.ops.policies import SubPolicy
from preprocessors.ops.weighted_sum import BlendChain, WeightedSum, chain_of


def augment_op(own: Any) -> tuple[Op, ...]:
    return ExpectPIL(), *maybe(own.prob, operation(own))


def rand_augment(policy: Any) -> tuple[Op, ...]:
    weights, layers = policy.choice_weights, int(policy.num_layers)
    if weights is None:
        return ExpectPIL(), *[_several(policy.ops, None, 1)] * layers
    if len(weights) != len(policy.ops) or sum(weight > 0 for weight in weights) < layers:
        raise NotNative("its weights do not fit its operations")
    return ExpectPIL(), _several(policy.ops, weights, layers)


def auto_augment(policy: Any) -> tuple[Op, ...]:
    numbers: dict[tuple[int, Op], int] = {}  # A branch runs once for a row, so each turn has its own.
    turns = [
        [(numbers.setdefault((turn, operation(own)), len(numbers)), float(own.prob)) for turn, own in enumerate(each)]
        for each in policy.policy
    ]
    if not numbers:
        raise NotNative("it has no operations")
    longest = max(map(len, turns))
    padded = tuple((*each, *[(0, 0.0)] * (longest - len(each))) for each in turns)
    return ExpectPIL(), SubPolicy(tuple(branch("", op) for _, op in numbers), padded)


def aug_mix(policy: Any) -> tuple[Op, ...]:
    chain = chain_of(_several(policy.ops, None, 1), int(policy.depth))
    return ExpectPIL(), (BlendChain if policy.blended else WeightedSum)((chain,) * policy.width, float(policy.alpha))


def _several(ops: Any, weights: Any, count: int) -> Op:
    if not len(ops):
        raise NotNative("it has no operations")
    branches, chances = tuple(branch("", operation(own)) for own in ops), tuple(float(own.prob) for own in ops)
    return Several(branches, (1.0,) * len(ops) if weights is None else tuple(map(float, weights)), chances, count)
