"""Users' code between steps: a hook that sees each one, and the rules of their own targets and operations."""

import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torchvision.transforms import v2

from preprocessors.ops.steps import Call
from preprocessors.targets import AppliedStep, Sample
from preprocessors.targets.base import CANVASED, Move, Size
from preprocessors.targets.rasters import Raster
from preprocessors.targets.rules import find_rule, needs_rule

_FLIPS = (v2.RandomHorizontalFlip, v2.RandomVerticalFlip)

Hook = Callable[[AppliedStep, MutableMapping[str, Any]], Mapping[str, Any] | None]
Settle = Callable[[str, Size], None]  # runs the pending ops of the raster with this name, which then has this size


@dataclass
class OpenStep:
    """What one row has drawn so far in a step that the user wrote."""

    size: Size
    params: dict[str, Any] = field(default_factory=dict)
    matrix: np.ndarray | None = field(default_factory=lambda: np.eye(3))
    moved: bool = False  # whether its own op moved pixels; a step inside it does not count


def extend_steps(steps: list[OpenStep], move: Move) -> None:
    """Add a row's move to the steps that are open for it, the innermost last."""
    for step in steps:
        step.params |= move.op.named(move.params)
        if move.acts:
            step.matrix = None if move.matrix is None or step.matrix is None else move.matrix @ step.matrix
    if steps:
        steps[-1].moved |= move.acts


def apply_rules(sample: Sample, step: AppliedStep, settle: Settle, inverse: bool = False) -> None:
    """After a step that moved pixels, for the targets that did not follow it themselves."""
    changed = {}
    for name, target in sample.followers.items():
        if needs_rule(target.kind, step.transform):
            function = find_rule(target.kind, step.transform, step.matrix is not None, inverse)
            if function is None:
                rule = f"@rule({target.kind.__name__}, ...{', inverse=True' * inverse})"
                raise TypeError(f"{step.name} moves pixels and has no rule for {name!r}. Register one with {rule}.")
            changed[name] = function(_own_value(sample, name, step.size, settle), step)
            if changed[name] is None:
                raise TypeError(f"The rule {function.__name__} returned None. Return the target.")
            if isinstance(changed[name], CANVASED) and tuple(changed[name].canvas_size) == step.size:
                changed[name].canvas_size = step.new_size
    sample.assign(changed)


def call_hook(hook: Hook, sample: Sample, step: AppliedStep, settle: Settle) -> None:
    targets = _Targets(sample, settle)
    returned = hook(step, targets)
    if returned is not None and returned is not targets:
        targets.update(returned)
    sample.assign(targets.seen)


def for_user_code(step: Call, sample: Sample, image: Any) -> Any:
    """The whole sample, which shares no memory with the caller's."""
    values = {}
    for name, target in sample.targets.items():
        if target.flip_pairs and isinstance(step.transform, _FLIPS):
            raise TypeError(
                f"{step.name} runs as written, and would not swap the pairs of {name!r}. Use torchvision's own flip."
            )
        values[name] = target.for_user_code(sample.size)
    return sample.built(image, values)


def unpacking(function: Callable[..., Any], sample: Any) -> Callable[[Any], Any]:
    """Code written for `transform(image, target)` gets a tuple's members one by one."""
    if isinstance(sample, tuple):
        try:
            signature = inspect.signature(getattr(function, "forward", function))
            signature.bind(*sample)
        except (TypeError, ValueError):
            return function
        return lambda members: function(*members)
    return function


class _Targets(MutableMapping[str, Any]):
    """A sample's targets by name. A mask is made only if the hook asks for it."""

    def __init__(self, sample: Sample, settle: Settle) -> None:
        self._sample, self._settle = sample, settle
        self._names = [name for name in sample.targets if name != sample.image]
        self.seen: dict[str, Any] = {}  # the values that were handed out, since the hook may change them in place

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        if name not in self.seen:
            self.seen[name] = _own_value(self._sample, name, self._sample.size, self._settle)
        return self.seen[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._names:
            raise KeyError(f"A hook may change the targets {self._names}, and cannot add {name!r}.")
        self.seen[name] = value

    def __delitem__(self, name: str) -> None:
        raise TypeError(f"A hook cannot remove the target {name!r}. Empty it.")

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _own_value(sample: Sample, name: str, size: Size, settle: Settle) -> Any:
    target = sample.targets[name]
    if isinstance(target, Raster):
        settle(name, size)
    return target.value(size)
