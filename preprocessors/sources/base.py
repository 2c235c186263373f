"""The two protocols that a format may follow: rows by number, and a stream of shards."""

import functools
import heapq
import itertools
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import numpy as np
import xxhash
from pyarrow.fs import FileType

from preprocessors import files
from preprocessors.errors import BadImage, Unreachable
from preprocessors.forking import in_forked_process
from preprocessors.sources.shared.checking import NotARow, RowChecker, attempt, unusable
from preprocessors.sources.shared.classes import Relabeller
from preprocessors.sources.shared.collation import Rows, collate_rows, detached
from preprocessors.sources.shared.image_sizes import all_sizes, sizes_by_reading
from preprocessors.sources.shared.seek_indexes import SeekIndexCache
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.options import PackOptions, SourceOptions
from preprocessors.storage.writing.rows import NumberedRows, Row, stamp_of
from preprocessors.storage.writing.writer import ShardWriter, WrittenPart
from preprocessors.targets import Declaration

_BLOCK_ROWS = 1024
_ROWS_PEEKED = 16
_Result = TypeVar("_Result")


class Bundles(NamedTuple):
    """Rows that an order uses at about the same time, for a source that had better fetch many at once."""

    runs: list[np.ndarray]  # for each bundle, the first and the end row of its runs, as int64. No run spans shards.
    readers: int  # how many ranks share the epoch


