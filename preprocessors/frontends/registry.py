"""Turn a transform into a flat tuple of steps, by what the frontends have registered for its class."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.ops.base import Op
from preprocessors.ops.steps import Call, Native, Step
from preprocessors.ops.values import OutOfRange

Lowering = Callable[[Any], Op | tuple[Op, ...]]
_Function = TypeVar("_Function")

# By exact class, or by its full name for a library that need not be installed. Subclasses are not covered.
LOWERINGS: dict[type | str, Lowering] = {}  # gives a transform's ops
SEQUENCES: dict[type | str, Callable[[Any], Iterable[Any]]] = {}  # gives the members that it only calls in turn
_HOOKS = {"forward", "transform", "make_params", "get_params", "_augmentation_space"}


class NotNative(Exception):
    """Why a transform of a known class has to run as written."""


def lower(transform: Any, batched: bool = False) -> tuple[Step, ...]:
    """The steps of `transform` as it is now. With `batched`, user code is called on whole batches."""
    return () if transform is None else tuple(_step(leaf, batched) for leaf in _leaves(transform))


def is_bare_function(transform: Any) -> bool:
    return inspect.isroutine(transform) or type(transform) in (v1.Lambda, v2.Lambda, functools.partial)


def is_patched(transform: Any) -> bool:
    state = transform.__dict__
    return bool(not _HOOKS.isdisjoint(state) or state.get("_forward_hooks") or state.get("_forward_pre_hooks"))


def _look_up(table: dict[type | str, _Function], kind: type) -> _Function | None:
    return table.get(kind) or table.get(f"{kind.__module__}.{kind.__name__}")


def _leaves(transform: Any) -> Iterator[Any]:
    if not callable(transform):
        raise TypeError(f"{transform!r} is not callable. A transform is one callable: put a list in v2.Compose.")
    if isinstance(transform, type) and transform in LOWERINGS:
        raise TypeError(f"{transform.__name__} is a class. Make a transform from it: {transform.__name__}(...).")
    if not getattr(transform, "__dict__", {}).get("is_active", getattr(type(transform), "is_active", True)):
        return
    if (members := _look_up(SEQUENCES, type(transform))) and not is_patched(transform):
        for member in members(transform):
            yield from _leaves(member)
    else:
        yield transform


def _step(transform: Any, batched: bool) -> Step:
    name = type(transform).__name__
    lowering = _look_up(LOWERINGS, type(transform))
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
        ops = lowering(transform)
    except NotNative as reason:
        return Call(name, str(reason), batched, transform)
    except OutOfRange as error:
        raise ValueError(f"{name} has a bad setting. {error}") from None
    return Native(vars(transform).get("__name__", name), ops if isinstance(ops, tuple) else (ops,), transform, batched)
