"""What a loader reads from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from preprocessors.errors import BadRow
from preprocessors.images import Encoded, Pixels
from preprocessors.targets import Declaration


@dataclass(slots=True)
class Rows:
    """The good rows of one read, and why the others were left out."""

    images: dict[str, Encoded | Pixels]  # may be read-only views of a mapped file, which they keep mapped
    columns: dict[str, torch.Tensor | list[Any]]  # copies, which belong to the caller
    kept: np.ndarray  # int64: for each row in `images` and `columns`, its position among those asked for
    bad: list[BadRow]


class Bundles(NamedTuple):
    """Rows that an order uses at about the same time, for a source that had better fetch many at once."""

    runs: list[np.ndarray]  # for each bundle, the first and the end row of its runs, as int64. No run spans shards.
    readers: int  # how many ranks share the epoch


class Source(ABC):
    """Rows by number. Safe to share between threads, to pickle and to fork; it needs no closing."""

    classes: list[str] | None
    shard_starts: np.ndarray  # int64: the first row of each run of rows that is best read together
    remote: bool
    mode: str = "RGB"  # in which its files are decoded, unless the reader asks for another
    targets: Mapping[str, Declaration] = MappingProxyType({})  # as they were packed; their cells come in lists
    # Whether they need the images turned by their EXIF tags. Images packed with exif=False have no tags left.
    targets_upright: bool = False

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the dataset, wherever it lies."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of its files."""

    @abstractmethod
    def read(self, rows: np.ndarray) -> Rows:
        """These rows, in this order. A shard that cannot be opened raises DatasetError."""

    @abstractmethod
    def column(self, name: str) -> np.ndarray:
        """A whole column of numbers, without reading any image."""

    @abstractmethod
    def name(self, row: int) -> str:
        """The row's number and file, to open a message with."""

    def will_need(self, rows: np.ndarray) -> None:  # noqa: B027
        """A hint that these rows will be read soon, the first ones first."""

    def read_bundled(self, rows: np.ndarray, bundles: Bundles) -> Rows:
        """As `read`, for rows that lie in `bundles`. The other rows of those will be read soon, or just were."""
        return self.read(rows)

    def will_need_bundles(self, bundles: Bundles) -> None:  # noqa: B027
        """As `will_need`, ahead of `read_bundled`."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise DatasetError if files have changed in a way that `read` might not notice at once."""

    def learned(self) -> Any:
        """In a forked process: what it has found out since the last call, for its parent to `learn`."""
        return None

    def learn(self, facts: Any) -> None:  # noqa: B027
        """So that the processes of the next pass are forked with them."""

    def share_memory(self, processes: int) -> None:  # noqa: B027
        """Called in each of several forked processes, which together keep to this source's bound on memory."""
