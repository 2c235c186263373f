"""How each library runs a recipe.

A contender is a generator of epochs, and an epoch is an iterable of image batches. Whatever comes before the
first epoch, such as packing, is not timed. Libraries are imported inside, since any may be missing.
"""

import importlib.util
import itertools
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image

from benchmarks.recipes import MEAN, RECIPES, STD

BATCH = 64
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_MEAN_255, _STD_255 = np.multiply(MEAN, 255), np.multiply(STD, 255)

Epochs = Iterator[Iterable[Any]]


@dataclass(frozen=True)
class Job:
    work: Path  # shared by all rounds, so that packed files are written once
    recipe: str

    @property
    def photos(self) -> Path:
        """One class folder, in a folder of its own as ImageFolder needs."""
        return self.work / "photos" / "class"

    @property
    def transform(self) -> Any:
        return RECIPES[self.recipe]

    def stored(self, name: str, write: Callable[[str], object]) -> str:
        if not (self.work / name).exists():
            write(str(self.work / name))
        return str(self.work / name)


@dataclass(frozen=True)
class Contender:
    epochs: Callable[[Job], Epochs]
    league: str  # what it reads; only contenders in one league are compared
    library: str
    recipes: Sequence[str]

    @property
    def installed(self) -> bool:
        try:
            return importlib.util.find_spec(self.library) is not None
        except ModuleNotFoundError:  # the parent of a dotted name
            return False


CONTENDERS: dict[str, Contender] = {}


def contender(league: str, library: str = "torch", recipes: Sequence[str] = tuple(RECIPES)) -> Callable[[Any], Any]:
    def register(epochs: Callable[[Job], Epochs]) -> Any:
        CONTENDERS[epochs.__name__.replace("_", "-")] = Contender(epochs, league, library, recipes)
        return epochs

    return register


@contender("original bytes")
def tvprep_files(job: Job) -> Epochs:
    return _loader(job, job.photos.parent)


@contender("original bytes")
def tvprep_packed(job: Job) -> Epochs:
    return _loader(job, _packed(job, "default"))


@contender("original bytes")
def dataloader(job: Job) -> Epochs:
    return _dataloader(job, lambda path: job.transform(decode_image(path, "RGB")))


