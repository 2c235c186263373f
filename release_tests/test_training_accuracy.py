"""examples/train_with_ray.py reaches its stated accuracy, and the same as on torch's DataLoader.

pytest -s release_tests/test_training_accuracy.py
"""

import json
import statistics
import sys
from pathlib import Path

import pytest
import ray.train.torch
import torch
from ray import cloudpickle
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.datasets import ImageFolder

from examples import train_with_ray as example
from preprocessors import TorchTrainer, TorchVisionPreprocessor
from preprocessors.ray_data.demo_jobs import local_ray

SEEDS = 5


@pytest.fixture(scope="module", autouse=True)
def cluster():
    cloudpickle.register_pickle_by_value(sys.modules[example.__name__])
    with local_ray():
        yield


def test_the_example_reaches_its_stated_accuracy(tmp_path):
    assert example.main(tmp_path) >= 0.97


def test_accuracy_matches_a_dataloader(tmp_path):
    def from_dataloader(name, transform, epoch):
        rows = ImageFolder(tmp_path / name, transform)
        sampler = DistributedSampler(rows, shuffle=name == "train", seed=epoch)
        return ({"image": x, "label": y} for x, y in DataLoader(rows, example.BATCH_SIZE, sampler=sampler))

    def from_tvprep(name, transform, epoch):
        """Its epochs go on counting, so each seed's run has other orders and draws."""
        return ray.train.get_dataset_shard(name).iter_torch_batches(batch_size=example.BATCH_SIZE)

    def loop():
        scores = {"tvprep": [], "DataLoader": []}
        for seed in range(SEEDS):
            for name, batches in zip(scores, (from_tvprep, from_dataloader), strict=True):
                torch.manual_seed(2 * seed + ray.train.get_context().get_world_rank())  # DDP takes rank 0's weights
                model = ray.train.torch.prepare_model(example.network())
                optimizer = torch.optim.Adam(model.parameters())
                for epoch in range(example.EPOCHS):
                    train = batches("train", example.AUGMENT, seed * example.EPOCHS + epoch)
                    example.train_epoch(model, optimizer, train, epoch)
                scores[name].append(example.accuracy(model.module, batches("valid", example.CENTRE, 0)))
        if ray.train.get_context().get_world_rank() == 0:
            Path(tmp_path, "scores.json").write_text(json.dumps(scores))

    TorchTrainer(
        loop,
        datasets={
            "train": example.draw(tmp_path / "train", 1500, 0),
            "valid": example.draw(tmp_path / "valid", 900, 1),
        },
        preprocessor={
            "train": TorchVisionPreprocessor(["image"], example.AUGMENT, seed=0),
            "valid": TorchVisionPreprocessor(["image"], example.CENTRE),
        },
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(tmp_path / "runs")),
    ).fit()
    scores = json.loads((tmp_path / "scores.json").read_text())
    for name, values in scores.items():
        print(f"{name:12}mean {statistics.mean(values):.3f}  " + " ".join(f"{value:.3f}" for value in values))
    assert min(scores["tvprep"]) >= 0.97
    assert abs(statistics.mean(scores["tvprep"]) - statistics.mean(scores["DataLoader"])) <= 0.01
