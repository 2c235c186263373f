"""One shard: an Arrow IPC file of one record batch, with a checksum in every row."""

import contextlib
import functools
import math
import os
import socket
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import xxhash

from preprocessors import files
from preprocessors.errors import Unreachable
from preprocessors.storage.format import kernels
from preprocessors.storage.format.columns import ARRAY, Column, covers
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import BufferLayout
from preprocessors.storage.format.manifest import (
    MANIFEST,
    RESTORE,
    DatasetError,
    ShardInfo,
    check_size,
    refuse_extension_types,
)
from preprocessors.storage.format.native import HASH

CHECKSUM = "tvprep.checksum"
TRAILER = 10  # the bytes after the footer: its size, and a signature
_DIGEST = b"tvprep.digest"
_FIRST_PAGE = 4096
_NOTHING = np.zeros((0, 3), np.int64)


def write_shard(directory: Directory, stem: str, columns: Sequence[Column], arrays: Sequence[pa.Array]) -> ShardInfo:
    checksums = row_checksums(BufferLayout(columns), arrays)
    metadata = {
        _column_key(column): _column_checksum(numbers_in(column, array))
        for column, array in zip(columns, arrays, strict=True)
        if column.kind.is_numeric and not column.kind.shape and not array.null_count
    }
    schema = _batch_of(columns, arrays, checksums).schema.with_metadata(metadata).serialize()
    digest = xxhash.xxh3_128_hexdigest(schema.to_pybytes() + checksums.tobytes())
    # Named after its content, a new shard never replaces a different one that an older dataset still needs.
    name = f"{stem}-{digest}.arrow"
    size = directory.write(name, lambda file: write_batch(file, columns, arrays, checksums, digest, metadata))
    return ShardInfo(name, len(checksums), size, digest)


def row_checksums(layout: BufferLayout, arrays: Sequence[pa.Array]) -> np.ndarray:
    table, count = layout.table(arrays), len(arrays[0])
    return kernels.checksums(layout.steps, np.full(count, table.ctypes.data), np.arange(count), HASH).view(np.uint64)


