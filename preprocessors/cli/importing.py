"""Find the transform that a command line names."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from preprocessors.cli import shadowing


def load_transform(name: str) -> Any:
    """From `module:attribute` or `file.py:attribute`. Modules are looked for in the working folder first."""
    module_name, _, attribute = name.rpartition(":")
    if not module_name or not attribute:
        raise ValueError(f"Name the transform as module:attribute, such as recipes:train, not {name!r}.")
    try:
        module = _load_module(module_name)
    except Exception as error:  # anything may go wrong in the user's module
        message = f"Cannot import {module_name}: {type(error).__name__}: {error}"
        if isinstance(error, ImportError | AttributeError) and (hidden := shadowing.first()):
            message += f". Here `import preprocessors` gives tvprep's package: to import {hidden}, rename it."
        raise ValueError(message) from error
    try:
        transform = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        found = [key for key, value in vars(module).items() if _is_transform(value) and not key.startswith("_")]
        raise ValueError(
            f"{module_name} has no {attribute!r}. Its transforms are: {', '.join(found) or 'none'}."
        ) from None
    if not _is_transform(transform):
        raise ValueError(f"{name} is {transform!r}, and not a transform. Name one, such as an instance of v2.Compose.")
    return transform


def _load_module(name: str) -> ModuleType:
    file = Path(name)
    if file.suffix == ".py":
        sys.path.insert(0, str(file.resolve().parent))
        return _load_file(file)
    sys.path.insert(0, str(Path.cwd()))
    package, dot, rest = name.partition(".")
    if package == "preprocessors" and (hidden := shadowing.first()):
        return importlib.import_module(_load_file(hidden).__name__ + dot + rest)
    return importlib.import_module(name)


def _load_file(file: Path) -> ModuleType:
    """Under a name of its own, so that it replaces no other module."""
    spec = importlib.util.spec_from_file_location(f"_tvprep_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_transform(value: Any) -> bool:
    members = list(value.values()) if isinstance(value, dict) else [value]
    return bool(members) and all(callable(member) and not isinstance(member, type) for member in members)