class Format(ABC):
    """What both protocols have. A row is a dict, whose images are paths, bytes, PIL images, arrays or tensors.

    A format sets the attributes here, and writes what `Source` or `Stream` asks for. The methods are its readers'.
    """

    description: ClassVar[str]  # such as "a CSV manifest", for messages
    suffixes: ClassVar[tuple[str, ...]] = ()  # of its files, in lower case and with the dot
    own_options: ClassVar[tuple[str, ...]] = ()  # those of SourceOptions that other formats refuse

    own_classes: list[str] | None = None  # the names of the labels in its rows
    numbers_labels = False  # whether it follows `options.classes` itself, and sets `classes`
    root: str | None = None  # a folder that its image files lie below. Where that is missing, no row is to blame.
    place = ""  # follows "Row 3" in messages
    runs_user_code = False  # for each row, which must then be asked for afresh in each epoch
    item_form: Any = None  # for `collate_fn`; see datasets/item_forms.py
    repeatable = True  # whether it gives its rows again when it is asked again

    def __init__(self, location: Any, options: SourceOptions) -> None:
        """A format that knows its targets, their shapes or its mode completes `self.options` with them."""
        self.location = files.absolute(location) if isinstance(location, str | os.PathLike) else location
        self.options = options
        self.image_columns = list(options.columns or SourceOptions.columns)  # all, also those not asked for

    @classmethod
    def accepts(cls, location: Any) -> bool:
        """By default a file with one of `suffixes`, but no folder, whatever its name."""
        if not isinstance(location, str | os.PathLike):
            return False
        system, inner = files.locate(location)
        if not inner.lower().endswith(cls.suffixes):
            return False
        if (found := files.retrying(system.get_file_info)(inner).type) == FileType.NotFound:
            raise FileNotFoundError(f"The file {files.shown(location)} does not exist. Check the path.")
        return found != FileType.Directory

    @functools.cached_property
    def classes(self) -> list[str] | None:
        return self.own_classes if self.options.classes is None else list(self.options.classes)

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of its files, or 0 if that is not known."""
        return 0

    @functools.cached_property
    def mode(self) -> str:
        """That in which its files are decoded, unless the reader asks for another."""
        return self._checker.options.read_as or "RGB"

    @functools.cached_property
    def targets(self) -> Mapping[str, Declaration]:
        """Those that it declares itself. Their cells come in lists, and in the frame of the decoded image."""
        return self._checker.implied

    @property
    def column_names(self) -> list[str]:
        return self._checker.names

    def name(self, row: int) -> str:
        """The row's number and file, to open a message with."""
        return f"Row {row}{self.place}"

    @abstractmethod
    def shards(self) -> Sequence[Any]:
        """Parts that can be read apart from each other. They go to Ray's tasks, so they must pickle."""

    @abstractmethod
    def by_number(self) -> "Source":
        """Itself, for a caller that needs rows by number."""

    def chunks(self, shards: Sequence[Any], size: int) -> Iterator[tuple[np.ndarray, Rows]]:
        """The rows of these shards, `size` at a time, with their numbers."""
        rows = self._checker.snapshots(self._numbered(shards))
        while some := list(itertools.islice(rows, size)):
            yield np.array([number for number, _ in some]), self.collated(iter(some))

    def write(self, directory: Directory, peek: int = _ROWS_PEEKED, **how: Any) -> WrittenPart:
        """Its rows as shards, if it was opened with PackOptions. `how` goes to the ShardWriter."""
        if not isinstance(self.options.targets, Mapping | None):
            raise ValueError(
                f"Only a COCO source knows what {list(self.options.targets)} are. "
                "For others, targets= is a dict by column, such as {'boxes': Boxes('XYXY')}."
            )
        images = [name for name in self.image_columns if name not in self.options.declared]
        checker = RowChecker(replace(self.options, columns=images), self.place)
        rows = self._look(checker, peek)
        again = functools.partial(self._again, checker) if self.repeatable else None
        writer = ShardWriter(directory, cast(PackOptions, checker.options), self.classes, self.place, **how)
        return writer.write(rows, again)

    @functools.cached_property
    def seek_indexes(self) -> SeekIndexCache:
        return SeekIndexCache(self.options.decoding, self.options.index_bytes)

    def without_trace(self, work: Callable[[], _Result]) -> _Result:
        """The result of `work`, which reads rows. It is done here only if it gives nothing in another process."""
        return (self.runs_user_code and in_forked_process(work)) or work()

    @abstractmethod
    def _numbered(self, shards: Sequence[Any]) -> NumberedRows:
        """The rows of these shards, with labels that follow `classes`, and otherwise unchecked."""

    @abstractmethod
    def _look(self, checker: RowChecker, peek: int) -> NumberedRows:
        """Show it up to `peek` rows now. Returns its snapshots of all rows, in order."""

    @abstractmethod
    def _again(self, checker: RowChecker, start: int) -> NumberedRows:
        """Those snapshots anew, from this row on."""

    @functools.cached_property
    def _relabel(self) -> Relabeller:
        return Relabeller(self.own_classes, None if self.numbers_labels else self.options.classes)

    @functools.cached_property
    def _checker(self) -> RowChecker:
        checker = RowChecker(replace(self.options, columns=self.options.columns or self.image_columns), self.place)

        def look() -> RowChecker | None:
            self._peek(checker)
            return checker if checker.names else None

        return self.without_trace(look) or checker

    def _peek(self, checker: RowChecker) -> None:
        self._look(checker, _ROWS_PEEKED)

    def collated(self, rows: NumberedRows) -> Rows:
        """`rows` have been checked."""
        return collate_rows(rows, self._checker, self.targets, self.seek_indexes)


