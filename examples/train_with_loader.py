"""Pack pictures of stripes, and train a small network on them with a Loader.

python examples/train_with_loader.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torchvision.transforms import v2

from preprocessors import Loader, pack

CLASSES = ["across", "down", "checked"]


def draw(count: int, seed: int) -> list[tuple[np.ndarray, int]]:
    rng, rows = np.random.default_rng(seed), []
    for i in range(count):
        y, x = np.sin(np.mgrid[:40, :40] * rng.uniform(0.6, 1.2) + rng.uniform(0, 6))
        pattern = [y, x, x * y][i % 3][..., None] * rng.uniform(50, 100, 3)
        rows.append(((128 + pattern + rng.normal(0, 15, pattern.shape)).clip(0, 255).astype(np.uint8), i % 3))
    return rows


def main(folder: Path) -> float:
    pack(draw(600, seed=0), folder / "train", quality=90, classes=CLASSES, progress=False)
    pack(draw(150, seed=1), folder / "valid", quality=90, classes=CLASSES, progress=False)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    finish = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]
    crop = v2.RandomResizedCrop(16, scale=(0.3, 1))
    augment = v2.Compose([v2.ToImage(), crop, v2.RandomHorizontalFlip(), *finish])
    centre = v2.Compose([v2.ToImage(), v2.Resize(28), v2.CenterCrop(24), *finish])
    train = Loader(folder / "train", augment, batch_size=32, shuffle=True, seed=0, device=device, as_tuple=True)
    valid = Loader(folder / "valid", centre, batch_size=64, device=device, as_tuple=True)

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, len(CLASSES))).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(4):
        if epoch == 2:
            crop.size = (24, 24)  # takes effect from the next batch
        for images, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        with torch.no_grad():
            accuracy = torch.cat([model(images).argmax(1) == labels for images, labels in valid]).float().mean().item()
        print(f"epoch {epoch}: accuracy {accuracy:.2f}")
    return accuracy


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
