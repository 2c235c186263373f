"""Local copies of remote shards, within a bound that all threads and processes share."""

import contextlib
import errno
import os
import threading
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import xxhash
from filelock import FileLock, Timeout

from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.manifest import ShardInfo, check_size
from preprocessors.storage.format.shards import fetch_failed, open_file

_COPY = "[0-9a-f]" * 32 + ".shard"
_DOWNLOAD = "[0-9a-f]" * 2 + ".download"
_REQUEST_BYTES = 32 << 20


class ShardCache:
    """Each shard is downloaded by one process while the others wait. The least recently used go first."""

    def __init__(self, directory: Directory, folder: str | os.PathLike[str] | None, capacity: int) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        default = Path(os.environ.get("TVPREP_CACHE_DIR") or f"{home}/tvprep", "shards")
        self._folder = Path(folder or default).expanduser().absolute()
        self._directory, self._capacity = directory, capacity
        self._coming: set[ShardInfo] = set()

    def open(self, shard: ShardInfo) -> pa.NativeFile:
        """The shard, mapped. The map stays valid if the copy is evicted."""
        path = self._path(shard)
        self._folder.mkdir(parents=True, exist_ok=True)
        # 256 locks serve all shards, because a lock file cannot safely be removed.
        download = self._folder / f"{path.name[:2]}.download"
        with FileLock(download.with_suffix(".lock")):
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_size == shard.bytes:
                    return pa.memory_map(str(path))
            try:
                self._download(shard, download)
                file = pa.memory_map(str(download))
                with FileLock(self._folder / "room.lock"):
                    download.replace(path)
                return file
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    remedy = "Make room, lower cache_bytes, or set cache_dir."
                    raise OSError(error.errno, f"The shard cache {self._folder} is out of space. {remedy}") from error
                raise
            finally:
                download.unlink(missing_ok=True)

    def touch(self, shard: ShardInfo) -> bool:
        """Mark the copy as just used, and say whether there is one."""
        try:
            os.utime(self._path(shard))
        except FileNotFoundError:
            return False
        return True

    def holds(self, shard: ShardInfo) -> bool:
        return self._path(shard).exists()

    def discard(self, shard: ShardInfo) -> None:
        self._path(shard).unlink(missing_ok=True)

    def prefetch(self, shards: Sequence[ShardInfo]) -> None:
        """Download, in the background, as many of these as leave half of the cache to shards in use."""
        room, wanted = self._capacity // 2, []
        for shard in shards:
            room -= shard.bytes
            if room >= 0 and shard not in self._coming and not self.touch(shard):
                wanted.append(shard)
        if wanted:
            self._coming.update(wanted)
            threading.Thread(target=self._fetch, args=(wanted,), name="tvprep-fetch").start()

    def _fetch(self, shards: list[ShardInfo]) -> None:
        # The read that needs a shard tries again, and reports the failure.
        with contextlib.suppress(Exception):
            for shard in shards:
                if threading.main_thread().is_alive():
                    self.open(shard).close()
        self._coming.difference_update(shards)

    def _path(self, shard: ShardInfo) -> Path:
        return self._folder / f"{xxhash.xxh3_128_hexdigest(f'{self._directory.path}/{shard.file}'.encode())}.shard"

    def _download(self, shard: ShardInfo, target: Path) -> None:
        with open_file(self._directory, shard) as remote, open(target, "wb") as file:
            check_size(self._directory, shard, remote.size())
            with FileLock(self._folder / "room.lock"):
                file.truncate(shard.bytes)  # so that others count it from now on
                self._evict()
            while data := self._next_piece(remote, shard):
                file.write(data)

    def _next_piece(self, remote: pa.NativeFile, shard: ShardInfo) -> pa.Buffer:
        try:
            return remote.read_buffer(_REQUEST_BYTES)
        except OSError as error:
            raise fetch_failed(self._directory, shard, error) from error

    def _evict(self) -> None:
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
                copies.append((status.st_mtime_ns, status.st_size, path))
                total += status.st_size
        for _, size, path in sorted(copies):
            if total <= self._capacity:
                break
            path.unlink(missing_ok=True)
            total -= size
