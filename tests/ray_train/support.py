"""The shards that a trainer's workers would get, without starting any."""

import torch

from preprocessors import TorchTrainer
from preprocessors.loader.ranks import Ranks
from preprocessors.ray_train.fused import FusedFeed, FusedShard
from preprocessors.ray_train.streamed import StreamedShard


def trainer(preprocessor, *, in_tasks=False, **datasets):
    return TorchTrainer(lambda: None, preprocessor=preprocessor, datasets=datasets, decode_in_tasks=in_tasks)


def feed(preprocessor, dataset, name="train"):
    return trainer({name: preprocessor}, **{name: dataset})._plan()[0][name]


def shard(preprocessor, dataset, name="train", position=None, in_tasks=False):
    """For a job of one rank."""
    feeds, streamed = trainer({name: preprocessor}, in_tasks=in_tasks, **{name: dataset})._plan()
    if isinstance(feeds[name], FusedFeed):
        return FusedShard(feeds[name], Ranks(), position or {})
    return StreamedShard(feeds[name], streamed[name].iterator(), Ranks(), position or {})


def batches(shard, batch_size=8, **options):
    return shard.iter_torch_batches(batch_size=batch_size, **{"device": "cpu"} | options)


def by_row(batches):
    return {
        int(row): {name: values[i] for name, values in batch.items()}
        for batch in batches
        for i, row in enumerate(batch["row_id"])
    }


def assert_same_rows(ours, theirs):
    assert ours.keys() == theirs.keys()
    for number, row in ours.items():
        assert row.keys() == theirs[number].keys()
        for name, value in row.items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(value, theirs[number][name], rtol=0, atol=0, msg=f"{name} of row {number}")
            else:
                assert value == theirs[number][name]
