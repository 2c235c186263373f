"""WebDataset's tar shards. The members of a sample share their name up to its first dot.

They need not be adjacent, and one that a sample lacks is None. .txt, .json and .npy are parsed, and others stay bytes:
nothing is unpickled or extracted. Tar has no checksums, so changed bytes are noticed only if they break a member.
"""

import collections
import contextlib
import io
import json
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from preprocessors import files
from preprocessors.errors import BadImage
from preprocessors.sources.shards import tar_index
from preprocessors.sources.shards.contents import Contents, Summary, identity
from preprocessors.sources.shards.copies import Copy
from preprocessors.sources.shards.source import ShardedSource
from preprocessors.sources.shared.classes import some
from preprocessors.sources.shared.json_cells import must_stay_text
from preprocessors.sources.shared.walking import is_image_name
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.format.manifest import DatasetError
from preprocessors.storage.writing.rows import Row
from preprocessors.storage.writing.writer import WrittenPart

IMAGE, KEY = "image", "key"
# Counting a remote tar takes a download, and a local one a read of each header.
_FEW_REMOTE, _FEW_REMOTE_BYTES, _FEW_LOCAL_BYTES = 64, 2 << 30, 512 << 30
_MOST_WINDOW_BYTES = 2 << 30  # The first batch waits for a whole window.
_LARGEST_COPY = 4 << 30  # unless the cache is larger
_REQUEST_BYTES, _REQUESTS = 4 << 20, 4  # at once, for one shard
_JSON_SEEN = 2048  # rows
_NEAR = 1 << 14  # Members with no more than this between them are read as one.
_FAULTS = {
    tar_index.BROKEN_LINK: "is a link to a file outside the shard. Write the shard with tar --dereference",
    tar_index.SPARSE: "is sparse. Write the shard without tar --sparse",
    tar_index.TOO_LARGE: f"is over the limit of {files.MAX_FILE_BYTES:,} bytes. Remove it",
    tar_index.TWICE: "is there twice. Give each sample a name of its own",
}
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["txt", "text", "transcript"], bytes.decode),
    **dict.fromkeys(["cls", "cls2", "index", "inx", "id"], int),
    **dict.fromkeys(["json", "jsn"], json.loads),
    "npy": lambda data: np.lib.format.read_array(io.BytesIO(data), allow_pickle=False),
}
_log = logging.getLogger("tvprep")


class _Tar(NamedTuple):
    shard: int
    members: np.ndarray
    ends: np.ndarray  # of the keys
    keys: memoryview
    fields: list[tuple[str, str, Callable[[bytes], Any] | None]]  # each suffix, its column and its decoder
    copy: memoryview | None

    def key(self, row: int) -> str:
        return str(self.keys[self.ends[row - 1] if row else 0 : self.ends[row]], "utf-8")


