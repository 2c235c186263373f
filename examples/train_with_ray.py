"""Train a small network on two Ray Train workers, then run batch inference from its checkpoint.

python examples/train_with_ray.py

It draws its own pictures of circles, squares and triangles, and reaches at least 97% on new ones.
"""

import tempfile
from pathlib import Path

import numpy as np
import ray.train.torch
import torch
from PIL import Image, ImageDraw
from ray.train import Checkpoint, RunConfig, ScalingConfig
from torch import nn
from torchvision.transforms import v2

from preprocessors import TorchTrainer, TorchVisionPreprocessor, pack, predict, read_image_folder

CORNERS = {"circle": 40, "square": 4, "triangle": 3}
EPOCHS, BATCH_SIZE = 12, 32

_FINISH = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]
AUGMENT = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(24, scale=(0.7, 1)), v2.RandomHorizontalFlip(), *_FINISH])
CENTRE = v2.Compose([v2.ToImage(), v2.Resize(26), v2.CenterCrop(24), *_FINISH])


def draw(folder: Path, count: int, seed: int) -> Path:
    rng = np.random.default_rng(seed)
    for name, corners in CORNERS.items():
        (folder / name).mkdir(parents=True)
        for number in range(count // len(CORNERS)):
            picture = Image.fromarray(rng.integers(0, 130, (48, 48, 3), np.uint8))
            circle = (*rng.uniform(20, 28, 2).tolist(), rng.uniform(10, 16))
            colour = tuple(rng.integers(120, 256, 3).tolist())
            ImageDraw.Draw(picture).regular_polygon(circle, corners, rng.uniform(0, 360), colour)
            picture.save(folder / name / f"{number:04}.jpg", quality=90)
    return folder


def network() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in [(3, 16, 1), (16, 32, 2), (32, 32, 2), (32, 32, 1)]:
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(CORNERS)))


def train_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, batches, epoch: int) -> None:
    optimizer.param_groups[0]["lr"] = 0.02 * (1 - epoch / EPOCHS) ** 2  # near 0 at the end, so that it settles
    model.train()
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
        optimizer.step()


@torch.no_grad()
def accuracy(model: nn.Module, batches) -> float:
    """Ranks may have different numbers of batches here, so they add up only at the end."""
    model.eval()
    counts = torch.zeros(2, device=ray.train.torch.get_device())
    for batch in batches:
        counts[0] += (model(batch["image"]).argmax(1) == batch["label"]).sum()
        counts[1] += len(batch["label"])
    torch.distributed.all_reduce(counts)
    return (counts[0] / counts[1]).item()


def loop() -> None:
    """Nothing in it is tvprep's."""
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(network())
    optimizer, start = torch.optim.Adam(model.parameters()), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as path:
            saved = torch.load(f"{path}/state.pt", map_location="cpu")
        model.module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        start = saved["epoch"] + 1

    train, valid = (ray.train.get_dataset_shard(name) for name in ("train", "valid"))
    for epoch in range(start, EPOCHS):
        train_epoch(model, optimizer, train.iter_torch_batches(batch_size=BATCH_SIZE), epoch)
        metrics = {"accuracy": accuracy(model.module, valid.iter_torch_batches(batch_size=128))}
        with tempfile.TemporaryDirectory() as path:
            checkpoint = None
            if ray.train.get_context().get_world_rank() == 0:
                state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
                torch.save(state, f"{path}/state.pt")
                checkpoint = Checkpoint.from_directory(path)
            ray.train.report(metrics, checkpoint=checkpoint)


def main(folder: Path) -> float:
    pack(draw(folder / "train", 1500, seed=0), folder / "packed", progress=False)
    result = TorchTrainer(
        loop,
        datasets={"train": folder / "packed", "valid": draw(folder / "valid", 300, seed=1)},
        preprocessor={
            "train": TorchVisionPreprocessor(["image"], AUGMENT, seed=0),
            "valid": TorchVisionPreprocessor(["image"], CENTRE),
        },
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(folder / "runs")),
    ).fit()

    model = network()
    with result.checkpoint.as_directory() as path:
        model.load_state_dict(torch.load(f"{path}/state.pt", map_location="cpu")["model"])
    new = read_image_folder(draw(folder / "new", 300, seed=2))
    answers = predict(new, model, preprocessor=result.checkpoint).take_all()
    right = float(np.mean([row["prediction"].argmax() == row["label"] for row in answers]))
    print(f"accuracy {result.metrics['accuracy']:.3f} in validation, and {right:.3f} on new pictures")
    return right


if __name__ == "__main__":
    ray.init(address="local")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
