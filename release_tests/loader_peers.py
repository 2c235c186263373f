"""Other loaders, for loader_figures.py. Each gives a function that yields one epoch, or raises ImportError."""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from contenders import BATCH, CONTENDERS, CORES, Job
from torchvision.datasets import ImageFolder

from benchmarks.recipes import MEAN, STD

Epoch = Callable[[], Iterable[Any]]


def dataloader(folder: Path, transform: Any, **options: Any) -> Epoch:
    dataset = ImageFolder(folder, transform, **options)
    loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, num_workers=CORES, persistent_workers=True)
    return lambda: (images for images, _ in loader)


def contender(name: str, job: Job) -> Epoch:
    """One of the benchmark's. It is built here, so that the first epoch's time leaves that out."""
    epochs = CONTENDERS[name].epochs(job)
    return itertools.chain([next(epochs)], epochs).__next__


def ffcv_write(dataset: Any, path: Path, **options: Any) -> None:
    from ffcv import fields, writer

    columns = {"image": fields.RGBImageField(**options), "label": fields.IntField()}
    writer.DatasetWriter(str(path), columns, num_workers=CORES).from_indexed_dataset(dataset)


def ffcv_small(path: Path, batch_size: int) -> Epoch:
    """A crop of the image padded by 4, a flip and normalising."""
    from ffcv import Loader, transforms
    from ffcv.fields.decoders import SimpleRGBImageDecoder
    from ffcv.loader import OrderOption

    steps = [SimpleRGBImageDecoder(), transforms.RandomTranslate(4), transforms.RandomHorizontalFlip()]
    steps += [transforms.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32)]
    steps += [transforms.ToTensor(), transforms.ToTorchImage()]
    loader = Loader(str(path), batch_size, CORES, order=OrderOption.RANDOM, pipelines={"image": steps})
    return lambda: (images for images, _ in loader)
