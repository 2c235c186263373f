"""This package's own transforms."""

from preprocessors.frontends.registry import LOWERINGS
from preprocessors.ops.policies import Augment
from preprocessors.ops.registered import Operation, Registered

LOWERINGS.update({Augment: Augment.ops, Operation: Registered})
