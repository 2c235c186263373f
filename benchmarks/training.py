"""Ingest into two Ray Train workers, which run an epoch whenever they are told to."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

import preprocessors
from benchmarks import catalogue
from benchmarks.job import Contender, Job, Pass, passes, peer
from benchmarks.on_ray import Reader, start_ray

WORKERS = 2


def _passes(job: Job, make_trainer: Callable[..., Any], **scaling: Any) -> Pass:
    import ray.train
    from ray.util.queue import Queue

    *orders, counts = (Queue(actor_options={"num_cpus": 0}) for _ in range(WORKERS + 1))
    size = job.batch

    def loop() -> None:
        one_pass = passes(ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=size), "image")
        while orders[ray.train.get_context().get_world_rank()].get():
            counts.put(sum(map(len, one_pass())))

    def tell(go: bool) -> None:
        for order in orders:
            order.put(go)

    def one_pass() -> list[range]:
        tell(True)
        return [range(counts.get(timeout=300)) for _ in orders]

    run = ray.train.RunConfig(storage_path=str(job.work / "runs"))
    trainer = make_trainer(loop, scaling_config=ray.train.ScalingConfig(num_workers=WORKERS, **scaling), run_config=run)
    (fitting := threading.Thread(target=trainer.fit, daemon=True)).start()
    job.exits.callback(fitting.join, 30)
    job.exits.callback(tell, False)
    return one_pass


def trainer(read: Reader) -> Contender:
    def build(job: Job) -> Pass:
        given = {"preprocessor": preprocessors.TorchVisionPreprocessor(["image"], job.transform)}
        given |= {"datasets": {"train": read(job)}}
        return _passes(job, functools.partial(preprocessors.TorchTrainer, **given))

    return build


@peer("Ray by hand", "ray")
def by_hand(job: Job) -> Pass:
    """It shuffles only paths, and its tasks get every CPU."""
    from ray.train.torch import TorchTrainer

    load = catalogue.on_file(job.recipe, job.transform)

    def stage(rows: dict[str, Any]) -> dict[str, Any]:
        torch.set_num_threads(1)
        return {"image": torch.stack([load(str(path)) for path in rows["item"]]).numpy()}

    paths = start_ray(job).data.from_items(job.paths, override_num_blocks=16).randomize_block_order()
    make = functools.partial(TorchTrainer, datasets={"train": paths.map_batches(stage, batch_size=job.batch)})
    return _passes(job, make, resources_per_worker={"CPU": 0, "memory": 1})
