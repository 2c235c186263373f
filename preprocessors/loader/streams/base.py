"""What a Loader needs of a stream."""

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from preprocessors.loader.batches import BatchMaker
from preprocessors.processing import BatchProcessor
from preprocessors.sources import SourceOptions
from preprocessors.sources.shared.seek_indexes import SeekIndexCache


class Chunk(ABC):
    """Some rows whose images are not decoded yet. It pickles, for worker processes."""

    identities: np.ndarray  # int64. By these, a pass that is resumed knows the rows that it has had.
    nbytes: int

    def __len__(self) -> int:
        return len(self.identities)

    @abstractmethod
    def __getitem__(self, places: slice | np.ndarray) -> Self: ...

    @abstractmethod
    def joined(self, others: Sequence[Self]) -> Self: ...

    @abstractmethod
    def copied(self) -> Self:
        """One that holds on to none of the stream's own memory."""


class Buffer(NamedTuple):
    """How much is shuffled at a time: whichever of these is reached first."""

    rows: int
    nbytes: float
    chunks: int = 1  # `rows` is reached only with as many, for chunks that each come from one of several sources
    refusal: str | None = None  # the error for a stream that turns out to be longer, where it has to hold all


WHOLE = Buffer(1 << 18, 512 << 20)  # the most that is held for a full shuffle
Opened = tuple[Generator[Chunk, None, None], Buffer]


class ChunkStream(ABC):
    runs_user_code = False
    item_form: Any = None
    classes: list[str] | None = None
    fingerprint = ""  # identifies the data, as far as that is known
    count: int | None = None  # of its rows, if it tells
    rank, shares = 0, 1  # where it is one of several shares of a dataset
    has_equal_shares = True

    def __init__(self, options: SourceOptions) -> None:
        self.options, self.seek_indexes = options, SeekIndexCache(options.decoding, options.index_bytes)

    @abstractmethod
    def fitted(self, processor: BatchProcessor) -> BatchProcessor:
        """For the targets and the mode that the data has."""

    @abstractmethod
    def maker(self, processor: BatchProcessor) -> BatchMaker:
        """One whose requests have a `Chunk` for their rows."""

    def read_ahead(self, batches: Iterator[Chunk], root: str | None) -> Iterator[Chunk]:
        """The same, with whatever takes long to fetch. `root` is the pipeline's file system."""
        return batches

    @abstractmethod
    def open(self, epoch: int, order: int | None, seen: np.ndarray, buffer: Buffer | None) -> Opened:
        """One pass, without the rows that were `seen`.

        With an `order`, it shuffles as far as it can by that key, and says what buffer the rest takes,
        unless the user has chosen that `buffer`.
        """


def open_stream(source: Any, options: SourceOptions) -> ChunkStream | None:
    """None for anything but Ray's. Its module lies above this one, and only those who have loaded Ray need it."""
    ray_data = sys.modules.get("ray.data")
    if ray_data and isinstance(source, ray_data.Dataset | ray_data.DataIterator):
        return importlib.import_module("preprocessors.ray_data.streams.tables").TableStream.of(source, options)
    return None