def write_batch(
    file: pa.NativeFile,
    columns: Sequence[Column],
    arrays: Sequence[pa.Array],
    checksums: np.ndarray,
    digest: str,
    metadata: dict[bytes, bytes],
) -> None:
    batch = _batch_of(columns, arrays, checksums).replace_schema_metadata({_DIGEST: digest, **metadata})
    with pa.ipc.new_file(file, batch.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
        writer.write_batch(batch)


def _batch_of(columns: Sequence[Column], arrays: Sequence[pa.Array], checksums: np.ndarray) -> pa.RecordBatch:
    return pa.record_batch([*arrays, checksums], [*(column.name for column in columns), CHECKSUM])


def _column_key(column: Column) -> bytes:
    return f"{CHECKSUM}.{column.name}".encode()


def _column_checksum(values: np.ndarray) -> bytes:
    return xxhash.xxh3_64_hexdigest(values.tobytes()).encode()


def numbers_in(column: Column, stored: pa.Array) -> np.ndarray:
    """A copy of a column that has one number in each row."""
    stored = stored.field("data").values if column.kind.encoding == ARRAY else stored
    return np.array(stored.to_numpy(zero_copy_only=False))


def read_numbers(directory: Directory, info: ShardInfo, columns: Sequence[Column], place: int) -> np.ndarray | None:
    """Such a column, without reading the others. None unless the shard has a checksum for it, and that holds."""
    with open_file(directory, info) as file:
        if not directory.remote:
            file = pa.BufferReader(file.read_buffer())
        batch = read_batch(file, directory, info, columns, place)
        if batch.column(0).null_count:
            return None
        values = numbers_in(columns[place], batch.column(0))
    return values if batch.schema.metadata.get(_column_key(columns[place])) == _column_checksum(values) else None


def check_inside(directory: Directory, info: ShardInfo) -> None:
    """Download caches link every file into one store. So a link may also lead to where the manifest really lies."""
    path = f"{directory.inner}/{info.file}"
    if directory.remote or not os.path.islink(path):
        return
    homes = os.path.realpath(directory.inner), os.path.dirname(os.path.realpath(f"{directory.inner}/{MANIFEST}"))
    if not any(os.path.commonpath([os.path.realpath(path), home]) == home for home in homes):
        raise DatasetError(
            f"The shard {path} is a link that leads out of the dataset's folder. "
            "If you trust it, put the file itself or a hard link in its place."
        )


def open_file(directory: Directory, info: ShardInfo) -> pa.NativeFile:
    check_inside(directory, info)
    with fetching(directory, info):
        return directory.open(info.file)


@contextlib.contextmanager
def fetching(directory: Directory, info: ShardInfo) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise DatasetError(f"The shard {directory}/{info.file} is missing. {RESTORE}") from error
    except OSError as error:
        raise _fetch_failed(directory, info, error) from error


def _fetch_failed(directory: Directory, info: ShardInfo, error: OSError) -> OSError:
    where = f"{directory}/{info.file} on {socket.gethostname()}"
    return Unreachable(error.errno, f"Cannot fetch the shard {where} ({error}). Restore access, then try again.")


def stamp_of(path: str) -> tuple[int, ...] | None:
    """Differs after any change to a local file. None if there is no such file."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_whole(file: pa.NativeFile) -> pa.Buffer:
    """For a mapped file this copies nothing, and the map lasts as long as the buffer."""
    with file:
        return files.retrying(file.read_buffer)()


def read_batch(
    file: pa.NativeFile,
    directory: Directory,
    info: ShardInfo,
    columns: Sequence[Column],
    only: int | None = None,
    count_nulls: bool = True,
) -> pa.RecordBatch:
    """The shard's batch, or `only` one column of it, checked against the manifest. Its rows are not yet verified."""
    check_size(directory, info, file.size())
    try:
        footer_size = int.from_bytes(file.read_at(4, info.bytes - TRAILER), "little")
        if footer_size > info.bytes - TRAILER:
            raise ValueError("its footer is larger than the file")
        refuse_extension_types(file.read_at(footer_size, info.bytes - TRAILER - footer_size))
        fields = [] if only is None else [only]
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False))
        expected = [*((column.name, column.kind.stored_type) for column in columns), (CHECKSUM, pa.uint64())]
        for field, (name, kind) in zip(reader.schema, [expected[i] for i in fields] or expected, strict=True):
            if field.name != name or not covers(kind, field.type) or (name == CHECKSUM and field.type != kind):
                raise ValueError(f"it has {field.name!r} of type {field.type} where {name!r} should be")
        if (reader.schema.metadata or {}).get(_DIGEST) != info.digest.encode():
            raise ValueError("it is not the shard that the manifest describes")
        batch = reader.get_batch(0)
        batch.validate()
        for array in batch.columns if count_nulls else ():
            _check_null_counts(array)
        if batch.num_rows != info.rows:
            raise ValueError(f"it has {batch.num_rows} rows, not {info.rows}")
        return batch
    except (ValueError, OSError, pa.ArrowException) as error:
        if isinstance(error, OSError) and not isinstance(file, pa.BufferReader):
            raise _fetch_failed(directory, info, error) from error
        raise DatasetError(f"The shard {directory}/{info.file} cannot be read ({error}). {RESTORE}") from error


def _check_null_counts(array: pa.Array) -> None:
    """No checksum covers them, and pyarrow believes one that says that every value is null."""
    if array.null_count and (bitmap := array.buffers()[0]) is not None:
        valid = pa.Array.from_buffers(pa.bool_(), len(array), [None, bitmap])
        if valid.false_count != array.null_count:
            raise ValueError("a column miscounts its nulls")
    for i in range(array.type.num_fields):
        _check_null_counts(array.field(i) if pa.types.is_struct(array.type) else array.values)


