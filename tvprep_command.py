"""Where the `tvprep` command starts: outside the package, since a user's own preprocessors.py may hide that."""

import importlib
import sys
from pathlib import Path

__all__ = ["main"]

# The package is installed beside this file. Once it is imported, its modules no longer depend on the path.
sys.path.insert(0, str(Path(__file__).parent))
importlib.import_module("preprocessors")
del sys.path[0]

from preprocessors.cli import main  # noqa: E402
