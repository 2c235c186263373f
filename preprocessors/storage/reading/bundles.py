"""Gather runs of rows from all over a remote dataset into local shards, which the cache then keeps as any other."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import xxhash

from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import BufferLayout
from preprocessors.storage.format.manifest import Manifest, ShardInfo
from preprocessors.storage.format.ranges import ShardRanges
from preprocessors.storage.format.shards import ShardReader, row_checksums, write_batch
from preprocessors.storage.reading.cache import ShardCache
from preprocessors.storage.reading.mapping import MappedShards

_REQUESTS = 32  # at once, for one bundle
_BUNDLES_AT_ONCE = 4
# Each reader fetches the small buffers of every shard. All of them together may take this share of the dataset,
# and each may keep this much.
_SPARE_SHARE, _MOST_SPARE_BYTES = 0.1, 256 << 20


class BundleMapper:
    """Keeps the latest bundles mapped. A bundle is read in one stretch of one epoch, and never again.

    Each is given as the first and the end row of its runs. `readers` is the number of ranks that share the epoch.
    """

    def __init__(self, directory: Directory, manifest: Manifest, layout: BufferLayout, cache: ShardCache) -> None:
        self._directory, self._infos, self._layout, self._cache = directory, manifest.shards, layout, cache
        self._starts, self._nbytes, self._fingerprint = manifest.starts, manifest.nbytes, manifest.fingerprint
        self._ranges: dict[int, ShardRanges] = {}
        self._mapped: dict[ShardInfo, ShardReader] = {}  # the least recently wanted first
        self._most = 0

    def including(self, rows: np.ndarray, bundles: list[np.ndarray], readers: int) -> tuple[np.ndarray, MappedShards]:
        """The bundles as the shards of a small dataset, and the numbers that `rows` have in that."""
        named = self._named(bundles)
        shards = [self._open(info, runs, readers) for info, runs in named.items()]
        runs = np.concatenate(list(named.values()))
        lengths, order = runs[:, 1] - runs[:, 0], np.lexsort(runs.T[::-1])  # Two may share a row that is drawn twice.
        found = order[np.searchsorted(runs[order, 0], rows, "right") - 1]
        if ((rows < runs[found, 0]) | (rows >= runs[found, 1])).any():
            raise IndexError("Some of the rows are in none of the bundles.")
        starts = np.cumsum([0, *(shard.info.rows for shard in shards)])
        mapped = MappedShards(dict(enumerate(shards)), np.array([shard.address for shard in shards]), starts)
        return (lengths.cumsum() - lengths - runs[:, 0])[found] + rows, mapped

    def prefetch(self, bundles: list[np.ndarray], readers: int) -> None:
        named = self._named(bundles)
        self._cache.prefetch(list(named), lambda info: self._open(info, named[info], readers), _BUNDLES_AT_ONCE)

    def ranges(self, number: int, readers: int | None = None) -> ShardRanges:
        """Without `readers`, for a single look that leaves nothing behind."""
        info = self._infos[number]
        if readers is None or number in self._ranges:
            return self._ranges.get(number) or ShardRanges(self._directory, info, self._layout, 0)
        spare = int(info.bytes * min(_SPARE_SHARE / readers, _MOST_SPARE_BYTES / self._nbytes))
        return self._ranges.setdefault(number, ShardRanges(self._directory, info, self._layout, spare))

    def _named(self, bundles: list[np.ndarray]) -> dict[ShardInfo, np.ndarray]:
        """Sizes are estimates."""
        named = {}
        for runs in bundles:
            digest = xxhash.xxh3_128_hexdigest(self._fingerprint.encode() + runs.tobytes())
            rows = int((runs[:, 1] - runs[:, 0]).sum())
            size = rows * self._nbytes // int(self._starts[-1]) + 1
            named[ShardInfo(f"0-{digest}.arrow", rows, size, digest)] = runs
        self._most = max(self._most, 2 * len(named))
        return named

    def _open(self, info: ShardInfo, runs: np.ndarray, readers: int) -> ShardReader:
        shard = self._mapped.get(info)
        if shard is None or not self._cache.use(shard):
            shard = self._cache.open(info, self._layout, functools.partial(self._write, info, runs, readers))
        self._mapped.pop(info, None)
        self._mapped[info] = shard
        for old in list(self._mapped)[: -self._most]:
            self._mapped.pop(old, None)
        return shard

    def _write(self, info: ShardInfo, runs: np.ndarray, readers: int, file: pa.NativeFile) -> None:
        with ThreadPoolExecutor(_REQUESTS, "tvprep-fetch") as pool:
            fetched = pool.map(functools.partial(self._fetch, readers), *runs.T.tolist())
            pieces, is_good = zip(*itertools.chain.from_iterable(fetched), strict=True)
        arrays = [pa.concat_arrays(column) for column in zip(*pieces, strict=True)]
        checksums = row_checksums(self._layout, arrays)
        checksums[~np.repeat(is_good, [len(piece[0]) for piece in pieces])] ^= 1  # A damaged row stays one.
        write_batch(file, self._layout.columns, arrays, checksums, info.digest, {})

    def _fetch(self, readers: int, first: int, end: int) -> list[tuple[list[pa.Array], bool]]:
        """The columns of each stretch of good rows, and nulls for each damaged row."""
        number = int(np.searchsorted(self._starts, first, "right")) - 1
        start, stop = first - int(self._starts[number]), end - int(self._starts[number])
        shard, damaged = self.ranges(number, readers).rows(start, stop)
        types = {column.name: column.kind.stored_type for column in self._layout.columns}
        pieces = []
        for before, after in itertools.pairwise([start - 1, *damaged, stop]):
            if after > before + 1:
                good = [_as_type(shard.arrays[name][before + 1 : after], kind) for name, kind in types.items()]
                pieces.append((good, True))
            if after < stop:
                pieces.append(([pa.nulls(1, kind) for kind in types.values()], False))
        return pieces


def _as_type(rows: pa.Array, kind: pa.DataType) -> pa.Array:
    """A shard may have the null type where others have values. The copy keeps the cast from rows not fetched."""
    return rows if rows.type == kind else pa.concat_arrays([rows]).cast(kind)
