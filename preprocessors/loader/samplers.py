"""Rows from a user's sampler, and what it takes to get the same ones again.

It is read at the start of each pass, and its `set_epoch` is called unless the user does that. One without a length may
be endless, so it is read in stretches a little longer than the dataset or 65,536 rows, each of which is an epoch.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch

from preprocessors.loader.selection import Fixed, Members, Weighted, checked_rows
from preprocessors.pipeline.rows.generators import borrowed, global_states
from preprocessors.sources.shared.epoch_teller import EpochTeller

_LEAST_STRETCH, _BATCHES_IN_A_STRETCH = 1 << 16, 1 << 12


class Sampled:
    """Whatever a torch `Sampler`, or any iterable of row numbers, gives on each pass. With no `batch_size`, lists.

    One without a length may never end, so it is read in stretches, each of which counts as an epoch.
    It draws from the program's generators, as under a DataLoader, or with `keyed` from the Loader's seed.
    """

    fingerprint = "sampler"

    def __init__(self, rows: int, sampler: Any, batch_size: int | None) -> None:
        if not hasattr(sampler, "__iter__") or hasattr(sampler, "__next__"):
            raise TypeError(f"sampler must give row numbers on every pass, as a Sampler or a list does: {sampler!r}.")
        self._sampler, self._limit, self._batched = sampler, rows, batch_size is None
        stretch = (max(rows, _LEAST_STRETCH) // batch_size + 1) * batch_size if batch_size else _BATCHES_IN_A_STRETCH
        self._stretch = None if isinstance(sampler, Sized) else stretch
        inner = getattr(sampler, "sampler", sampler) if self._batched else sampler  # as in torch's BatchSampler
        self._teller = EpochTeller(sampler if hasattr(sampler, "set_epoch") else inner)
        self._rest: Iterator[Any] | None = None
        self._epochs = 0
        self.keyed = False
        self.start: dict[str, Any] = {}  # of the latest pass: its epoch, and the generators that it drew from
        self._restored_epoch = -1  # up to here, passes are repeats of another run's
        self._after_stretch: dict[str, Any] = {}

    def __len__(self) -> int:
        if self._stretch:
            raise TypeError("The sampler has no length, so the Loader has none.")
        return len(self._sampler)

    @property
    def has_more(self) -> bool:
        """Whether the pass goes on after the latest stretch."""
        return self._rest is not None

    def members(self, epoch: int, key: int) -> Members:
        begins, repeats = self._rest is None, epoch <= self._restored_epoch
        start: Any = None
        if self.keyed or (repeats and begins and epoch != self.start.get("epoch")):
            start = key
        elif repeats or not begins:
            start = self.start["states"] if begins else self._after_stretch
        with contextlib.nullcontext() if start is None else borrowed(start):
            before = global_states()
            values = self._begin(epoch) if self._rest is None else self._rest
            stretch = itertools.islice(values, self._stretch)
            members = self._in_batches(stretch) if self._batched else self._members(stretch)
            self._after_stretch = global_states()
        if start is None:
            used = {name: state for name, state in before.items() if state != self._after_stretch[name]}
            self.start = {"epoch": epoch, "states": used, "torch_seed": str(torch.initial_seed())}
        if epoch >= self._restored_epoch:
            self._restored_epoch = -1
        count = members.size if members.edges is None else len(members.edges) - 1
        self._epochs, self._rest = self._epochs + 1, values if count == self._stretch else None
        return members

    def restore(self, epoch: int, has_begun: bool, start: Mapping[str, Any], is_own: bool) -> range:
        """The epochs to run through before `epoch`, since a sampler may have a generator of its own."""
        if has_begun and start.get("states") and not is_own and start["torch_seed"] != str(torch.initial_seed()):
            raise ValueError(
                "The state is another rank's, whose sampler drew from generators with another seed. Load each "
                "rank's own state, give the sampler a seeded generator, or use set_epoch() to start an epoch afresh."
            )
        self.start, self._restored_epoch = dict(start), epoch - (not has_begun)
        return range(0) if self._teller.is_heard and not self._stretch else range(self._epochs, epoch)

    def _begin(self, epoch: int) -> Iterator[Any]:
        self._teller.tell(epoch)
        return iter(self._sampler)

    def _members(self, rows: Any) -> Members:
        return Members.of(checked_rows(rows, self._limit, "The sampler's values"))

    def _in_batches(self, batches: Iterator[Any]) -> Members:
        rows, edges = [], [0]
        for batch in batches:  # Some samplers fill one list again and again.
            if not np.ndim(batch) or not len(batch):
                raise TypeError(f"batch_sampler must give lists of one or more row numbers, not {batch!r}.")
            rows.append(np.array(batch))
            edges.append(edges[-1] + len(batch))
        return self._members(np.concatenate(rows) if rows else [])._replace(edges=np.array(edges))


Selection = Fixed | Weighted | Sampled
