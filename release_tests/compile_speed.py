"""Time `compile` beside the transform that it stands in for: single calls, and a multi-crop class in both loaders.

python release_tests/compile_speed.py PHOTOS [calls | dino]
"""

import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from preprocessors import Loader, compile

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
ROWS, ROUNDS = 512, 3


class SometimesBlur:
    def __init__(self, p):
        self.p = p

    def __call__(self, image):
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2))) if random.random() < self.p else image


def view(size, scale, *last):
    crop = v1.RandomResizedCrop(size, scale, interpolation=v1.InterpolationMode.BICUBIC)
    colour = v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), v1.RandomGrayscale(0.2)
    return v1.Compose([crop, v1.RandomHorizontalFlip(), *colour, *last, v1.ToTensor(), v1.Normalize(MEAN, STD)])


class MultiCrop:
    """DINO's two large views and eight small ones, with `wrap` around each of its three pipelines."""

    def __init__(self, wrap):
        solarize = v1.Lambda(lambda image: ImageOps.solarize(image) if random.random() < 0.2 else image)
        self.large = (
            wrap(view(224, (0.4, 1), SometimesBlur(1))),
            wrap(view(224, (0.4, 1), SometimesBlur(0.1), solarize)),
        )
        self.small = wrap(view(96, (0.05, 0.4), SometimesBlur(0.5)))

    def __call__(self, image):
        return [each(image) for each in self.large] + [self.small(image) for _ in range(8)]


def medians(contenders):
    """Seconds, over rounds in turn, after one that is not counted."""
    rounds = [[seconds(each) for each in contenders] for _ in range(1 + ROUNDS)]
    return [statistics.median(own) for own in zip(*rounds[1:], strict=True)]


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def dino(paths):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "0").mkdir()
        for row in range(ROWS):
            shutil.copy(paths[row % len(paths)], Path(folder) / "0" / f"{row}.jpg")
        datasets = [ImageFolder(folder, MultiCrop(wrap)) for wrap in (lambda transform: transform, compile)]
        options = {"shuffle": True, "num_workers": 2, "persistent_workers": True}
        loaders = [torch.utils.data.DataLoader(dataset, 64, **options) for dataset in datasets]
        loaders.append(Loader(folder, MultiCrop(compile), batch_size=64, shuffle=True))
        plain, *others = medians([lambda loader=loader: sum(1 for _ in loader) for loader in loaders])
    print(f"dino: {ROWS / plain:.0f} images/s as written in a DataLoader")
    for name, fast in zip(("a DataLoader", "a Loader"), others, strict=True):
        print(f"compiled, in {name}: {ROWS / fast:.0f}, which is {plain / fast:.2f}x")


def with_targets(image):
    size = image.height, image.width
    boxes = tv_tensors.BoundingBoxes([[5, 5, 60, 70], [20, 30, 90, 80]], format="XYXY", canvas_size=size)
    return image, {"boxes": boxes, "mask": tv_tensors.Mask(torch.zeros(size, dtype=torch.uint8))}


def calls(paths):
    torch.set_num_threads(1)
    loaded = [Image.open(path).convert("RGB") for path in paths]
    finish = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)
    crop = v2.RandomResizedCrop(96), v2.RandomHorizontalFlip()
    cifar = v2.Compose([v2.RandomCrop(32, padding=4), crop[1], *finish])
    evaluation = v2.Compose([v2.Resize(256), v2.CenterCrop(224), *finish])
    tensors, small = [v2.functional.pil_to_tensor(each) for each in loaded], [each.resize((32, 32)) for each in loaded]
    annotated, colour = list(map(with_targets, loaded)), [path for path in paths if Image.open(path).mode == "RGB"]
    for name, transform, samples in [
        ("96-pixel crop and flip, PIL image", v2.Compose([*crop, *finish]), lambda: loaded),
        ("the same, tensor", v2.Compose([*crop, *finish]), lambda: tensors),
        ("the same, opened JPEG", v2.Compose([*crop, *finish]), lambda: map(Image.open, colour)),
        (
            "the same at 512, with boxes and a mask",
            v2.Compose([v2.RandomResizedCrop(512), crop[1], *finish]),
            lambda: annotated,
        ),
        ("DINO's small view", view(96, (0.05, 0.4), SometimesBlur(0.5)), lambda: loaded),
        ("RandAugment at 96", v2.Compose([*crop, v2.RandAugment(), *finish]), lambda: loaded),
        ("CIFAR's padded crop and flip", cifar, lambda: small),
        ("resize and centre crop to 224, opened JPEG", evaluation, lambda: map(Image.open, colour)),
    ]:
        works = [
            lambda f=f, samples=samples: sum(1 for _ in map(f, samples())) for f in (transform, compile(transform))
        ]
        plain, fast = (1e6 * each / len(list(samples())) for each in medians(works))
        print(f"{name:45} {plain:6.0f} µs {fast:6.0f} µs {plain / fast:5.1f}x")


if __name__ == "__main__":
    photos = sorted(path for path in Path(sys.argv[1]).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    for name in sys.argv[2:] or ["calls", "dino"]:
        {"calls": calls, "dino": dino}[name](photos[:200])
