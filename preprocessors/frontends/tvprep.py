"""This package's own transforms."""

from preprocessors.frontends.registry import lowers
from preprocessors.ops.base import Op
from preprocessors.ops.policies import Augment
from preprocessors.ops.registered import Operation, Registered


@lowers(Augment)
def _augment(transform: Augment) -> tuple[Op, ...]:
    return transform.ops()


@lowers(Operation)
def _operation(transform: Operation) -> tuple[Op, ...]:
    return (Registered(transform),)
