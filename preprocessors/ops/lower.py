"""Turn a torchvision transform into a flat tuple of steps."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.ops.base import Op

Lowering = Callable[[Any], tuple[Op, ...]]
LOWERINGS: dict[type | str, Lowering] = {}
_HOOKS = {"forward", "transform", "make_params", "get_params", "_augmentation_space"}


class NotNative(Exception):
    """Why a transform of a known class has to run as written."""


@dataclass(frozen=True)
class Native:
    """A transform that we compile."""

    name: str
    ops: tuple[Op, ...]
    transform: Any = field(compare=False)
    batched: bool = False  # whether user code in its branches is called on batches


@dataclass(frozen=True, eq=False)
class Call:
    """A transform that runs as written."""

    name: str
    reason: str
    batched: bool
    transform: Any

    # A user's own `==` could be slow, missing or true of two different transforms.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and other.transform is self.transform and other.batched == self.batched

    def __hash__(self) -> int:
        return id(self.transform)


Step = Native | Call


def lowers(*classes: type | str) -> Callable[[Lowering], Lowering]:
    """Register the meaning of these exact classes, or of those with these full names. Subclasses are not covered."""

    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(classes, lowering))
        return lowering

    return register


def lower(transform: Any, batched: bool = False) -> tuple[Step, ...]:
    """The steps of `transform` as it is now. With `batched`, user code is called on whole batches."""
    return () if transform is None else tuple(_step(leaf, batched) for leaf in _leaves(transform))


def is_bare_function(transform: Any) -> bool:
    return inspect.isroutine(transform) or type(transform) in (v1.Lambda, v2.Lambda, functools.partial)


def _leaves(transform: Any) -> Iterator[Any]:
    if not callable(transform):
        raise TypeError(f"{transform!r} is not callable. A transform is one callable: put a list in v2.Compose.")
    if isinstance(transform, type) and transform in LOWERINGS:
        raise TypeError(f"{transform.__name__} is a class. Make a transform from it: {transform.__name__}(...).")
    if not getattr(transform, "__dict__", {}).get("is_active", getattr(type(transform), "is_active", True)):
        return
    if type(transform) in (v1.Compose, v2.Compose, torch.nn.Sequential) and not is_patched(transform):
        for member in transform if type(transform) is torch.nn.Sequential else transform.transforms:
            yield from _leaves(member)
    else:
        yield transform


def _step(transform: Any, batched: bool) -> Step:
    name = type(transform).__name__
    lowering = LOWERINGS.get(type(transform)) or LOWERINGS.get(f"{type(transform).__module__}.{name}")
    if lowering is None:
        reason = "no kernel covers this class"
        if is_bare_function(transform):
            name, reason = getattr(getattr(transform, "lambd", transform), "__name__", name), "it is Python code"
        elif any(base in LOWERINGS for base in type(transform).__mro__):
            reason = "a subclass may override anything"
        return Call(name, reason, batched, transform)
    try:
        if is_patched(transform):
            raise NotNative("it has hooks or replaced methods")
        return Native(vars(transform).get("__name__", name), lowering(transform), transform, batched)
    except NotNative as reason:
        return Call(name, str(reason), batched, transform)


def is_patched(transform: Any) -> bool:
    state = transform.__dict__
    return bool(not _HOOKS.isdisjoint(state) or state.get("_forward_hooks") or state.get("_forward_pre_hooks"))
