"""Map the pieces that cannot be read row by row where they lie: remote tars, and Parquet's row groups."""

import contextlib
import io
import itertools
import logging
import struct
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from preprocessors.errors import Unreachable
from preprocessors.storage.machine import memory_bytes
from preprocessors.storage.options import SourceOptions
from preprocessors.storage.reading.cache import FileCache

_CHECKSUM = struct.Struct("<Q")  # ends each copy
_IDLE_READS = 32  # after which a piece whose copy was evicted is let go
_MOST_MAPS = 16384  # a quarter of what Linux allows a process by default
_log = logging.getLogger("tvprep")


class Copy(NamedTuple):
    file: str  # a name that changes with its content
    bytes: int  # an estimate


class _Summing(io.RawIOBase):
    def __init__(self, file: Any) -> None:
        self._file, self.hash = file, xxhash.xxh3_64()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.hash.update(data)
        return self._file.write(data)


@dataclass(slots=True)
class _Held:
    value: Any
    copy: Copy | None
    memory: int  # that it takes, if the cache could not hold it
    used: int


class Pieces:
    """Those that are open in this process. Threads and forks need no lock for it."""

    def __init__(self, options: SourceOptions) -> None:
        self._cache = FileCache("", options.cache_dir, options.cache_bytes, slack=options.cache_bytes // 256)
        self._most_memory = min(options.cache_bytes, memory_bytes() // 4)
        self._held: dict[Hashable, _Held] = {}  # the oldest first
        self._in_memory: dict[Copy, int] = {}
        self._has_warned = False
        self.reads = 0

    def get(self, key: Hashable) -> Any:
        if (held := self._held.get(key)) is None:
            return None
        held.used = self.reads
        return held.value

    def add(self, key: Hashable, value: Any, copy: Copy | None) -> None:
        """An evicted copy takes up disk space until it is unmapped, so the oldest ones are looked at."""
        self._held[key] = _Held(value, copy, self._in_memory.pop(copy, 0) if copy else 0, self.reads)
        spare = self._most_memory - sum(h.memory for h in list(self._held.values())) if self._has_warned else 0
        for old in list(self._held)[:-1] if spare < 0 else list(itertools.islice(self._held.copy(), 8)):
            if (held := self._held.get(old)) is None:
                continue
            is_evicted = held.copy and not held.memory and not self._cache.holds(held.copy)
            is_idle = self.reads - held.used > _IDLE_READS
            if (is_evicted and is_idle) or (held.memory and spare < 0) or len(self._held) > _MOST_MAPS:
                spare += held.memory
                self._held.pop(old, None)

    def mapped(self, copy: Copy, write: Callable[[Any], object]) -> pa.Buffer:
        """What `write` writes to a file, from the cache. Where that fails, memory has to do."""
        is_fresh = False

        def with_checksum(file: pa.NativeFile) -> None:
            nonlocal is_fresh
            write(summing := _Summing(file))
            file.write(_CHECKSUM.pack(summing.hash.intdigest()))
            is_fresh = True

        failure: Any = "its copies are damaged"
        for _ in range(2):
            try:
                data, _ = self._cache.map(copy, with_checksum)
                body = data[: max(0, len(data) - _CHECKSUM.size)]
                if is_fresh or data[len(body) :].to_pybytes() == _CHECKSUM.pack(xxhash.xxh3_64_intdigest(body)):
                    return body
                self._cache.discard(copy)
            except Unreachable:
                raise
            except OSError as error:
                if copy.bytes > memory_bytes() // 4:
                    raise
                failure = error
                break
        if not self._has_warned:
            self._has_warned = True
            _log.warning("The shard cache cannot be used (%s), so rows are held in memory. Set cache_dir.", failure)
        with contextlib.closing(pa.BufferOutputStream()) as memory:
            write(memory)
            self._in_memory[copy] = memory.tell()
            return memory.getvalue()
