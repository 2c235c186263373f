"""The shard writer, which serves local packing and Ray's tasks alike, and resumes after a kill."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import xxhash

from preprocessors import codecs
from preprocessors.codecs import Decoding
from preprocessors.errors import SKIP_HINT, BadRowError
from preprocessors.storage.format.cells import to_array
from preprocessors.storage.format.columns import NULL, VALUE, Column
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.manifest import DatasetError, Manifest, ShardInfo
from preprocessors.storage.format.shards import open_file, write_shard
from preprocessors.storage.options import PackOptions
from preprocessors.storage.writing.rows import NumberedRows, PackedRow, pack_row, pack_rows, stamp_of

RECEIPT = ".resume-"
_RECEIPT_FIELDS = {"stop": int, "full": bool, "stamp": str, "skipped": list}
_ROWS_PER_SHARD = 1 << 17  # Cells are Python objects until their shard is written.
_SAVING_BYTES, _MOST_SAVERS = 128 << 20, 16
_MOST_NESTING = 63  # Arrow's own limit for a file
_JPEG_SIDE = 65_500  # libjpeg's limit
_log = logging.getLogger("tvprep")


@dataclass
class WrittenPart:
    """Shards that hold consecutive rows, and what their columns turned out to be. Roles are given at the end."""

    columns: Sequence[Column]
    shards: list[ShardInfo]
    skipped: int
    options: PackOptions  # as the source and its first rows completed them
    classes: list[str] | None


def _nests_deeper(kind: pa.DataType, levels: int) -> bool:
    return any(not levels or _nests_deeper(kind.field(i).type, levels - 1) for i in range(kind.num_fields))


@dataclass
class _Draft:
    """A shard that is being filled."""

    stamp: xxhash.xxh3_128
    stop: int  # the number after its last row's
    rows: list[list[Any]] = field(default_factory=list)
    nbytes: int = 0
    skipped: list[int] = field(default_factory=list)


@dataclass
class ShardWriter:
    """Writes rows as shards whose names start with `prefix`. The bytes do not depend on `threads`."""

    directory: Directory
    options: PackOptions
    classes: list[str] | None
    place: str  # follows "Row 3" in messages
    threads: int
    prefix: str = ""
    advance: Callable[[int], object] = lambda count: None

    def __post_init__(self) -> None:
        self.columns: dict[str, Column] = {}
        self.skipped, self.cost_is_told = 0, False

    def write(self, rows: NumberedRows, again: Callable[[int], NumberedRows] | None) -> WrittenPart:
        """`again` gives the rows anew, from a number on. Without it, an earlier run is not resumed."""
        shards: list[ShardInfo] = []
        start = 0
        # Keep the shards of an earlier run for as long as this one would write them again just so.
        while again and (receipt := self._receipt(len(shards))):
            if not self._still_holds(receipt.packing, start, rows):
                rows = again(start)
                break
            shards += receipt.shards
            self.columns = {column.name: column for column in receipt.columns}
            self.advance(receipt.packing["stop"] - start)
            start = receipt.packing["stop"]

        saving: deque[Future[ShardInfo]] = deque()
        draft, savers = self._draft(start), self._savers()
        with (
            ThreadPoolExecutor(self.threads, "tvprep-pack") as pool,
            ThreadPoolExecutor(savers, "tvprep-save") as saver,
        ):
            for row in pack_rows(rows, self.place, self.options, pool, ahead=2 * self.threads):
                self._add(draft, row)
                self.advance(1)
                if draft.nbytes >= self.options.shard_bytes or len(draft.rows) >= _ROWS_PER_SHARD:
                    if len(saving) == savers:
                        shards.append(saving.popleft().result())
                    number = len(shards) + len(saving)
                    saving.append(saver.submit(self._save, number, list(self.columns.values()), draft, True))
                    draft = self._draft(draft.stop)
            shards += [each.result() for each in saving]
        if draft.rows:
            shards.append(self._save(len(shards), list(self.columns.values()), draft, False))
        return WrittenPart(list(self.columns.values()), shards, self.skipped, self.options, self.classes)

    def _savers(self) -> int:
        """How many shards are written at once. To a store, a small one takes mostly the time of its requests."""
        return min(max(_SAVING_BYTES // self.options.shard_bytes, 1), _MOST_SAVERS) if self.directory.remote else 1

    def _draft(self, start: int) -> _Draft:
        options = [getattr(self.options, name) for name in (*PackOptions.keywords(), "read_as")]
        return _Draft(xxhash.xxh3_128(repr((options, start, list(self.columns.values()))).encode()), start)

    def _add(self, draft: _Draft, row: PackedRow) -> None:
        draft.stamp.update(row.stamp)
        draft.stop = row.number + 1
        if row.error is not None:
            self._skip(row)
            draft.skipped.append(row.number)
            return
        if row.made_png and not self.cost_is_told:
            self._tell_cost(row)
        if not self.columns:
            self.columns = {name: Column(name, VALUE, NULL) for name in row.cells}
        for name, cell in row.cells.items():
            if cell.value is None or cell.kind != self.columns[name].kind:
                if _nests_deeper(cell.kind.type, _MOST_NESTING):
                    raise TypeError(
                        f"{row.name}: field {name!r} nests lists and dicts more than {_MOST_NESTING} deep. "
                        "Flatten it, or store it as JSON text."
                    )
                self.columns[name] = self.columns[name].including(cell.kind, row.name, cell.value is None)
            draft.nbytes += cell.nbytes
        draft.rows.append([row.cells[name].value for name in self.columns])

    def _tell_cost(self, row: PackedRow) -> None:
        """At the first such row, and not after hours of packing."""
        self.cost_is_told = True
        png = row.cells[self.options.columns[0]].value[0]
        pixels = codecs.decode(png, Decoding(max_pixels=self.options.max_pixels))
        _log.warning(
            "%s has no file that can be kept, so it and all such images are stored as PNG, which is slow to decode. "
            "It takes %s bytes, against %s with quality=90. For small images, raw=True is the fastest.",
            row.name,
            f"{len(png):,}",
            f"{len(codecs.encode_jpeg(pixels[:_JPEG_SIDE, :_JPEG_SIDE], 90)):,}",
        )

    def _skip(self, row: PackedRow) -> None:
        if self.options.on_error == "raise":
            raise BadRowError(f"{row.name}: {row.error} {SKIP_HINT}") from row.error
        _log.warning("Skipped %s: %s", row.name, row.error)
        self.skipped += 1

    def _save(self, number: int, columns: list[Column], draft: _Draft, full: bool) -> ShardInfo:
        by_column = zip(columns, zip(*draft.rows, strict=True), strict=True)
        arrays = [to_array(column.kind, values) for column, values in by_column]
        del by_column
        draft.rows.clear()
        shard = write_shard(self.directory, self._stem(number), columns, arrays)
        # A receipt is the manifest of one shard, with the source's rows that went into it.
        source = {"stop": draft.stop, "full": full, "stamp": draft.stamp.hexdigest(), "skipped": draft.skipped}
        receipt = Manifest(columns, [shard], None, source)
        self.directory.write(RECEIPT + self._stem(number), lambda file: file.write(receipt.to_json()))
        return shard

    def _stem(self, number: int) -> str:
        return f"{self.prefix}{number:06}"

    def _receipt(self, number: int) -> Manifest | None:
        name = RECEIPT + self._stem(number)
        try:
            receipt = Manifest.from_json(self.directory.read(name), name)
            if len(receipt.shards) != 1 or {key: type(v) for key, v in receipt.packing.items()} != _RECEIPT_FIELDS:
                return None
            with open_file(self.directory, receipt.shards[0]) as file:
                return receipt if file.size() == receipt.shards[0].bytes else None
        except (FileNotFoundError, DatasetError):
            return None

    def _still_holds(self, receipt: dict[str, Any], start: int, rows: NumberedRows) -> bool:
        stamp, was_skipped, skipped, stop = self._draft(start).stamp, set(receipt["skipped"]), [], start
        # A shard that was not full must still be the last, so one more row is asked for.
        for number, row in itertools.islice(rows, max(0, receipt["stop"] - start + (not receipt["full"]))):
            stamp.update(stamp_of(row, self.options))
            stop = number + 1
            if number in was_skipped:  # It may have failed for a passing reason, such as the network.
                skipped.append(pack_row(number, row, self.place, self.options))
        if (stop, stamp.hexdigest()) != (receipt["stop"], receipt["stamp"]) or any(r.error is None for r in skipped):
            return False
        for bad in skipped:
            self._skip(bad)
        return True
