"""Train a small network to segment, from a folder of images and a folder of masks with the same names.

python examples/segment_two_folders.py [IMAGES MASKS --classes N] [--suffix _mask] [--size 256] [--device cuda]

Without folders it draws pictures of discs and squares.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision.transforms import v2

from preprocessors import Folder, Loader, Mask

IGNORED = 255  # in masks, and where a crop overhangs its image


def draw(images: Path, masks: Path, count: int = 80) -> None:
    rng, colours = np.random.default_rng(0), np.array([[90, 110, 90], [200, 80, 60], [60, 90, 200]])
    images.mkdir(), masks.mkdir()
    for i in range(count):
        mask = Image.new("L", tuple(rng.integers(48, 72, 2).tolist()))
        pen = ImageDraw.Draw(mask)
        for label, shape in enumerate((pen.ellipse, pen.rectangle), start=1):
            corner = rng.integers(0, 30, 2)
            shape([*corner, *corner + rng.integers(14, 28)], fill=label)
        pixels = colours[np.asarray(mask)] + rng.normal(0, 25, (mask.height, mask.width, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(images / f"{i}.jpg")
        mask.save(masks / f"{i}.png")


def train(source: dict, classes: int, size: int, epochs: int, device: str) -> None:
    finish = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]
    resize, crop = v2.RandomResize(size * 3 // 4, size * 2), v2.RandomCrop(size, pad_if_needed=True)
    augment = v2.Compose([v2.ToImage(), resize, crop, v2.RandomHorizontalFlip(), v2.ColorJitter(0.2), *finish])
    whole = v2.Compose([v2.ToImage(), v2.Resize((size, size)), *finish])

    options = {"batch_size": 8, "targets": {"mask": Mask(fill=IGNORED)}, "device": device, "as_tuple": True}
    rows = np.arange(len(Loader(source, **options).dataset))
    training = Loader(source, augment, indices=rows[rows % 5 > 0], shuffle=True, **options)
    validation = Loader(source, whole, indices=rows[::5], **options)

    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=2, dilation=2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Conv2d(16, classes, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(epochs):
        for images, masks in training:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), masks.long(), ignore_index=IGNORED).backward()
            optimizer.step()
        counts = torch.zeros(classes * classes, device=device)
        with torch.no_grad():
            for images, masks in validation:
                pairs = masks.long() * classes + model(images).argmax(1)
                counts += pairs[masks != IGNORED].bincount(minlength=len(counts))
        confusion = counts.view(classes, classes)
        overlaps = confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())
        print(f"epoch {epoch}: mean IoU {overlaps.nanmean():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", nargs="?")
    parser.add_argument("masks", nargs="?", help="grey or palette PNGs of class numbers")
    parser.add_argument("--suffix", default="", help="what the masks' names have beyond the images'")
    parser.add_argument("--classes", type=int, default=3)
    parser.add_argument("--size", type=int, default=48)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if arguments.images and not arguments.masks:
        parser.error("Name the folder of masks too.")

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as drawn:
        images, masks = arguments.images or Path(drawn, "images"), arguments.masks or Path(drawn, "masks")
        if not arguments.images:
            draw(images, masks)
        source = {"image": images, "mask": Folder(masks, suffix=arguments.suffix)}
        train(source, arguments.classes, arguments.size, arguments.epochs, arguments.device)


if __name__ == "__main__":
    main()
