"""Import the objects that a command line names. The user's own module may be called `preprocessors` too."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import preprocessors

_PREFIX = "_tvprep_"
_IMPORT = re.compile(r"([\w.]+|.+\.py):[\w.]+")


def is_import(text: str) -> bool:
    """Whether it has the form module:name or file.py:name."""
    return bool(_IMPORT.fullmatch(text))


def load_transform(name: str) -> Any:
    """A function without parameters is called, for the transform that it gives."""
    if not is_import(name):
        raise ValueError(f"Name the transform as module:attribute, such as recipes:train, not {name!r}.")
    transform = load(name, "transforms", _is_transform)
    if inspect.isfunction(transform) and not inspect.signature(transform).parameters:
        transform = transform()
    if not _is_transform(transform):
        raise ValueError(f"{name} is {transform!r}, and not a transform. Name one, such as an instance of v2.Compose.")
    return transform


def load_source(name: str) -> Any:
    """A path or a URI stays text. A function or a class is called, for the source that it gives."""
    if not is_import(name) or os.path.exists(name):
        return name
    found = load(name)
    _send_files_by_value()
    if inspect.isroutine(found) or isinstance(found, type | functools.partial):
        found = found()
        _send_files_by_value()  # It may have been the first to import Ray.
    return found


def _send_files_by_value() -> None:
    """As a script's functions go to Ray's tasks, which could not import a file under our name for it."""
    if pickler := sys.modules.get("ray.cloudpickle"):
        for name in [name for name in list(sys.modules) if name.startswith(_PREFIX)]:
            pickler.register_pickle_by_value(sys.modules[name])


def load(name: str, what: str = "names", fits: Callable[[Any], bool] = lambda value: True) -> Any:
    """From `module:attribute` or `file.py:attribute`. Modules are looked for in the working folder first."""
    if not is_import(name):
        raise ValueError(f"Name an object as module:attribute or file.py:attribute, not as {name!r}.")
    module_name, _, attribute = name.rpartition(":")
    try:
        module = _load_module(module_name)
    except Exception as error:  # anything may go wrong in the user's module
        message = f"Cannot import {module_name}: {type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and error.name == module_name.partition(".")[0]:
            message += ". Run this in the folder that holds it, or name its file, as in folder/file.py:name."
        elif isinstance(error, ImportError | AttributeError) and (hidden := _shadowed_module()):
            message += f". Here `import preprocessors` gives tvprep's package: to import {hidden}, rename it."
        raise ValueError(message) from error
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        found = [key for key, value in vars(module).items() if fits(value) and not key.startswith("_")]
        raise ValueError(f"{module_name} has no {attribute!r}. Its {what} are: {', '.join(found) or 'none'}.") from None


def _load_module(name: str) -> ModuleType:
    file = Path(name)
    if file.suffix == ".py":
        sys.path.insert(0, str(file.resolve().parent))
        return _load_file(file)
    sys.path.insert(0, str(Path.cwd()))
    package, dot, rest = name.partition(".")
    if package == "preprocessors" and (hidden := _shadowed_module()):
        return importlib.import_module(_load_file(hidden).__name__ + dot + rest)
    return importlib.import_module(name)


def _load_file(file: Path) -> ModuleType:
    """Under a name of its own, so that it replaces no other module. It runs once, however many objects it gives."""
    name, path = _PREFIX + file.stem, str(file.resolve())
    if getattr(sys.modules.get(name), "__file__", None) == path:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_transform(value: Any) -> bool:
    members = list(value.values()) if isinstance(value, dict) else [value]
    return bool(members) and all(callable(member) and not isinstance(member, type) for member in members)


def _shadowed_module() -> Path | None:
    """The file that `import preprocessors` would run without tvprep."""
    return next(filter(None, map(_find_in, sys.path)), None)


@contextlib.contextmanager
def hiding_shadowed_modules(empty_folder: str) -> Iterator[None]:
    """Processes that start meanwhile find no other `preprocessors`, in their working folder or on PYTHONPATH."""
    with contextlib.ExitStack() as stack:
        if path := os.environ.get("PYTHONPATH"):
            stack.callback(os.environ.update, PYTHONPATH=path)
            folders = map(os.path.abspath, path.split(os.pathsep))
            os.environ["PYTHONPATH"] = os.pathsep.join(folder for folder in folders if not _find_in(folder))
        with contextlib.chdir(empty_folder):
            yield


def _find_in(folder: str) -> Path | None:
    spec = PathFinder.find_spec("preprocessors", [folder])
    if spec is None or spec.origin is None or Path(spec.origin).resolve() == Path(preprocessors.__file__).resolve():
        return None
    return Path(spec.origin)
