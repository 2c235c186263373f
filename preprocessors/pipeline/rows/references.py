"""What user code can reach: attributes, closures, and the globals that it names. Looking runs none of that code."""

import functools
import gc
import itertools
import logging
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash

PLAIN = {bool, int, float, str, bytes, type(None)}
_MOST_OBJECTS = 4096
_MOST_MEMBERS = 256  # of one container
_MOST_HASHED_BYTES = 1 << 20
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_HOLDERS = (types.CellType, types.MethodType, types.SimpleNamespace, staticmethod, classmethod, *_CONTAINERS)
_HEAP_TYPE = 1 << 9  # the flag of every class that is written in Python
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def reachable(roots: Iterable[Any]) -> list[tuple[Any, list[Any]]]:
    """The nearest objects, each with its `members`."""
    found: dict[int, tuple[Any, list[Any]]] = {}
    queue = deque(roots)
    while queue and len(found) < _MOST_OBJECTS:
        value = queue.popleft()
        if type(value) not in PLAIN and id(value) not in found:
            found[id(value)] = value, (own := members(value))
            queue.extend(own)
    return list(found.values())


def members(value: Any) -> list[Any]:
    """What `value` holds. An array holds a number that changes with its contents."""
    try:
        return _members(value, type(value))
    except Exception:  # such as from a metaclass, or a container that another thread is changing
        return []


def is_compiled(value: Any) -> bool:
    return type(value).__module__ == "preprocessors.pipeline.single.compiled"


def _members(value: Any, kind: type) -> list[Any]:
    if is_compiled(value):  # the rest is caches
        return [value.__wrapped__, value._rows]
    if kind is types.FunctionType:
        return _named_by(value)
    if issubclass(kind, type):
        own = [member for name, member in vars(value).items() if name == "__call__" or not name.startswith("__")]
        return [] if _is_library(value.__module__) else [*own, *value.__bases__]
    if issubclass(kind, torch.Tensor):
        return [value._version]
    if issubclass(kind, np.ndarray):
        array = np.asarray(value)
        return [xxhash.xxh3_64_intdigest(array.flat[:: 1 + array.nbytes // _MOST_HASHED_BYTES].tobytes())]
    for base in _CONTAINERS:
        if issubclass(kind, base) and (size := base.__len__(value)) > _MOST_MEMBERS:
            return [
                size,
                *itertools.islice(dict.values(value) if base is dict else base.__iter__(value), _MOST_MEMBERS),
            ]
    if issubclass(kind, logging.Logger | types.ModuleType) or kind.__module__.startswith("preprocessors.loader"):
        return []  # they change all the time, and a step may well refer to its Loader
    return gc.get_referents(value) if kind.__flags__ & _HEAP_TYPE or issubclass(kind, _HOLDERS) else []


def _named_by(function: types.FunctionType) -> list[Any]:
    own = [vars(function), function.__defaults__, function.__kwdefaults__, *(function.__closure__ or ())]
    if _is_library(function.__module__):
        return own
    names = _names(function.__code__)
    named = [function.__globals__.get(name) for name in names]
    outer = [*named, *gc.get_referents(*(function.__closure__ or ()))]
    settings = [each for each in outer if type(each) is types.ModuleType and not _is_library(each.__name__)]
    return [*own, *named, *(vars(module).get(name) for module in settings for name in names)]


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    nested = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *nested)))


@functools.cache
def _is_library(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module in sys.builtin_module_names or file.startswith(_LIBRARIES)
