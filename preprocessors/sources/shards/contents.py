"""Keep the table of contents of each shard on disk, for all processes of a machine. One that is lost is made again."""

import contextlib
import json
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash
from filelock import FileLock

from preprocessors import files
from preprocessors.cache_folders import cache_folders
from preprocessors.sources.shards.listing import ShardFile
from preprocessors.storage.format.shards import read_whole

_VERSION = 1
_HEAD = struct.Struct("<QQQ")  # the summary's length and checksum, and the body's checksum
_MOST_SUMMARY_BYTES = 1 << 28
_PATIENCE = 600  # seconds to wait for another process, which may be suspended

Summary = dict[str, Any]  # JSON. "pieces" has the rows of each piece.


class Contents(NamedTuple):
    summary: Summary
    body: Any = b""  # what is known of each row, as a buffer


def identity(shard: ShardFile) -> str:
    """Without a mount's name, which differs among ranks."""
    return xxhash.xxh3_128_hexdigest(ascii((_VERSION, files.public(shard.path), shard.size, shard.mtime)).encode())


class ContentsCache:
    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        root = Path(folder or cache_folders("shards", 0o700)[-1]).expanduser().absolute()
        self._folder = str(root / "contents")

    def summary(self, shard: ShardFile) -> Summary | None:
        with contextlib.suppress(OSError, struct.error), open(self._path(shard), "rb") as file:
            length, checksum, _ = _HEAD.unpack(file.read(_HEAD.size))
            if xxhash.xxh3_64_intdigest(text := file.read(min(length, _MOST_SUMMARY_BYTES))) == checksum:
                return json.loads(text)
        return None

    def load(self, shard: ShardFile) -> Contents | None:
        """The body is mapped, so that the ranks of a machine share it."""
        with contextlib.suppress(OSError, struct.error):
            data = memoryview(read_whole(pa.memory_map(self._path(shard)))).cast("B")
            length, *checksums = _HEAD.unpack_from(data)
            text, body = data[_HEAD.size :][:length], data[_HEAD.size + length :]
            if list(map(xxhash.xxh3_64_intdigest, (text, body))) == checksums:
                return Contents(json.loads(bytes(text)), body)
        return None

    def get(self, shard: ShardFile, make: Callable[[], Contents]) -> tuple[Contents, bool]:
        """One process makes it while the others wait. Also returns whether it is on disk."""
        if found := self.load(shard):
            return found, True
        path = self._path(shard)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                Path(self._folder).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                Path(self._folder).mkdir(mode=0o700, exist_ok=True)
                # 256 locks serve all shards, because a lock file cannot safely be removed.
                lock = FileLock(f"{self._folder}/{os.path.basename(path)[:2]}.lock")
                stack.enter_context(lock.acquire(_PATIENCE, poll_interval=0.005))
            if found := self.load(shard):
                return found, True
            made = make()
            return made, self._store(path, made)

    def discard(self, shard: ShardFile) -> None:
        with contextlib.suppress(OSError):
            os.remove(self._path(shard))

    def _path(self, shard: ShardFile) -> str:
        return f"{self._folder}/{identity(shard)}"

    def _store(self, path: str, contents: Contents) -> bool:
        text = json.dumps(contents.summary).encode()
        text += b" " * (-len(text) % 8)  # to align the body
        head = _HEAD.pack(len(text), *map(xxhash.xxh3_64_intdigest, (text, contents.body)))
        draft = f"{path}.{os.urandom(4).hex()}"
        try:
            with open(draft, "wb") as file:
                file.writelines([head, text, contents.body])
            os.replace(draft, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.remove(draft)
            return False
        return True
