"""The pictures that cells read, made from the user's photos."""

import io
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image


class Kind(NamedTuple):
    save: Callable[[Path], bytes]
    suffix: str = "jpg"
    most_photos: int = 200  # Saving large pictures is slow.


def saved(format: str, change: Callable[[Image.Image], Image.Image] = Image.Image.copy, **options: Any) -> Any:
    def save(photo: Path) -> bytes:
        change(Image.open(photo).convert("RGB")).save(file := io.BytesIO(), format, **options)
        return file.getvalue()

    return save


def tiled(width: int, height: int) -> Callable[[Image.Image], Image.Image]:
    """Enlarging would leave little detail to decode."""
    return lambda photo: Image.fromarray(np.pad(photo, [(0, height), (0, width), (0, 0)], "wrap")[:height, :width])


def square(side: int, mode: str = "RGB") -> Callable[[Image.Image], Image.Image]:
    return lambda photo: photo.resize((side, side)).convert(mode)


KINDS = {
    "photos": Kind(Path.read_bytes),
    "32×32": Kind(saved("JPEG", square(32), quality=90)),
    "32×32 PNG": Kind(saved("PNG", square(32)), "png"),
    "128×128": Kind(saved("JPEG", square(128))),
    "grey 1024×1024": Kind(saved("JPEG", square(1024, "L"), quality=95), most_photos=50),
    "1080p 4:2:2": Kind(saved("JPEG", tiled(1920, 1080), subsampling="4:2:2", restart_marker_rows=1), most_photos=20),
    "12 megapixels": Kind(saved("JPEG", tiled(4000, 3000), quality=90), most_photos=8),
    "progressive": Kind(saved("JPEG", quality=90, progressive=True)),
    "PNG": Kind(saved("PNG"), "png", 100),
    "WebP": Kind(saved("WEBP", quality=85), "webp", 100),
}


def find_photos(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))


def lay_out(photos: list[Path], kind: Kind, rows: int, folder: Path) -> None:
    """Ten class folders of `rows` files in all, in which the photos repeat."""
    files = list(map(kind.save, photos[: min(kind.most_photos, rows)]))
    for row, data in zip(range(rows), itertools.cycle(files)):
        (path := folder / str(row % 10) / f"{row}.{kind.suffix}").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    os.sync()  # or the writing goes on while somebody is timed
