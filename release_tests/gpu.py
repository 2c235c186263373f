"""Run every GPU test and benchmark, beside whichever peers are installed.

python release_tests/gpu.py --photos FOLDER            # on an NVIDIA GPU; each part has a time limit
python release_tests/gpu.py --photos FOLDER --smoke    # tiny, under Triton's interpreter; its figures mean nothing
"""

import argparse
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.io import decode_image
from torchvision.transforms import v2

import preprocessors
from benchmarks.recipes import MEAN, RECIPES, STD
from preprocessors import Pipeline, codecs
from preprocessors.pipeline.rows.samples import as_pixels

ROOT = Path(__file__).resolve().parent.parent
LIMITS = {
    "tests": 170,
    "transforms": 240,
    "actors": 150,
    "resident": 70,
    "recipes": 90,
    "files": 70,
}  # seconds; `files` runs three times

Batches = Iterable[torch.Tensor]


class Bench:
    """The `train` recipe, each row with its own draw. Every contender yields float32 batches on the device."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.smoke, self.work = arguments.smoke, arguments.work
        self.batch, self.size, self.seconds = (2, 24, 0.05) if self.smoke else (256, 224, 3.0)
        self.photo_size = (24, 32) if self.smoke else (375, 500)
        self.paths = photos(arguments.photos, self.smoke)
        self.cores = len(os.sched_getaffinity(0))
        self.crop = v2.Compose([v2.RandomResizedCrop(self.size), v2.RandomHorizontalFlip()])
        self.scale = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
        self.recipe = v2.Compose([v2.ToImage(), self.crop, self.scale])
        self.pipe = Pipeline(self.recipe, device="cuda", seed=0)
        self.device = self.pipe.result_device
        self.failed = False

    def resident(self) -> None:
        """Kornia needs images of one size, so the peers are compared on those."""
        decoded = [codecs.decode(path.read_bytes(), codecs.Decoding()) for path in repeated(self.paths, self.batch)]
        mixed = [torch.from_numpy(image).permute(2, 0, 1) for image in decoded]
        alike = torch.stack([v2.functional.resize(image, list(self.photo_size)) for image in mixed])
        batch, pixels = alike.to(self.device), as_pixels([image.to(self.device) for image in mixed])
        keys = self.pipe.keys(np.arange(self.batch), 0)

        def kornia() -> Batches:
            import kornia.augmentation as K

            # Its default mode slices in a Python loop; this one is batched. Neither antialiases.
            crop = K.RandomResizedCrop((self.size, self.size), cropping_mode="resample")
            steps = torch.nn.Sequential(crop, K.RandomHorizontalFlip(), K.Normalize(MEAN, STD)).to(self.device)
            return forever(lambda: steps(batch / 255))

        print("\nFrom images on the device")
        ours = self.rate("tvprep, one NCHW tensor", lambda: forever(lambda: self.pipe(batch)))
        self.rate("tvprep, photos at their own sizes", lambda: forever(lambda: self.pipe.run(pixels, keys, str).images))
        self.rate("tvprep Loader, raw and resident", lambda: self.loader("raw", resident=True))
        peers = [self.rate("torchvision v2", lambda: forever(lambda: self.by_v2(batch))), self.rate("Kornia", kornia)]
        verdict("tvprep against the best peer", ours, max(peers), 10)

        block = torch.empty(1 << (10 if self.smoke else 28), dtype=torch.uint8, device=self.device)
        other = torch.empty_like(block)
        copy = 2 * len(block) / self.device_seconds(lambda: other.copy_(block))
        print(f"  a plain copy moves {copy / 1e9:,.0f} GB/s")
        for name, host, source in (("NCHW", alike, batch), ("own sizes", mixed, pixels)):
            read = sum(crop.size for crop in self.pipe.prepare(host, keys, str).crops)
            seconds = self.device_seconds(lambda source=source: self.pipe.run(source, keys, str))
            moved = (read + self.batch * 3 * self.size**2 * 4) / seconds
            verdict(
                f"{name}: {seconds * 1e6:,.0f} µs on the device, {moved / 1e9:,.0f} GB/s; of a copy", moved, copy, 0.5
            )
        self.compare_decoders()

    def recipes(self) -> None:
        """The heavier recipes, from images on the device. torchvision has to loop to draw for each row."""
        decoded = [codecs.decode(path.read_bytes(), codecs.Decoding()) for path in repeated(self.paths, self.batch)]
        images = [torch.from_numpy(image).permute(2, 0, 1) for image in decoded]
        batch = torch.stack([v2.functional.resize(image, list(self.photo_size)) for image in images]).to(self.device)

        def kornia(name: str) -> Batches:
            import kornia.augmentation as K

            steps = [K.RandomResizedCrop((self.size,) * 2, cropping_mode="resample"), K.RandomHorizontalFlip()]
            if name == "simclr":
                steps += [K.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8), K.RandomGrayscale(p=0.2)]
                steps.append(K.RandomGaussianBlur(23, (0.1, 2.0)))
            else:  # it chooses the operations once for the batch, which favours it
                steps.append(K.auto.RandAugment(2, 9))
            module = torch.nn.Sequential(*steps, K.Normalize(MEAN, STD)).to(self.device)
            return forever(torch.no_grad()(lambda: module(batch / 255)))

        def compare(name: str) -> None:
            print(f"\nThe {name} recipe, from images on the device")
            steps = v2.Compose([self.crop, *RECIPES[name].transforms[3:-2]])
            pipe = Pipeline(v2.Compose([steps, self.scale]), device="cuda", seed=0)
            ours = self.rate("tvprep", lambda: forever(lambda: pipe(batch)))
            loop = self.rate("torchvision v2", lambda: forever(lambda: self.scale(torch.stack([*map(steps, batch)]))))
            verdict("tvprep against the best peer", ours, max(loop, self.rate("Kornia", lambda: kornia(name))), 10)

        compare("randaugment")
        compare("simclr")

    def compare_decoders(self) -> None:
        try:
            on_gpu = Pipeline(None, device="cuda", decoder="gpu")
        except ImportError as error:
            print(f"  nvJPEG's pixels: skipped ({error})")
            return
        exact = Pipeline(None)
        errors = [(on_gpu([path])[0].cpu().float() - exact([path])[0]).abs() for path in self.paths[:200]]
        mean, most = np.mean([error.mean().item() for error in errors]), max(error.max() for error in errors)
        print(f"  nvJPEG against libjpeg-turbo: {mean:.2f} levels apart on average, {most:.0f} at most")

    def files(self) -> None:
        print(f"\nFrom JPEG files, on {self.cores} cores")
        ours = [
            self.rate("tvprep Loader, indexed CPU decoding", lambda: self.loader("packed")),
            self.rate("tvprep Loader, decoder='gpu'", lambda: self.loader("packed", decoder="gpu")),
        ]
        peers = [
            self.rate("DataLoader with v2", self.dataloader),
            self.rate("torchcodec on the GPU with v2", self.torchcodec),
            self.rate("DALI", self.dali),
        ]
        verdict("tvprep's default against the best peer", ours[0], max(peers), 2)
        verdict("decoder='gpu' against the best peer", ours[1], max(peers), 2)

    def loader(self, dataset: str, **options: Any) -> Batches:
        settings = {"batch_size": self.batch, "shuffle": True, "device": "cuda", "threads": self.cores}
        loader = preprocessors.Loader(self.work / dataset, self.recipe, **settings, **options)
        return (batch["image"] for _ in itertools.count() for batch in loader)

    def dataloader(self) -> Batches:
        """At its best: bytes leave the workers, and the GPU makes the floats."""
        rows = Rows(self.paths, self.crop)
        sampler = torch.utils.data.RandomSampler(rows, replacement=True, num_samples=10**9)
        loader = torch.utils.data.DataLoader(
            rows, self.batch, sampler=sampler, num_workers=self.cores, pin_memory=self.device.type == "cuda"
        )
        return (self.scale(batch.to(self.device, non_blocking=True)) for batch in loader)

    def torchcodec(self) -> Batches:
        from torchcodec.decoders import decode_jpeg

        files = [torch.from_numpy(np.fromfile(path, np.uint8)) for path in self.plain_paths(self.batch)]
        return forever(lambda: self.by_v2(decode_jpeg(files, device=self.device)))

    def dali(self) -> Iterator[Any]:
        if self.smoke:
            raise ImportError("its GPU pipeline has no interpreter")
        from nvidia.dali import fn, pipeline_def

        paths = [str(path) for path in self.plain_paths(16 * self.batch)]

        @pipeline_def(batch_size=self.batch, num_threads=self.cores, device_id=self.device.index)
        def graph() -> Any:
            files, _ = fn.readers.file(files=paths, random_shuffle=True)
            images = fn.decoders.image_random_crop(files, device="mixed", random_area=[0.08, 1.0])
            images = fn.resize(images, size=[self.size, self.size])
            levels = {"mean": [255 * mean for mean in MEAN], "std": [255 * std for std in STD]}
            return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **levels)

        pipe = graph()
        pipe.build()
        return forever(lambda: pipe.run()[0])

    def plain_paths(self, count: int) -> list[Path]:
        """The peers fail on a whole batch for one CMYK or misnamed file."""
        jpegs = [path for path in self.paths if codecs.jpeg.parse_header(np.fromfile(path, np.uint8))[3] in (1, 3)]
        return repeated(jpegs, count)

    def by_v2(self, images: Iterable[torch.Tensor]) -> torch.Tensor:
        return self.scale(torch.stack([self.crop(image) for image in images]))

    def rate(self, name: str, start: Callable[[], Batches]) -> float:
        """Print and return images a second, or 0. A contender that fails does not stop the others."""
        try:
            batches = iter(start())
            next(batches)
            self.consume(batches, self.seconds / 2)  # drains whatever was prefetched while it started
            rate = self.consume(batches, self.seconds)
        except ImportError as error:
            print(f"  {name:44}skipped ({error})")
            return 0
        except Exception:
            print(f"  {name:44}FAILED\n{traceback.format_exc()}")
            self.failed = True
            return 0
        print(f"  {name:44}{rate:12,.0f} images/s")
        return rate

    def consume(self, batches: Iterator[Any], seconds: float) -> float:
        self.synchronize()
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            count += len(next(batches))
        self.synchronize()
        return count / (time.perf_counter() - start)

    def device_seconds(self, work: Callable[[], Any], repeats: int = 20) -> float:
        """The GPU's time for one call. It first spins, so that the host is ahead and leaves no gaps."""
        if self.device.type != "cuda":
            return self.batch / self.consume(forever(lambda: [work()] * self.batch), self.seconds)
        times = []
        for _ in range(3):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(200_000_000)
            start.record()
            for _ in range(repeats):
                work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1000 / repeats)
        return min(times)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


