"""Notice edits to steps that run as written, which prefetched batches and worker processes would miss."""

import functools
import inspect
import itertools
import logging
import sys
import sysconfig
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from preprocessors.loader.generators import GENERATORS
from preprocessors.pipeline.planning.plan import Plan

Path = tuple[Any, ...]

_MOST_VALUES = 4096  # looked at before each batch, the nearest first
_MOST_MEMBERS = 256  # of one container
_MOST_HASHED_BYTES = 1 << 20
_PLAIN = (bool, int, str, bytes, type(None))
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Watch:
    """A plan, with what its Python steps can reach: attributes, closures, and the globals that their code names."""

    def __init__(self, plan: Plan, hook: Any = None) -> None:
        self.plan = plan
        self.code = [(step.name, step.transform) for step in plan.calls] + ([] if hook is None else [("hook", hook)])
        self._ignored: set[Path] = set()
        self._seen = self._look()

    def change(self, plan: Plan) -> str | None:
        """The name of something that was edited, if anything was."""
        if plan is not self.plan:
            return "the transform"
        paths = self._differences() if self.code else ()
        return ".".join(map(str, max(paths, key=len)[1:])) if paths else None

    def accept(self, for_good: bool) -> None:
        """Take what has changed as the steps' own doing, such as counting their calls. `for_good` stops watching it."""
        if for_good:
            self._ignored |= self._differences()
        self._seen = self._look()

    def generators(self) -> list[Any]:
        return list({id(value): value for _, value in self._walk() if isinstance(value, GENERATORS)}.values())

    def _differences(self) -> set[Path]:
        now = self._look()
        return set() if now == self._seen else {path for path, _ in now.items() ^ self._seen.items()}

    def _look(self) -> dict[Path, Any]:
        return {path: _summary(value) for path, value in self._walk()}

    def _walk(self) -> Iterator[tuple[Path, Any]]:
        queue: deque[tuple[Path, Any]] = deque(((i, name), code) for i, (name, code) in enumerate(self.code))
        entered = set()
        for _ in range(_MOST_VALUES):
            if not queue:
                return
            path, value = queue.popleft()
            if path in self._ignored or type(value) in weakref.ProxyTypes:  # a dead one raises at any touch
                continue
            yield path, value
            if not isinstance(value, _PLAIN) and id(value) not in entered:
                entered.add(id(value))
                queue.extend(
                    ((*path, key), member)
                    for key, member in _members(value)
                    if type(member) not in _CONTAINERS or member  # every torch module has a dozen empty ones
                )


def _summary(value: Any) -> Any:
    """Differs when `value` itself is changed or replaced. Its members have summaries of their own."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, float | complex | np.generic):
        return repr(value)  # NaN is not equal to itself
    if isinstance(value, _CONTAINERS):
        return type(value), len(value)
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        sample = value.flat[:: 1 + value.nbytes // _MOST_HASHED_BYTES]
        return value.shape, xxhash.xxh3_64_intdigest(sample.tobytes())
    return _Same(value)


class _Same:
    """Compares by identity, and keeps the object so that its id cannot pass to its replacement."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, _CONTAINERS):
        # Listed in one call, during which no step on another thread can resize it.
        return list(itertools.islice(value.items() if isinstance(value, dict) else enumerate(value), _MOST_MEMBERS))
    if isinstance(value, float | torch.Tensor | types.ModuleType | logging.Logger):
        return ()
    if isinstance(value, types.FunctionType):
        return _named_by(value)
    if isinstance(value, types.MethodType):
        return ("self", value.__self__), ("function", value.__func__)
    if isinstance(value, functools.partial):
        return ("function", value.func), ("args", value.args), *value.keywords.items()
    if isinstance(value, type):
        return [] if _is_library(value.__module__) else _class_attributes(value)
    kind = type(value)
    if str(kind.__module__).startswith(__package__):  # a step may well refer to its Loader
        return ()
    slots = [(name, inspect.getattr_static(kind, name).__get__(value)) for name in _filled_slots(value)]
    return [*getattr(value, "__dict__", {}).copy().items(), *slots, ("class", kind)]


def _filled_slots(value: Any) -> list[str]:
    declared = [vars(kind) for kind in type(value).__mro__ if "__slots__" in vars(kind)]
    names = [name for space in declared for name, slot in space.items() if inspect.ismemberdescriptor(slot)]
    return [name for name in names if hasattr(value, name)]


def _class_attributes(kind: type) -> list[tuple[str, Any]]:
    own = [(name, value) for name, value in vars(kind).items() if name == "__call__" or not name.startswith("__")]
    return [*own, ("bases", kind.__bases__)]


def _named_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    yield from [*vars(function).items(), ("defaults", function.__defaults__)]
    names, outer = _names(function.__code__), []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            outer.append((name, cell.cell_contents))
        except ValueError:  # not assigned yet
            continue
    if not _is_library(function.__module__):
        outer += [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    for name, value in outer:
        yield name, value
        if isinstance(value, types.ModuleType) and not _is_library(value.__name__):  # such as a module of settings
            yield from ((f"{name}.{inner}", vars(value)[inner]) for inner in names if inner in vars(value))


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    nested = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *nested)))


@functools.cache
def _is_library(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module in sys.builtin_module_names or file.startswith(_LIBRARIES)
