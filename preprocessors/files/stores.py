"""Find the file system that holds a path.

Paths end up in columns, messages and logs, so a password must not be part of one, and a caller's file system cannot
be. `mount` puts either in a table of this process, and returns a path that only names the entry.
"""

import contextlib
import functools
import os
import pickle
import posixpath
import secrets
import socket
from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import quote

import cloudpickle
import pyarrow as pa
from pyarrow import fs

from preprocessors.errors import Unreachable
from preprocessors.files.uris import MOUNTED, WEB, Uri, is_web, parse, shown
from preprocessors.files.web import WebFiles, blames_address

FileSystem: TypeAlias = Any  # pyarrow's or fsspec's, or None

# pyarrow's object stores by `type_name`, and their schemes. No path in one starts with a slash.
_OBJECT_STORES = {"s3": ("s3",), "gcs": ("gs", "gcs"), "abfs": ("abfs", "abfss")}
_CONNECTIONS = 128
OPEN_WEB = "web"  # as a file system: web addresses belong to no store, so a host that fails is its row's fault

_mounts: dict[str, Any] = {}  # by name: a caller's file system, or a Uri of a store with its secrets
_pid = os.getpid()


class MountedPath(str):
    """Pickling it takes its mount along. Text made from it, `str(path)` included, only names the mount."""

    def __reduce__(self) -> tuple[Any, ...]:
        name = _mount_name(self)
        return _received, (str(self), name, _mounts[name])


def _received(path: str, name: str, mounted: Any) -> MountedPath:
    _mounts.setdefault(name, mounted)
    return MountedPath(path)


def mount(path: str | os.PathLike[str], filesystem: FileSystem = None) -> str:
    """A path that `locate` finds, and that holds no secret. Whatever takes a path from a caller begins with this."""
    if (root := root_of(filesystem)) == OPEN_WEB:
        raise ValueError(f"filesystem={OPEN_WEB!r} is for the addresses that a preprocessor or a Pipeline is given.")
    path = beside(root, os.fspath(path))
    uri = parse(path)
    if uri and uri != uri.without_secrets():
        path = str(uri.without_secrets()._replace(mount=_name_of(uri._replace(path="/"))))
    return MountedPath(path) if _mount_name(path) in _mounts else path


def root_of(filesystem: FileSystem) -> str | None:
    """A path that stands for a caller's file system. None where there is no need for one."""
    if filesystem is None or isinstance(filesystem, fs.LocalFileSystem):
        return None
    if isinstance(filesystem, str) and (filesystem == OPEN_WEB or filesystem.startswith(f"{MOUNTED}://")):
        return filesystem
    if not isinstance(filesystem, fs.FileSystem) and not hasattr(filesystem, "cat_file"):
        raise TypeError(f"filesystem must be one of pyarrow's or fsspec's, not a {type(filesystem).__name__}.")
    return MountedPath(f"{MOUNTED}://{_name_of(filesystem)}")


def beside(other: str | None, path: str) -> str:
    """`path` in the caller's file system that holds `other`, if there is one and `path` can lie in it."""
    name = _mount_name(other or "")
    if name not in _mounts or isinstance(_mounts[name], Uri):
        return path
    if (uri := parse(path)) and uri.scheme == MOUNTED:  # The mount that it came from may be another process's.
        return path if uri.host in _mounts else str(uri._replace(host=name))
    inner = _path_within(_in_this_process(name, os.getpid()), path)
    return path if inner is None else f"{MOUNTED}://{name}/{quote(inner, errors='surrogateescape')}"


def _path_within(system: fs.FileSystem, path: str) -> str | None:
    uri, schemes = parse(path), _OBJECT_STORES.get(system.type_name)
    if uri and (uri.scheme == "file" or ":" in uri.login or uri.mount in _mounts):
        return None
    if (wrapped := fsspec_in(system)) is not None:
        protocols = [wrapped.protocol] if isinstance(wrapped.protocol, str) else wrapped.protocol
        return wrapped._strip_protocol(path) if uri is None or uri.scheme in protocols else None
    if uri is None and isinstance(system, fs.SubTreeFileSystem):
        return posixpath.normpath(f"/{path}").lstrip("/")  # as its listings spell it
    if uri is None:
        return None if schemes and path.startswith("/") else path
    if uri.scheme in WEB or (schemes and uri.scheme not in schemes):
        return None
    if uri.scheme in _OBJECT_STORES["abfs"] and uri.login:  # container@account
        return uri.login + uri.inner
    return uri.inner if uri.scheme in ("hdfs", "viewfs") else uri.host + uri.inner


