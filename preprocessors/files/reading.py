"""Read files, and tell a file's own fault from its store's."""

import contextlib
import errno
import os
import socket
import stat
from collections.abc import Iterator
from contextvars import ContextVar

import pyarrow as pa
from pyarrow import fs

from preprocessors.errors import BadImage, Unreachable
from preprocessors.files import web
from preprocessors.files.retries import retrying
from preprocessors.files.stores import OPEN_WEB, beside, fsspec_in, is_object_store, locate, with_secrets
from preprocessors.files.uris import WEB, is_uri, is_web, join_uri, parse, shown

MAX_FILE_BYTES = 1 << 32  # 200 megapixels of uncompressed 16-bit RGBA take 1.6 GB
_MOST_PER_READ = 0x7FFFF000  # Linux's limit
_OWN_FAULTS = errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO
_FORBIDDEN = errno.EACCES, errno.EPERM  # From a store, these are about the caller's credentials.
_SCRAPED_HINT = (
    " If it is one of many addresses from all over the web, give the preprocessor or Pipeline "
    f"filesystem={OPEN_WEB!r}, and a host that fails makes a bad row."
)

_root: ContextVar[str | None] = ContextVar("root", default=None)
_expected: dict[str, None] = {}


@contextlib.contextmanager
def reading_from(root: str | None) -> Iterator[None]:
    """On this thread, `read_file` looks in the file system whose `root_of` this is."""
    token = _root.set(root)
    try:
        yield
    finally:
        _root.reset(token)


def expect_folder(folder: str) -> None:
    """Files were listed below it. So where it is missing or empty, as a mount point may be, that is not their fault."""
    _expected[folder] = None


class Unread(str):
    """The path of a file that was tried ahead of its use. `read_file` fails for it as it did then, and at once."""

    cause: str

    @classmethod
    def because(cls, path: str, error: BadImage) -> "Unread":
        unread = cls(path)
        unread.cause = str(error)
        return unread


def read_file(path: str | os.PathLike[str]) -> bytes:
    """The file's bytes. Raises BadImage if it is missing, unreadable or over `MAX_FILE_BYTES`.

    Raises Unreachable where its folder or its store is at fault, which must not get it skipped.
    """
    if isinstance(path, Unread):
        raise BadImage(path.cause)
    path, root, local = os.fspath(path), _root.get(), False
    path = beside(root, path) if root else path
    try:
        if (uri := parse(path)) is None:
            local = True
            return _read_local(path)
        if uri.scheme in WEB:
            return retrying(web.download)(with_secrets(uri), lambda size: _check_size(size, path), root == OPEN_WEB)
        system, inner = locate(path)
        if local := isinstance(system, fs.LocalFileSystem):
            return _read_local(inner)
        return _read_remote(system, inner, path)
    except (BadImage, Unreachable):
        raise
    except FileNotFoundError:
        if root and not is_uri(path):  # This raises after a pickle, which only names the caller's file system.
            locate(join_uri(root, path))
        _check_folders_above(path)
        start = "" if is_uri(path) or os.path.isabs(path) else ", which starts from the working directory"
        raise BadImage(f"The file {shown(path)} does not exist. Restore it, or correct the path{start}.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, OSError) and error.errno not in _OWN_FAULTS and not (local and error.errno in _FORBIDDEN):
            raise Unreachable(
                f"The file {shown(path)} cannot be read now on {socket.gethostname()} ({cause}). "
                f"Check its store, and try again.{_SCRAPED_HINT * (is_web(path) and root != OPEN_WEB)}"
            ) from error
        _check_folders_above(path)
        raise BadImage(
            f"The file {shown(path)} cannot be read ({cause}). Check the path and your permission to read it."
        ) from error


def read_start(path: str, count: int) -> bytes:
    """Up to `count` bytes. Raises OSError."""
    if is_uri(path):
        return RangeReader(path).read(0, count)
    with open(path, "rb", buffering=0) as file:
        return file.read(count)


def _check_folders_above(path: str) -> None:
    for folder in list(_expected):
        if shown(path).startswith(f"{shown(folder).rstrip('/')}/") and not _is_reachable(folder, path):
            raise Unreachable(
                f"The folder {shown(folder)} is missing, empty or closed on {socket.gethostname()}. "
                "Put it on a shared file system or in an object store, or copy it to that path on every node."
            )


def _is_reachable(folder: str, file: str) -> bool:
    """True also if `file` is in another store, which has a folder of the same name."""
    (system, inner), (other, _) = locate(folder), locate(file)
    if isinstance(system, fs.LocalFileSystem) and isinstance(other, fs.LocalFileSystem):
        with contextlib.suppress(OSError), os.scandir(inner) as entries:
            return any(entries) and os.access(inner, os.X_OK)
        return False
    if system is not other or isinstance(getattr(system, "handler", None), web.WebFiles):
        return True
    return retrying(system.get_file_info)(inner).type == fs.FileType.Directory


@retrying
def _read_remote(system: fs.FileSystem, inner: str, path: str) -> bytes:
    with system.open_input_file(inner) as file:
        _check_size(file.size(), path)
        return file.read()


def _read_local(path: str) -> bytes:
    # Four system calls; open().read() makes seven, and each one gives up the GIL.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        status = os.fstat(descriptor)
        if stat.S_ISCHR(status.st_mode):  # such as /dev/zero, which never ends
            raise ValueError("it is a device")
        size = status.st_size
        _check_size(size, path)
        data = os.read(descriptor, min(size + 1, _MOST_PER_READ))
        if len(data) != size:
            data = b"".join([data, *iter(lambda: os.read(descriptor, 1 << 24), b"")])
        return data
    finally:
        os.close(descriptor)


def _check_size(size: int, path: str) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImage(
            f"The file {shown(path)} has {size:,} bytes, over the limit of {MAX_FILE_BYTES:,}. "
            "Remove it or, if it is really an image, pass its bytes instead of its path."
        )


class RangeReader:
    """Reads parts of one remote file, from any thread, and fetches no byte besides."""

    def __init__(self, path: str, opened: pa.NativeFile | None = None) -> None:
        self._path = path
        self._files: dict[int, pa.NativeFile] = {os.getpid(): opened} if opened else {}  # by process

    @retrying
    def read(self, start: int, stop: int) -> bytes:
        system, inner = locate(self._path)
        if (wrapped := fsspec_in(system)) is not None:  # Its files read megabytes ahead.
            return wrapped.cat_file(inner, start=start, end=stop)
        if not is_object_store(system):
            with system.open_input_file(inner) as file:
                return file.read_at(stop - start, start)
        if (pid := os.getpid()) not in self._files:  # Opening one costs a request, and keeping it no descriptor.
            self._files[pid] = system.open_input_file(inner)
        return self._files[pid].read_at(stop - start, start)
