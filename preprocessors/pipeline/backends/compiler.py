"""Triton builds its launchers in C when a kernel first runs. Find out beforehand whether it can."""

import functools
import os
import shutil
import subprocess
import sysconfig

_REMEDY = (
    "Install gcc and Python's headers (on Debian and Ubuntu: apt install gcc python3-dev), name a compiler in the "
    "variable CC, or use device='cpu'."
)


def check_compiler() -> None:
    """It looks where Triton does."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        raise RuntimeError(f"device='cuda' needs a C compiler for Triton, and there is no gcc or clang. {_REMEDY}")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    _try(compiler, sysconfig.get_path("include", scheme))


@functools.cache
def _try(compiler: str, headers: str) -> None:
    command = [compiler, "-E", "-I", headers, "-x", "c", "-"]
    try:
        done = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise RuntimeError(f"device='cuda' needs a C compiler for Triton: {error}. {_REMEDY}") from error
    if done.returncode:
        raise RuntimeError(
            f"device='cuda' needs Python's headers for Triton, and {compiler} cannot read Python.h in {headers}. "
            f"{_REMEDY} It says: {done.stderr.strip()}"
        )
