"""Time each interface beside its peers on inputs that nothing was tuned to. Exits with 1 if the plain way wins one.

python release_tests/corners.py PHOTOS [--cases 32x32 PNG] [--interfaces Loader Chain]
"""

import argparse
import contextlib
import csv
import functools
import importlib.util
import io
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import predict_speed
import ray.data.preprocessors
import torch
from contenders import CORES
from format_speed import FORMATS, JPEG, tiled
from PIL import Image
from ray.data.expressions import col
from torchvision.transforms import v2

from benchmarks.recipes import MEAN, RECIPES, STD
from preprocessors import Loader, Pipeline, TorchTrainer, TorchVisionPreprocessor, pack, predict, read_image_folder
from preprocessors.loader.ranks import Ranks
from preprocessors.ray_data.demo_jobs import local_ray, rays_preprocessor
from preprocessors.ray_train.streamed import StreamedShard

ray.cloudpickle.register_pickle_by_value(predict_speed)  # workers cannot import it

OURS, PLAIN = "tvprep", "torchvision"
TRAIN = RECIPES["train"].transforms


@dataclass(frozen=True)
class Case:
    save: Callable[[Image.Image], bytes] = JPEG
    rows: int = 1024
    batch: int = 64
    side: int = 224
    extra_columns: int = 0
    python_step: bool = False
    cold: bool = False
    folder: Path = Path()

    @functools.cached_property
    def paths(self) -> list[Path]:
        return sorted((self.folder / "photos/class").iterdir())

    @functools.cached_property
    def transform(self) -> v2.Compose:
        crop = v2.RandomCrop(32, 4) if self.side == 32 else TRAIN[1]
        return v2.Compose([TRAIN[0], crop, *[v2.Lambda(lambda image: image // 2)] * self.python_step, *TRAIN[2:]])

    @property
    def extras(self) -> dict[str, float]:
        return {f"feature_{number}": number + 0.5 for number in range(self.extra_columns)}

    def batches(self, values: list) -> list[list]:
        return [values[start : start + self.batch] for start in range(0, len(values), self.batch)]

    def with_torchvision(self, path: Path) -> torch.Tensor:
        return self.transform(Image.open(path).convert("RGB"))

    def with_albumentations(self) -> dict[str, Callable]:
        if not importlib.util.find_spec("albumentations"):
            return {}
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network for a newer version
        import albumentations as A
        import cv2

        cv2.setNumThreads(0)
        crop = [A.Pad(4), A.RandomCrop(32, 32)] if self.side == 32 else [A.RandomResizedCrop(size=(224, 224))]
        halve = [A.Lambda(image=_halve)] * self.python_step
        steps = A.Compose([*crop, *halve, A.HorizontalFlip(), A.Normalize(MEAN, STD), A.ToTensorV2()])
        return {"Albumentations": lambda path: steps(image=cv2.imread(str(path), cv2.IMREAD_COLOR_RGB))["image"]}


def _halve(image, **_):
    return image // 2


CASES = {
    "32x32": Case(lambda photo: FORMATS["PNG"](photo.resize((32, 32))), rows=4096, side=32),
    "12 megapixels": Case(lambda photo: JPEG(tiled(photo, 4000, 3000)), rows=32, batch=4),
    "PNG": Case(FORMATS["PNG"], rows=512),
    "progressive": Case(FORMATS["progressive JPEG"], rows=512),
    "4:2:0": Case(),
    "batch 1": Case(batch=1, rows=512),
    "batch 1,024": Case(batch=1024, rows=2048),
    "200 columns": Case(extra_columns=200),
    "a lambda": Case(python_step=True),
    "cold cache": Case(cold=True),
}


def pipeline(case: Case) -> dict[str, Callable]:
    """From files, on one thread."""
    pipe, batches = Pipeline(case.transform, threads=1), case.batches(case.paths)
    peers = {PLAIN: case.with_torchvision, **case.with_albumentations()}
    calls = {name: lambda paths, load=load: torch.stack(list(map(load, paths))) for name, load in peers.items()}
    return {name: functools.partial(_each, call, batches) for name, call in ({OURS: pipe} | calls).items()}


def transform_batch(case: Case) -> dict[str, Callable]:
    """On decoded arrays, on one thread."""
    decoded = [np.asarray(Image.open(path).convert("RGB")) for path in case.paths[: 8 if case.rows < 64 else 64]]
    images = list(itertools.islice(itertools.cycle(decoded), case.rows))
    batches = [
        {"image": _column(part), **{name: np.full(len(part), value) for name, value in case.extras.items()}}
        for part in case.batches(images)
    ]
    classes = {OURS: TorchVisionPreprocessor(["image"], case.transform), PLAIN: rays_preprocessor(case.transform)}
    return {name: lambda each=each: _each(each.transform_batch, map(dict, batches)) for name, each in classes.items()}


def loader(case: Case) -> dict[str, Callable]:
    source = case.folder / ("manifest.csv" if case.extras else "photos")
    loaders = {OURS: Loader(source, case.transform, batch_size=case.batch, shuffle=True)}
    options = {"shuffle": True, "num_workers": CORES, "persistent_workers": True, "multiprocessing_context": "fork"}
    for name, load in {PLAIN: case.with_torchvision, **case.with_albumentations()}.items():
        loaders[name] = torch.utils.data.DataLoader(_Rows(case, load), case.batch, **options)
    return {name: functools.partial(_each, len, each) for name, each in loaders.items()}


def ray_data(case: Case, chained: bool = False) -> dict[str, Callable]:
    ours, theirs = TorchVisionPreprocessor(["image"], case.transform), rays_preprocessor(case.transform)
    if chained:
        ours, theirs = ray.data.preprocessors.Chain(ours), ray.data.preprocessors.Chain(theirs)
    return _passes(case, ours.transform(_read(case, True)), theirs.transform(_read(case, False)))


def inference(case: Case) -> dict[str, Callable]:
    preprocessor = TorchVisionPreprocessor(["image"], case.transform)
    ours = predict(_read(case, True), predict_speed.MODEL, preprocessor=preprocessor, batch_size=case.batch)
    theirs = rays_preprocessor(case.transform).transform(_read(case, False))
    return _passes(case, ours, theirs.map_batches(predict_speed.model_stage, batch_size=case.batch))


def loader_on_ray(case: Case) -> dict[str, Callable]:
    ours = Loader(_read(case, True), case.transform, batch_size=case.batch, shuffle=True)
    return {OURS: functools.partial(_each, len, ours), PLAIN: ray_data(case)[PLAIN]}


def trainer(case: Case, in_tasks: bool = False) -> dict[str, Callable]:
    """The Ray Data route to one rank, which is this process. The fused route is the Loader."""
    preprocessor, rows = (
        TorchVisionPreprocessor(["image"], case.transform),
        _read(case, True).filter(expr=col("row_id") >= 0),
    )
    feeds, datasets = TorchTrainer(
        print, preprocessor=preprocessor, datasets={"train": rows}, decode_in_tasks=in_tasks
    )._plan()
    shard = StreamedShard(feeds["train"], datasets["train"].iterator(), Ranks(), {})
    batches = shard.iter_torch_batches(batch_size=case.batch, device="cpu")
    return {OURS: functools.partial(_each, len, batches), PLAIN: ray_data(case)[PLAIN]}


def packing(case: Case) -> dict[str, Callable]:
    """Both write JPEGs of quality 90, at most 500 pixels long."""
    if not importlib.util.find_spec("ffcv") or case.batch in (1, 1024) or case.python_step or case.extras:
        return {}
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter
    from torchvision.datasets import ImageFolder

    def ours():
        shutil.rmtree(case.folder / "packed", ignore_errors=True)
        pack(case.folder / "photos", case.folder / "packed", max_side=500, quality=90, progress=False)

    def ffcv():
        fields = {"image": RGBImageField("jpg", max_resolution=500, jpeg_quality=90), "label": IntField()}
        with contextlib.redirect_stderr(io.StringIO()):
            writer = DatasetWriter(str(case.folder / "data.beton"), fields, num_workers=CORES)
            writer.from_indexed_dataset(ImageFolder(case.folder / "photos"), chunksize=max(case.rows // 16, 1))

    return {OURS: ours, "FFCV": ffcv}


INTERFACES = {"Pipeline": pipeline, "transform_batch": transform_batch, "Loader": loader, "pack": packing}
ON_RAY = {"Ray Data": ray_data, "Chain": functools.partial(ray_data, chained=True), "predict": inference}
ON_RAY |= {"Loader on Ray": loader_on_ray, "trainer": trainer, "in tasks": functools.partial(trainer, in_tasks=True)}


class _Rows(torch.utils.data.Dataset):
    def __init__(self, case, load):
        self.paths, self.extras, self.load = case.paths, case.extras, load

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        return {"image": self.load(self.paths[number]), "label": 0, **self.extras}


def _each(function, values) -> None:
    for value in values:
        function(value)


def _column(images: list[np.ndarray]) -> np.ndarray:
    if len({image.shape for image in images}) == 1:
        return np.stack(images)
    column = np.empty(len(images), object)
    column[:] = images
    return column


def _read(case: Case, ours: bool) -> ray.data.Dataset:
    folder, extras = str(case.folder / "photos/class"), case.extras
    rows = read_image_folder(folder) if ours else ray.data.read_images(folder, mode="RGB")

    def widen(table):
        for name, value in extras.items():
            table = table.append_column(name, [np.full(len(table), value)])
        return table

    return rows.map_batches(widen, batch_format="pyarrow", batch_size=None) if extras else rows


def _passes(case: Case, *datasets: ray.data.Dataset) -> dict[str, Callable]:
    pairs = zip((OURS, PLAIN), datasets, strict=True)
    return {name: lambda each=each: _each(len, each.iter_batches(batch_size=case.batch)) for name, each in pairs}


def lay_out(case: Case, photos: list[Image.Image], folder: Path) -> Case:
    (folder / "photos/class").mkdir(parents=True)
    files = [case.save(photo) for photo in photos[: max(case.rows // 8, 1)]]
    names = [f"photos/class/{row:05}.jpg" for row in range(case.rows)]
    for name, data in zip(names, itertools.cycle(files)):
        (folder / name).write_bytes(data)
    with open(folder / "manifest.csv", "w", newline="") as file:
        csv.writer(file).writerows([["path", "label", *case.extras], *([n, 0, *case.extras.values()] for n in names)])
    os.sync()
    return replace(case, folder=folder)


def seconds(case: Case, one_pass: Callable, rounds: int, clock: Callable[[], float]) -> float:
    """The mean of passes that follow each other, so that what a loader fetched ahead is used up by the first."""
    times = []
    for _ in range(1 + rounds):
        for path in case.paths if case.cold else ():
            with open(path) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = clock()
        one_pass()
        times.append(clock() - start)
    return statistics.mean(times[1:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES | ON_RAY, default=[*INTERFACES, *ON_RAY])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="for the one-thread interfaces, on a busy machine")
    args = parser.parse_args()
    paths = sorted(path for path in args.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    photos = [Image.open(path).convert("RGB") for path in paths[:128]]
    clock = time.process_time if args.cpu_time else time.perf_counter
    torch.set_num_threads(1)
    cells, holds = {name: {} for name in args.cases}, True
    with tempfile.TemporaryDirectory(prefix="tvprep-corners-") as work, contextlib.ExitStack() as stack:
        cases = {name: lay_out(CASES[name], photos, Path(work, str(i))) for i, name in enumerate(args.cases)}
        for interface, (name, case) in itertools.product(args.interfaces, cases.items()):
            if interface in ON_RAY:
                stack.enter_context(local_ray())
            passes = (INTERFACES | ON_RAY)[interface](case)
            rates = {who: case.rows / seconds(case, passes.pop(who), args.rounds, clock) for who in list(passes)}
            print(f"{interface}, {name}:", *(f"{who} {rate:,.0f}/s" for who, rate in rates.items()), file=sys.stderr)
            leads = [rates[OURS] / rate for who, rate in rates.items() if who != OURS]
            cells[name][interface] = ", ".join(f"{lead:.1f}×" for lead in leads)
            holds &= rates.get(OURS, 0) >= rates.get(PLAIN, 0)
    print("| input | " + " | ".join(args.interfaces) + " |", "| --- " * (1 + len(args.interfaces)) + "|", sep="\n")
    for name, row in cells.items():
        print(f"| {name} | " + " | ".join(row.values()) + " |")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
