"""Prepare a Dataset for one pass. This runs where the Dataset does, which for a split one is Ray's coordinator."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data import Dataset
from ray.data.dataset import MaterializedDataset

from preprocessors.loader.streams.base import WHOLE, Buffer
from preprocessors.ray_data import internals
from preprocessors.ray_data.datasource import source_of
from preprocessors.ray_data.executions import Executions
from preprocessors.ray_data.streams.order import Pass
from preprocessors.sources import Source

_FEW_ROWS, _MANY_ROWS = 1 << 12, WHOLE.rows
_FEW_BYTES, _MANY_BYTES = 32 << 20, int(WHOLE.nbytes)
_BLOCKS_TO_MIX, _BLOCKS_OF_A_PART = 8, 64
_BLOCK_BYTES = 64 << 20
_REFUSAL = (
    f"The Dataset is larger than the shuffle's buffer of {_MANY_BYTES >> 20} MiB or {_MANY_ROWS:,} rows, and {{}}. "
    "If it is sorted by class, batches would have few classes. For a full shuffle, pack it or end it with "
    "random_shuffle(). If it is stored in a random order, accept a shuffle by blocks and buffer with "
    "shuffle_buffer=, in rows; TorchTrainer takes that in loader_options."
)
_MIX_REFUSAL = (
    f"A mix is streamed through a buffer of {_FEW_ROWS:,} rows, to keep its proportions. This one has more, and a part "
    "whose rows cannot be permuted: Parquet or tar files, or any beside a limit or a sort. If that part is sorted by "
    "class, batches would have few classes: pack it, or end it with random_shuffle(). If it is stored in a random "
    "order, accept a shuffle by blocks and buffer with shuffle_buffer=; TorchTrainer takes that in loader_options."
)


def announce(dataset: Dataset, this: Pass) -> Buffer:
    """Returns what the consumer still has to shuffle."""
    steps = internals.ordering(dataset)
    if not steps.may_change:
        this = this._replace(order=None)
    if steps.mixes:
        internals.change_inputs(dataset, functools.partial(_shuffled_if_small, order=this.order))
        steps = internals.ordering(dataset)
    internals.watch_executions(dataset, internals.CoreFiller)
    internals.announce(dataset, this, this.order)
    readers = steps.readers
    mixing = Buffer(_FEW_ROWS, _MANY_BYTES, _BLOCKS_TO_MIX if len(readers) > 1 else 1)
    if steps.may_change and not steps.sorts and all(map(_permutes_rows, steps.unshuffled)):
        is_done = len(readers) == 1 and _permutes_rows(readers[0]) and not getattr(source_of(readers[0]), "remote", 0)
        return mixing._replace(nbytes=_FEW_BYTES) if is_done else mixing
    if not steps.unshuffled:  # by the user's own choice, which a large buffer would only delay
        return mixing
    if steps.mixes:
        return mixing._replace(refusal=_MIX_REFUSAL)
    cause = "its reader can shuffle only blocks" if steps.may_change else "which rows it has depends on their order"
    return Buffer(_MANY_ROWS, _MANY_BYTES, refusal=_REFUSAL.format("it is sorted" if steps.sorts else cause))


def _permutes_rows(reader: Any) -> bool:
    source = source_of(reader)
    return (isinstance(source, Source) and source.reads_anywhere) or internals.reads_a_row_a_file(reader)


def _shuffled_if_small(part: Dataset, nbytes: int | None, order: int | None) -> Dataset:
    """An input of a mix. The consumer's buffer cannot hold all of it without undoing the proportions."""
    is_small = nbytes is not None and nbytes < _MANY_BYTES
    if order is None or not is_small or any(map(_permutes_rows, internals.datasources(part))):
        return part
    gathered = part.repartition((nbytes or 0) // _BLOCK_BYTES + 1)
    return gathered.random_shuffle(seed=order % 2**32).repartition(_BLOCKS_OF_A_PART)


def needs_full_shuffle(dataset: Dataset) -> bool:
    """Whether it is too large for the buffer, and lies in the object store anyway."""
    is_stored = isinstance(dataset, MaterializedDataset)
    return is_stored and (dataset.count() >= _MANY_ROWS or dataset.size_bytes() >= _MANY_BYTES)


def fully_shuffled(stored: Dataset, seed: int) -> Dataset:
    """In few blocks, since that costs the square of their number."""
    return shuffled_afresh(stored.repartition(stored.size_bytes() // _BLOCK_BYTES + 1), seed)


def shuffled_afresh(dataset: Dataset, seed: int) -> Dataset:
    """In each execution."""
    if config := getattr(ray.data, "RandomSeedConfig", None):
        return dataset.random_shuffle(seed=config(seed % 2**32, reseed_after_execution=True))
    executions = Executions(dataset, None)

    def permute_rows(block: pa.Table) -> pa.Table:
        """Ray 2.53 sends each place of a block the same way in each execution, so other rows have to be there."""
        task: Any = internals.current_task()
        return block.take(np.random.default_rng([seed % 2**32, executions.number, task.number]).permutation(len(block)))

    # With resources of its own, it is not fused into the shuffle, whose tasks cannot number the execution.
    permuted = dataset.map_batches(permute_rows, batch_size=None, batch_format="pyarrow", memory=1)
    return permuted.random_shuffle(seed=seed % 2**31)
