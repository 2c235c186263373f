"""A Loader's `dataset` and `batch_sampler`.

Trainers take a DataLoader apart and build another from these, to skip the batches that a resumed epoch has had. That
one gives the Loader's own batches, made ahead as ever, and a batch that is skipped is never made.
"""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from preprocessors.errors import BadRowError
from preprocessors.loader.batches import Request
from preprocessors.loader.collating import COLLATED, Collator
from preprocessors.loader.epochs import Passes
from preprocessors.loader.selection import checked_rows
from preprocessors.loader.shapes import Shape
from preprocessors.loader.streams.base import ChunkStream
from preprocessors.pipeline.seeds import draw_seed
from preprocessors.sources import Source
from preprocessors.sources.datasets.item_forms import item_form


class Due(list[int]):
    """The row numbers of one of the Loader's batches."""

    take: Callable[[], Any] | None = None  # until the next is asked for

    def __reduce__(self) -> tuple[Any, ...]:
        return Due, (list(self),)


class Finished(NamedTuple):
    """Passes through the Loader's `collate_fn` as it is."""

    batch: Any


class LoaderBatchSampler:
    def __init__(self, loader: Any, announced: Callable[[], Iterator[tuple[Any, Any]]], own: Any) -> None:
        self.sampler = loader  # Lightning announces each epoch there, also where it does not restore the state.
        self._announced, self._own = announced, own

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Due]:
        for rows, take in self._announced():
            due = Due(rows.tolist())
            due.take = take
            yield due
            due.take = None

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_own"), name)


class LoaderDataset:
    """The Loader's rows, transformed with new draws at each call. Other attributes are those of the user's dataset."""

    _passes: Passes
    _shape: Shape
    _given: Any

    def __init__(self, passes: Passes, shape: Shape, given: Any) -> None:
        vars(self).update(_passes=passes, _shape=shape, _given=None if isinstance(given, str | os.PathLike) else given)

    def __len__(self) -> int:
        source, indices = self._passes.maker.source, self._passes.sampling.indices
        if isinstance(source, ChunkStream) and source.count is not None:
            return source.count
        return len(self._source if indices is None else indices)

    def __getitem__(self, place: int) -> Any:
        return self.__getitems__([place])[0]

    def __getitems__(self, places: Sequence[int]) -> Any:
        if isinstance(places, Due) and places.take:
            take, places.take = places.take, None
            return Finished(take())
        rows = checked_rows(places if isinstance(places, Due) else self._rows_at(places), len(self._source), "The rows")
        maker = replace(self._passes.maker, collator=Collator(list, self._shape, self._form))
        made = maker.begin(Request(rows, None, draw_seed(), 0), maker.pipeline.plan())()
        if len(made.skipped) == len(rows):
            raise BadRowError(made.skipped[0])
        maker.pipeline.note_skipped(made.skipped)
        return made.columns[COLLATED]

    @property
    def classes(self) -> list[str] | None:
        return self._passes.maker.source.classes

    @property
    def image_sizes(self) -> np.ndarray:
        """Each row's height and width, read from the files' headers when they are first asked for."""
        sizes, indices = self._source.image_sizes, self._passes.sampling.indices
        return sizes if indices is None else sizes[checked_rows(indices, len(sizes), "indices")]

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            with contextlib.suppress(AttributeError):
                return getattr(self._given, name)
        raise AttributeError(f"The Loader's dataset has no attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._given is None:
            raise AttributeError(
                f"The source is a path, which has no {name!r} to set. A transform is loader.transform."
            )
        setattr(self._given, name, value)

    @functools.cached_property
    def _form(self) -> Any:
        return item_form(self._source)

    @property
    def _source(self) -> Source:
        if not isinstance(source := self._passes.maker.source, Source):
            raise TypeError("The rows of a stream have no numbers. Iterate over the Loader.")
        return source

    def _rows_at(self, places: Sequence[int | torch.Tensor]) -> list[int]:
        indices = self._passes.sampling.indices
        rows = range(len(self._source)) if indices is None else indices
        return [int(rows[operator.index(place)]) for place in places]
