"""The two protocols that a format may follow: rows by number, and a stream of shards."""

import functools
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import xxhash
from pyarrow.fs import FileType

from preprocessors import files
from preprocessors.errors import BadImage
from preprocessors.sources.shared.classes import Relabeller
from preprocessors.sources.shared.collation import Rows, collate_rows
from preprocessors.sources.shared.fetching import ROWS_PEEKED, Cursor, ImpliedTargets, Snapshots, fetch
from preprocessors.sources.shared.forking import in_forked_process
from preprocessors.sources.shared.seek_indexes import SeekIndexCache
from preprocessors.storage.options import PackOptions, RowOptions
from preprocessors.storage.writing.rows import Row
from preprocessors.targets import Declaration

_BLOCK_ROWS = 1024
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class SourceOptions(RowOptions):
    """How a source is opened.

    Args:
        classes: Class names, in the order of the numbers that labels are to have.
        path_header, label_header: The headers of a CSV manifest's files and labels, if not "path" and "label".
        image_folder: Where the relative paths in a CSV manifest or a COCO file start from.
        cache_dir, cache_bytes: Where copies of remote shards are kept, and in how much space.
        index_bytes: The memory for the headers and seek indexes of files that are not packed.
    """

    classes: Sequence[str] | None = None
    path_header: str | None = None
    label_header: str | None = None
    image_folder: str | os.PathLike[str] | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_bytes: int = 16 << 30
    index_bytes: int = 1 << 30


class Bundles(NamedTuple):
    """Rows that an order uses at about the same time, for a source that had better fetch many at once."""

    runs: list[np.ndarray]  # for each bundle, the first and the end row of its runs, as int64. No run spans shards.
    readers: int  # how many ranks share the epoch


class _FirstLook(NamedTuple):
    """What some rows have shown."""

    names: list[str]  # of the columns
    targets: Mapping[str, Declaration]  # that the first one's tv_tensors imply
    read_as: str | None


class Format(ABC):
    """What both protocols have. A row is a dict, whose images are paths, bytes, PIL images, arrays or tensors."""

    description: ClassVar[str]  # such as "a CSV manifest", for messages
    suffixes: ClassVar[tuple[str, ...]] = ()  # of its files, in lower case and with the dot
    own_options: ClassVar[tuple[str, ...]] = ()  # those of SourceOptions that other formats refuse

    own_classes: list[str] | None = None  # the names of the labels in its rows
    numbers_labels = False  # whether it follows `options.classes` itself, and sets `classes`
    place = ""  # follows "Row 3" in messages
    runs_user_code = False  # for each row, which must then be asked for afresh in each epoch, and holds the GIL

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
        if (found := system.get_file_info(inner).type) == FileType.NotFound:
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
        return self._first_look.read_as or "RGB"

    @functools.cached_property
    def targets(self) -> Mapping[str, Declaration]:
        """Those that it declares itself. Their cells come in lists, and in the frame of the decoded image."""
        return self._first_look.targets

    def name(self, row: int) -> str:
        """The row's number and file, to open a message with."""
        return f"Row {row}{self.place}"

    @abstractmethod
    def shards(self) -> Sequence[Any]:
        """Parts that can be read apart from each other. They go to Ray's tasks, so they must pickle."""

    @abstractmethod
    def chunks(self, shards: Sequence[Any], size: int) -> Iterator[tuple[np.ndarray, Rows]]:
        """The rows of these shards, `size` at a time, with their numbers."""

    @abstractmethod
    def by_number(self) -> "Source":
        """Itself, for a caller that needs rows by number."""

    @abstractmethod
    def snapshots(self, options: RowOptions) -> Snapshots:
        """All rows in order, for a writer."""

    def complete(self, options: PackOptions) -> PackOptions:
        """With what the source says about its columns."""
        if not isinstance(self.options.targets, Mapping | None):
            raise ValueError(
                f"Only a COCO source knows what {list(self.options.targets)} are. "
                "For others, targets= is a dict by column, such as {'boxes': Boxes('XYXY')}."
            )
        images = [name for name in self.image_columns if name not in self.options.declared]
        return replace(options, **replace(self.options, columns=images).row_options())

    @functools.cached_property
    def seek_indexes(self) -> SeekIndexCache:
        return SeekIndexCache(self.options.decoding, self.options.index_bytes)

    def without_trace(self, work: Callable[[], _Result]) -> _Result:
        """The result of `work`, which reads rows. It is done here only if it gives nothing in another process."""
        return (self.runs_user_code and in_forked_process(work)) or work()

    @functools.cached_property
    def _relabel(self) -> Relabeller:
        return Relabeller(self.own_classes, None if self.numbers_labels else self.options.classes)

    @functools.cached_property
    def _first_look(self) -> _FirstLook:
        def look() -> _FirstLook | None:
            rows = self.snapshots(replace(self.options, columns=self.options.columns or self.image_columns))
            implied = rows.options.targets if isinstance(rows.options.targets, ImpliedTargets) else {}
            return _FirstLook(rows.names, implied, rows.options.read_as) if rows.names else None

        return self.without_trace(look) or _FirstLook([], {}, None)

    @functools.cached_property
    def _reading(self) -> RowOptions:
        """The options, with what the first look adds."""
        _, targets, read_as = self._first_look
        columns = self.options.columns or self.image_columns
        return replace(self.options, columns=columns, targets=targets or self.options.targets, read_as=read_as)


