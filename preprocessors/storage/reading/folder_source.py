"""Read rows from loose image files, which a folder or a manifest lists."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash

from preprocessors import codecs, files
from preprocessors.errors import BadImage, BadRow
from preprocessors.images import Encoded
from preprocessors.storage.folders import Listing
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.reading.source import Rows, Source

_ENTRY_BYTES = 350  # what Python needs to remember a file, besides its index
_BLOCK_ROWS = 1024
_SAMPLED_FILES = 64
_REQUESTS = 16  # at once, to an object store

_File = tuple[bytes, codecs.Header, bytes | None]


class FolderSource(Source):
    """Remembers each file's header and seek index, in at most `index_bytes`."""

    def __init__(self, listing: Listing, image_column: str, decoding: codecs.Decoding, index_bytes: int) -> None:
        self._listing, self._image_column, self._decoding = listing, image_column, decoding
        self._index_bytes = self._room = index_bytes
        self._known: dict[int, tuple[int, codecs.Header, bytes | None]] = {}
        self._room_lock = threading.Lock()
        self._news: list[int] | None = None  # in a forked process, the rows that its parent does not know
        self.classes = listing.classes
        self.shard_starts = np.arange(0, len(listing), _BLOCK_ROWS)
        self.remote = files.is_uri(listing.root) or files.is_uri(listing.paths[0].as_py())
        self._numbers = {} if listing.labels is None else {LABEL: listing.labels}
        for name, values in listing.others.items():
            if pa.types.is_primitive(values.type) and not values.null_count:
                self._numbers[name] = values.to_numpy()
        self._vectors = {
            name: values.flatten().to_numpy().reshape(len(values), -1)
            for name, values in listing.others.items()
            if pa.types.is_fixed_size_list(values.type)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderSource, (self._listing, self._image_column, self._decoding, self._index_bytes)

    def __len__(self) -> int:
        return len(self._listing)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Covers the files' names and order, not their bytes."""
        return xxhash.xxh3_64_hexdigest("\0".join(self._listing.relative_paths()).encode())

    @functools.cached_property
    def nbytes(self) -> int:
        """Estimated from a sample, since asking a million files for their sizes takes seconds."""
        sample = np.unique(np.linspace(0, len(self) - 1, _SAMPLED_FILES).astype(np.int64))
        places = map(files.locate, self._listing.paths.take(sample).to_pylist())
        total = 0
        for system, inner in places:
            with contextlib.suppress(OSError, ValueError):
                total += system.get_file_info(inner).size or 0
        return total * len(self) // len(sample)

    def column(self, name: str) -> np.ndarray:
        if name not in self._numbers:
            raise ValueError(
                f"The source has no numeric column {name!r} without gaps, only {list(self._numbers)}. "
                "Class folders, or a manifest's labels, make the column 'label'."
            )
        return self._numbers[name].copy()

    def name(self, row: int) -> str:
        return f"Row {row} ({files.shown(self._listing.paths[int(row)].as_py())})"

    def share_memory(self, processes: int) -> None:
        self._room, self._news = self._room // processes, []

    def learned(self) -> list[Any]:
        news, self._news = self._news or [], []
        return [(row, *self._known[row]) for row in news]

    def learn(self, facts: Any) -> None:
        for fact in facts:
            self._remember(*fact)

    def read(self, rows: np.ndarray) -> Rows:
        rows = np.asarray(rows, np.int64)
        paths = self._listing.paths.take(rows).to_pylist()
        if self.remote:
            with ThreadPoolExecutor(_REQUESTS) as pool:
                results = list(pool.map(self._read_one, rows.tolist(), paths))
        else:
            results = list(map(self._read_one, rows.tolist(), paths))
        bad = [BadRow(i, result) for i, result in enumerate(results) if isinstance(result, str)]
        good = {i: result for i, result in enumerate(results) if not isinstance(result, str)}
        kept = np.fromiter(good, np.int64, len(good))
        data, headers, indexes = zip(*good.values(), strict=True) if good else ((), (), ())
        images = Encoded(list(data), np.array(headers, np.int64).reshape(-1, 3), list(indexes))
        columns: dict[str, torch.Tensor | list[Any]] = {}
        if self._listing.labels is not None:
            columns[LABEL] = torch.from_numpy(self._listing.labels[rows[kept]])
        columns["path"] = [files.public(paths[i]) for i in good]
        for name, values in self._listing.others.items():
            numbers = self._numbers.get(name, self._vectors.get(name))
            columns[name] = (
                values.take(rows[kept]).to_pylist() if numbers is None else torch.from_numpy(numbers[rows[kept]])
            )
        return Rows({self._image_column: images}, columns, kept, bad)

    def _read_one(self, row: int, path: str) -> _File | str:
        """The file, or why it is bad."""
        try:
            data = files.read_file(path)
            # A few microseconds for a photo. Unlike a time stamp, it cannot miss a change.
            stamp = xxhash.xxh3_64_intdigest(data)
            known = self._known.get(row)
            if known is not None and known[0] == stamp:
                return data, known[1], known[2]
            header = codecs.read_header(data, self._decoding)
            if known is None and self._room <= 0:
                return data, header, None
            index = codecs.build_index(data)
        except BadImage as error:
            return str(error)
        self._remember(row, stamp, header, index)
        return data, header, index

    def _remember(self, row: int, stamp: int, header: codecs.Header, index: bytes | None) -> None:
        # Never waiting means that a lock which was held during a fork cannot hang the child.
        if not self._room_lock.acquire(blocking=False):
            return
        try:
            if outdated := self._known.pop(row, None):
                self._room += _ENTRY_BYTES + len(outdated[2] or b"")
            self._room -= _ENTRY_BYTES + len(index or b"")
            if self._room >= 0:
                self._known[row] = stamp, header, index
                if self._news is not None:
                    self._news.append(row)
        finally:
            self._room_lock.release()
