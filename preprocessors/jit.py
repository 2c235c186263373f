"""Compile with numba, through a disk cache that many processes can share."""

import functools
import gc
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba import extending
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

intrinsic: Any = extending.intrinsic  # its annotations count the typing context as an argument

_njit: Any = numba.njit
_config: Any = numba.config
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_compiling = False
_announced = False


def kernel(function: Callable[..., Any], releases_gil: bool = True) -> Any:
    """A compiled function that Python calls. It releases the GIL and is cached on disk."""
    dispatcher = _njit(**_OPTIONS | {"nogil": releases_gil})(function)
    folder = _cache_folder(Path(function.__code__.co_filename).parent)
    if folder is not None and not _config.DISABLE_JIT:
        users_folder, _config.CACHE_DIR = _config.CACHE_DIR, str(folder)
        try:
            dispatcher.enable_caching()
        finally:
            _config.CACHE_DIR = users_folder
        dispatcher.compile = functools.partial(_compile_alone, dispatcher.compile, folder)
    return dispatcher


def brief_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` that takes a few microseconds for a batch. Handing the GIL over and back would take longer."""
    return kernel(function, releases_gil=False)


def helper(function: Callable[..., Any]) -> Any:
    """A compiled function that only kernels in the same folder call. It is cached as part of them."""
    return _njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def subroutine(function: Callable[..., Any]) -> Any:
    """A `helper` that is too large to inline."""
    return _njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def pointer_at(builder: Any, address: Any, kind: Any) -> Any:
    """For an intrinsic: an integer address as a pointer to the LLVM type `kind`."""
    # LLVM's code generator rewrites such a pointer as an offset from null, and numba optimises that result
    # again when it inlines a helper. Without this attribute, which llvmlite does not list, the access is dropped.
    set.add(builder.function.attributes, "null_pointer_is_valid")
    return builder.inttoptr(address, kind.as_pointer())


def _compile_alone(compile_or_load: Callable[[Any], Any], folder: Path, signature: Any) -> Any:
    # numba numbers its cache files without a lock, so two processes can store different
    # signatures under one name. With the lock, one worker compiles and the others load its result.
    global _compiling
    with global_compiler_lock:
        if _compiling:
            return compile_or_load(signature)
        _compiling, collects = True, gc.isenabled()
        gc.disable()  # numba makes so many objects that collections took a large share of its time
        try:
            with FileLock(folder / "lock"), event.install_listener("numba:compile", _Announcer()):
                return compile_or_load(signature)
        finally:
            _compiling = False
            if collects:
                gc.enable()


class _Announcer(event.Listener):
    def on_start(self, _: event.Event) -> None:
        global _announced
        if not _announced:
            _announced = True
            print("tvprep: compiling kernels for this machine; later runs load them from disk.", file=sys.stderr)

    def on_end(self, _: event.Event) -> None:
        pass


@functools.cache
def _cache_folder(sources: Path) -> Path | None:
    """A folder named after the code in `sources`: numba alone misses edits to a kernel's helpers."""
    root = _cache_root()
    if root is None:
        return None
    digest = hashlib.sha256(repr(_config.BOUNDSCHECK).encode())
    for file in [Path(__file__), *sorted(sources.glob("*.py"))]:
        digest.update(file.read_bytes())
    folder = root / f"{sources.name}-{digest.hexdigest()[:16]}"
    folder.mkdir(exist_ok=True)
    return folder


def _cache_root() -> Path | None:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    shared = Path(tempfile.gettempdir(), f"tvprep-{os.getuid()}")
    for root in (Path(os.environ.get("TVPREP_CACHE_DIR") or f"{home}/tvprep", "kernels"), shared):
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            continue
        # Cache files are code, so a folder that another user left in the shared place is not used.
        if os.access(root, os.W_OK) and (root != shared or root.lstat().st_uid == os.getuid()):
            return root
    return None