class Source(Format):
    """Rows by number. Safe to share between threads, to pickle and to fork; it needs no closing.

    A format needs only `__len__`, `row` and `@register`. It overrides the rest where it knows better, or a faster way.
    Labels that are text stay so unless the caller passes `classes`. `shared.paths` finds the files that a list names.
    """

    remote = False
    reads_anywhere = True  # whether rows from all over it come quickly. If not, tasks should take whole `shards`.
    has_schema = False  # whether a column is a tensor or a list whichever rows are read
    # Whether `targets` need the images turned by their EXIF tags. Images packed with exif=False have no tags left.
    targets_upright = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def row(self, number: int) -> Row:
        """Raises BadImage for a bad row."""

    @functools.cached_property
    def fingerprint(self) -> str:
        """Identifies the dataset, wherever it lies."""
        return xxhash.xxh3_64_hexdigest(ascii((self.description, len(self), self.classes)).encode())

    @functools.cached_property
    def shard_starts(self) -> np.ndarray:
        """int64: the first row of each run of rows that is best read together."""
        return np.arange(0, len(self), _BLOCK_ROWS)

    @property
    def holds_the_gil(self) -> bool:
        """For most of a `read`, which is then better done in other processes."""
        return self.runs_user_code

    @property
    def about_rows(self) -> int:
        """Its length, or an estimate where that takes long to find."""
        return len(self)

    @property
    def shard_rows(self) -> int:
        """About how many lie between two of `shard_starts`."""
        return len(self) // len(self.shard_starts)

    def some_rows(self, count: int) -> np.ndarray:
        """Up to `count` that stand for all, and take little time to read."""
        return np.linspace(0, len(self) - 1, min(len(self), count)).astype(np.int64)

    def read(self, rows: np.ndarray) -> Rows:
        """These rows, in this order. A shard that cannot be opened raises DatasetError."""
        return self.collated(self.checked_rows(np.asarray(rows).tolist()))

    def checked_rows(self, numbers: Iterable[int]) -> NumberedRows:
        return self._checker.checked(self._numbered([numbers]))

    def column(self, name: str) -> np.ndarray:
        """A whole column of numbers. A format that can reads no image for it."""
        return np.array(self.without_trace(functools.partial(self._numbers_in, name)))

    def _numbers_in(self, name: str) -> list[float]:
        values = []
        for number, row in self._checker.checked(self._numbered(self.shards())):
            if isinstance(row, BadImage):
                raise ValueError(f"{self.name(number)} has no {name!r} that can be trusted: {row}") from row
            value = np.asarray(row.get(name))
            if value.ndim or value.dtype.kind not in "biuf":
                raise ValueError(f"{self.name(number)} has no number in a column {name!r}. It has {list(row)}.")
            values.append(value.item())
        return values

    @functools.cached_property
    def image_sizes(self) -> np.ndarray:
        """int32 (N, 2): the height and width of each row's first image, as a transform gets it. 0 for a bad row."""
        return self.without_trace(lambda: [all_sizes(self._sizes_in, self.shard_starts, len(self))])[0]

    def _sizes_in(self, rows: range) -> np.ndarray:
        """Of one shard. A format that can reads no image for it."""
        return sizes_by_reading(self.read, rows, self.options)

    def will_need(self, rows: np.ndarray) -> None:
        """A hint that these rows will be read soon, the first ones first."""

    def read_bundled(self, rows: np.ndarray, bundles: Bundles) -> Rows:
        """As `read`, for rows that lie in `bundles`. The other rows of those will be read soon, or just were."""
        return self.read(rows)

    def will_need_bundles(self, bundles: Bundles) -> None:
        """As `will_need`, ahead of `read_bundled`."""

    def check_unchanged(self) -> None:
        """Raise DatasetError if it has changed in a way that `read` might not notice at once."""

    def shards(self) -> Sequence[range]:
        return [range(len(self))]

    def by_number(self) -> "Source":
        return self

    def _chunks_by_reading(self, shards: Sequence[range], size: int) -> Iterator[tuple[np.ndarray, Rows]]:
        """`chunks`, for a format with a `read` of its own."""
        for numbers in (np.array(shard[i : i + size]) for shard in shards for i in range(0, len(shard), size)):
            yield numbers, self.read(numbers)

    def _numbered(self, shards: Sequence[Iterable[int]]) -> NumberedRows:
        relabel = self._relabel  # A mistake in classes= is no row's fault, so it is raised here.

        def get_row(number: int) -> Row:
            return relabel(self.row(number))

        return ((n, attempt(functools.partial(get_row, n), n, self.place)) for n in itertools.chain(*shards))

    def _look(self, checker: RowChecker, peek: int) -> NumberedRows:
        seen = checker.look(self._numbered([self.some_rows(peek).tolist()]))
        rest = checker.snapshots(self._numbered([(number for number in range(len(self)) if number not in seen)]))
        return heapq.merge(seen.items(), rest, key=operator.itemgetter(0))

    def _again(self, checker: RowChecker, start: int) -> NumberedRows:
        return checker.snapshots(self._numbered([range(start, len(self))]))


