"""Print text that may hold file and class names, so that none of it is read as markup or a terminal's code."""

import contextlib
import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.table import Column, Table

_out = Console(markup=False, emoji=False, highlight=False)
_err = Console(markup=False, emoji=False, highlight=False, stderr=True)
# The library's messages name keyword arguments.
_FLAGS = {
    "overwrite=True": "--overwrite",
    "on_error='skip'": "--skip-bad",
    "raw=True": "--raw",
    "quality=": "--quality",
    "classes=": "--class",
    "targets={}": "--no-targets",
    "targets=": "--target",
    "exif=True": "--exif",
    "exif=False": "--no-exif",
    "path_header=": "--path-header",
    "label_header=": "--label-header",
    "image_folder=": "--image-folder",
    "columns=": "--column",
    "mode=": "--mode",
    "layout=": "--layout",
}


def say(*lines: str, style: str | None = None) -> None:
    for line in lines:
        _out.print(_printable(line), style=style, soft_wrap=True)


def warn(line: str) -> None:
    _err.print(f"tvprep: {_printable(line)}", soft_wrap=True)


def relay(message: str) -> None:
    """Warn with one of the library's messages, in the command line's terms."""
    for keyword, flag in _FLAGS.items():
        message = re.sub(r"\b" + re.escape(keyword) + r"(?=['\[\d])", f"{flag} ", message)
        message = re.sub(r"\b" + re.escape(keyword) + r"(?!\{)", flag, message)  # A dict has no flag.
    warn(message)


def table(rows: Iterable[tuple[str, str]]) -> None:
    """Names and their values."""
    grid = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for row in rows:
        grid.add_row(*map(_printable, row))
    _out.print(grid)


def report(facts: dict[str, Any], as_json: bool, show: Callable[[dict[str, Any]], None]) -> None:
    """A command's result, for programs or for people."""
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        show(facts)


def is_watched() -> bool:
    """Whether a progress bar would be seen. In a log it is only noise."""
    return _err.is_terminal


def working(title: str) -> contextlib.AbstractContextManager[object]:
    """A spinner, where there is a terminal."""
    return _err.status(title)


@contextlib.contextmanager
def blaming_the_user() -> Iterator[None]:
    """A TypeError is then the user's mistake. What their code prints must not end up in our JSON."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except TypeError as error:
        raise ValueError(" ".join([str(error), *getattr(error, "__notes__", [])])) from error


@contextlib.contextmanager
def logging_from(logger: logging.Logger) -> Iterator[None]:
    logger.addHandler(handler := _Handler())
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def collecting(logger: logging.Logger) -> Iterator[list[str]]:
    """Its messages, which are then not printed."""
    messages: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    logger.addFilter(keep)
    try:
        yield messages
    finally:
        logger.removeFilter(keep)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        relay(record.getMessage())


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
