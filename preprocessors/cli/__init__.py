"""The `tvprep` command."""

import functools
import importlib.metadata
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from preprocessors.cli import output
from preprocessors.cli.commands import app

_DECLARING = " On the command line, a declaration is written as in --target 'mask=Mask()'."


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        output.say(f"tvprep {importlib.metadata.version('tvprep')}")
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake is one line on standard error."""
    try:
        with warnings.catch_warnings(), output.logging_from(logging.getLogger("tvprep")):
            warn_once = functools.cache(output.relay)
            warnings.showwarning = lambda message, *_: warn_once(str(message))
            return app(list(sys.argv[1:] if arguments is None else arguments) or ["--help"], standalone_mode=False) or 0
    except typer.TyperException as error:
        message = error.format_message()
        hint = ". Put a pattern such as 'shards/*.tar' in quotes." * ("extra argument" in message)
        output.warn(f"{message}{hint} See tvprep --help.")
        return 2
    except Exception as error:
        notes = getattr(error, "__notes__", [])  # these say which row met which of the user's steps
        if not (notes or isinstance(error, ValueError | OSError | ImportError)):
            raise
        message = " ".join([f"{type(error).__name__}: {error}", *notes]) if notes else str(error)
        output.relay(message + _DECLARING * ("targets={" in message))
        return 1
