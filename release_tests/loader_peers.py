"""Other loaders, for loader_figures.py. Each gives a function that yields one epoch, or raises ImportError."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.datasets import ImageFolder

MEAN, STD, SIZE, BATCH = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225], 224, 64
CORES = len(os.sched_getaffinity(0))

Epoch = Callable[[], Iterable[Any]]


def dataloader(folder: Path, transform: Any, **options: Any) -> Epoch:
    dataset = ImageFolder(folder, transform, **options)
    loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, num_workers=CORES, persistent_workers=True)
    return lambda: (images for images, _ in loader)


def albumentations(folder: Path) -> Epoch:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    steps = A.Compose([A.RandomResizedCrop((SIZE, SIZE)), A.HorizontalFlip(), A.Normalize(MEAN, STD)])
    return dataloader(
        folder,
        lambda image: torch.from_numpy(steps(image=image)["image"]).permute(2, 0, 1),
        loader=lambda path: cv2.imread(path, cv2.IMREAD_COLOR_RGB),
    )


def dali(folder: Path) -> Epoch:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None)
    def graph() -> Any:
        files, _ = fn.readers.file(file_root=str(folder), random_shuffle=True, name="files")
        images = fn.resize(fn.decoders.image_random_crop(files, random_area=[0.08, 1.0]), size=[SIZE, SIZE])
        levels = {"mean": [255 * mean for mean in MEAN], "std": [255 * std for std in STD]}
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **levels)

    pipe = graph()
    pipe.build()
    return lambda: (pipe.run()[0] for _ in range(pipe.epoch_size("files") // BATCH))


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