class Rows(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path], transform: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.paths, self.transform = paths, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> torch.Tensor:
        with warnings.catch_warnings(action="ignore"):  # deprecated, but faster than Pillow
            return self.transform(decode_image(str(self.paths[row]), mode="RGB"))


def photos(folder: Path, smoke: bool) -> list[Path]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        sys.exit(f"There are no JPEG files in {folder}.")
    return sorted(paths, key=os.path.getsize)[:2] if smoke else paths[:4096]


def repeated(paths: list[Path], count: int) -> list[Path]:
    return list(itertools.islice(itertools.cycle(paths), count))


def forever(make: Callable[[], Any]) -> Iterator[Any]:
    while True:
        yield make()


def verdict(what: str, ours: float, theirs: float, target: float) -> None:
    if ours and theirs:
        print(f"  {what}: {ours / theirs:.2f}×, which {'meets' if ours >= target * theirs else 'MISSES'} {target}×")


def run_part(limit: int, *arguments: Any) -> bool:
    try:
        return subprocess.run([sys.executable, "-u", *map(str, arguments)], cwd=ROOT, timeout=limit).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"FAILED: not done after {limit} s", flush=True)
        return False


def run_everything(folder: Path, smoke: bool) -> bool:
    if smoke:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET", "0") != "0":
        sys.exit("This needs an NVIDIA GPU, and TRITON_INTERPRET unset. Use --smoke to try the script without one.")
    paths, available = photos(folder, smoke), len(os.sched_getaffinity(0))
    card = "Triton's interpreter" if smoke else torch.cuda.get_device_name()
    print(f"{card}, {available} cores, torch {torch.__version__}, {len(paths)} photos", flush=True)
    tests = "tests/gpu/test_nvjpeg.py" if smoke else "tests/gpu"
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
    passed = [run_part(LIMITS["tests"], *pytest, tests)]
    transforms = "tests/transforms/test_mixing.py" if smoke else "tests/transforms"
    passed.append(run_part(LIMITS["transforms"], *pytest, transforms, "-k", "cuda or gpu"))
    if importlib.util.find_spec("ray"):
        passed.append(run_part(LIMITS["actors"], *pytest, "tests/ray_data/test_gpu_actors.py"))
    else:
        print("GPU actors and predict: skipped, as Ray is not installed", flush=True)
    with tempfile.TemporaryDirectory() as work:
        for name, count, options in (("packed", 8192, {}), ("raw", 2048, {"raw": True, "max_side": 500})):
            rows = [(str(path), 0) for path in repeated(paths, 4 if smoke else count)]
            preprocessors.pack(rows, Path(work, name), progress=False, **options)
        part = [__file__, "--photos", folder, "--work", work, *["--smoke"] * smoke, "--part"]
        passed.append(run_part(LIMITS["resident"], *part, "resident"))
        passed.append(run_part(LIMITS["recipes"], *part, "recipes"))
        for cores in [1] if smoke else [2, 4, 16]:
            if cores > available:
                print(f"\nFrom JPEG files, on {cores} cores: skipped, as there are {available}", flush=True)
            else:
                passed.append(on_cores(cores, lambda: run_part(LIMITS["files"], *part, "files")))
    return all(passed)


def on_cores(count: int, start: Callable[[], bool]) -> bool:
    """A child process inherits the limit, and so sizes its thread pools to it."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:count])
    try:
        return start()
    finally:
        os.sched_setaffinity(0, cores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=lambda text: Path(text).resolve(), required=True, help="a folder of JPEGs")
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--part", choices=["resident", "recipes", "files"], help=argparse.SUPPRESS)
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part is None:
        sys.exit(0 if run_everything(arguments.photos, arguments.smoke) else 1)
    bench = Bench(arguments)
    getattr(bench, arguments.part)()
    sys.exit(int(bench.failed))


if __name__ == "__main__":
    main()
