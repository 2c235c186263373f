"""Keep the shards that are in use mapped."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from preprocessors.storage.format import kernels
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import Layout
from preprocessors.storage.format.manifest import DatasetError, Manifest
from preprocessors.storage.format.shards import Shard, cut_while_open, open_file, read_whole
from preprocessors.storage.machine import memory_bytes
from preprocessors.storage.reading import bus_errors
from preprocessors.storage.reading.cache import ShardCache

_MOST_MAPS = 16384  # a quarter of what Linux allows a process by default
_checks: ContextVar[list[Callable[[], None]]] = ContextVar("checks")


@contextlib.contextmanager
def confirming_reads() -> Iterator[None]:
    """Images are views of mapped files. Read and use them within this, which raises if a file was cut meanwhile."""
    checks: list[Callable[[], None]] = []
    token = _checks.set(checks)
    try:
        yield
    finally:
        _checks.reset(token)
        for check in checks:
            check()


class Mapped(NamedTuple):
    """Shards that stay mapped for as long as this is held. It never changes, so threads and forks need no lock."""

    shards: dict[int, Shard]
    tables: np.ndarray  # for each shard of the dataset, its `address` or 0


class Mapper:
    def __init__(self, directory: Directory, manifest: Manifest, layout: Layout, cache: ShardCache | None) -> None:
        self._directory, self._infos, self._layout, self._cache = directory, manifest.shards, layout, cache
        self.current = Mapped({}, np.zeros(len(manifest.shards), np.int64))
        self._fits_in_memory = manifest.nbytes < memory_bytes() // 2

    def including(self, numbers: Iterable[int]) -> Mapped:
        known = self.current.shards
        needed = {number: known.get(number) or self._open(number) for number in numbers}
        if self._cache:
            for number in needed:
                self._cache.touch(self._infos[number])
        current = self.current  # Other threads may have added some meanwhile.
        if all(current.shards.get(number) is shard for number, shard in needed.items()):
            return current
        shards, tables = current.shards.copy(), current.tables.copy()
        for number in self._surplus(list(shards), len(needed)):
            del shards[number]
            tables[number] = 0
        for number, shard in needed.items():
            shards[number], tables[number] = shard, shard.address
        self.current = mapped = Mapped(shards, tables)
        return mapped

    def confirm(self, mapped: Mapped, places: np.ndarray) -> None:
        """Raise if the shard of any row in `gather`'s `places` is cut: now, and again after `confirming_reads`."""
        self._refuse_cut(mapped, places)
        _checks.get([]).append(partial(self._refuse_cut, mapped, places))

    def _refuse_cut(self, mapped: Mapped, places: np.ndarray) -> None:
        """`mapped` keeps alive the tables that `places` points to."""
        if (row := kernels.first_cut(places[3], len(self._layout.steps))) >= 0:
            info = self._infos[places[1, row]]
            if self._cache:
                self._cache.discard(info)
            raise cut_while_open(self._directory, info)

    def _surplus(self, mapped: list[int], coming: int) -> list[int]:
        if self._cache:  # An evicted copy takes up disk space until it is unmapped.
            return [number for number in mapped if not self._cache.holds(self._infos[number])]
        return mapped[: max(0, len(mapped) + coming - _MOST_MAPS)]

    def _open(self, number: int) -> Shard:
        info = self._infos[number]
        data = read_whole(self._cache.open(info) if self._cache else open_file(self._directory, info))
        bus_errors.guard(data)
        if self._fits_in_memory:
            _prefer_huge_pages(data)
        try:
            return Shard(data, self._directory, info, self._layout)
        except DatasetError:
            if self._cache:
                self._cache.discard(info)
            raise


def _prefer_huge_pages(data: pa.Buffer) -> None:
    """Have Linux read and map 2 MB at a time: small pages cost more in faults than checking their bytes does.

    A dataset that does not stay in memory would pay for all of those 2 MB with every row.
    """
    if hasattr(mmap, "MADV_HUGEPAGE"):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(data.address), ctypes.c_size_t(data.size), mmap.MADV_HUGEPAGE)
