"""Each format beside Pillow with torchvision, and how time and memory grow with a picture's pixels.

python release_tests/format_speed.py PHOTOS

Times are processor time on one thread, the best of three rounds.
"""

import argparse
import io
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from preprocessors import Loader, Pipeline, codecs

GEOMETRY = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
TRAIN = v2.Compose([*GEOMETRY, v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.2] * 3)])
WHOLE = v2.Compose([v2.Resize((224, 224)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


def saved(format: str, **options: object) -> Callable[[Image.Image], bytes]:
    def save(image: Image.Image) -> bytes:
        image.save(file := io.BytesIO(), format, **options)
        return file.getvalue()

    return save


JPEG = saved("JPEG", quality=90, subsampling="4:2:0")
FORMATS = {
    "JPEG 4:2:0": JPEG,
    "progressive JPEG": saved("JPEG", quality=90, progressive=True),
    "PNG": saved("PNG", compress_level=3),
    "WebP": saved("WEBP", quality=90, method=0),
}
HIGH_BIT_DEPTH = {"16-bit colour PNG": lambda image: codecs.encode_16_bit_png(np.asarray(image) * np.uint16(257))}


def seconds(work: Callable[[], object], rounds: int = 3) -> float:
    times = []
    for _ in range(1 + rounds):  # the first one warms up
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times[1:])


def tiled(photo: Image.Image, width: int, height: int) -> Image.Image:
    return Image.fromarray(np.pad(photo, [(0, height), (0, width), (0, 0)], "wrap")[:height, :width])


def race(name: str, files: list[bytes], repeats: int = 1) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{i}.jpg") for i in range(len(files) * repeats)]
        for path, data in zip(paths, files * repeats, strict=True):
            path.write_bytes(data)
        pipe, loader = Pipeline(TRAIN, threads=1), Loader(folder, TRAIN, batch_size=32, threads=1)
        theirs, *ours = (
            seconds(work) / len(paths) * 1e3
            for work in (
                lambda: torch.stack([TRAIN(Image.open(path).convert("RGB")) for path in paths]),
                lambda: pipe(paths),
                lambda: sum(1 for _ in loader),
            )
        )
    print(f"| {name} | {theirs:.2f} |", *(f"{each:.2f} ({theirs / each:.1f}×) |" for each in ours), flush=True)


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def growth(small: bytes, data: bytes) -> tuple[float, float]:
    """Milliseconds, and megabytes at the peak, for one file in a fresh process."""
    pipe = Pipeline(WHOLE, threads=1)
    pipe([small])
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = megabytes("VmRSS")
    pipe([data])
    peak = megabytes("VmHWM") - before
    return seconds(lambda: pipe([data]), 2) * 1e3, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    paths = sorted(path for path in parser.parse_args().photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    photos = [Image.open(path).convert("RGB") for path in paths[:64]]
    torch.set_num_threads(1)
    print("| ms for one image | Pillow and torchvision | Pipeline | Loader |")
    for name, save in FORMATS.items():
        race(name, [save(photo) for photo in photos])
    race("12-megapixel JPEG", [JPEG(tiled(photos[0], 4000, 3000))], 8)

    print("| | 2 megapixels | 20 megapixels |")
    pictures = [tiled(photos[0], *size) for size in ((80, 80), (1732, 1155), (5477, 3652))]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preprocessors.pipeline"])
    for name, save in (FORMATS | HIGH_BIT_DEPTH).items():
        small, *files = map(save, pictures)
        with context.Pool(1, maxtasksperchild=1) as pool:
            figures = [pool.apply(growth, (small, data)) for data in files]
        print(f"| {name} |", *(f"{ms:.0f} ms, {peak:.0f} MiB |" for ms, peak in figures), flush=True)


if __name__ == "__main__":
    main()
