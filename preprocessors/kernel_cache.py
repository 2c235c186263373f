"""Compiled kernels on disk, for many processes to share. Whatever is wrong with the disk costs only a compilation.

numba's own cache trusts its files, needs a folder that it can write, and misses edits to what a kernel imports.

Processes that start together take turns, and one that has waited 20 seconds compiles for itself. A damaged file is
replaced. If the cache is read-only, its kernels are used and new ones go to tvprep-UID in the temporary folder.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
from filelock import FileLock
from numba.core import caching, compiler, serialize

from preprocessors.cache_folders import cache_folders
from preprocessors.cpu_families import family_of

LOCK_SECONDS = 20.0  # to wait for another process to compile a kernel, before compiling it here too

_PACKAGE = Path(__file__).parent
_IMPORT = re.compile(r"^ *from preprocessors([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(caching.NullCache):
    """One file for each signature: a checksum, then the compiled code. A file's name covers all that it depends on."""

    def __init__(self, function: Callable[..., Any], codegen: Callable[[], Any]) -> None:
        self._function, self._codegen = f"{function.__module__}.{function.__qualname__}", codegen
        self._sources = _digest_of_sources(Path(function.__code__.co_filename))  # now, in case they are replaced
        self._folders = _folders()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        for path in reversed(self._paths(sig)):
            with contextlib.suppress(OSError):
                data = path.read_bytes()
                if data[:_CHECKSUM_BYTES] == _checksum(path, data[_CHECKSUM_BYTES:]):
                    return compiler.CompileResult._rebuild(target_context, *pickle.loads(data[_CHECKSUM_BYTES:]))
        _announce()
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:  # addresses that hold only in this process
            return
        code = serialize.dumps(cres._reduce())
        path = self._paths(sig)[-1]
        draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
        with contextlib.suppress(OSError):
            try:
                draft.write_bytes(_checksum(path, code) + code)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def turn(self, sig: Any) -> Iterator[None]:
        """Of processes that lack a kernel, let one compile it while the others wait to load it."""
        paths = self._paths(sig)
        with contextlib.ExitStack() as held:
            if not any(map(os.path.exists, paths)):
                with contextlib.suppress(OSError, NotImplementedError):  # a timeout, or a disk that takes no lock
                    held.enter_context(FileLock(f"{paths[-1]}.lock", timeout=LOCK_SECONDS))
            yield

    def _paths(self, sig: Any) -> list[Path]:
        """Where it may be read, the best last. That is for this very processor, and is the one that is written."""
        triple, cpu, features = self._codegen().magic_tuple()
        family = family_of(features)  # `tvprep compile` makes kernels for these
        names = [self._name(sig, (triple, family.cpu, family.features))] if family else []
        return [
            folder / name for name in [*names, self._name(sig, (triple, cpu, features))] for folder in self._folders
        ]

    def _name(self, sig: Any, processor: tuple[str, str, str]) -> str:
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        key = self._sources, str(sig), versions, processor, vars(numba.config)["BOUNDSCHECK"]
        return f"{self._function}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


@functools.cache
def _announce() -> None:
    print("tvprep: compiling kernels for this machine; later runs load them from disk.", file=sys.stderr)


@functools.cache
def _digest_of_sources(module: Path) -> str:
    """Of a module and all of ours that it imports, however indirectly. Their constants are compiled into kernels."""
    files = [module]
    for file in files:
        files += [imported for imported in _source(file)[1] if imported not in files]
    return hashlib.sha256(b"".join(_source(file)[0] for file in files)).hexdigest()


@functools.cache
def _source(file: Path) -> tuple[bytes, list[Path]]:
    """A module's checksum, and the files of the modules that it imports from this package."""
    text, imported = file.read_text(encoding="utf-8"), []
    for module, names in _IMPORT.findall(text):
        path = _PACKAGE.joinpath(*module.split("."))
        if not path.is_dir():
            imported.append(path.with_suffix(".py"))
            continue
        for name in re.findall(r"\w+", names):
            homes = path / f"{name}.py", path / name / "__init__.py", path / "__init__.py"
            imported.append(next(home for home in homes if home.exists()))
    return hashlib.sha256(text.encode()).digest(), imported


@functools.cache
def _folders() -> list[Path]:
    """Kernels are read from any of these, and written to the last."""
    return cache_folders("kernels", 0o755)
