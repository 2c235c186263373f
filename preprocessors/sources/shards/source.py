"""What tar shards and Parquet files share: rows by number, over tables of contents that are made when needed.

Local tars up to 512 GiB, up to 64 remote ones of 2 GiB in all, and up to 4,096 local or 512 remote Parquet files that
fit in the cache get a full shuffle. Beyond that, up to 64 tars or 1,024 row groups are mixed at a time, within a third
of the cache, and shards are indexed ahead of the loop. A "row_id" is then the shard's number times 2**32 plus the
row's, unless an option needs the whole index: `indices`, `class_weights`, a sampler, `buckets` or a mix.
"""

import bisect
import contextlib
import functools
import itertools
import logging
import os
import posixpath
import socket
import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import xxhash

from preprocessors import files
from preprocessors.errors import Unreachable
from preprocessors.sources.base import SourceOptions
from preprocessors.sources.shards.contents import Contents, ContentsCache, Summary
from preprocessors.sources.shards.copies import Copy, Pieces
from preprocessors.sources.shards.listing import REQUESTS, Listing
from preprocessors.sources.shared.checking import RowChecker, attempt
from preprocessors.sources.shared.table_rows import TableRows
from preprocessors.storage.format.manifest import DatasetError
from preprocessors.storage.writing.rows import NumberedRows, Row

SHARD_BITS = 32  # Of a source that is not counted, row i of shard s has the id s << SHARD_BITS | i.
_ROWS_AT_ONCE = 256
_COPIES_AT_ONCE = 16
_STAMP_BYTES = 4096
_WORTH_TELLING = 8 << 30  # bytes to index
_log = logging.getLogger("tvprep")

Place = tuple[int, int]  # the number of a shard, and of a piece in it


class _Work:
    """Does each job once, on the thread that first needs its result, or else in the background."""

    def __init__(self, threads: int) -> None:
        self._threads, self._pid = threads, -1

    def _begin(self) -> None:
        if self._pid != os.getpid():  # The threads of another process will not finish its jobs here.
            self._jobs: dict[Hashable, Future[Any]] = {}
            self._wanted: dict[Hashable, Callable[[], Any]] = {}
            self._helpers, self._pid = threading.Semaphore(self._threads), os.getpid()

    def result(self, key: Hashable, job: Callable[[], Any]) -> Any:
        self._begin()
        self._wanted.pop(key, None)
        own: Future[Any] = Future()
        if (running := self._jobs.setdefault(key, own)) is not own:
            return running.result()
        try:
            own.set_result(job())
        except BaseException as error:
            own.set_exception(error)
        self._jobs.pop(key, None)
        return own.result()

    def cancel(self) -> None:
        self._wanted = {}

    def start(self, jobs: dict[Any, Callable[[], Any]]) -> None:
        self._begin()
        self._wanted.update({key: job for key, job in jobs.items() if key not in self._jobs})
        for _ in range(len(self._wanted)):
            if not self._helpers.acquire(blocking=False):
                break
            threading.Thread(target=self._help, name="tvprep-fetch").start()

    def _help(self) -> None:
        while threading.main_thread().is_alive() and (keys := list(self._wanted)):
            if job := self._wanted.pop(keys[0], None):
                with contextlib.suppress(Exception):  # Whoever needs it tries again, and reports the failure.
                    self.result(keys[0], job)
        self._helpers.release()


@dataclass(frozen=True)
class _WholeShard:
    number: int


