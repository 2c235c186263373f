"""Shuffle a Dataset's rows, and share them among the workers."""

import copy
from typing import Any

from ray.data import DataIterator, Dataset
from ray.train import DataConfig

from preprocessors.ray_data import internals
from preprocessors.ray_data.datasource import SourceDatasource
from preprocessors.ray_data.streams.passes import shuffled_afresh

_LEAST_ROWS = 128


def in_order(dataset: Dataset) -> Dataset:
    """A copy whose blocks come in the same order in each run, however long their tasks take."""
    _keep_order(dataset := internals.private_copy(dataset))
    return dataset


def _keep_order(dataset: Dataset) -> None:
    dataset.context.execution_options.preserve_order = True


def shuffled(dataset: Dataset, seed: int) -> Dataset:
    """For one without images, which goes to Ray's own iterator. It costs the square of the number of blocks."""
    sources = internals.datasources(dataset)
    if not sources or not all(isinstance(source, SourceDatasource) for source in sources):

        def gather_small_blocks(rows: Any) -> Any:
            return rows

        # With resources of its own, it is not fused into the shuffle, which would undo the gathering.
        dataset = dataset.map_batches(gather_small_blocks, batch_size=_LEAST_ROWS, batch_format=None, memory=1)
    return shuffled_afresh(dataset, seed)


class ExactSplits(DataConfig):
    """The user's DataConfig, except that only `equal` is cut to one length. Ray drops the odd rows of every dataset."""

    def __init__(self, given: DataConfig, equal: str) -> None:
        vars(self).update(copy.deepcopy(vars(given)))
        self._equal = equal

    def configure(
        self, datasets: dict[str, Dataset], world_size: int, worker_handles: Any, worker_node_ids: Any, **options: Any
    ) -> list[dict[str, DataIterator]]:
        exact = [name for name in datasets if name != self._equal and internals.is_split(self, name)]
        others = {name: dataset for name, dataset in datasets.items() if name not in exact}
        ordered = [name for name in others if others[name].context.execution_options.preserve_order]
        shards = super().configure(others, world_size, worker_handles, worker_node_ids, **options)
        for name in ordered:  # Ray has replaced their options.
            internals.where_it_runs(shards[0][name], _keep_order)
        for name in exact:
            splits = internals.split_exactly(self, name, datasets[name], world_size, worker_node_ids)
            for shard, split in zip(shards, splits, strict=True):
                shard[name] = split
        return shards
