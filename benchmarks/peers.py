"""The other libraries that need no Ray, each at its best."""

import os
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image

from benchmarks import catalogue, storage
from benchmarks.job import CORES, Job, Pass, Rows, passes, peer
from benchmarks.recipes import MEAN, STD

_MEAN_255, _STD_255 = np.multiply(MEAN, 255), np.multiply(STD, 255)


def in_workers(job: Job, dataset: Any, **options: Any) -> DataLoader:
    workers = {"num_workers": CORES, "persistent_workers": True, "multiprocessing_context": "fork"}
    return DataLoader(dataset, job.batch, not isinstance(dataset, IterableDataset), **workers, **options)


def _over_files(job: Job, load: Callable[[str], Any]) -> Pass:
    return passes(in_workers(job, ImageFolder(job.folder, loader=load)), 0)


def _in_a_loop(job: Job, load: Callable[[Any], torch.Tensor], samples: list[Any]) -> Pass:
    """The results are not even stacked."""
    torch.set_num_threads(1)
    batches = job.batches(samples)
    return lambda: (list(map(load, batch)) for batch in batches)


def _with_opencv(job: Job) -> Callable[[str], torch.Tensor]:
    import cv2

    augment = catalogue.for_albumentations(job.recipe)
    return lambda path: augment(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"]


@peer("DataLoader")
def dataloader(job: Job) -> Pass:
    return _over_files(job, catalogue.on_file(job.recipe, job.transform))


@peer("DataLoader")
def wide_dataloader(job: Job) -> Pass:
    load = catalogue.on_file(job.recipe, job.transform)
    return passes(in_workers(job, Rows(job.paths, lambda path: {"image": load(path), **storage.COLUMNS})), "image")


@peer("DataLoader")
def dataloader_in_memory(job: Job) -> Pass:
    """Rows that need no work are fastest without workers."""
    rows = storage.tensors(job)
    if job.transform is None:
        return passes(DataLoader(rows, job.batch, shuffle=True), 0)
    return passes(in_workers(job, Rows(rows, lambda row: (job.transform(row[0]), row[1]))), 0)


@peer("Albumentations", "albumentations")
def albumentations(job: Job) -> Pass:
    return _over_files(job, _with_opencv(job))


@peer("torchvision")
def torchvision_loop(job: Job) -> Pass:
    return _in_a_loop(job, catalogue.on_file(job.recipe, job.transform), job.paths)


@peer("Albumentations", "albumentations")
def albumentations_loop(job: Job) -> Pass:
    return _in_a_loop(job, _with_opencv(job), job.paths)


@peer("torchvision")
def torchvision_on_tensors(job: Job) -> Pass:
    return _in_a_loop(job, job.transform, [decode_image(path, "RGB") for path in job.paths])


@peer("Albumentations", "albumentations")
def albumentations_on_arrays(job: Job) -> Pass:
    augment = catalogue.for_albumentations(job.recipe)
    return _in_a_loop(job, lambda image: augment(image=image)["image"], storage.arrays(job))


@peer("DALI", "nvidia.dali")
def dali(job: Job) -> Pass:
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.auto_aug.rand_augment import rand_augment
    from nvidia.dali.types import DALIDataType

    recipe, root = job.recipe, str(job.folder)
    side = {"cifar": 32, "small": 96}.get(recipe, 224)

    @pipeline_def(enable_conditionals=True)
    def define() -> Any:
        data, mirror = fn.readers.file(file_root=root, random_shuffle=True)[0], fn.random.coin_flip()
        if recipe == "eval":
            image, mirror = fn.resize(fn.decoders.image(data), resize_shorter=256), 0
        elif recipe == "cifar":
            corner = fn.cast(fn.random.uniform(values=list(range(-4, 5)), shape=[2]), dtype=DALIDataType.INT32)
            image = fn.slice(fn.decoders.image(data), start=corner, shape=[32, 32], out_of_bounds_policy="pad")
        else:
            region = fn.decoders.image_random_crop(data, random_area=(0.08, 1.0))
            image = fn.resize(region, resize_x=side, resize_y=side)
        if recipe == "randaugment":
            image = rand_augment(image, n=2, m=9, shape=[side, side])
        normal = {"mean": _MEAN_255.tolist(), "std": _STD_255.tolist()}
        return fn.crop_mirror_normalize(image, crop=(side, side), mirror=mirror, **normal)

    pipeline = define(batch_size=job.batch, num_threads=CORES, device_id=None)
    pipeline.build()
    return lambda: (pipeline.run()[0] for _ in range(0, job.rows, job.batch))


def _one_tar(job: Job) -> str:
    def write(path: Path) -> None:
        with tarfile.open(path, "w") as tar:
            for file in job.paths:
                tar.add(file, os.path.basename(file))

    return str(job.stored("images.tar", write))


@peer("TurboLoader", "turboloader")
def turboloader(job: Job) -> Pass:
    from turboloader import DataLoader, ImageNetNormalize

    options = {"image_size": 224, "train_aug": True, "antialias": True, "output_format": "pytorch", "shuffle": True}
    return passes(DataLoader(_one_tar(job), job.batch, CORES, transform=ImageNetNormalize(), **options), 0)


@peer("TurboLoader", "turboloader")
def turboloader_raw(job: Job) -> Pass:
    from turboloader import TblRawImageLoader, preprocess_to_tbl

    # It stores squares. This one has the area of a typical photo whose longer side is 500.
    path = job.stored("raw.tbl", lambda path: preprocess_to_tbl(_one_tar(job), str(path), image_size=416))
    return passes(TblRawImageLoader(str(path), job.batch, image_size=224, train_aug=True, hflip_prob=0.5), 0)


def _write_beton(job: Job, path: Path, write_mode: str) -> None:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    fields = {"image": RGBImageField(write_mode, max_resolution=500, jpeg_quality=90), "label": IntField()}
    DatasetWriter(str(path), fields, num_workers=CORES).from_indexed_dataset(ImageFolder(job.folder), chunksize=32)


def _ffcv(job: Job, write_mode: str) -> Pass:
    from ffcv import Loader, transforms
    from ffcv.fields import decoders
    from ffcv.loader import OrderOption

    steps = [decoders.RandomResizedCropRGBImageDecoder((224, 224))]
    if job.recipe == "cifar":
        steps = [decoders.SimpleRGBImageDecoder(), transforms.RandomTranslate(4)]
    steps += [transforms.RandomHorizontalFlip(), transforms.NormalizeImage(_MEAN_255, _STD_255, np.float32)]
    steps += [transforms.ToTensor(), transforms.ToTorchImage()]
    path = job.stored(f"{write_mode}.beton", lambda path: _write_beton(job, path, write_mode))
    return passes(Loader(str(path), job.batch, CORES, order=OrderOption.RANDOM, pipelines={"image": steps}), 0)


@peer("FFCV", "ffcv")
def ffcv_q90(job: Job) -> Pass:
    return _ffcv(job, "jpg")


@peer("FFCV", "ffcv")
def ffcv_raw(job: Job) -> Pass:
    return _ffcv(job, "raw")


@peer("FFCV", "ffcv")
def ffcv_writer(job: Job) -> Pass:
    def write() -> list[range]:
        _write_beton(job, job.work / "rewritten.beton", "jpg")
        return [range(job.rows)]

    return write


@peer("WebDataset", "webdataset")
def webdataset(job: Job) -> Pass:
    from webdataset import WebDataset

    load, shards = catalogue.on_bytes(job.transform), sorted(map(str, storage.tars(job).iterdir()))
    rows = WebDataset(shards, shardshuffle=len(shards)).shuffle(500)
    return passes(in_workers(job, rows.map(lambda row: (load(row["jpg"]), int(row["cls"])))), 0)


@peer("datasets", "datasets")
def hugging_face(job: Job) -> Pass:
    from datasets import Dataset

    load, files = catalogue.on_bytes(job.transform), sorted(map(str, storage.parquet(job).iterdir()))
    rows = Dataset.from_parquet(files, cache_dir=str(job.work / "arrow"))
    rows.set_transform(lambda some: {"image": [load(cell["bytes"]) for cell in some["image"]]})
    return passes(in_workers(job, rows), "image")
