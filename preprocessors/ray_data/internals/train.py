"""Ray Train's splits, and the calls that a loop makes."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import ray
import ray.cloudpickle
from ray.data import DataIterator, Dataset

from preprocessors.ray_data.internals.access import needed_for

# By this class, Ray's prepare_trainer for Transformers knows ready batches.
RayBatches: Any = getattr(ray.data.iterator, "_IterableFromIterator", object)


@needed_for("TorchTrainer")
def is_split(config: Any, name: str) -> bool:
    """Whether a `DataConfig` shares this dataset among the workers, or gives each all of it."""
    return config._datasets_to_split == "all" or name in config._datasets_to_split


@needed_for("TorchTrainer")
def split_exactly(config: Any, name: str, dataset: Dataset, count: int, nodes: Any) -> list[DataIterator]:
    """As `DataConfig.configure` does, but with every row."""
    from ray.train import DataConfig

    whole = copy.copy(config)
    whole._datasets_to_split = []
    configured: Any = DataConfig.configure(whole, {name: dataset}, 1, None, None)[0][name]
    return configured._base_dataset.streaming_split(
        count, locality_hints=nodes if config._enable_shard_locality else None
    )


@needed_for("TorchTrainer")
def intercept_train_calls(
    shard: Callable[[str, Callable[[], Any]], Any], stamp: Callable[[bool], Callable[[Any], None]]
) -> None:
    """In a Train worker, have `ray.train.get_dataset_shard` ask `shard`, which gets the name and Ray's own answer.

    `ray.train.report` tells `stamp` whether it has a checkpoint, and gives that to the function which `stamp` returns.
    """
    from ray.train.v2._internal.execution import train_fn_utils  # tasks need not load Ray Train

    class Intercepting(train_fn_utils.DistributedTrainFnUtils):
        def get_dataset_shard(self, dataset_info: Any) -> Any:
            return shard(dataset_info.dataset_name, functools.partial(super().get_dataset_shard, dataset_info))

        def report(self, metrics: Any, checkpoint: Any = None, *rest: Any, **options: Any) -> None:
            add_to, upload = stamp(checkpoint is not None), options.get("checkpoint_upload_fn")
            if checkpoint is not None:

                def upload_and_add(*arguments: Any) -> Any:
                    assert upload is not None
                    add_to(uploaded := upload(*arguments))
                    return uploaded

                if upload and options["checkpoint_upload_mode"].name != "NO_UPLOAD":
                    options["checkpoint_upload_fn"] = upload_and_add
                else:
                    add_to(checkpoint)
            super().report(metrics, checkpoint, *rest, **options)

    train_fn_utils.set_train_fn_utils(Intercepting())
