"""Local copies of remote shards, within a bound that all threads and processes share."""

import contextlib
import errno
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import xxhash
from filelock import FileLock, Timeout

from preprocessors import files
from preprocessors.cache_folders import cache_folders
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import BufferLayout
from preprocessors.storage.format.manifest import DatasetError, ShardInfo, check_size
from preprocessors.storage.format.shards import ShardReader, fetching, open_file, read_whole

_COPY = "[0-9a-f]" * 32 + ".shard"
_DOWNLOAD = "[0-9a-f]" * 2 + ".download"
_REQUEST_BYTES = 32 << 20

Write = Callable[[pa.NativeFile], object]


class Entry(Protocol):
    @property
    def file(self) -> str: ...

    @property
    def bytes(self) -> int: ...


def _locked(path: Path) -> contextlib.AbstractContextManager[Any]:
    return FileLock(path).acquire(poll_interval=0.002)  # The default wait is longer than many a download.


class FileCache:
    """Each shard is downloaded by one process while the others wait. The least recently used go first."""

    def __init__(self, source: str, folder: str | os.PathLike[str] | None, capacity: int, slack: int = 0) -> None:
        """Making room takes a look at every copy. So where they are many, room is made for `slack` more bytes."""
        self._folder = Path(folder or cache_folders("shards", 0o700)[-1]).expanduser().absolute()
        self._source, self._capacity, self._slack, self._room = source, capacity, slack, 0
        self._coming: set[Entry] = set()

    def holds(self, shard: Entry) -> bool:
        return os.path.exists(self._path(shard))

    def discard(self, shard: Entry) -> None:
        Path(self._path(shard)).unlink(missing_ok=True)

    def prefetch(self, shards: Sequence[Entry], fetch: Callable[[Any], object] | None = None, at_once: int = 1) -> None:
        """Download, in the background, as many of these as leave a quarter of the cache to other shards."""
        room, wanted = self._capacity * 3 // 4, []
        for shard in shards:
            room -= shard.bytes
            if room >= 0 and shard not in self._coming and not self._touch(shard):
                wanted.append(shard)
        self._coming.update(wanted)
        for first in range(min(at_once, len(wanted))):
            arguments = wanted[first::at_once], fetch or self.map
            threading.Thread(target=self._fetch, args=arguments, name="tvprep-fetch").start()

    def _fetch(self, shards: list[Entry], fetch: Callable[[Any], object]) -> None:
        # The read that needs a shard tries again, and reports the failure.
        with contextlib.suppress(Exception):
            for shard in shards:
                if threading.main_thread().is_alive():
                    fetch(shard)
        self._coming.difference_update(shards)

    def _path(self, shard: Entry) -> str:
        return f"{self._folder}/{xxhash.xxh3_128_hexdigest(f'{self._source}/{shard.file}'.encode())}.shard"

    def _touch(self, shard: Entry) -> tuple[int, ...] | None:
        """The copy's stamp, if there is one. Use shows in its time of access, so that writing shows in the other."""
        try:
            status = os.stat(path := self._path(shard))
            with contextlib.suppress(PermissionError):  # It is another user's.
                os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def map(self, shard: Entry, write: Write | None = None) -> tuple[pa.Buffer, tuple[int, ...] | None]:
        """Its copy and that one's stamp. The map stays valid if the copy is evicted."""
        path = Path(self._path(shard))
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # The store may keep the data from other users.
        # 256 locks serve all shards, because a lock file cannot safely be removed.
        download = self._folder / f"{path.name[:2]}.download"
        with _locked(download.with_suffix(".lock")):
            with contextlib.suppress(FileNotFoundError):
                return read_whole(pa.memory_map(str(path))), self._touch(shard)
            try:
                self._download(shard, download, write)
                data = read_whole(pa.memory_map(str(download)))
                with _locked(self._folder / "room.lock"):
                    download.replace(path)
                return data, self._touch(shard)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    remedy = "Make room, lower cache_bytes, or set cache_dir."
                    raise OSError(error.errno, f"The shard cache {self._folder} is out of space. {remedy}") from error
                raise
            finally:
                download.unlink(missing_ok=True)

    def _download(self, shard: Entry, target: Path, write: Write | None) -> None:
        with pa.OSFile(str(target), "w") as file:
            with _locked(self._folder / "room.lock"):
                os.truncate(target, shard.bytes)  # so that others count it from now on
                self._make_room(shard.bytes)
            (write or functools.partial(self._copy, shard))(file)
            os.truncate(target, size := file.tell())
        if size > shard.bytes:
            with _locked(self._folder / "room.lock"):
                self._make_room(size - shard.bytes)

    def _copy(self, shard: Any, file: pa.NativeFile) -> None:
        raise NotImplementedError

    def _make_room(self, size: int) -> None:
        self._room -= size
        if self._room >= 0:
            return
        self._room = self._slack
        total, copies = 0, []
        for path in self._folder.glob(_DOWNLOAD):
            try:
                with FileLock(path.with_suffix(".lock"), timeout=0):
                    path.unlink(missing_ok=True)  # Its process died.
            except Timeout:
                with contextlib.suppress(FileNotFoundError):
                    total += path.stat().st_size
        for path in self._folder.glob(_COPY):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                copies.append((status.st_atime_ns, status.st_size, path))
                total += status.st_size
        for _, size, path in sorted(copies):
            if total <= self._capacity - self._slack:
                break
            path.unlink(missing_ok=True)
            total -= size


class ShardCache(FileCache):
    """For a packed dataset."""

    def __init__(self, directory: Directory, folder: str | os.PathLike[str] | None, capacity: int) -> None:
        super().__init__(str(directory), folder, capacity)  # without its mount's name, which differs among ranks
        self._directory = directory

    def open(self, shard: ShardInfo, layout: BufferLayout, write: Write | None = None) -> ShardReader:
        """The shard, mapped.

        `write` makes a shard that the store does not have as one file. Its `bytes` are then an estimate.
        """
        for is_last_try in (False, True):  # The damage may be in the copy alone.
            data, stamp = self.map(shard, write)
            try:
                info = replace(shard, bytes=max(data.size, 8 * shard.rows + 1)) if write else shard
                opened = ShardReader(data, self._directory, info, layout)
                break
            except DatasetError:
                self.discard(shard)
                if is_last_try:
                    raise
        opened.stamp = stamp
        return opened

    def use(self, shard: ShardReader) -> bool:
        """Mark its copy as just used, and say whether the map can still be trusted. If not, open it again."""
        now = self._touch(shard.info)
        if now and shard.stamp and now[0] == shard.stamp[0] and now != shard.stamp:
            self.discard(shard.info)
            return False
        return True

    def _copy(self, shard: ShardInfo, file: pa.NativeFile) -> None:
        with open_file(self._directory, shard) as remote:
            with fetching(self._directory, shard):
                check_size(self._directory, shard, remote.size())
            while True:
                with fetching(self._directory, shard):
                    data = files.retrying(remote.read_buffer)(_REQUEST_BYTES)
                if not data:
                    return
                file.write(data)