class Stream(Format):
    """Shards whose rows can only be read in order, and are not counted beforehand.

    A format needs only `rows`, and `shards` if it has several.
    """

    _begun: tuple[list[Any], NumberedRows] | None = None  # a pass whose first rows were looked at
    _was_left = False  # the latest pass, before its end

    def shards(self) -> Sequence[Any]:
        return [None]

    @abstractmethod
    def rows(self, shard: Any) -> Iterator[Row | BadImage]: ...

    def announce(self, epoch: int, order: int | None) -> None:
        """Before a Loader's pass. `order` is a key to shuffle by."""

    def one_pass(self) -> NumberedRows:
        """Checked rows, which stay as they are while it goes on."""
        checker = self._checker
        if not self.repeatable and (self._was_left or not self._first_rows()):
            raise ValueError(
                "The source gives its rows only once, and an earlier pass has read from it. Keep one iter(loader) to "
                "go on with, or pass an iterable whose __iter__ starts again."
            )
        (first, rest), self._begun, self._was_left = self._begun or ([], self._numbered(self.shards())), None, True
        yield from checker.checked(iter(first))
        yield from self._detached(checker.checked(rest), checker.options)
        self._was_left = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_begun": None}

    def _first_rows(self) -> list[Any]:
        """The next pass goes on from them, since not every iterable would give them again."""
        if self._begun is None:
            rows = self._numbered(self.shards())
            self._begun = list(self._detached(itertools.islice(rows, _ROWS_PEEKED), None)), rows
        return self._begun[0]

    def _peek(self, checker: RowChecker) -> None:
        checker.look(iter(self._first_rows()))

    def _detached(self, rows: NumberedRows, options: SourceOptions | None) -> NumberedRows:
        for number, row in rows:
            yield number, self._attempt(functools.partial(detached, options=options), number, row)

    def _attempt(self, change: Callable[[Row], Row], number: int, row: Row | BadImage) -> Row | BadImage:
        return row if isinstance(row, BadImage) else attempt(functools.partial(change, row), number, self.place)

    def by_number(self) -> Source:
        raise TypeError(
            f"The source is {self.description}, which cannot give its rows by number. Pack it with pack(), and pass "
            "the result; or pass an object with __len__ and __getitem__."
        )

    def _numbered(self, shards: Sequence[Any]) -> NumberedRows:
        relabel, rows = self._relabel, (row for shard in shards for row in self.rows(shard))
        for number in itertools.count():
            try:
                row = next(rows)
            except StopIteration:
                return
            except NotARow as error:
                raise unusable(number, self.place, error) from error
            except Unreachable:
                raise
            except Exception as error:  # which is no row's fault
                raise RuntimeError(f"The source raised {error!r} before row {number}, and cannot go on.") from error
            yield number, self._attempt(relabel, number, row)

    def _look(self, checker: RowChecker, peek: int) -> NumberedRows:
        rows = self._numbered(self.shards())
        seen = checker.look(itertools.islice(rows, peek))
        self._first_stamp = stamp_of(seen[0], checker.options) if seen else None
        return itertools.chain(seen.items(), checker.snapshots(rows))

    def _again(self, checker: RowChecker, start: int) -> NumberedRows:
        # One that only wraps a generator or an open file would carry on, without the rows that it has given.
        rows = checker.snapshots(self._numbered(self.shards()))
        if (first := next(rows, None)) is None or stamp_of(first[1], checker.options) != self._first_stamp:
            raise ValueError(
                "The source gives other rows when it is iterated again, so the unfinished dataset at that path "
                "cannot be resumed. Remove it, or pack to another path."
            )
        return itertools.islice(itertools.chain([first], rows), start, None)


FORMATS: list[type[Source | Stream]] = []
_Format = TypeVar("_Format", bound=type[Source | Stream])


def register(cls: _Format) -> _Format:
    """Have `open_source` use this class for whatever it `accepts`."""
    FORMATS.append(cls)
    return cls
