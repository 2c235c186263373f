"""One shard: an Arrow IPC file of one record batch, with a checksum in every row."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import xxhash

from preprocessors.storage import kernels
from preprocessors.storage.columns import Column, covers
from preprocessors.storage.directory import Directory
from preprocessors.storage.layout import Layout
from preprocessors.storage.manifest import RESTORE, DatasetError, ShardInfo, check_size, refuse_extension_types
from preprocessors.storage.native import HASH

CHECKSUM = "tvprep.checksum"
_DIGEST = b"tvprep.digest"
_NOTHING = np.zeros((0, 3), np.int64)


def write_shard(directory: Directory, stem: str, columns: Sequence[Column], arrays: Sequence[pa.Array]) -> ShardInfo:
    layout, count = Layout(columns), len(arrays[0])
    table = layout.table(arrays)
    checksums = kernels.checksums(layout.steps, np.full(count, table.ctypes.data), np.arange(count), HASH)
    batch = pa.record_batch([*arrays, checksums.view(np.uint64)], [*(column.name for column in columns), CHECKSUM])
    digest = xxhash.xxh3_128_hexdigest(batch.schema.serialize().to_pybytes() + checksums.tobytes())
    batch = batch.replace_schema_metadata({_DIGEST: digest})

    def fill(file: pa.NativeFile) -> None:
        with pa.ipc.new_file(file, batch.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
            writer.write_batch(batch)

    # Named after its content, a new shard never replaces a different one that an older dataset still needs.
    name = f"{stem}-{digest}.arrow"
    return ShardInfo(name, count, directory.write(name, fill), digest)


def open_file(directory: Directory, info: ShardInfo) -> pa.NativeFile:
    try:
        return directory.open(info.file)
    except FileNotFoundError as error:
        raise DatasetError(f"The shard {directory}/{info.file} is missing. {RESTORE}") from error


def read_whole(file: pa.NativeFile) -> pa.Buffer:
    """For a mapped file this copies nothing, and the map lasts as long as the buffer."""
    with file:
        return file.read_buffer()


def read_batch(
    file: pa.NativeFile, directory: Directory, info: ShardInfo, columns: Sequence[Column], only: int | None = None
) -> pa.RecordBatch:
    """The shard's batch, or `only` one column of it, checked against the manifest. Its rows are not yet verified."""
    check_size(directory, info, file.size())
    try:
        footer_size = int.from_bytes(file.read_at(4, info.bytes - 10), "little")
        if footer_size > info.bytes - 10:
            raise ValueError("its footer is larger than the file")
        refuse_extension_types(file.read_at(footer_size, info.bytes - 10 - footer_size))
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
        if batch.num_rows != info.rows:
            raise ValueError(f"it has {batch.num_rows} rows, not {info.rows}")
        return batch
    except (ValueError, OSError, pa.ArrowException) as error:
        raise DatasetError(f"The shard {directory}/{info.file} cannot be read ({error}). {RESTORE}") from error


class Shard:
    """A shard in memory or mapped, ready for the kernels. Its memory goes with the last reference."""

    def __init__(self, data: pa.Buffer, directory: Directory, info: ShardInfo, layout: Layout) -> None:
        self._data, self._directory, self._info, self._layout = data, directory, info, layout
        *arrays, checksums = self._batch().columns
        self._table = table = layout.table(arrays)
        self._verified = np.zeros(info.rows, np.uint8)
        table[-1, kernels.CHECKSUMS] = checksums.buffers()[1].address
        starts = table[:, kernels.ADDRESS] - data.address
        # Only `data` is kept, so a buffer that pyarrow had to decompress or copy would soon be freed.
        if ((table[:, kernels.ADDRESS] != 0) & ((starts < 0) | (starts >= data.size))).any():
            raise DatasetError(f"The shard {directory}/{info.file} is compressed or misaligned. {RESTORE}")
        table[-1, kernels.VERIFIED] = self._verified.ctypes.data
        self.address = table.ctypes.data
        whole = memoryview(data).cast("B").toreadonly()
        self.memory = {step: whole[starts[step] :] for step in layout.file_steps}

    @classmethod
    def open(cls, directory: Directory, info: ShardInfo, layout: Layout) -> "Shard":
        """Map a local shard, or read a remote one into memory."""
        return cls(read_whole(open_file(directory, info)), directory, info, layout)

    @functools.cached_property
    def arrays(self) -> dict[str, pa.Array]:
        """Made on demand: for thousands of shards, Arrow's objects add up to more than 10 bytes a row."""
        batch = self._batch()
        return dict(zip(batch.schema.names, batch.columns, strict=True))

    def _batch(self) -> pa.RecordBatch:
        return read_batch(pa.BufferReader(self._data), self._directory, self._info, self._layout.columns)

    def damaged(self, start: int, stop: int) -> np.ndarray:
        """Which of these rows of the shard fail their check."""
        rows, starts = np.arange(start, stop), np.array([0, len(self._verified)])
        tables = np.array([self.address])
        _, places, *_ = kernels.gather(rows, starts, tables, self._layout.steps, _NOTHING, _NOTHING, math.inf, HASH)
        return rows[places[0] != kernels.GOOD]


def damage(info: ShardInfo) -> str:
    """The cause and remedy for a row that fails its check."""
    return f"Its checksum or layout is wrong: the shard {info.file} is damaged. {RESTORE}"
