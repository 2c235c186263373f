"""Read rows from all over a pack, for a shuffled pass."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from preprocessors.ray_data.streams.order import rows_in_place_of
from preprocessors.sources.shared.pack_lookup import kept_shards
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import BufferLayout
from preprocessors.storage.format.manifest import Manifest, ShardInfo
from preprocessors.storage.format.ranges import ShardRanges
from preprocessors.storage.format.shards import ShardReader, damage, damaged_rows

# Rows are read in runs of this size: a photo from a disk, and from an object store enough to be worth a request.
_LOCAL_RUN_BYTES, _REMOTE_RUN_BYTES = 64 << 10, 2 << 20
_LEAST_LOCAL_RUNS = 1 << 14
_MOST_BYTES = 128 << 20  # at a time, since they are copied
_REQUESTS = 16  # at once
_SPARE_BYTES, _KEPT_RANGES = 256 << 10, 1024  # of each remote shard's small columns, which save a run most requests


class Scattered(NamedTuple):
    columns: dict[str, pa.Array]  # as they are stored
    rows: np.ndarray
    damaged: list[str]  # names each row that was left out


class _Run(NamedTuple):
    shard: int
    start: int  # within the shard
    stop: int


def read_in_place_of(in_order: np.ndarray, directory: Directory, fingerprint: str) -> Iterator[Scattered]:
    """For a task of a shuffled pass."""
    manifest, open_local = kept_shards(directory, fingerprint)
    rows = rows_in_place_of(in_order, manifest.rows, _run_length(manifest, directory.remote))
    size = max(1, _MOST_BYTES * manifest.rows // manifest.nbytes)
    for start in range(0, len(rows), size):
        yield _read(rows[start : start + size], directory, manifest, open_local)


def _read(
    rows: np.ndarray, directory: Directory, manifest: Manifest, open_local: Callable[[int], ShardReader]
) -> Scattered:
    starts = manifest.starts
    numbers = starts.searchsorted(rows, "right") - 1
    inner = rows - starts[numbers]
    firsts = np.flatnonzero((np.diff(inner, prepend=-2) != 1) | (np.diff(numbers, prepend=-1) != 0))
    stops = inner[firsts] + np.diff(firsts, append=len(rows))
    runs = list(map(_Run, numbers[firsts].tolist(), inner[firsts].tolist(), stops.tolist()))
    if directory.remote:
        with ThreadPoolExecutor(_REQUESTS) as threads:
            shards, bad = zip(*threads.map(functools.partial(_fetch, directory, manifest), runs), strict=True)
        damaged = [starts[run.shard] + row for run, own in zip(runs, bad, strict=True) for row in own]
    else:
        opened = {number: open_local(number) for number in set(numbers.tolist())}
        shards, damaged = tuple(opened[run.shard] for run in runs), damaged_rows(rows, starts, opened).tolist()
    is_good = ~np.isin(rows, damaged)
    if damaged:  # Their offsets may lead anywhere, so they are not copied.
        shards = tuple(np.repeat(np.array(shards), stops - inner[firsts])[is_good])
        runs = list(map(_Run, numbers[is_good], inner[is_good], inner[is_good] + 1))
    columns = {column.name: _joined(column.name, shards, runs) for column in manifest.columns if runs}
    for shard in set(shards):
        shard.check_unchanged()
    causes = zip(rows[~is_good], (damage(manifest.shards[number]) for number in numbers[~is_good]), strict=True)
    return Scattered(columns, rows[is_good], [f"Row {row} ({directory}): {cause}" for row, cause in causes])


def _run_length(manifest: Manifest, remote: bool) -> int:
    fitting = (_REMOTE_RUN_BYTES if remote else _LOCAL_RUN_BYTES) * manifest.rows // manifest.nbytes
    return max(1, fitting if remote else min(fitting, manifest.rows // _LEAST_LOCAL_RUNS))


def _joined(name: str, shards: Sequence[ShardReader], runs: Sequence[_Run]) -> pa.Array:
    pairs = zip(shards, runs, strict=True)
    return pa.concat_arrays([shard.arrays[name].slice(run.start, run.stop - run.start) for shard, run in pairs])


def _fetch(directory: Directory, manifest: Manifest, run: _Run) -> tuple[ShardReader, list[int]]:
    info = manifest.shards[run.shard]
    if (key := (directory.path, info)) not in _ranges:
        if len(_ranges) >= _KEPT_RANGES:
            _ranges.clear()
        _ranges[key] = ShardRanges(directory, info, BufferLayout(manifest.columns), _SPARE_BYTES)
    return _ranges[key].rows(run.start, run.stop)


_ranges: dict[tuple[str, ShardInfo], ShardRanges] = {}
