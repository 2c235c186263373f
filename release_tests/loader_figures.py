"""Measure packing and the Loader against their targets, beside whichever peers are installed.

python release_tests/loader_figures.py FOLDER_OF_PHOTOS [PART ...]

Each part runs in a process of its own. The exit status is 1 if a target is missed.
"""

import argparse
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import loader_peers as peers
import numpy as np
import PIL.Image
import torch
from contenders import BATCH, CORES, Job
from loader_peers import Epoch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.recipes import MEAN, STD
from preprocessors import Loader, pack
from preprocessors.storage.format.manifest import MANIFEST

PACKINGS = {"packed": {}, "q90": {"max_side": 500, "quality": 90}, "raw": {"max_side": 500, "raw": True}}
SIZE = 224
FINISH = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
CROP = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()]
TRAIN = v2.Compose([v2.ToImage(), *CROP, *FINISH])
SMALL = v2.Compose([v2.ToImage(), v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip(), *FINISH])
PARTS = ["packing", "first_epoch", "loose_files", "small", "large", "python_steps", "gil", "scaling", "million"]


class Figures:
    def __init__(self, photos: Path, work: Path, rows: int) -> None:
        self.work, self.rows, self.missed = work, rows, False
        self.job = Job(work / f"rows-{rows}", "train")
        self.folder = self.job.photos.parent
        self.photos = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        if not self.photos:
            sys.exit(f"There are no JPEG files in {photos}.")
        if not self.folder.exists():
            for i, photo in zip(range(rows), itertools.cycle(self.photos)):
                (self.folder / str(i % 10)).mkdir(parents=True, exist_ok=True)
                shutil.copy(photo, self.folder / str(i % 10) / f"{i}.jpg")

    def packing(self) -> None:
        pack([(str(self.photos[0]), 0)], self.work / "warm-up", overwrite=True, progress=False)
        rate = self.writing_rate(partial(pack, self.folder, progress=False))
        self.show("pack: rows/s", rate)
        ratio = folder_bytes(self.work / "written") / folder_bytes(self.folder)
        self.show("pack: size over the source's", ratio, most=1.06)
        options = {"write_mode": "jpg", "max_resolution": 500, "jpeg_quality": 90}
        write = partial(peers.ffcv_write, ImageFolder(self.folder), **options)
        self.against("pack", rate, {"FFCV's q90": partial(self.writing_rate, write)}, 2)

    def first_epoch(self) -> None:
        """Of a new Loader, which maps and verifies every row again. The kernels are loaded already."""
        paths = {name: self.packed(name) for name in PACKINGS}
        for name, path in paths.items():
            runs = [[epoch_rate(epoch) for _ in range(3)] for epoch in (ours(path) for _ in range(4))][1:]
            self.show(f"first epoch, {name}: images/s", statistics.median(run[0] for run in runs))
            ratio = statistics.median(2 * first / (second + third) for first, second, third in runs)
            self.show(f"first epoch, {name}: over later ones", ratio, least=0.85)

    def loose_files(self) -> None:
        """First epochs, after one batch of another instance has loaded the code."""

        def first(start: Callable[[], Epoch]) -> float:
            next(iter(start()()))
            return statistics.median(epoch_rate(start()) for _ in range(3))

        others = {
            "DataLoader": partial(peers.dataloader, self.folder, TRAIN),
            "Albumentations": partial(peers.contender, "albumentations", self.job),
            "DALI": partial(peers.contender, "dali", self.job),
        }
        mine = first(partial(ours, self.folder))
        self.show("first epoch, loose files: images/s", mine)
        self.against("first epoch, loose files", mine, {name: partial(first, s) for name, s in others.items()}, 1)

    def small(self) -> None:
        rows = [(image, 0) for image in np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), np.uint8)]
        path, beton = self.work / "small", self.work / "small.beton"
        pack(rows, path, raw=True, overwrite=True, progress=False)

        def ffcv(batch_size: int) -> float:
            if not beton.exists():
                peers.ffcv_write(rows, beton, write_mode="raw")
            return steady_rate(peers.ffcv_small(beton, batch_size))

        for batch_size in (64, 256, 512):
            name, rate = f"32×32, batch {batch_size}", steady_rate(ours(path, SMALL, batch_size=batch_size))
            self.show(f"{name}: images/s", rate)
            self.against(name, rate, {"FFCV": partial(ffcv, batch_size)}, 2.5 if batch_size == 64 else 2)

    def large(self) -> None:
        """The photos are enlarged, with grain so that the files are as dense as a camera's."""
        folder, path = self.work / "large/0", self.work / "large.packed"
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            grain = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
            for i, photo in enumerate(self.photos[:8]):
                pixels = np.asarray(PIL.Image.open(photo).convert("RGB").resize((4000, 3000))) + grain
                PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{i}.jpg", quality=90)
                for copy in range(15):
                    os.link(folder / f"{i}.jpg", folder / f"{i}-{copy}.jpg")
            pack(folder.parent, path, progress=False)
        self.show("12 MP: MB a file", statistics.mean(file.stat().st_size for file in folder.iterdir()) / 1e6)
        for draft in (False, True):
            self.show(f"12 MP, draft={draft}: images/s", steady_rate(ours(path, draft=draft)))
        self.show("12 MP, DataLoader: images/s", epoch_rate(peers.dataloader(folder.parent, TRAIN)))

    def python_steps(self) -> None:
        def as_written(image: PIL.Image.Image) -> torch.Tensor:
            return TRAIN(image)

        recipes = {
            "one lambda": v2.Compose([v2.ToImage(), *CROP, v2.Lambda(lambda image: 255 - image), *FINISH]),
            "all Python": v2.Compose([v2.Lambda(lambda image: image), as_written, v2.ToImage()]),
        }
        for name, recipe in recipes.items():
            rate = steady_rate(ours(self.folder, recipe))
            self.show(f"{name}: images/s", rate)
            self.against(name, rate, {"DataLoader": lambda r=recipe: steady_rate(peers.dataloader(self.folder, r))}, 1)

    def gil(self) -> None:
        """How often py-spy finds the GIL held, while one thread makes batches as fast as it can."""
        spy = shutil.which("py-spy", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        if spy is None:
            print("GIL: skipped (py-spy is not installed)")
            return
        rate, seconds, profile = 500, 4, self.work / "profile"
        for name, path in ({name: self.packed(name) for name in PACKINGS} | {"files": self.folder}).items():
            epoch = ours(path, threads=1)
            epoch_rate(epoch)
            options = f"record --gil --nonblocking -f raw -r {rate} -d {seconds} -p {os.getpid()} -o".split()
            with subprocess.Popen([spy, *options, profile], stdout=subprocess.PIPE, text=True) as run:
                while run.poll() is None:
                    epoch_rate(epoch)
                words = run.communicate()[0].split()
            if "Samples:" not in words:
                print("GIL: skipped (py-spy may not read this process)")
                return
            held = sum(int(words[words.index(label) + 1]) for label in ("Samples:", "Errors:"))
            self.show(f"GIL, {name}: % of the time", 100 * held / (rate * seconds), most=5)

    def scaling(self) -> None:
        cores = sorted(os.sched_getaffinity(0))
        for name, path in {name: self.packed(name) for name in ("packed", "raw")}.items():
            rates = {}
            for count in sorted({CORES, *(2**power for power in range(CORES.bit_length()))}):
                os.sched_setaffinity(0, cores[:count])  # new threads inherit it
                rates[count] = steady_rate(ours(path, threads=count))
                self.show(f"scaling, {name}, {count} of {CORES} cores: images/s", rates[count])
            self.show(f"scaling, {name}: speed-up on {CORES} cores", rates[CORES] / rates[1])

    def million(self) -> None:
        path, rows = self.work / "million", 1_000_000
        if not (path / MANIFEST).exists():  # in a child, so that this process has no freed memory to reuse
            script = "import sys, numpy, preprocessors as p; row = numpy.zeros((8, 8, 3), 'uint8'), 0;"
            script += f"p.pack([row] * {rows}, sys.argv[1], raw=True, progress=False)"
            subprocess.run([sys.executable, "-c", script, path], check=True)
        recipe = v2.Compose([v2.ToImage(), v2.RandomCrop(8, padding=1), *FINISH])
        epoch_rate(ours(path, recipe, batch_size=1024, indices=range(20_000)))
        before, start = private_bytes(), time.perf_counter()
        epoch = ours(path, recipe, batch_size=1024)
        next(iter(epoch()))
        self.show("a million rows: seconds to open and get a batch", time.perf_counter() - start, most=1)
        used = [(epoch_rate(epoch), private_bytes())[1] for _ in range(20)]
        self.show("a million rows: private bytes a row, buffers included", (max(used) - before) / rows, most=32)
        self.show("a million rows: MB gained from epoch 2 to 20", (used[-1] - used[1]) / 1e6, most=4)

    def packed(self, name: str) -> Path:
        path = self.work / f"{name}-{self.rows}"
        if not path.exists():
            pack(self.folder, path, progress=False, **PACKINGS[name])
        return path

    def writing_rate(self, write: Callable[[Path], Any]) -> float:
        folder, rates = self.work / "written", []
        for _ in range(3):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            start = time.perf_counter()
            write(folder / "data")
            rates.append(self.rows / (time.perf_counter() - start))
        return statistics.median(rates)

    def against(self, name: str, rate: float, others: dict[str, Callable[[], float]], least: float) -> None:
        rates = []
        for peer, measure in others.items():
            try:
                rates.append(measure())
            except ImportError as error:
                print(f"{name}, {peer}: skipped ({error})")
            else:
                self.show(f"{name}, {peer}: rows/s", rates[-1])
        if rates:
            self.show(f"{name}: over the best peer", rate / max(rates), least=least)

    def show(self, name: str, value: float, least: float | None = None, most: float | None = None) -> None:
        missed = (least is not None and value < least) or (most is not None and value > most)
        target = f"at least {least}" if least else f"at most {most}" if most else ""
        print(f"{name:60}{value:12,.{0 if value >= 100 else 2}f}  {target:14}{'MISSED' * missed}".rstrip(), flush=True)
        self.missed |= missed


def ours(source: Path, recipe: Any = TRAIN, batch_size: int = BATCH, **options: Any) -> Epoch:
    loader = Loader(source, recipe, batch_size=batch_size, shuffle=True, **options)
    return lambda: (batch["image"] for batch in loader)


def epoch_rate(epoch: Epoch) -> float:
    start = time.perf_counter()
    return sum(map(len, epoch())) / (time.perf_counter() - start)


def steady_rate(epoch: Epoch, seconds: float = 2) -> float:
    """Over whole epochs, after one."""
    epoch_rate(epoch)
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        count += sum(map(len, epoch()))
    return count / (time.perf_counter() - start)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def private_bytes() -> int:
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs")
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--rows", type=int, default=4000, help="the photos are repeated up to this count")
    parser.add_argument("--work", type=Path, help="keep the datasets here for the next run")
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as temporary:
        work = arguments.work or Path(temporary)
        if len(parts) == 1:
            figures = Figures(arguments.photos, work, arguments.rows)
            getattr(figures, parts[0])()
            sys.exit(figures.missed)
        options = ["--work", work, "--rows", str(arguments.rows)]
        runs = [subprocess.run([sys.executable, __file__, arguments.photos, part, *options]) for part in parts]
        sys.exit(any(run.returncode for run in runs))


if __name__ == "__main__":
    main()
