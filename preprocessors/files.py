"""Read a file by local path or by the URI of any file system that pyarrow knows."""

import errno
import functools
import os
import re
import stat
from urllib.parse import quote, unquote

from pyarrow import fs

from preprocessors.errors import BadImage

_URI = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+://[^/?]*)([^?]*)(\?.*)?", re.DOTALL)
_MOST_PER_READ = 0x7FFFF000  # Linux's limit
_OUTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOTCONN, errno.ESTALE, errno.ETIMEDOUT
_OWN_FAULTS = errno.EISDIR, errno.ENOTDIR
MAX_FILE_BYTES = 1 << 32  # 200 megapixels of uncompressed 16-bit RGBA take 1.6 GB


def read_file(path: str | os.PathLike[str]) -> bytes:
    """The file's bytes. Raises BadImage if it is missing, unreadable or over `MAX_FILE_BYTES`.

    An outage is no fault of the file's, and must not get it skipped. That is an OSError.
    """
    path, remote = os.fspath(path), False
    try:
        if is_uri(path):
            system, inner = locate(path)
            if remote := not isinstance(system, fs.LocalFileSystem):
                with system.open_input_file(inner) as file:
                    _check_size(file.size(), path)
                    return file.read()
            path = inner
        return _read_local(path)
    except BadImage:
        raise
    except FileNotFoundError as error:
        raise BadImage(f"The file {shown(path)} does not exist. Restore it, or correct the path.") from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, OSError) and (error.errno in _OUTAGES or (remote and error.errno not in _OWN_FAULTS)):
            raise OSError(
                f"The file {shown(path)} cannot be read now ({cause}). Check its store, and try again."
            ) from error
        raise BadImage(
            f"The file {shown(path)} cannot be read ({cause}). Check the path and your permission to read it."
        ) from error


def _read_local(path: str) -> bytes:
    # Four system calls; open().read() makes seven, and each one gives up the GIL.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        status = os.fstat(descriptor)
        if stat.S_ISCHR(status.st_mode):  # such as /dev/zero, which never ends
            raise OSError("it is a device")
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


def is_uri(path: str) -> bool:
    return "://" in path and _URI.match(path) is not None


def locate(path: str | os.PathLike[str]) -> tuple[fs.FileSystem, str]:
    """The file system that holds `path`, and the absolute path within it."""
    path = os.fspath(path)
    uri = _URI.fullmatch(path)
    if uri is None:
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(path))
    host, inner, options = uri.groups("")
    system, root = _file_system(f"{host}/{options}", os.getpid())
    return system, root.rstrip("/") + unquote(inner, errors="surrogateescape").rstrip("/")


@functools.lru_cache(maxsize=64)
def _file_system(uri: str, pid: int) -> tuple[fs.FileSystem, str]:
    """Making one can take network calls. Connections must not be shared across a fork, hence `pid`."""
    return fs.FileSystem.from_uri(uri)


def join_uri(folder: str, relative: str) -> str:
    """The URI of a file below `folder`, with the same file-system options."""
    base, mark, options = folder.partition("?")
    return f"{base.rstrip('/')}/{quote(relative, errors='surrogateescape')}{mark}{options}"


def shown(path: str | os.PathLike[str]) -> str:
    """`path` for a message: a URI loses its password and options, which may be secret."""
    path = os.fspath(path)
    return re.sub(r"://[^/]*:[^/]*@", "://", path.partition("?")[0]) if is_uri(path) else path
