"""Prepare a Dataset for one pass. This runs where the Dataset does, which for a split one is Ray's coordinator."""

from typing import Any

import ray.data
from ray.data import Dataset
from ray.data.dataset import MaterializedDataset

from preprocessors.loader.streams.base import Buffer
from preprocessors.ray_data import internals
from preprocessors.ray_data.datasource import source_of
from preprocessors.ray_data.streams.order import Pass
from preprocessors.sources import Source

_FEW_ROWS, _MANY_ROWS = 1 << 12, 1 << 18
_FEW_BYTES, _MANY_BYTES = 32 << 20, 512 << 20
_BLOCKS_TO_MIX = 8
_BLOCK_BYTES = 64 << 20
_REFUSAL = (
    f"The Dataset is larger than the shuffle's buffer of {_MANY_BYTES >> 20} MiB or {_MANY_ROWS:,} rows, and {{}}. "
    "If it is sorted by class, batches would have few classes. For a full shuffle, pack it or end it with "
    "random_shuffle(). If it is stored in a random order, accept a shuffle by blocks and buffer with "
    "shuffle_buffer=, in rows; TorchTrainer takes that in loader_options."
)


def announce(dataset: Dataset, this: Pass) -> Buffer:
    """Returns what the consumer still has to shuffle."""
    steps = internals.ordering(dataset)
    if not steps.may_change:
        this = this._replace(order=None)
    internals.watch_executions(dataset, internals.CoreFiller)
    internals.announce(dataset, this, this.order)
    sources = [source_of(reader) for reader in steps.readers]
    by_row = [
        isinstance(source, Source) or internals.reads_a_row_a_file(reader)
        for source, reader in zip(sources, steps.readers, strict=True)
    ]
    mixing = Buffer(_FEW_ROWS, _MANY_BYTES, _BLOCKS_TO_MIX if len(sources) > 1 else 1)
    if steps.may_change and all(by_row) and not steps.sorts:
        is_done = len(sources) == 1 and not getattr(sources[0], "remote", False)
        return mixing._replace(nbytes=_FEW_BYTES) if is_done else mixing
    if steps.shuffles:  # by the user's own choice, which a large buffer would undo, or only delay
        return mixing
    cause = "its reader can shuffle only blocks" if steps.may_change else "which rows it has depends on their order"
    return Buffer(_MANY_ROWS, _MANY_BYTES, refusal=_REFUSAL.format("it is sorted" if steps.sorts else cause))


def needs_full_shuffle(dataset: Dataset) -> bool:
    """Whether it is too large for the buffer, and lies in the object store anyway."""
    is_stored = isinstance(dataset, MaterializedDataset)
    return is_stored and (dataset.count() >= _MANY_ROWS or dataset.size_bytes() >= _MANY_BYTES)


def fully_shuffled(stored: Dataset, seed: int) -> Dataset:
    """In few blocks, since that costs the square of their number."""
    return shuffled_afresh(stored.repartition(stored.size_bytes() // _BLOCK_BYTES + 1), seed)


def shuffled_afresh(dataset: Dataset, seed: int) -> Dataset:
    """In each execution. A Ray that cannot reseed would repeat one order, so it is given no seed."""
    config: Any = getattr(ray.data, "RandomSeedConfig", None)
    return dataset.random_shuffle(seed=config and config(seed % 2**32, reseed_after_execution=True))
