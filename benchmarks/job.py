"""What a contender is given, and what it gives back."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import catalogue

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Job:
    work: Path  # shared by all jobs on these pictures, so that each storage is written once
    rows: int
    recipe: str
    batch: int
    coco: tuple[Path, Path] | None = None
    exits: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed when the contender has finished

    @property
    def folder(self) -> Path:
        return self.work / "folder"

    @functools.cached_property
    def paths(self) -> list[str]:
        return sorted(map(str, self.folder.glob("*/*")))

    @functools.cached_property
    def transform(self) -> Any:
        return catalogue.BUILDERS[self.recipe]()

    def stored(self, name: str, write: Callable[[Path], object]) -> Path:
        if not (self.work / name).exists():
            write(self.work / name)
        return self.work / name

    def batches(self, values: Any) -> list[Any]:
        return [values[start : start + self.batch] for start in range(0, len(values), self.batch)]


Pass = Callable[[], Iterable[Sized]]  # goes through all rows once, in batches
Contender = Callable[[Job], Pass]


@dataclass(frozen=True)
class Peer:
    name: str
    library: str  # which may be missing, so `build` imports it
    build: Contender


def peer(name: str, library: str = "torch") -> Callable[[Contender], Peer]:
    return functools.partial(Peer, name, library)


def passes(batches: Iterable[Any], key: int | str) -> Pass:
    """Of several views, the first stands for the batch."""
    return lambda: (batch[key][0] if isinstance(batch[key], list) else batch[key] for batch in batches)


@dataclass
class Rows:
    """A user's Dataset."""

    values: Any
    read: Callable[[Any], Any]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, row: int) -> Any:
        return self.read(self.values[row])