class Source(Format):
    """Rows by number. Safe to share between threads, to pickle and to fork; it needs no closing.

    A format needs only `__len__` and `row`. It overrides the rest where it knows better, or a faster way.
    """

    remote = False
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

    def read(self, rows: np.ndarray) -> Rows:
        """These rows, in this order. A shard that cannot be opened raises DatasetError."""
        options, get_row = self._reading, self._row_getter()
        fetched = [(number, fetch(get_row, number, options, self.place)) for number in np.asarray(rows).tolist()]
        return collate_rows(fetched, self._first_look.names, options, self.targets, self.seek_indexes)

    def column(self, name: str) -> np.ndarray:
        """A whole column of numbers. A format that can reads no image for it."""
        return np.array(self.without_trace(functools.partial(self._numbers_in, name)))

    def _numbers_in(self, name: str) -> list[float]:
        values, get_row = [], self._row_getter()
        for number in range(len(self)):
            if isinstance(row := fetch(get_row, number, self._reading, self.place), BadImage):
                raise ValueError(f"{self.name(number)} has no {name!r} that can be trusted: {row}") from row
            value = np.asarray(row.get(name))
            if value.ndim or value.dtype.kind not in "biuf":
                raise ValueError(f"{self.name(number)} has no number in a column {name!r}. It has {list(row)}.")
            values.append(value.item())
        return values

    def will_need(self, rows: np.ndarray) -> None:
        """A hint that these rows will be read soon, the first ones first."""

    def read_bundled(self, rows: np.ndarray, bundles: Bundles) -> Rows:
        """As `read`, for rows that lie in `bundles`. The other rows of those will be read soon, or just were."""
        return self.read(rows)

    def will_need_bundles(self, bundles: Bundles) -> None:
        """As `will_need`, ahead of `read_bundled`."""

    def check_unchanged(self) -> None:
        """Raise DatasetError if files have changed in a way that `read` might not notice at once."""

    def target_cells(self, columns: Mapping[str, Any]) -> Mapping[str, Any]:
        """The columns of a read as declarations take them, where the format has another spelling."""
        return columns

    def shards(self) -> Sequence[range]:
        return [range(len(self))]

    def chunks(self, shards: Sequence[range], size: int) -> Iterator[tuple[np.ndarray, Rows]]:
        for numbers in (np.array(shard[i : i + size]) for shard in shards for i in range(0, len(shard), size)):
            yield numbers, self.read(numbers)

    def by_number(self) -> "Source":
        return self

    def snapshots(self, options: RowOptions, peek: int = ROWS_PEEKED) -> Snapshots:
        return Snapshots(self._row_getter(), len(self), options, self.place, peek)

    def _row_getter(self) -> Callable[[int], Row]:
        relabel = self._relabel  # A mistake in classes= is no row's fault, so it is raised here.
        return lambda number: relabel(self.row(number))


class Stream(Format):
    """Shards whose rows can only be read in order, and are not counted beforehand.

    A format needs only `rows`, and `shards` if it has several.
    """

    repeatable = True  # whether `rows` gives them again when it is called again

    def shards(self) -> Sequence[Any]:
        return [None]

    @abstractmethod
    def rows(self, shard: Any) -> Iterator[Row]: ...

    def chunks(self, shards: Sequence[Any], size: int) -> Iterator[tuple[np.ndarray, Rows]]:
        options, names = self._reading, self._first_look.names
        rows = self.snapshots(options, shards).starting_at(0)
        while some := list(itertools.islice(rows, size)):
            yield np.array([n for n, _ in some]), collate_rows(some, names, options, self.targets, self.seek_indexes)

    def by_number(self) -> Source:
        raise TypeError(
            f"The source is {self.description}, which cannot give its rows by number. Pack it with pack(), and pass "
            "the result; or pass an object with __len__ and __getitem__."
        )

    def snapshots(self, options: RowOptions, shards: Sequence[Any] | None = None) -> Snapshots:
        chosen, relabel = self.shards() if shards is None else shards, self._relabel
        cursor = Cursor(lambda: (row for shard in chosen for row in self.rows(shard)))
        return Snapshots(lambda number: relabel(cursor.row(number)), None, options, self.place, ROWS_PEEKED)


FORMATS: list[type[Source | Stream]] = []
_Format = TypeVar("_Format", bound=type[Source | Stream])


def register(cls: _Format) -> _Format:
    """Have `open_source` use this class for whatever it `accepts`."""
    FORMATS.append(cls)
    return cls
