"""A Loader beside a DataLoader with a worker for each core, on datasets and folders as people have them.

python release_tests/dataset_speed.py PHOTOS [CASE...] [--coco JSON IMAGES] [--rows 1024] [--seconds 1]
"""

import argparse
import io
import itertools
import json
import shutil
import sqlite3
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate, get_worker_info
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

from preprocessors import ExtraImage, Loader, mix, pack
from preprocessors.storage.machine import usable_cores

FINISH = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]
TRAIN = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *FINISH])
SMALL = v2.Compose([v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), *FINISH])
BUCKETS = [(224, 224), (192, 256), (256, 192), (160, 320)]
DETECT = v2.Compose([v2.RandomResizedCrop(320), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes(), *FINISH])


class Made(Dataset):
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return self.make(i)


class InDatabase(Dataset):
    """Each worker opens a connection of its own, as for HDF5 or LMDB."""

    def __init__(self, path, count, transform=None):
        self.path, self.count, self.transform, self.connections = path, count, transform, {}

    def __len__(self):
        return self.count

    def __getitems__(self, numbers):
        if (worker := get_worker_info().id) not in self.connections:
            self.connections[worker] = sqlite3.connect(self.path)
        query = f"select data, rowid from files where rowid in ({','.join(str(i + 1) for i in numbers)})"
        rows = [(rgb(io.BytesIO(data)), row) for data, row in self.connections[worker].execute(query)]
        return [(self.transform(image), row) for image, row in rows] if self.transform else rows


class Streamed(IterableDataset):
    def __init__(self, paths, read):
        self.paths, self.read = paths, read

    def __len__(self):
        return len(self.paths)

    def __iter__(self):
        worker = get_worker_info()
        return map(self.read, self.paths[worker.id :: worker.num_workers] if worker else self.paths)


def rgb(file):
    return Image.open(file).convert("RGB")


def unzipped(rows):
    return tuple(zip(*rows, strict=True))


