import os
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def command(*arguments, cwd, path):
    """Run tvprep as its installed script does, with `path` ahead of it on PYTHONPATH."""
    module, function = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["tvprep"].split(":")
    return subprocess.run(
        [sys.executable, "-P", "-c", f"from {module} import {function}; raise SystemExit({function}())", *arguments],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(path), str(ROOT)])},
        capture_output=True,
        text=True,
    )


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
