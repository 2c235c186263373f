"""Turn a transform into a flat tuple of steps, by what the frontends have registered for its class."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import nn
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.frontends.adapters import Adapter, NotNative, full_name
from preprocessors.ops.base import Op
from preprocessors.ops.steps import Call, Native, Step
from preprocessors.ops.values import OutOfRange

Lowering = Callable[[Any], Op | tuple[Op, ...]]
_Function = TypeVar("_Function")

# By class, or by the full name of a class or function, for a library that need not be installed.
# A subclass is covered if it overrides nothing but `__init__`.
LOWERINGS: dict[type | str, Lowering] = {}  # gives a transform's ops
SEQUENCES: dict[type | str, Callable[[Any], Iterable[Any]]] = {}  # gives the members that it only calls in turn
ADAPTERS: dict[str, type[Adapter]] = {}  # for any subclass, by the full name of a base or by its package's
_HOOKS = {"forward", "transform", "make_params", "get_params", "_augmentation_space", "_transformed_types"}
_DESCRIPTIVE = {"__doc__", "__init__", "__module__", "__repr__", "__str__", "extra_repr"}
_BY_PYTHON = {"__abstractmethods__", "__annotations__", "__dict__", "__weakref__", "_abc_impl"}
_BY_PYTHON |= {"__firstlineno__", "__static_attributes__", "__slotnames__"}
# A plan is reused while its calls are the same objects, and it keeps them alive.
_adapters: "weakref.WeakValueDictionary[tuple[int, bool], Adapter]" = weakref.WeakValueDictionary()


def lower(transform: Any, batched: bool = False) -> tuple[Step, ...]:
    """The steps of `transform` as it is now. With `batched`, user code is called on whole batches."""
    return () if transform is None else tuple(_step(leaf, batched) for leaf in leaves(transform))


def is_bare_function(transform: Any) -> bool:
    if type(transform) in (v1.Lambda, v2.Lambda, functools.partial):
        return True
    return not isinstance(transform, nn.Module) and inspect.isroutine(transform)  # which is slow


def is_patched(transform: Any) -> bool:
    state = transform.__dict__
    return bool(not _HOOKS.isdisjoint(state) or state.get("_forward_hooks") or state.get("_forward_pre_hooks"))


def adapted(transform: Any, batched: bool = False) -> Any:
    """What to call on an image: `transform`, unless its library has another way to call it."""
    kind = _adapter_of(transform.__class__)
    if kind is None:
        return transform
    return _adapters.get((id(transform), batched)) or _adapters.setdefault(
        (id(transform), batched), kind(transform, batched)
    )


def overrides(kind: type, base: type, settings_too: bool = True) -> bool:
    """Whether the subclass `kind` may act otherwise than `base`. Without `settings_too`, only its code counts."""
    for own in kind.__mro__:
        for name, value in () if own in base.__mro__ else vars(own).items():
            if name in _DESCRIPTIVE or name in _BY_PYTHON or not (settings_too or inspect.isroutine(value)):
                continue
            if inspect.isdatadescriptor(value) or name in ("__getattr__", "__call__"):
                return True
            if hasattr(base, name) and getattr(kind, name) is not getattr(base, name):
                return True
    return False


@functools.lru_cache(maxsize=256)
def _adapter_of(kind: type) -> type[Adapter] | None:
    names = (name for base in kind.__mro__ for name in (full_name(base), str(base.__module__).partition(".")[0]))
    return next(filter(None, map(ADAPTERS.get, names)), None)


def _look_up(table: dict[type | str, _Function], transform: Any) -> _Function | None:
    kind = type(transform)
    if kind is types.FunctionType:
        return table.get(full_name(transform))
    for base in kind.__mro__:
        if found := table.get(base) or table.get(full_name(base)):
            return found if base is kind or not overrides(kind, base) else None
        if base in LOWERINGS or base in SEQUENCES or full_name(base) in LOWERINGS or full_name(base) in SEQUENCES:
            break
    return None


def leaves(transform: Any) -> Iterator[Any]:
    if not callable(transform):
        raise TypeError(f"{transform!r} is not callable. A transform is one callable: put a list in v2.Compose.")
    if isinstance(transform, type) and transform in LOWERINGS:
        raise TypeError(f"{transform.__name__} is a class. Make a transform from it: {transform.__name__}(...).")
    if not getattr(transform, "__dict__", {}).get("is_active", getattr(type(transform), "is_active", True)):
        return
    if (members := _look_up(SEQUENCES, transform)) and not is_patched(transform):
        for member in members(transform):
            yield from leaves(member)
    else:
        yield transform


def _step(transform: Any, batched: bool) -> Step:
    name = type(transform).__name__
    lowering = _look_up(LOWERINGS, transform)
    if lowering is None and (adapter := adapted(transform, batched)) is not transform:
        try:
            return Native(name, adapter.ops(), transform, batched)
        except NotNative as why:
            return Call(name, str(why), batched, adapter)
    if is_bare_function(transform):
        name = getattr(getattr(transform, "lambd", transform), "__name__", name)
    if lowering is None:
        reason = "no kernel covers this class"
        if is_bare_function(transform):
            reason = "it is Python code"
        elif any(base in LOWERINGS for base in type(transform).__mro__):
            reason = "it is a subclass that overrides more than __init__"
        return Call(name, reason, batched, transform)
    try:
        if is_patched(transform):
            raise NotNative("it has hooks or replaced methods")
        ops = lowering(transform)
    except NotNative as reason:
        return Call(name, str(reason), batched, transform)
    except AttributeError as error:
        return Call(name, f"its settings are not as expected ({error})", batched, transform)
    except OutOfRange as error:
        raise ValueError(f"{name} has a bad setting. {error}") from None
    return Native(vars(transform).get("__name__", name), ops if isinstance(ops, tuple) else (ops,), transform, batched)