class TarSource(ShardedSource):
    description = "a set of tar shards"
    always_copies = False
    _texts: Sequence[str] = ()  # columns of JSON that is not parsed

    def write(self, *arguments: Any, **options: Any) -> WrittenPart:
        """The first shard shows whether JSON can be stored as values, since a look at all would fetch them twice."""
        tar = self._piece((self._first, 0))
        if names := [name for _, name, decode in tar.fields if decode is json.loads]:
            values: dict[str, dict[int, Any]] = {name: {} for name in names if name not in self._named}
            for inner in range(min(len(tar.ends), _JSON_SEEN)):
                with contextlib.suppress(BadImage):
                    row = self._row_in(tar, inner)
                    for name, own in values.items():
                        own[inner] = row[name]
            where = self.files[self._first]
            self._texts = [n for n, own in values.items() if must_stay_text(own.items(), f"The .{n} of {where}")]
        return super().write(*arguments, **options)

    def _counts_at_once(self) -> bool:
        if self.in_a_store:
            return len(self.files) <= _FEW_REMOTE and self.nbytes <= _FEW_REMOTE_BYTES
        return self.nbytes <= _FEW_LOCAL_BYTES

    def span(self, window: int, lanes: int) -> int:
        return window * lanes

    def pieces_within(self, nbytes: int) -> int:
        if not self.in_a_store:
            return _FEW_REMOTE
        return min(min(nbytes, _MOST_WINDOW_BYTES) * len(self.files) // self.nbytes, _FEW_REMOTE)

    @property
    def _counted_at_once(self) -> int:
        return 8 if self.in_a_store else 1

    def _index(self, shard: int) -> Contents:
        path, size, _ = self.files[shard]
        with pa.BufferReader(self._download(shard)[0]) if files.is_uri(path) else open(path, "rb", 2048) as file:
            return tar_index.index_tar(file, size, str(self.files[shard]))

    def _download(self, shard: int) -> tuple[pa.Buffer, Copy]:
        path, size, _ = self.files[shard]
        if size > max(self.options.cache_bytes, _LARGEST_COPY):
            raise DatasetError(
                f"The shard {self.files[shard]} has {size:,} bytes, and a remote tar is read through a copy in the "
                "cache. Raise cache_bytes, or split it into smaller shards."
            )

        def fetch(reader: files.RangeReader, start: int) -> bytes:
            with self._reading(shard):
                data = reader.read(start, stop := min(start + _REQUEST_BYTES, size))
            if len(data) != stop - start:
                raise self._changed(shard)
            return data

        def write(file: Any) -> None:
            with self._reading(shard):
                reader = files.RangeReader(path, opened[0] if opened else self._remote(shard))
            with ThreadPoolExecutor(_REQUESTS, "tvprep-fetch") as pool:
                coming: collections.deque[Any] = collections.deque()
                for start in range(0, size, _REQUEST_BYTES):
                    coming.append(pool.submit(fetch, reader, start))
                    if len(coming) > _REQUESTS:
                        file.write(coming.popleft().result())
                for rest in coming:
                    file.write(rest.result())

        opened = [] if shard in self._tags else [self._remote(shard)]
        copy = Copy(identity(self.files[shard]) + self._tags[shard], size + 8)
        return self._pieces.mapped(copy, write), copy

    def _settle_columns(self, first: int, summaries: dict[int, Summary]) -> None:
        suffixes = list(dict.fromkeys(suffix for each in summaries.values() for suffix in each["suffixes"]))
        asked, given = self.image_columns, self.options.targets
        named = {*asked, *(given if isinstance(given, dict) else ())}
        pictures = [suffix for suffix in suffixes if is_image_name(f"a.{suffix}") and suffix not in named]
        plain = [suffix for suffix in pictures if "." not in suffix]
        self._named, self._lone = named, pictures[0] if len(pictures) == 1 and not plain else None
        self._names = list(dict.fromkeys([*map(self._column_of, suffixes), KEY]))
        if missing := [name for name in asked if name not in self._names]:
            if self.options.columns:
                what = "one image" if missing[0] == IMAGE else repr(missing[0])
                raise ValueError(
                    f"The samples of {self.files[first]} have no {what} among their members {some(suffixes)}. "
                    "Name the image in columns=, by its suffix."
                )
            self.image_columns = pictures
        self._lists = {self._column_of(suffix) for suffix in summaries[first]["gaps"]}
        self._needed = [name for name in (*self.image_columns, LABEL) if name in self._names]
        if LABEL in self._lists:  # Some rows are meant to have none.
            self._needed.remove(LABEL)
        numbers = {self._column_of(s) for s in suffixes if _DECODERS.get(s.rpartition(".")[2]) is int}
        for summary in summaries.values():
            self._lists |= numbers - {self._column_of(s) for s in summary["suffixes"] if s not in summary["gaps"]}
        self._lists -= set(self._needed)
        self.has_schema = not any(suffix.endswith(("npy", "json", "jsn")) for suffix in suffixes)
        if odd := next(((n, each["odd"]) for n, each in summaries.items() if each["odd"]), None):
            _log.warning("Members without a suffix belong to no sample: %s in %s.", some(odd[1]), self.files[odd[0]])

    def _column_of(self, suffix: str) -> str:
        if suffix in self._named:
            return suffix
        if IMAGE in self._named and (suffix == self._lone or ("." not in suffix and is_image_name(f"a.{suffix}"))):
            return IMAGE
        return LABEL if suffix == "cls" else f"tar_{suffix}" if suffix in (LABEL, KEY) else suffix

    def _open(self, shard: int, piece: int) -> tuple[_Tar, Copy | None]:
        summary, body = self._contents_of(shard)
        fields = [(s, self._column_of(s), _DECODERS.get(s.rpartition(".")[2])) for s in summary["suffixes"]]
        if new := [suffix for suffix, name, _ in fields if name not in self._names]:
            raise DatasetError(
                f"The shard {self.files[shard]} has members that end in {some(new)}, and {self.files[self._first]}, "
                "which decides the columns, has none. Give all shards the same members, or list one with all first."
            )
        (rows,), body = summary["pieces"], memoryview(body)
        numbers = np.frombuffer(body, "<u4", rows * (2 * len(fields) + 1))
        table = numbers[:-rows].reshape(rows, -1, 2), numbers[-rows:], body[numbers.nbytes :]
        if not files.is_uri(self.files[shard].path):
            return _Tar(shard, *table, fields, None), None
        data, copy = self._download(shard)
        return _Tar(shard, *table, fields, memoryview(data).cast("B")), copy

    def _row_in(self, tar: _Tar, inner: int) -> Row:
        row: Row = dict.fromkeys(self._names)
        present, spans = [], []
        for field, (block, size) in zip(tar.fields, tar.members[inner].tolist(), strict=True):
            if block:
                present.append(field)
                spans.append((block * tar_index.BLOCK, block * tar_index.BLOCK + size))
            elif size:
                raise BadImage(f"The member {tar.key(inner)}.{field[0]} {_FAULTS[size]}.")
        parts = self._read_local(tar.shard, spans) if tar.copy is None else [bytes(tar.copy[a:b]) for a, b in spans]
        for (suffix, name, decode), data in zip(present, parts, strict=True):
            if row[name] is not None:
                both = [suffix for suffix, other, _ in present if other == name]
                raise DatasetError(
                    f"The sample {tar.key(inner)!r} in {self.files[tar.shard]} has the images {some(both)}. "
                    f"Name the one to transform, as in columns=[{both[0]!r}], or declare the other in targets=."
                )
            try:
                row[name] = data.decode() if name in self._texts else decode(data) if decode else data
            except (ValueError, RecursionError, MemoryError, EOFError) as error:
                raise BadImage(f"The member {tar.key(inner)}.{suffix} cannot be read ({error}). Repair it.") from error
        for name in self._needed:
            if row[name] is None:
                what, others = ".cls" if name == LABEL else name, some([f".{field[0]}" for field in present])
                raise BadImage(
                    f"The sample {tar.key(inner)!r} in {self.files[tar.shard]} has no {what}, only {others}. "
                    "Complete it, or remove it."
                )
        row[KEY] = tar.key(inner)
        return row

    def _read_local(self, shard: int, spans: list[tuple[int, int]]) -> list[bytes]:
        """Not through a map, where a file that is cut would end the process."""
        try:
            descriptor = os.open(self.files[shard].path, os.O_RDONLY)
            try:
                start, stop = min(spans)[0], max(spans)[1]
                if stop - start < min(sum(b - a + _NEAR for a, b in spans), 1 << 30):
                    data = os.pread(descriptor, stop - start, start)
                    parts = [data[a - start : b - start] for a, b in spans]
                else:
                    parts = [_read_all(descriptor, *span) for span in spans]
                self._check_local(shard, os.fstat(descriptor))
                return parts
            finally:
                os.close(descriptor)
        except OSError:
            with self._reading(shard):
                raise

    def name(self, row: int) -> str:
        ((place, inner),) = self._located([row])
        return f"Row {row} ({self._piece(place).key(inner)!r} in {self.files[place[0]]})"


def _read_all(descriptor: int, start: int, stop: int) -> bytes:
    """One read gives at most 2 GiB."""
    return b"".join(os.pread(descriptor, min(stop - at, 1 << 30), at) for at in range(start, stop, 1 << 30))