@contender("original bytes", "albumentations", ["train", "eval", "simclr"])
def albumentations(job: Job) -> Epochs:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network for a newer version
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    steps = [A.RandomResizedCrop(size=(224, 224)), A.HorizontalFlip()]
    if job.recipe == "eval":
        steps = [A.SmallestMaxSize(max_size=256), A.CenterCrop(height=224, width=224)]
    if job.recipe == "simclr":
        steps += [
            A.ColorJitter(brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur(blur_limit=(23, 23), sigma_limit=(0.1, 2.0), p=0.5),
        ]
    augment = A.Compose([*steps, A.Normalize(MEAN, STD), A.ToTensorV2()])
    return _dataloader(job, lambda path: augment(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"])


@contender("original bytes", "nvidia.dali", ["train", "eval", "randaugment"])
def dali(job: Job) -> Epochs:
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.auto_aug.rand_augment import rand_augment

    recipe, root = job.recipe, str(job.photos.parent)

    @pipeline_def(enable_conditionals=True)
    def define() -> Any:
        data = fn.readers.file(file_root=root, random_shuffle=True, name="reader")[0]
        if recipe == "eval":
            image, mirror = fn.resize(fn.decoders.image(data), resize_shorter=256), 0
        else:
            region = fn.decoders.image_random_crop(data, random_area=(0.08, 1.0))
            image, mirror = fn.resize(region, resize_x=224, resize_y=224), fn.random.coin_flip()
        if recipe == "randaugment":
            image = rand_augment(image, n=2, m=9, shape=[224, 224])
        return fn.crop_mirror_normalize(
            image, crop=(224, 224), mirror=mirror, mean=_MEAN_255.tolist(), std=_STD_255.tolist()
        )

    pipeline = define(batch_size=BATCH, num_threads=CORES, device_id=None)
    pipeline.build()
    while True:
        yield (pipeline.run()[0] for _ in range(0, pipeline.epoch_size("reader"), BATCH))


@contender("original bytes", "turboloader", ["train"])
def turboloader(job: Job) -> Epochs:
    from turboloader import DataLoader, ImageNetNormalize

    options = {"image_size": 224, "train_aug": True, "antialias": True, "output_format": "pytorch", "shuffle": True}
    return _forever(DataLoader(_tar(job), BATCH, CORES, transform=ImageNetNormalize(), **options), 0)


@contender("JPEG at quality 90")
def tvprep_q90(job: Job) -> Epochs:
    return _loader(job, _packed(job, "q90", max_side=500, quality=90))


@contender("JPEG at quality 90", "ffcv", ["train", "eval"])
def ffcv_q90(job: Job) -> Epochs:
    return _ffcv(job, "jpg")


@contender("stored pixels")
def tvprep_raw(job: Job) -> Epochs:
    return _loader(job, _packed(job, "raw", max_side=500, raw=True))


@contender("stored pixels", "ffcv", ["train", "eval"])
def ffcv_raw(job: Job) -> Epochs:
    return _ffcv(job, "raw")


@contender("stored pixels", "turboloader", ["train"])
def turboloader_raw(job: Job) -> Epochs:
    from turboloader import TblRawImageLoader, preprocess_to_tbl

    # It stores squares. This one has the area of a typical photo whose longer side is 500.
    path = job.stored("photos.tbl", lambda path: preprocess_to_tbl(_tar(job), path, image_size=416))
    return _forever(TblRawImageLoader(path, BATCH, image_size=224, train_aug=True, hflip_prob=0.5), 0)


@contender("Ray Data", "ray")
def tvprep_ray(job: Job) -> Epochs:
    from preprocessors.ray_data.demo_jobs import with_ours

    return _on_ray(job, with_ours)


@contender("Ray Data", "ray")
def tvprep_ray_packed(job: Job) -> Epochs:
    from preprocessors import TorchVisionPreprocessor, read_packed

    path = _packed(job, "default")
    return _on_ray(job, lambda _, transform: TorchVisionPreprocessor(["image"], transform).transform(read_packed(path)))


@contender("Ray Data", "ray")
def ray_by_hand(job: Job) -> Epochs:
    """Paths in the blocks, and one stage of the user's that reads, decodes and transforms."""
    from preprocessors import read_image_folder

    def build(folder: Path, transform: Any) -> Any:
        def stage(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            images = [transform(decode_image(str(path), "RGB")) for path in rows["image"]]
            return {"image": torch.stack(images).numpy()}

        return read_image_folder(folder).map_batches(stage, batch_size=BATCH)

    return _on_ray(job, build)


@contender("Ray Data", "ray")
def ray_builtin(job: Job) -> Epochs:
    from preprocessors.ray_data.demo_jobs import with_rays

    return _on_ray(job, with_rays)


@contender("decoded, one thread")
def tvprep_pipeline(job: Job) -> Epochs:
    from preprocessors import Pipeline

    return _in_memory(job, Pipeline(job.transform, threads=1))


@contender("decoded, one thread")
def torchvision(job: Job) -> Epochs:
    return _in_memory(job, lambda images: [job.transform(image) for image in images])


def _forever(loader: Iterable[Any], key: int | str) -> Epochs:
    while True:
        yield (batch[key] for batch in loader)


def _loader(job: Job, source: str | Path) -> Epochs:
    from preprocessors import Loader

    return _forever(Loader(source, job.transform, batch_size=BATCH, shuffle=True), "image")


def _packed(job: Job, name: str, **options: Any) -> str:
    from preprocessors import pack

    return job.stored(f"{name}.packed", lambda path: pack(job.photos.parent, path, progress=False, **options))


def _dataloader(job: Job, load: Callable[[str], Any]) -> Epochs:
    workers = {"num_workers": CORES, "persistent_workers": True, "multiprocessing_context": "fork"}
    dataset = ImageFolder(job.photos.parent, loader=load)
    return _forever(torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, **workers), 0)


def _tar(job: Job) -> str:
    def write(path: str) -> None:
        with tarfile.open(path, "w") as archive:
            for file in sorted(job.photos.iterdir()):
                archive.add(file, file.name)

    return job.stored("photos.tar", write)


def _ffcv(job: Job, write_mode: str) -> Epochs:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import CenterCropRGBImageDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage
    from ffcv.writer import DatasetWriter

    def write(path: str) -> None:
        fields = {"image": RGBImageField(write_mode, max_resolution=500, jpeg_quality=90), "label": IntField()}
        DatasetWriter(path, fields, num_workers=CORES).from_indexed_dataset(ImageFolder(job.photos.parent))

    steps = [RandomResizedCropRGBImageDecoder((224, 224)), RandomHorizontalFlip()]
    if job.recipe == "eval":
        steps = [CenterCropRGBImageDecoder((224, 224), ratio=224 / 256)]
    steps += [NormalizeImage(_MEAN_255, _STD_255, np.float32), ToTensor(), ToTorchImage()]
    path = job.stored(f"{write_mode}.beton", write)
    return _forever(Loader(path, BATCH, num_workers=CORES, order=OrderOption.RANDOM, pipelines={"image": steps}), 0)


def _on_ray(job: Job, build: Callable[[Path, Any], Any]) -> Epochs:
    from preprocessors.ray_data.demo_jobs import local_ray

    with local_ray():
        yield from _forever(build(job.photos, job.transform).iter_batches(batch_size=BATCH), "image")


def _in_memory(job: Job, transform: Callable[[list[torch.Tensor]], Any]) -> Epochs:
    torch.set_num_threads(1)
    images = [decode_image(str(file), "RGB") for file in sorted(job.photos.iterdir())[: 8 * BATCH]]
    batches = [images[start : start + BATCH] for start in range(0, len(images), BATCH)]
    return (map(transform, batches) for _ in itertools.count())