class Cases:
    """Each gives the Loader's arguments, and the DataLoader's dataset."""

    def __init__(self, photos, work, rows, coco):
        found = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        self.work, self.count, self.coco, self.kinds = work, rows, coco, len(found)
        self.paths = [work / f"images/a/{i:06}.jpg" for i in range(rows)]
        self.paths[0].parent.mkdir(parents=True)
        for path, photo in zip(self.paths, itertools.cycle(found)):
            shutil.copy(photo, path)
        self.pixels = np.random.default_rng(0).integers(0, 256, (10 * rows, 32, 32, 3), np.uint8)
        self.plain = Made(rows, lambda i: (TRAIN(rgb(self.paths[i])), i))

    def opened(self):
        return (Made(self.count, lambda i: (Image.open(self.paths[i]), i)), TRAIN), self.plain

    def converted(self):
        return (Made(self.count, lambda i: (rgb(self.paths[i]), i)), TRAIN), self.plain

    def transform_inside(self):
        return (self.plain,), self.plain

    def image_folder(self):
        return (dataset := datasets.ImageFolder(self.work / "images", TRAIN),), dataset

    def hugging_face(self):
        import datasets

        files = {"image": [path.read_bytes() for path in self.paths], "label": range(self.count)}
        rows = datasets.Dataset.from_dict(files).cast_column("image", datasets.Image()).shuffle(0)
        return (rows, TRAIN), rows.with_transform(
            lambda b: b | {"image": [TRAIN(x.convert("RGB")) for x in b["image"]]}
        )

    def database(self):
        with sqlite3.connect(path := self.work / "files.db") as connection:
            connection.execute("create table files (data blob)")
            connection.executemany("insert into files values (?)", ([each.read_bytes()] for each in self.paths))
        connection.close()
        return (InDatabase(path, self.count), TRAIN), InDatabase(path, self.count, TRAIN)

    def cifar(self):
        dataset = datasets.CIFAR10.__new__(datasets.CIFAR10)
        datasets.VisionDataset.__init__(dataset, transform=SMALL)
        dataset.data, dataset.targets = self.pixels, [0] * len(self.pixels)
        return (dataset,), dataset

    def arrays(self):
        transform, count = v2.Compose(FINISH), len(self.pixels)
        return (Made(count, lambda i: (self.pixels[i], i)), transform), Made(
            count, lambda i: (transform(self.pixels[i]), i)
        )

    def tensors(self):
        dataset = TensorDataset(
            torch.from_numpy(self.pixels).permute(0, 3, 1, 2).contiguous(), torch.arange(len(self.pixels))
        )
        return (dataset,), dataset

    def mixed_cells(self):
        images = self.tensors()[1].tensors[0]
        dataset = Made(len(images), lambda i: (images[i], i, f"row {i}", {"at": {"x": 0.5, "box": torch.ones(4)}}))
        return (dataset,), dataset

    def sleeping(self):
        dataset = Made(self.count, lambda i: time.sleep(0.002) or (torch.from_numpy(self.pixels[i].T), i))
        return (dataset,), dataset

    def masks(self):
        masks = self._beside(
            "masks", ".png", lambda image, path: image.resize((8, 6)).quantize(8).resize(image.size).save(path)
        )
        theirs = Made(self.count, lambda i: TRAIN(rgb(self.paths[i]), tv_tensors.Mask(Image.open(masks[i]))))
        return ({"image": self.work / "images", "mask": self.work / "masks"}, TRAIN), theirs

    def yolo(self):
        labels = self._beside("labels", ".txt", lambda _, path: path.write_text("3 0.5 0.4 0.3 0.2\n" * 7))

        def item(i):
            image, table = (
                rgb(self.paths[i]),
                torch.tensor([[*map(float, line.split())] for line in labels[i].read_text().splitlines()]),
            )
            boxes = tv_tensors.BoundingBoxes(
                table[:, 1:] * torch.tensor(image.size * 2), format="CXCYWH", canvas_size=image.size[::-1]
            )
            return DETECT(image, {"boxes": boxes, "labels": table[:, 0].long()})

        return (
            ({"image": self.work / "images", "labels": self.work / "labels"}, DETECT),
            Made(self.count, item),
            unzipped,
        )

    def super_resolution(self):
        high = self._beside("high", ".png", lambda image, path: image.resize((512, 384)).save(path))
        low = self._beside("low", ".png", lambda image, path: image.resize((128, 96)).save(path))
        finish = v2.Compose(FINISH)

        def item(i):
            top, left = torch.randint(48, (2,)).tolist()
            return tuple(
                finish(rgb(paths[i]).crop([k * side for side in (left, top, left + 48, top + 48)]))
                for paths, k in ((low, 1), (high, 4))
            )

        source, targets = {"image": self.work / "low", "high": self.work / "high"}, {"high": ExtraImage(colour=True)}
        return (source, v2.Compose([v2.RandomCrop(48), finish]), targets), Made(self.count, item)

    def coco_boxes(self, targets=("boxes",)):
        document, folder = json.loads(Path(self.coco[0]).read_text()), self.coco[1]
        copies = range(max(1, self.count // len(document["images"])))
        for section, keys in (("images", ["id"]), ("annotations", ["id", "image_id"])):
            entries = itertools.product(copies, document[section])
            document[section] = [each | {key: each[key] * len(copies) + copy for key in keys} for copy, each in entries]
        (file := self.work / "coco.json").write_text(json.dumps(document))
        dataset = datasets.CocoDetection(folder, file, transforms=DETECT)
        dataset.ids = [image for image in dataset.ids if dataset.coco.imgToAnns[image]]
        dataset = datasets.wrap_dataset_for_transforms_v2(dataset, [*targets, "labels"])
        return (dataset,), dataset, unzipped

    def coco_masks(self):
        return self.coco_boxes(("boxes", "masks"))

    def _beside(self, folder, suffix, write):
        paths = [self.work / folder / "a" / (path.stem + suffix) for path in self.paths]
        paths[0].parent.mkdir(parents=True)
        for i, path in enumerate(paths):
            shutil.copy(paths[i % self.kinds], path) if i >= self.kinds else write(rgb(self.paths[i]), path)
        return paths


class Batching:
    """Each gives the Loader and the DataLoader. Both read the folder of `cases`."""

    def __init__(self, cases):
        self.folder, self.paths, self.plain = cases.work / "images", cases.paths, cases.plain
        self.options = {"batch_size": 64, "shuffle": True}

    def mixup_in_collate(self):
        from timm.data import Mixup

        mixup = Mixup(num_classes=len(self.paths))
        options = self.options | {"drop_last": True, "collate_fn": lambda rows: mixup(*default_collate(rows))}
        theirs = DataLoader(self.plain, num_workers=usable_cores(), **options)
        return Loader(self.folder, TRAIN, as_tuple=True, **options), theirs

    def buckets(self):
        ours = Loader(self.folder, finish := v2.Compose(FINISH), buckets=BUCKETS, **self.options)
        nearest = [min(BUCKETS, key=lambda b: abs(np.log(b[0] / b[1] * w / h))) for h, w in ours.dataset.image_sizes]
        fitted = Made(len(nearest), lambda i: finish(ImageOps.fit(rgb(self.paths[i]), nearest[i][::-1], 2)))
        batches = list(map(list, ours.batch_sampler))
        return ours, DataLoader(fitted, batch_sampler=batches, num_workers=usable_cores())

    def mix(self):
        pack(self.folder, packed := self.folder.with_name("pack"), progress=False)
        theirs = DataLoader(self.plain + self.plain, num_workers=usable_cores(), **self.options)
        return Loader(mix([self.folder, packed], [1, 1]), TRAIN, **self.options), theirs

    def iterable(self):
        theirs = DataLoader(Streamed(self.paths, lambda path: TRAIN(rgb(path))), 64, num_workers=usable_cores())
        return Loader(Streamed(self.paths, Path.read_bytes), TRAIN, batch_size=64), theirs


def loaders(cases, name):
    if hasattr(Batching, name):
        return getattr(Batching(cases), name)()
    (source, *given), dataset, *collate = getattr(cases, name)()
    ours = Loader(source, batch_size=64, shuffle=True, **dict(zip(("transform", "targets"), given, strict=False)))
    return ours, DataLoader(dataset, 64, True, num_workers=usable_cores(), collate_fn=next(iter(collate), None))


def rate(loader, seconds):
    """Rows a second over whole passes."""
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        count += all(True for _ in loader) * len(loader.dataset)
    return count / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--coco", nargs=2)
    parser.add_argument("--rows", type=int, default=1024, help="ten times as many of 32×32")
    parser.add_argument("--seconds", type=float, default=1)
    arguments = parser.parse_intermixed_args()
    every = [
        name for name in (*vars(Cases), *vars(Batching)) if name[0] != "_" and (arguments.coco or "coco" not in name)
    ]
    with tempfile.TemporaryDirectory() as work:
        cases = Cases(arguments.photos, Path(work), arguments.rows, arguments.coco)
        for name in arguments.cases or every:
            ours, theirs = loaders(cases, name)
            rate(ours, 1e-3)  # which loads kernels, and indexes the files
            rates = [rate(each, arguments.seconds) for each in (ours, theirs)]
            print(f"{name:18} {rates[0]:8,.0f} against {rates[1]:7,.0f} rows/s: {rates[0] / rates[1]:.2f}×", flush=True)


if __name__ == "__main__":
    main()