def is_object_store(system: fs.FileSystem) -> bool:
    """Where a file appears whole or not at all, needs no folder, and takes no descriptor."""
    return getattr(system, "base_fs", system).type_name in _OBJECT_STORES


def fsspec_in(system: fs.FileSystem) -> Any:
    handler = getattr(system, "handler", None)
    return handler.fs if isinstance(handler, fs.FSSpecHandler) else None


def _name_of(mounted: Any) -> str:
    """Random, so that it tells nothing of a secret, and no other process has the same one for something else."""
    for name, known in list(_mounts.items()):
        if known is mounted or (isinstance(known, Uri) and isinstance(mounted, Uri) and known == mounted):
            return name
    _mounts[name := secrets.token_hex(6)] = mounted
    return name


def _mount_name(path: str) -> str:
    uri = parse(path)
    return "" if uri is None else uri.host if uri.scheme == MOUNTED else uri.mount


def locate(path: str | os.PathLike[str]) -> tuple[fs.FileSystem, str]:
    """The file system that holds `path`, and the absolute path within it."""
    path = os.fspath(path)
    uri = parse(path)
    if uri is None:
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(path))
    if uri.scheme == MOUNTED:
        if uri.host not in _mounts:
            raise Unreachable(
                f"This process on {socket.gethostname()} was not given the file system that holds {shown(path)}. "
                "Pass it as filesystem=."
            )
        return _in_this_process(uri.host, os.getpid()), uri.inner[1:].rstrip("/")
    system, root = _file_system(with_secrets(uri)._replace(path="/"), os.getpid())
    return system, root.rstrip("/") + uri.inner.rstrip("/")


def absolute(path: str | os.PathLike[str]) -> str:
    """An absolute local path, or the URI of a remote one."""
    system, inner = locate(path)
    return inner if isinstance(system, fs.LocalFileSystem) else os.fspath(path)


def with_secrets(uri: Uri) -> Uri:
    """Where its mount is another process's, the store's usual credentials are left to serve."""
    return _mounts[uri.mount]._replace(path=uri.path) if uri.mount in _mounts else uri._replace(mount="")


@functools.lru_cache(maxsize=64)
def _file_system(uri: Uri, pid: int) -> tuple[fs.FileSystem, str]:
    """Making one can take network calls. Connections must not be shared across a fork, hence `pid`."""
    if uri.scheme in WEB:
        return fs.PyFileSystem(WebFiles(uri)), ""
    try:
        with _many_connections():
            return fs.FileSystem.from_uri(str(uri))
    except (OSError, ValueError) as error:
        cause = str(error).replace(str(uri), shown(str(uri)))  # Raised below, so that `error` is not kept with it.
    raise Unreachable(
        f"The store {shown(str(uri))} cannot be opened on {socket.gethostname()} ({cause}). "
        "Check the URI, or pass filesystem=."
    )


@functools.cache
def _in_this_process(name: str, pid: int) -> fs.FileSystem:
    system = _mounts[name]
    if pid != _pid or isinstance(system, fs.S3FileSystem):  # A copy has connections of its own.
        with contextlib.suppress(TypeError, pickle.PicklingError), _many_connections():  # Or it has to do as it is.
            system = pickle.loads(cloudpickle.dumps(system))
    wrapped = fsspec_in(system) if isinstance(system, fs.FileSystem) else system
    return system if wrapped is None else fs.PyFileSystem(_FsspecFiles(wrapped))


@contextlib.contextmanager
def _many_connections() -> Iterator[None]:
    """An S3 client keeps as many as pyarrow has I/O threads when it is made, or 25. Further requests wait."""
    threads = pa.io_thread_count()
    pa.set_io_thread_count(max(threads, _CONNECTIONS))
    try:
        yield
    finally:
        pa.set_io_thread_count(threads)


class _FsspecFiles(fs.FSSpecHandler):
    """pyarrow's own asks `isfile`, which takes any failure of the store for a missing file."""

    def open_input_file(self, path: str) -> pa.NativeFile:
        try:
            if self.fs.info(path)["type"] == "directory":
                raise FileNotFoundError(path)
            return pa.PythonFile(self.fs.open(path, mode="rb"), mode="r")
        except FileNotFoundError as error:  # So does fsspec itself over HTTP, but it keeps the cause.
            cause, status = error.__cause__, getattr(error.__cause__, "status", None)
            if not is_web(path) or isinstance(cause, ValueError | None) or (status and blames_address(status)):
                raise
            raise OSError(f"HTTP status {status}" if status else type(cause).__name__) from None
