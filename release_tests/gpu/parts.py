"""The benchmarks, at batch 256. The runner starts each in a process of its own."""

import argparse
import functools
import itertools
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision.transforms.v2 import functional as F

from benchmarks.recipes import RECIPES
from preprocessors import Loader, Pipeline, pack
from release_tests.gpu import carry, peers, results
from release_tests.gpu.peers import Batches, forever


@dataclass
class Parts:
    photos: Path
    work: Path
    out: Path
    tiny: bool
    failed: bool = False

    def __post_init__(self) -> None:
        self.batch, self.seconds = (2, 0.05) if self.tiny else (256, 2.5)
        self.device = Pipeline(None, device="cuda").result_device

    def machine(self) -> None:
        import triton

        if self.device.type != "cuda" and not self.tiny:
            sys.exit("Unset TRITON_INTERPRET, or pass --tiny.")
        facts = {
            "gpu": torch.cuda.get_device_name() if self.device.type == "cuda" else "Triton's interpreter",
            "cores": len(os.sched_getaffinity(0)),
            "python": platform.python_version(),
            "torch": torch.__version__,
            "triton": triton.__version__,
            "photos": len(self._paths),
        }
        print(", ".join(f"{name} {value}" for name, value in facts.items()))
        results.record(self.out, **facts)

    def prepare(self) -> None:
        """Pack the photos, and compile the kernels."""
        for name, count, options in ("packed", 32, {}), ("raw", 8, {"raw": True, "max_side": 500}):
            rows = [(str(path), 0) for path in self._repeated(count * self.batch)]
            pack(rows, self.work / name, progress=False, **options)
        for device in "cpu", "cuda":
            next(self._loader("packed", device=device))
        for recipe in results.RECIPES:
            Pipeline(RECIPES[recipe], device="cuda", seed=0)(self._alike)

    def resident(self, recipe: str) -> None:
        """Kornia needs images of one size, so the peers are compared on those."""
        case, batch, pipe = results.resident(recipe), self._alike, Pipeline(RECIPES[recipe], device="cuda", seed=0)
        self._rate(case, results.OURS, lambda: forever(lambda: pipe(batch)))
        self._rate(case, results.V2, lambda: peers.torchvision(recipe, batch))
        self._rate(case, results.KORNIA, lambda: peers.kornia(recipe, batch))
        if recipe == "train":
            if self.device.type == "cuda":
                self._measure(results.BANDWIDTH, results.COPY, self._copy_bandwidth)
                self._measure(results.BANDWIDTH, results.OURS, lambda: self._bandwidth(pipe, batch))
            self._measure("nvJPEG's mean distance from libjpeg-turbo, levels", results.NVJPEG, self._nvjpeg_distance)
            self._rate(case, "tvprep's Loader, resident", lambda: self._loader("raw", resident=True))

    def files(self, count: str) -> None:
        case, cores = results.files(int(count)), int(count)
        self._rate(case, results.OURS, lambda: self._loader("packed"))
        self._rate(case, results.DATALOADER, lambda: peers.dataloader(self._paths, self.batch, cores, self.device))
        self._rate(case, results.TORCHCODEC, lambda: peers.torchcodec(self._repeated(self.batch), self.device))
        self._rate(case, results.ON_CPU, lambda: self._loader("packed", device="cpu"))
        self._rate(case, results.NVJPEG, lambda: self._loader("packed", decoder="gpu"))

    @functools.cached_property
    def _paths(self) -> list[Path]:
        """The peers fail on a whole batch for one CMYK or misnamed file."""
        return [path for path in carry.jpegs_in(self.photos)[:4096] if _is_plain(path)]

    @functools.cached_property
    def _alike(self) -> torch.Tensor:
        images = Pipeline(None)(self._repeated(self.batch))
        return torch.stack([F.resize(image, [375, 500]) for image in images]).to(self.device)

    def _repeated(self, count: int) -> list[Path]:
        return list(itertools.islice(itertools.cycle(self._paths), count))

    def _loader(self, dataset: str, device: str = "cuda", **options: Any) -> Batches:
        options |= {"batch_size": self.batch, "shuffle": True, "device": device}
        loader = Loader(self.work / dataset, RECIPES["train"], **options)
        return (batch["image"] for _ in itertools.count() for batch in loader)

    def _measure(self, case: str, who: str, measure: Callable[[], float]) -> None:
        """A contender that is missing or fails leaves no figure, and does not stop the others."""
        try:
            value = measure()
        except Exception:
            print(f"{case}; {who}: FAILED\n{traceback.format_exc()}")
            self.failed = True
        else:
            print(f"{case}; {who}: {value:,.{0 if value > 100 else 2}f}")
            results.record(self.out, case=case, who=who, value=value)

    def _rate(self, case: str, who: str, start: Callable[[], Batches]) -> None:
        def images_a_second() -> float:
            batches = start()
            first = next(batches)
            assert (first.shape, first.dtype) == ((self.batch, 3, 224, 224), torch.float32)
            self._consume(batches, self.seconds * 0.4)  # whatever was prefetched while it started
            return self._consume(batches, self.seconds)

        self._measure(case, who, images_a_second)

    def _consume(self, batches: Iterator[Any], seconds: float) -> float:
        self._synchronize()
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            count += len(next(batches))
        self._synchronize()
        return count / (time.perf_counter() - start)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def _copy_bandwidth(self) -> float:
        source, target = torch.empty(2, self.batch << 20, dtype=torch.uint8, device=self.device)
        return 2 * len(source) / _device_seconds(lambda: target.copy_(source)) / 1e9

    def _bandwidth(self, pipe: Pipeline, batch: torch.Tensor) -> float:
        """Of the bytes that must move: each crop once, and the result."""
        ids = np.arange(len(batch))
        result, records = pipe(batch, ids, return_params=True)
        crops = [step["params"] for record in records for step in record["steps"] if "height" in step["params"]]
        assert len(crops) == len(batch)
        read = sum(3 * crop["height"] * crop["width"] for crop in crops)
        return (read + result.nbytes) / _device_seconds(lambda: pipe(batch, ids)) / 1e9

    def _nvjpeg_distance(self) -> float:
        on_gpu, exact = Pipeline(None, device="cuda", decoder="gpu"), Pipeline(None)
        paths = self._paths[: min(self.batch, 64)]
        return float(np.mean([(on_gpu([path]).cpu().float() - exact([path])).abs().mean() for path in paths]))


def _is_plain(path: Path) -> bool:
    with PIL.Image.open(path) as image:
        return image.format == "JPEG" and image.mode in ("L", "RGB")


def _device_seconds(work: Callable[[], Any], repeats: int = 10) -> float:
    """The GPU's time for one call. It first spins, so that the host is ahead and leaves no gaps."""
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
    return sorted(times)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs=3)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("part", nargs="+", help="a method, and its argument")
    arguments = parser.parse_intermixed_args()
    parts = Parts(*arguments.folders, tiny=arguments.tiny)
    getattr(parts, arguments.part[0])(*arguments.part[1:])
    sys.exit(int(parts.failed))


if __name__ == "__main__":
    main()