class ShardedSource(TableRows):
    """A shard has pieces, each of which is opened as a whole.

    Few shards are counted at once. Of many, `read` also takes ids that need no other shard to be counted.
    """

    always_copies: ClassVar[bool]  # whether even local pieces go through the cache

    def __init__(self, listing: Listing, options: SourceOptions) -> None:
        super().__init__(listing.location, options)
        self.files = listing.shards
        self.nbytes = sum(shard.size for shard in self.files)
        self.in_a_store = any(files.is_uri(shard.path) for shard in self.files)
        self.is_copied = self.in_a_store or self.always_copies
        self.is_counted = self._counts_at_once()
        # Not counts, which may be unknown, nor time stamps, which differ among copies.
        names = [(posixpath.basename(str(shard)), shard.size) for shard in self.files]
        self.fingerprint = xxhash.xxh3_64_hexdigest(ascii(names).encode())
        self._contents = ContentsCache(options.cache_dir)
        self._summaries: dict[int, Summary] = {}
        self._unsaved: dict[int, Contents] = {}  # which the cache could not take
        self._begin()
        known = self._summaries_of(range(len(self.files))) if self.is_counted else {}
        copies = max(self.nbytes, sum(size for summary in known.values() for size in summary.get("bytes", ())))
        outgrows_cache = self.is_copied and copies > options.cache_bytes * 7 // 8
        self.remote, self.reads_anywhere = self.in_a_store or outgrows_cache, self.is_counted and not outgrows_cache
        first = next((n for n in range(len(self.files)) if sum(self.summary(n)["pieces"])), None)
        if first is None:
            raise ValueError(f"There are no rows in {self.files[0]}{' or the others' * (len(names) > 1)}. Check them.")
        self._first = first
        self._settle_columns(
            first, {n: s for n, s in known.items() if sum(s["pieces"])} or {first: self.summary(first)}
        )

    def _begin(self) -> None:
        self._pieces, self._edges = Pieces(self.options), dict[int, list[int]]()
        self._opening = _Work(_COPIES_AT_ONCE if self.in_a_store else 2)
        self._counting = _Work(self._counted_at_once)
        self._tags: dict[int, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_pieces", "_edges", "_opening", "_counting", "_tags"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._contents = ContentsCache(self.options.cache_dir)  # The usual folder may be another on this machine.
        self._begin()

    @abstractmethod
    def _counts_at_once(self) -> bool:
        """It goes by the listing alone, since it decides the rows' ids."""

    @abstractmethod
    def span(self, window: int, lanes: int) -> int:
        """How many shards are counted and mixed at a time, where they are not all counted."""

    @abstractmethod
    def pieces_within(self, nbytes: int) -> int:
        """How many pieces to mix at a time in that much of the cache."""

    @abstractmethod
    def _index(self, shard: int) -> Contents: ...

    @abstractmethod
    def _settle_columns(self, first: int, summaries: dict[int, Summary]) -> None:
        """From the shards that have rows, or only the first of them."""

    @abstractmethod
    def _open(self, shard: int, piece: int) -> tuple[Any, Copy | None]:
        """Whatever `_row_in` needs, and its copy in the cache."""

    @abstractmethod
    def _row_in(self, piece: Any, inner: int) -> Row: ...

    @property
    def _counted_at_once(self) -> int:
        return REQUESTS if self.in_a_store else 1

    def __len__(self) -> int:
        return int(self._starts[-1])

    @functools.cached_property
    def about_rows(self) -> int:
        if self.is_counted:
            return len(self)
        return sum(self.summary(self._first)["pieces"]) * self.nbytes // self.files[self._first].size

    @functools.cached_property
    def shard_rows(self) -> int:
        return super().shard_rows if self.is_counted else max(self.summary(self._first)["pieces"])

    def some_rows(self, count: int) -> np.ndarray:
        """From the first piece, since each from elsewhere would take one of its own."""
        rows = next(filter(None, self.summary(self._first)["pieces"]))
        first = 0 if self.is_counted else self._first << SHARD_BITS
        return first + np.linspace(0, rows - 1, min(rows, count)).astype(np.int64)

    @functools.cached_property
    def shard_starts(self) -> np.ndarray:
        rows = np.array([rows for pieces in self.pieces_of(range(len(self.files))) for rows in pieces], np.int64)
        return (rows.cumsum() - rows)[rows > 0]

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *map(sum, self.pieces_of(range(len(self.files))))])

    def summary(self, shard: int) -> Summary:
        if (known := self._summaries.get(shard)) is None:
            known = self._counting.result(shard, functools.partial(self._count, shard))
        return known

    def pieces_of(self, shards: Sequence[int]) -> list[list[int]]:
        """The rows in each piece of these shards."""
        summaries = self._summaries_of(shards)
        return [summaries[shard]["pieces"] for shard in shards]

    def has_counted(self, shards: Iterable[int]) -> bool:
        return all(shard in self._summaries for shard in shards)

    @property
    def is_slow_to_count(self) -> bool:
        """Whether `len` would have to read shards that no pass has yet, on this machine."""
        unknown = (file for shard, file in enumerate(self.files) if shard not in self._summaries)
        return not all(map(self._contents.summary, unknown))

    def will_count(self, shards: Iterable[int]) -> None:
        self._counting.start({n: functools.partial(self._count, n) for n in shards if n not in self._summaries})

    def _summaries_of(self, shards: Sequence[int]) -> dict[int, Summary]:
        for shard in shards:
            if (
                shard not in self._summaries
                and self.files[shard].mtime
                and (found := self._contents.summary(self.files[shard]))
            ):
                self._summaries[shard] = found
        missing = [shard for shard in shards if shard not in self._summaries]
        if not self.always_copies and sum(self.files[shard].size for shard in missing) > _WORTH_TELLING:
            _log.warning("Indexing %s shards. That is done once on this machine.", f"{len(missing):,}")
        # Each rank of a machine has an order of its own, so that they share the work.
        missing = np.random.default_rng(os.getpid()).permutation(missing).tolist() if missing else []
        try:
            if self.in_a_store:
                self.will_count(missing[1:])
            for shard in missing:
                self.summary(shard)
        except BaseException:
            self._counting.cancel()
            raise
        return {shard: self._summaries[shard] for shard in shards}

    def _count(self, shard: int) -> Summary:
        found = self._summaries.get(shard) or self._contents.summary(self.files[shard])
        if found and self.files[shard].mtime is None and found["tag"] != self._tag(shard):  # as over HTTP
            self._contents.discard(self.files[shard])
            found = None
        return self._summaries.setdefault(shard, found or self._contents_of(shard).summary)

    def _contents_of(self, shard: int) -> Contents:
        def index() -> Contents:
            with self._reading(shard):
                tag = self._tag(shard)
                summary, body = self._index(shard)
                self._check_local(shard)
            return Contents(summary | {"tag": tag}, body)

        if (contents := self._unsaved.get(shard)) is None:
            contents, is_saved = self._contents.get(self.files[shard], index)
            if not is_saved:
                self._unsaved[shard] = contents
        if self._summaries.get(shard, contents.summary) != contents.summary:
            raise self._changed(shard)
        return contents

    def _tag(self, shard: int) -> str:
        """What tells two remote files apart that have one size and time stamp. It is asked for once."""
        if not files.is_uri(self.files[shard].path):
            self._check_local(shard)
        elif shard not in self._tags:
            self._remote(shard).close()
        return self._tags.get(shard, "")

    @files.retrying
    def _remote(self, shard: int) -> pa.NativeFile:
        """The file, if it is still the one that was indexed."""
        system, inner = files.locate(self.files[shard].path)
        file = system.open_input_file(inner)
        stated = file.metadata() if files.is_object_store(system) else {}
        if (size := file.size()) != self.files[shard].size:
            raise self._changed(shard)
        tag = stated.get("ETag") or stated.get("etag")
        tag = tag or file.read_at(_STAMP_BYTES, 0) + file.read_at(_STAMP_BYTES, max(0, size - _STAMP_BYTES))
        tag = xxhash.xxh3_64_hexdigest(tag)
        if self._tags.setdefault(shard, tag) != tag or self._summaries.get(shard, {}).get("tag", tag) != tag:
            raise self._changed(shard)
        return file

    def _check_local(self, shard: int, status: os.stat_result | None = None) -> None:
        path, size, mtime = self.files[shard]
        if status or not files.is_uri(path):
            status = status or os.stat(path)
            if (status.st_size, status.st_mtime_ns) != (size, mtime):
                raise self._changed(shard)

    def _changed(self, shard: int) -> DatasetError:
        self._contents.discard(self.files[shard])
        return DatasetError(
            f"The shard {self.files[shard]} has changed since it was indexed. Make a new Loader, which indexes it "
            "again, and leave the shards as they are while they are in use."
        )

    @contextlib.contextmanager
    def _reading(self, shard: int) -> Iterator[None]:
        """No failure to read a shard is a row's fault."""
        try:
            yield
        except Unreachable:
            raise
        except FileNotFoundError as error:
            raise DatasetError(f"The shard {self.files[shard]} is gone. Restore it, or make a new Loader.") from error
        except OSError as error:
            raise Unreachable(
                f"The shard {self.files[shard]} cannot be read now on {socket.gethostname()} "
                f"({error.strerror or error}). Check its store, and try again."
            ) from error

    def check_unchanged(self) -> None:
        """Remote shards are looked at when they are opened."""
        for shard in () if self.in_a_store else list(self._summaries):
            with self._reading(shard):
                self._check_local(shard)

    def _located(self, rows: Any) -> list[tuple[Place, int]]:
        """Each row's piece, and its number within that."""
        rows = np.asarray(rows, np.int64)
        shards, inner = rows >> SHARD_BITS, rows & ((1 << SHARD_BITS) - 1)
        numbers = (shards <= 0) | self.is_counted  # In the first shard, ids and numbers are the same.
        if self.is_counted or (numbers.any() and rows[numbers].max() >= sum(self.summary(0)["pieces"])):
            if ((rows[numbers] < 0) | (rows[numbers] >= len(self))).any():
                raise IndexError(f"Rows {min(rows)} to {max(rows)} are not all among the {len(self)} of the dataset.")
            shards[numbers] = self._starts.searchsorted(rows[numbers], "right") - 1
            inner[numbers] = rows[numbers] - self._starts[shards[numbers]]
        located = []
        for shard, row in zip(shards.tolist(), inner.tolist(), strict=True):
            if (edges := self._edges.get(shard)) is None:
                edges = self._edges[shard] = [0, *itertools.accumulate(self.summary(shard)["pieces"])]
            piece = bisect.bisect_right(edges, row) - 1
            located.append(((shard, piece), row - edges[piece]))
        return located

    def _piece(self, place: Place) -> Any:
        if (piece := self._pieces.get(place)) is None:
            with self._reading(place[0]):
                piece, copy = self._open(*place)
            self._pieces.add(place, piece, copy)
        return piece

    def _start_opening(self, places: Iterable[Place]) -> None:
        if self.is_copied and (missing := [place for place in places if self._pieces.get(place) is None]):
            self._opening.start({place: functools.partial(self._piece, place) for place in missing})

    def will_need(self, rows: np.ndarray) -> None:
        self._pieces.reads += 1  # Where worker processes read the rows, this is all that their parent sees.
        self._start_opening(dict.fromkeys(place for place, _ in self._located(rows)))

    def row(self, number: int) -> Row:
        ((place, inner),) = self._located([number])
        return self._row_in(self._piece(place), inner)

    def _ids(self, parts: Iterable[Any]) -> Iterator[int]:
        for part in parts:
            if isinstance(part, _WholeShard):
                first = part.number << SHARD_BITS
                part = range(first, first + sum(self.summary(part.number)["pieces"]))
            yield from part

    def _numbered(self, shards: Sequence[Any]) -> NumberedRows:
        return itertools.chain.from_iterable(self._rows_of(self._ids([part])) for part in shards)

    def _rows_of(self, numbers: Iterator[int]) -> NumberedRows:
        relabel = self._relabel

        def get_row(piece: Any, inner: int) -> Row:
            return relabel(self._row_in(piece, inner))

        while some := list(itertools.islice(numbers, _ROWS_AT_ONCE)):
            self._pieces.reads += 1
            located, opened = self._located(some), {}
            places = dict.fromkeys(place for place, _ in located)
            self._start_opening(list(places)[1:])
            for number, (place, inner) in zip(some, located, strict=True):
                if place not in opened:
                    opened[place] = self._pieces.get(place) or self._opening.result(
                        place, functools.partial(self._piece, place)
                    )
                yield number, attempt(functools.partial(get_row, opened[place], inner), number, self.place)

    def shards(self) -> Sequence[Any]:
        if self.is_counted:
            return [range(*ends) for ends in itertools.pairwise(self._starts.tolist())]
        return list(map(_WholeShard, range(len(self.files))))

    def _look(self, checker: RowChecker, peek: int) -> NumberedRows:
        checker.look(self._numbered([self.some_rows(peek).tolist()]))
        return self._again(checker, 0)

    def _again(self, checker: RowChecker, start: int) -> NumberedRows:
        """A pack numbers the rows from 0, also where they have not been counted."""
        ids = itertools.islice(self._ids(self.shards()), start, None)
        rows = (row for _, row in self._numbered([ids]))
        return checker.snapshots(enumerate(rows, start))
