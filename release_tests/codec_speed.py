"""Time headers, decoding and the seek index on a folder of JPEG photos, on one thread.

python release_tests/codec_speed.py PHOTOS
"""

import argparse
import io
import itertools
import math
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from preprocessors.codecs import Decoding, build_index, decode, decode_region, encode_jpeg, read_header

OPTIONS = Decoding()
PASSES = 4


def random_resized_crop(rng: random.Random, height: int, width: int) -> tuple[int, int, int, int]:
    """A box as torchvision's RandomResizedCrop draws it by default."""
    for _ in range(10):
        area, ratio = height * width * rng.uniform(0.08, 1), math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            return rng.randint(0, height - rows), rng.randint(0, width - columns), rows, columns
    return centre_crop(height, width, 1)


def centre_crop(height: int, width: int, share: float = 224 / 256) -> tuple[int, int, int, int]:
    side = round(min(height, width) * share)
    return (height - side) // 2, (width - side) // 2, side, side


def reencode(file: bytes) -> bytes:
    image = Image.open(io.BytesIO(file)).convert("RGB")
    image.thumbnail((500, 500))
    return encode_jpeg(np.asarray(image), 90)


def microseconds(function: Callable[..., object], calls: Sequence[tuple]) -> float:
    """The mean time of a call in the fastest pass."""
    function(*calls[0])
    best = math.inf
    for _ in range(PASSES):
        start = time.perf_counter()
        for arguments in calls:
            function(*arguments)
        best = min(best, time.perf_counter() - start)
    return best / len(calls) * 1e6


def row(name: str, function: Callable[..., object], calls: Sequence[tuple]) -> None:
    print(f"  {name:52}{microseconds(function, calls):9.1f} µs")


def report(title: str, files: list[bytes]) -> None:
    rng = random.Random(0)
    sizes = [decode(file, OPTIONS).shape[:2] for file in files]
    indexes = [build_index(file) for file in files]
    total = sum(map(len, files))
    share = sum(len(index or b"") for index in indexes) / total
    print(f"{title}: {len(files)} files of {total / len(files) / 1000:.0f} kB, index {share:.2%}")

    row("read_header", read_header, [(file, OPTIONS) for file in files])
    row("simplejpeg, whole", simplejpeg.decode_jpeg, [(file,) for file in files])
    row("decode", decode, [(file, OPTIONS) for file in files])
    row("build_index", build_index, [(file,) for file in files])
    for name, boxes in [
        ("RandomResizedCrop", [random_resized_crop(rng, *size) for size in sizes]),
        ("centre crop", [centre_crop(*size) for size in sizes]),
    ]:
        kept = np.mean([box[2] * box[3] / math.prod(size) for box, size in zip(boxes, sizes, strict=True)])
        calls = [(file, OPTIONS, box, index) for file, box, index in zip(files, boxes, indexes, strict=True)]
        row(f"decode_region, {name} ({kept:.0%}), index", decode_region, calls)
        row(f"decode_region, {name} ({kept:.0%}), no index", decode_region, [call[:3] for call in calls])


def report_large(files: list[bytes]) -> None:
    """A 12-megapixel file tiled from the photos, so that it is as dense in detail."""
    mosaic = Image.new("RGB", (4000, 3000))
    for i, file in zip(range(80), itertools.cycle(files)):
        mosaic.paste(Image.open(io.BytesIO(file)).convert("RGB").resize((500, 300)), (i % 8 * 500, i // 8 * 300))
    file, turned, exif = encode_jpeg(np.asarray(mosaic), 90), io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    mosaic.save(turned, "JPEG", quality=90, exif=exif)
    index, rng = build_index(file), random.Random(0)
    boxes = [random_resized_crop(rng, 3000, 4000) for _ in range(8)]
    print(f"12 megapixels: {len(file) / 1000:.0f} kB")
    row("simplejpeg, whole", simplejpeg.decode_jpeg, [(file,)])
    row("decode", decode, [(file, OPTIONS)])
    row("decode, orientation 6", decode, [(turned.getvalue(), OPTIONS)])
    row("build_index", build_index, [(file,)])
    for shrink in (1, 4):
        calls = [(file, OPTIONS, box, index, shrink) for box in boxes]
        row(f"decode_region, RandomResizedCrop, index, shrink {shrink}", decode_region, calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    arguments = parser.parse_args()
    paths = sorted(path for path in arguments.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    files = [path.read_bytes() for path in paths]
    report("As they are", files)
    report("Quality 90, longest side 500", [reencode(file) for file in files])
    report_large(files)


if __name__ == "__main__":
    main()
