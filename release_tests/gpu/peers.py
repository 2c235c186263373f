"""What a user would otherwise run. Each gives normalised float32 batches on the device, with a draw for each row."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.transforms import v2

from benchmarks.recipes import MEAN, RECIPES, STD

Batches = Iterator[torch.Tensor]


def forever(make: Callable[[], Any]) -> Iterator[Any]:
    while True:
        yield make()


def torchvision(recipe: str, batch: torch.Tensor) -> Batches:
    return forever(lambda: _row_by_row(recipe, batch))


def kornia(recipe: str, batch: torch.Tensor) -> Batches:
    import kornia.augmentation as K

    # Its default mode slices in a Python loop; this one is batched. Neither antialiases.
    steps = [K.RandomResizedCrop((224, 224), cropping_mode="resample"), K.RandomHorizontalFlip()]
    if recipe == "simclr":
        steps += [K.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8), K.RandomGrayscale(p=0.2)]
        steps.append(K.RandomGaussianBlur(23, (0.1, 2.0)))
    elif recipe == "randaugment":  # It chooses the operations once for the batch, which favours it.
        steps.append(K.auto.RandAugment(2, 9))
    module = torch.nn.Sequential(*steps, K.Normalize(MEAN, STD)).to(batch.device)
    return forever(torch.no_grad()(lambda: module(batch / 255)))


def dataloader(paths: list[Path], batch_size: int, cores: int, device: torch.device) -> Batches:
    """At its best: bytes leave the workers, and the GPU makes the floats."""
    augment, normalise = _halves("train")
    rows = _Rows(paths, augment)
    sampler = torch.utils.data.RandomSampler(rows, replacement=True, num_samples=10**9)
    options: dict[str, Any] = {"sampler": sampler, "num_workers": cores, "pin_memory": device.type == "cuda"}
    loader = torch.utils.data.DataLoader(rows, batch_size, **options)
    return (normalise(batch.to(device, non_blocking=True)) for batch in loader)


def torchcodec(paths: list[Path], device: torch.device) -> Batches:
    """The files of one batch are in memory already, which favours it."""
    from torchcodec.decoders import decode_jpeg

    files = [torch.from_numpy(np.fromfile(path, np.uint8)) for path in paths]
    return forever(lambda: _row_by_row("train", decode_jpeg(files, mode="RGB", device=device)))


def _halves(recipe: str) -> tuple[v2.Compose, v2.Compose]:
    steps = RECIPES[recipe].transforms
    return v2.Compose(steps[1:-2]), v2.Compose(steps[-2:])


def _row_by_row(recipe: str, images: Iterable[torch.Tensor]) -> torch.Tensor:
    """On a whole batch, torchvision would make one draw for all rows."""
    augment, normalise = _halves(recipe)
    return normalise(torch.stack([augment(image) for image in images]))


class _Rows(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, paths: list[Path], transform: v2.Compose) -> None:
        from torchvision.io import decode_image

        self.paths, self.transform, self.decode = paths, transform, decode_image

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> torch.Tensor:
        with warnings.catch_warnings(action="ignore"):  # deprecated, but faster than Pillow
            return self.transform(self.decode(str(self.paths[row]), mode="RGB"))
