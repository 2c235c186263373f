"""One shard: an Arrow IPC file of one record batch, with a checksum in every row."""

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
    table, _ = layout.table(arrays)
    checksums = kernels.checksums(layout.steps, np.full(count, table.ctypes.data), np.arange(count), HASH)
    batch = pa.record_batch([*arrays, checksums.view(np.uint64)], [*(column.name for column in columns), CHECKSUM])
    digest = xxhash.xxh3_128_hexdigest(batch.schema.serialize().to_pybytes() + checksums.tobytes())
    batch = batch.replace_schema_metadata({_DIGEST: digest})

    def fill(file: pa.NativeFile) -> None:
        with pa.ipc.new_file(file, batch.schema, options=pa.ipc.IpcWriteOptions()) as writer:
            writer.write_batch(batch)

    # Named after its content, a new shard never replaces a different one that an older dataset still needs.
    name = f"{stem}-{digest}.arrow"
    return ShardInfo(name, count, directory.write(name, fill), digest)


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

    def __init__(self, file: pa.NativeFile, directory: Directory, info: ShardInfo, layout: Layout) -> None:
        with file:
            batch = read_batch(file, directory, info, layout.columns)
        *arrays, self._checksums = batch.columns
        self.layout = layout
        self.arrays = {column.name: array for column, array in zip(layout.columns, arrays, strict=True)}
        self._verified = np.zeros(info.rows, np.uint8)
        self._table, buffers = layout.table(arrays)
        self._table[-1, kernels.CHECKSUMS] = self._checksums.buffers()[1].address
        self._table[-1, kernels.VERIFIED] = self._verified.ctypes.data
        self.address = self._table.ctypes.data
        self.memory = [memoryview(buffer or b"").cast("B").toreadonly() for buffer in buffers]  # by step

    @classmethod
    def open(cls, directory: Directory, info: ShardInfo, layout: Layout) -> "Shard":
        """Map a local shard, or read a remote one into memory."""
        try:
            file = directory.open(info.file)
        except FileNotFoundError:
            check_size(directory, info, None)
        if directory.remote:
            with file as remote:
                file = pa.BufferReader(remote.read_buffer())
        return cls(file, directory, info, layout)

    def damaged(self, start: int, stop: int) -> np.ndarray:
        """Which of these rows of the shard fail their check."""
        rows, starts = np.arange(start, stop), np.array([0, len(self._verified)])
        tables = np.array([self.address])
        _, places, *_ = kernels.gather(rows, starts, tables, self.layout.steps, _NOTHING, _NOTHING, math.inf, HASH)
        return rows[places[0] != kernels.GOOD]


def damage(info: ShardInfo) -> str:
    """The cause and remedy for a row that fails its check."""
    return f"Its checksum or layout is wrong: the shard {info.file} is damaged. {RESTORE}"
