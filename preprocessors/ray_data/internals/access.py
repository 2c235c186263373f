"""Reach for Ray's private interfaces, and explain one that has moved."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import ray
import ray.cloudpickle

from preprocessors.errors import UnsupportedRay


@contextlib.contextmanager
def needed_for(feature: str) -> Iterator[None]:
    """A decorator. It explains a module or an attribute of Ray's that is missing, and lets other errors pass."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        owner = error.name if isinstance(error, ImportError) else _module_of(error.obj)
        if (owner or "").partition(".")[0] != "ray":
            raise
        raise UnsupportedRay.for_feature(feature, ray.__version__, error) from error


def _module_of(thing: Any) -> str:
    return thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", "")


def class_name(thing: Any) -> str | None:
    """The name of its class, if that is Ray's. Ray moves its classes far more often than it renames them."""
    return type(thing).__name__ if type(thing).__module__.startswith("ray.") else None


def attribute(thing: Any, *names: str) -> Any:
    """By whichever of these names this release of Ray has for it, or None."""
    return next((getattr(thing, name) for name in names if hasattr(thing, name)), None)
