"""Keep the shards that are in use mapped."""

import ctypes
import mmap
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import BufferLayout
from preprocessors.storage.format.manifest import Manifest
from preprocessors.storage.format.shards import ShardReader, open_file, read_whole
from preprocessors.storage.machine import memory_bytes
from preprocessors.storage.reading.cache import ShardCache
from preprocessors.storage.reading.changes import ChangeWatch

_MOST_MAPS = 16384  # a quarter of what Linux allows a process by default


class MappedShards(NamedTuple):
    """Shards that stay mapped for as long as this is held. It never changes, so threads and forks need no lock."""

    shards: dict[int, ShardReader]
    tables: np.ndarray  # for each shard of the dataset, its `address` or 0
    starts: np.ndarray  # the first row of each, and then the number of rows


class ShardMapper:
    def __init__(
        self, directory: Directory, manifest: Manifest, layout: BufferLayout, cache: ShardCache | None
    ) -> None:
        self._directory, self._infos, self._layout, self._cache = directory, manifest.shards, layout, cache
        self.current = MappedShards({}, np.zeros(len(manifest.shards), np.int64), manifest.starts)
        self._fits_in_memory = manifest.nbytes < memory_bytes() // 2
        self._watch = None if cache else ChangeWatch(directory, manifest.shards, layout)

    def for_reading(self, rows: np.ndarray) -> MappedShards:
        """Local shards are mapped only once `gather` has missed them."""
        if self._watch is None:
            return self.including(self.shards_of(rows))
        if self._watch.has_looks_left():
            numbers = self.shards_of(rows)
            self._watch.spend(len(numbers))
            self.check_unchanged(numbers)
        return self.current

    def check_unchanged(self, numbers: Iterable[int]) -> None:
        if self._watch and (renewed := self._watch.renewed(numbers)):
            self._replace(renewed, {})  # Another file may have taken the name.

    def shards_of(self, rows: np.ndarray) -> list[int]:
        """In the order of their first use."""
        starts = self.current.starts
        numbers = dict.fromkeys((starts.searchsorted(rows, "right") - 1).tolist())
        if -1 in numbers or len(self._infos) in numbers:
            raise IndexError(f"Rows {min(rows)} to {max(rows)} are not all among the {starts[-1]} of the dataset.")
        return list(numbers)

    def open(self, number: int) -> ShardReader:
        self.check_unchanged([number])
        return self.including([number]).shards[number]

    def including(self, numbers: Iterable[int]) -> MappedShards:
        known, needed = self.current.shards, {}
        for number in numbers:
            shard = known.get(number)
            needed[number] = shard if shard and (not self._cache or self._cache.use(shard)) else self._open(number)
        current = self.current  # Other threads may have added some meanwhile.
        if all(current.shards.get(number) is shard for number, shard in needed.items()):
            return current
        return self._replace(self._surplus(list(current.shards), len(needed)), needed)

    def _replace(self, dropped: list[int], added: dict[int, ShardReader]) -> MappedShards:
        current = self.current
        shards, tables = current.shards.copy(), current.tables.copy()
        for number in dropped:
            shards.pop(number, None)
            tables[number] = 0
        for number, shard in added.items():
            shards[number], tables[number] = shard, shard.address
        self.current = mapped = MappedShards(shards, tables, current.starts)
        return mapped

    def _surplus(self, mapped: list[int], coming: int) -> list[int]:
        if self._cache:  # An evicted copy takes up disk space until it is unmapped.
            return [number for number in mapped if not self._cache.holds(self._infos[number])]
        return mapped[: max(0, len(mapped) + coming - _MOST_MAPS)]

    def _open(self, number: int) -> ShardReader:
        info = self._infos[number]
        if self._cache:
            return self._cache.open(info, self._layout)
        data = read_whole(open_file(self._directory, info))
        if self._fits_in_memory:
            _prefer_huge_pages(data)
        return ShardReader(data, self._directory, info, self._layout)


def _prefer_huge_pages(data: pa.Buffer) -> None:
    """Have Linux read and map 2 MB at a time: small pages cost more in faults than checking their bytes does.

    A dataset that does not stay in memory would pay for all of those 2 MB with every row.
    """
    if hasattr(mmap, "MADV_HUGEPAGE"):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(data.address), ctypes.c_size_t(data.size), mmap.MADV_HUGEPAGE)