class ShardReader:
    """A shard in memory or mapped, ready for the kernels. Its memory goes with the last reference."""

    stamp: tuple[int, ...] | None = None  # of the file that is mapped, for whoever mapped it to compare
    _path: str | None = None

    def __init__(
        self, data: pa.Buffer, directory: Directory, info: ShardInfo, layout: BufferLayout, has_bitmaps: bool = True
    ) -> None:
        """Without `has_bitmaps`, `data` has none of the buffers yet, and the shard only tells their `extents`."""
        self._data, self._directory, self.info, self._layout = data, directory, info, layout
        *arrays, checksums = self._batch(has_bitmaps).columns
        self._table = table = layout.table(arrays)
        self._verified = np.zeros(info.rows, np.uint8)
        table[-1, kernels.CHECKSUMS] = checksums.buffers()[1].address
        starts = table[:, kernels.ADDRESS] - data.address
        # Only `data` is kept, so a buffer that pyarrow had to decompress or copy would soon be freed.
        if ((table[:, kernels.ADDRESS] != 0) & ((starts < 0) | (starts >= data.size))).any():
            raise DatasetError(f"The shard {directory}/{info.file} is compressed or misaligned. {RESTORE}")
        whole = memoryview(data).cast("B").toreadonly()
        at = max(0, bytes(whole[:_FIRST_PAGE]).find(info.digest.encode()))
        self._mark = np.array([data.address + at, np.frombuffer(whole, np.int64, 1, at)[0]])
        table[-1, kernels.VERIFIED], table[-1, kernels.MARK] = self._verified.ctypes.data, self._mark.ctypes.data
        self.address = table.ctypes.data
        self.memory = {step: whole[starts[step] :] for step in layout.file_steps}

    @classmethod
    def open(cls, directory: Directory, info: ShardInfo, layout: BufferLayout) -> "ShardReader":
        """Map a local shard, or read a remote one into memory."""
        path = None if directory.remote else f"{directory.inner}/{info.file}"
        stamp, file = stamp_of(path) if path else None, open_file(directory, info)
        with fetching(directory, info):
            data = read_whole(file)
        shard = cls(data, directory, info, layout)
        shard._path, shard.stamp = path, stamp
        return shard

    def check_unchanged(self) -> None:
        """For one that `open` gave. A file that was removed or renamed over is still whole in its map."""
        now = stamp_of(self._path) if self._path else None
        if now and self.stamp and now[0] == self.stamp[0] and now != self.stamp:
            raise changed_while_open(self._directory, self.info)

    @functools.cached_property
    def arrays(self) -> dict[str, pa.Array]:
        """Made on demand: for thousands of shards, Arrow's objects add up to more than 10 bytes a row."""
        batch = self._batch()
        return dict(zip(batch.schema.names, batch.columns, strict=True))

    @functools.cached_property
    def extents(self) -> list[tuple[int, int]]:
        """Where each step's buffer starts and stops in the file, and then the checksums'."""
        addresses = self._table[:, kernels.ADDRESS]
        starts = np.where(addresses, addresses - self._data.address, 0)
        sizes = [*self._table[:-1, kernels.ITEMS] * self._layout.steps[:, kernels.BITS] // 8, 8 * self.info.rows]
        return list(zip(starts.tolist(), (starts + sizes).tolist(), strict=True))

    def _batch(self, count_nulls: bool = True) -> pa.RecordBatch:
        file = pa.BufferReader(self._data)
        return read_batch(file, self._directory, self.info, self._layout.columns, count_nulls=count_nulls)

    def damaged(self, start: int, stop: int) -> np.ndarray:
        """Which of these rows of the shard fail their check."""
        self.check_unchanged()
        return damaged_rows(np.arange(start, stop), np.array([0, self.info.rows]), {0: self})


def damaged_rows(rows: np.ndarray, starts: np.ndarray, shards: Mapping[int, ShardReader]) -> np.ndarray:
    """Which of these rows of a dataset fail their check. `shards` has those that they lie in, by number."""
    tables, steps = np.zeros(len(starts) - 1, np.int64), next(iter(shards.values()))._layout.steps
    tables[list(shards)] = [shard.address for shard in shards.values()]
    _, places, *_ = kernels.gather(rows, starts, tables, steps, _NOTHING, _NOTHING, math.inf, HASH)
    return rows[places[0] != kernels.GOOD]


def changed_while_open(directory: Directory, info: ShardInfo) -> DatasetError:
    return DatasetError(
        f"The shard {directory}/{info.file} was cut off or written over while in use. "
        "Open the dataset again once it is whole."
    )


def damage(info: ShardInfo) -> str:
    """The cause and remedy for a row that fails its check."""
    return f"Its checksum or layout is wrong: the shard {info.file} is damaged. {RESTORE}"
