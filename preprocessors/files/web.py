"""Read files over HTTP, trying again after failures that pass."""

import base64
import errno
import functools
import http.client
import io
import os
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import fs

from preprocessors.files.uris import Uri

_PAUSES = 0.1, 0.5, 1, 2, 4, 8  # seconds, before each further attempt
_TIMEOUT = 30  # seconds without a byte
_SCRAPED_TIMEOUT = 10
_PIECE_BYTES = 1 << 24
_LOCAL_FAULTS = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.ENETDOWN
_LEGAL = "/%:@!$&'()*+,;=?~[]"

Result = TypeVar("Result")


def download(uri: Uri, check_size: Callable[[int], None], scraped: bool = False) -> bytes:
    """`check_size` raises for a file that is too large, which a server need not announce."""

    def body(response: http.client.HTTPResponse) -> bytes:
        check_size(response.length or 0)
        pieces, size = [], 0
        while piece := response.read(_PIECE_BYTES):
            pieces.append(piece)
            check_size(size := size + len(piece))
        if response.length:
            raise http.client.IncompleteRead(b"", response.length)
        return b"".join(pieces)

    return _get(uri, {}, body, scraped)


def _get(
    uri: Uri, headers: dict[str, str], use: Callable[[http.client.HTTPResponse], Result], scraped: bool = False
) -> Result:
    """Raises FileNotFoundError or ValueError where the server blames the address, and otherwise OSError.

    A `scraped` address is also to blame for its host, which gets little patience. What is wrong here still is not.
    """
    pauses, timeout = (_PAUSES[:1], _SCRAPED_TIMEOUT) if scraped else (_PAUSES, _TIMEOUT)
    address = uri._replace(login="", path=quote(uri.path, _LEGAL + "#"), query=quote(uri.query, _LEGAL + "#"))
    for pause in (*pauses, None):
        request = urllib.request.Request(str(address), headers={"User-Agent": "tvprep", **headers})
        if uri.login:  # A redirect may lead to another host, which must not see it.
            login = unquote(uri.login if ":" in uri.login else f"{uri.login}:")
            request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
        try:
            with urllib.request.urlopen(request, timeout=timeout, context=_tls()) as response:
                return use(response)
        except urllib.error.HTTPError as error:
            error.close()
            cause, passes = f"HTTP status {error.code}", _may_pass(error.code)
            is_local = error.code == 407
            if error.code in (404, 410):
                raise FileNotFoundError(errno.ENOENT, cause) from None
            if blames_address(error.code):
                raise ValueError(cause) from None
        except http.client.InvalidURL:
            raise ValueError("it is not a valid address") from None
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            cause, passes = repr(reason), not isinstance(reason, ssl.SSLCertVerificationError)
            is_local = getattr(reason, "errno", None) in _LOCAL_FAULTS
        if pause is None or not passes:
            break
        time.sleep(pause)
    raise (ValueError if scraped and not is_local else OSError)(cause)


def blames_address(status: int) -> bool:
    """Rather than the server, or the caller's credentials."""
    return not _may_pass(status) and status not in (401, 403, 407)


def _may_pass(status: int) -> bool:
    return status in (408, 425, 429) or status >= 500


@functools.cache
def _tls() -> ssl.SSLContext:
    """Loading the certificates takes longer than a request."""
    return ssl.create_default_context()


class _WebFile(io.RawIOBase):
    """Each read is a request for a range."""

    def __init__(self, uri: Uri) -> None:
        self._uri, self._position = uri, 0

    @functools.cached_property
    def size(self) -> int:
        def stated(response: http.client.HTTPResponse) -> int:
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
            return int(size) if size else len(response.read()) if response.length is None else response.length

        return _get(self._uri, {"Range": "bytes=0-0"}, stated)  # A signed address may allow no HEAD.

    def read(self, count: int = -1) -> bytes:
        stop = self.size if count < 0 else self._position + count
        if "size" in vars(self):  # Otherwise it is not worth a request.
            stop = min(stop, self.size)
        data = b""
        while self._position < stop:
            data += self._read_some(self._position, stop)
            if self._position < stop:  # The file ends there, or the server has a limit for one answer.
                stop = min(stop, self.size)
        return data

    def _read_some(self, start: int, stop: int) -> bytes:
        def body(response: http.client.HTTPResponse) -> bytes | None:
            if start and response.status != 206:
                return None
            data = response.read(stop - start)
            if not data or (len(data) < stop - start and response.length):
                raise http.client.IncompleteRead(data)
            return data

        data = _get(self._uri, {"Range": f"bytes={start}-{stop - 1}"}, body)
        if data is None:
            raise OSError(errno.ENOTSUP, "the server does not send parts of files")
        self._position += len(data)
        return data

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self.size if whence == os.SEEK_END else self._position if whence else 0)
        return self._position


class WebFiles(fs.FileSystemHandler):
    """One server's files, for pyarrow. HTTP has no way to list them."""

    def __init__(self, root: Uri) -> None:
        self._root = root

    def get_type_name(self) -> str:
        return "http"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return list(map(self._info, paths))

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.PythonFile(self._file(path), mode="r")

    def _file(self, path: str) -> _WebFile:
        return _WebFile(self._root._replace(path=quote(path)))

    def _info(self, path: str) -> fs.FileInfo:
        try:
            return fs.FileInfo(path, fs.FileType.File, size=self._file(path).size)
        except (FileNotFoundError, ValueError):
            return fs.FileInfo(path, fs.FileType.NotFound)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise OSError(errno.ENOTSUP, "HTTP can only read files by name. Use a CSV manifest, or an object store's URI.")

    open_input_stream = open_input_file
    get_file_info_selector = create_dir = delete_dir = delete_dir_contents = delete_root_dir_contents = _refuse
    delete_file = move = copy_file = open_output_stream = open_append_stream = _refuse
