"""A user's own module may be called `preprocessors`, as our package is."""

import contextlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

import preprocessors


def first() -> Path | None:
    """The file that `import preprocessors` would run without tvprep."""
    return next(filter(None, map(_find_in, sys.path)), None)


@contextlib.contextmanager
def out_of_reach(empty_folder: str) -> Iterator[None]:
    """Processes that start meanwhile find no namesake, in their working folder or on PYTHONPATH."""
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
