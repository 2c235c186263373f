"""Parquet files. A row group can only be decompressed whole, so those in use are kept in the cache as Arrow."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from preprocessors import files
from preprocessors.sources.base import register
from preprocessors.sources.shards.contents import Contents, Summary, identity
from preprocessors.sources.shards.copies import Copy
from preprocessors.sources.shards.source import ShardedSource
from preprocessors.sources.shared.paths import parent_of
from preprocessors.sources.shared.table_rows import Cells, categories, numbers_in, plain_type
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.format.manifest import DatasetError
from preprocessors.storage.writing.rows import Row
from tensor_extension import is_ragged_type

_FEW_REMOTE, _FEW_LOCAL = 512, 4096  # files, whose footers take about a second
_PIECE_BYTES = 4 << 20  # Smaller row groups are joined, since each copy is a file.
_BATCH_BYTES = 32 << 20
_FOOTERS_KEPT = 512
_PROBE_BYTES = 4096  # A refusal that is longer than the range comes as a failure of the network.
_MOST_WINDOW = 1024  # pieces. A batch of 256 from these has nine tenths of the classes of a full shuffle.
_Result = TypeVar("_Result")
_PARTITION = re.compile(r"([^/=]+)=([^/]*)")  # a folder's name, as Hive, Spark and pandas write it


@register
class ParquetSource(ShardedSource):
    description = "a set of Parquet files"
    own_options = ("image_folder",)
    always_copies = True

    def _begin(self) -> None:
        super()._begin()
        self._footers: dict[int, pq.FileMetaData] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_footers": None}

    def _counts_at_once(self) -> bool:
        return len(self.files) <= (_FEW_REMOTE if self.in_a_store else _FEW_LOCAL)

    def span(self, window: int, lanes: int) -> int:
        return max(_FEW_REMOTE, lanes)

    def pieces_within(self, nbytes: int) -> int:
        known = [self.summary(n) for n in (range(len(self.files)) if self.is_counted else [self._first])]
        sizes = [size for summary in known for size in summary["bytes"]]
        return min(nbytes * len(sizes) // sum(sizes), _MOST_WINDOW)

    @contextlib.contextmanager
    def _parquet(self, shard: int, **how: Any) -> Iterator[pq.ParquetFile]:
        path = self.files[shard].path
        with self._reading(shard):
            self._check_local(shard)
            file = self._remote(shard) if files.is_uri(path) else pa.OSFile(path)
        try:
            with file:
                parquet = pq.ParquetFile(file, metadata=self._footers.get(shard), **how)
                self._footers[shard] = parquet.metadata
                for old in list(self._footers)[:-_FOOTERS_KEPT]:
                    self._footers.pop(old, None)
                yield parquet
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno:  # pyarrow reports damage as an OSError without a number.
                raise
            with self._reading(shard):  # So does a store its failures.
                self._check_local(shard)
                if files.is_uri(path):
                    with self._remote(shard) as again:
                        files.retrying(again.read_at)(min(again.size(), _PROBE_BYTES), 0)
            raise DatasetError(
                f"{self.files[shard]} is cut off, damaged or no Parquet file ({str(error).strip()}). "
                "Download or write it again."
            ) from error

    def _patiently(self, read: Callable[[], _Result]) -> _Result:
        """What looks like damage may have been a store's passing failure, which `_parquet` has waited out."""
        if self.in_a_store:
            with contextlib.suppress(DatasetError):
                return read()
        return read()

    def _index(self, shard: int) -> Contents:
        return self._patiently(lambda: self._footer(shard))

    def _footer(self, shard: int) -> Contents:
        with self._parquet(shard) as file:
            footer, schema = file.metadata, file.schema_arrow
        rows, sizes, ends, gaps = list[int](), list[int](), list[int](), set()
        numbers = [i for i in range(footer.num_columns) if footer.schema.column(i).physical_type != "BYTE_ARRAY"]
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            if not sizes or sizes[-1] >= _PIECE_BYTES:
                for each, start in ((rows, 0), (sizes, 1), (ends, 0)):
                    each.append(start)
            rows[-1] += group.num_rows
            sizes[-1] += max(0, group.total_byte_size)
            ends[-1] = number + 1
            for column in map(group.column, numbers):
                if column.is_stats_set and column.statistics.null_count:
                    gaps.add(column.path_in_schema.partition(".")[0])
        types = {field.name: str(plain_type(field.type)) for field in schema}
        classes = xxhash.xxh3_64_hexdigest(ascii(self._classes_in(schema)).encode())
        summary = {"pieces": rows, "bytes": sizes, "ends": ends, "gaps": sorted(gaps)}
        return Contents(summary | {"types": types, "classes": classes})

    def _settle_columns(self, first: int, summaries: dict[int, Summary]) -> None:
        with self._parquet(first) as file:
            schema = file.schema_arrow
            if LABEL in schema.names and pa.types.is_dictionary(schema.field(LABEL).type):
                group = next(n for n in range(file.num_row_groups) if file.metadata.row_group(n).num_rows)
                self._categories = categories(file.read_row_group(group, [LABEL])[LABEL])
        # A column that one file has only nulls in may have no type there.
        self._types = {n: t for s in summaries.values() for n, t in s["types"].items() if t != "null"}
        self._types |= {name: kind for name, kind in summaries[first]["types"].items() if kind != "null"}
        for shard in summaries:
            self._check_schema(shard)
        self._partitions = self._find_partitions(schema.names)
        self._adopt(schema, str(self.files[first]))
        self._lists = {name for summary in summaries.values() for name in summary["gaps"]}
        self._lists |= {field.name for field in schema if is_ragged_type(field.type)}

    def _find_partitions(self, taken: list[str]) -> dict[str, list[Any]]:
        """Columns that are stored in the names of the folders below the one that was given."""
        depth = len(files.shown(self.location).rstrip("/")) if isinstance(self.location, str) else None
        below = [unquote(str(shard)[depth:]).split("/")[:-1] if depth else [] for shard in self.files]
        found = [{m[1]: m[2] for m in map(_PARTITION.fullmatch, folders) if m} for folders in below]
        columns: dict[str, list[Any]] = {n: [each.get(n) for each in found] for n in found[0] if n not in taken}
        for name, values in columns.items():
            if all(re.fullmatch("-?(0|[1-9][0-9]{0,17})", value or "") for value in values):
                columns[name] = list(map(int, values))
        return columns

    def _check_schema(self, shard: int) -> None:
        own, first = self.summary(shard), self.summary(self._first)
        differences = [f"it lacks the column {name!r}" for name in first["types"] if name not in own["types"]]
        for name, kind in own["types"].items():
            if name not in first["types"]:
                differences.append(f"it also has a column {name!r}")
            elif kind not in ("null", self._types.get(name, kind)):
                differences.append(f"its column {name!r} is {kind}, not {self._types[name]}")
        if own["classes"] != first["classes"]:
            differences.append("it has other class names")
        if differences:
            raise DatasetError(
                f"{self.files[shard]} has another schema than {self.files[self._first]}: {differences[0]}. "
                "Write all files with one schema, or choose some with a pattern."
            )

    def _open(self, shard: int, piece: int) -> tuple[Cells, Copy]:
        self._check_schema(shard)
        summary = self.summary(shard)
        groups = range(summary["ends"][piece - 1] if piece else 0, summary["ends"][piece])
        rows, size = summary["pieces"][piece], summary["bytes"][piece]

        def write(target: Any) -> None:
            # A huge row group goes through in parts. From a store, a small one takes a single request.
            is_huge, is_remote = size > 2 * _BATCH_BYTES, files.is_uri(self.files[shard].path)
            how = {"pre_buffer": is_remote and not is_huge, "buffer_size": _BATCH_BYTES // 4 if is_huge else 0}
            with (
                self._parquet(shard, page_checksum_verification=True, **how) as file,
                pa.ipc.new_stream(target, file.schema_arrow.remove_metadata()) as writer,
            ):
                for batch in file.iter_batches(
                    math.ceil(rows * min(1, _BATCH_BYTES / size)), groups, use_threads=False
                ):
                    writer.write_batch(batch)

        if self._tag(shard) != summary["tag"]:
            raise self._changed(shard)
        copy = Copy(f"{identity(self.files[shard])}{summary['tag']}-{piece}", size)
        table = pa.ipc.open_stream(self._patiently(lambda: self._pieces.mapped(copy, write))).read_all()
        if len(table) != rows:
            raise DatasetError(f"{self.files[shard]} has other rows than its footer says. Download or write it again.")
        for name, values in self._partitions.items():
            table = table.append_column(name, pa.repeat(values[shard], rows))
        return self._cells(table, self.options.image_folder or parent_of(self.files[shard].path)), copy

    def _row_in(self, cells: Cells, inner: int) -> Row:
        return {name: cell(inner) for name, cell in cells.items()}

    def column(self, name: str) -> np.ndarray:
        if name not in self.summary(self._first)["types"] or (name == LABEL and self.options.classes is not None):
            return super().column(name)
        parts = []
        for shard in range(len(self.files)):
            if sum(self.summary(shard)["pieces"]):
                self._check_schema(shard)
                with self._parquet(shard) as file:
                    values = file.read([name], use_threads=False)[name]
                parts.append(numbers_in(self._numbered_labels(values) if name == LABEL else values, name))
        return np.concatenate(parts)

    def name(self, row: int) -> str:
        (((shard, piece), inner),) = self._located([row])
        return f"Row {row} (row {sum(self.summary(shard)['pieces'][:piece]) + inner} of {self.files[shard]})"
