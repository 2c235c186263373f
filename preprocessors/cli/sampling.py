"""Lay out a sample of a folder, so that every loader in a comparison reads the same files."""

import io
import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import PIL.Image

from preprocessors import codecs
from preprocessors.files import read_file, shown
from preprocessors.sources.folder.source import list_images

_MOST_PIXELS = 500_000_000  # keeps a pass over large photos to seconds
_RAY_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF")


@dataclass
class DemoFiles:
    rows: int = 0
    files: int = 0  # the different ones among them
    converted: int = 0  # those of them that became PNG, as Ray could not read them
    left_out: list[str] = field(default_factory=list)  # each bad file, with the cause


def lay_out(source: str | Path, folder: Path, rows: int) -> DemoFiles:
    """Fill a new `folder` with at most `rows` images, copied from `source` and repeated if there are too few."""
    paths = list_images(source)
    random.Random(0).shuffle(paths)
    folder.mkdir(parents=True)
    sample, area = DemoFiles(), 0
    for path in paths:
        if sample.files == rows or area > _MOST_PIXELS:
            break
        try:
            pixels = codecs.decode(data := read_file(path), codecs.Decoding())
        except ValueError as error:
            sample.left_out.append(f"{shown(path)}: {error}")
            continue
        if _ray_can_read(data):
            _place(folder, sample.files).write_bytes(data)
        else:
            PIL.Image.fromarray(pixels).save(_place(folder, sample.files), "PNG", compress_level=1)
            sample.converted += 1
        sample.files += 1
        area += pixels[..., 0].size
    if not sample.files:
        raise ValueError(f"No image in {shown(source)} can be read. {sample.left_out[0]}")
    sample.rows = max(min(rows, _MOST_PIXELS * sample.files // area), sample.files)
    for row in range(sample.files, sample.rows):
        shutil.copyfile(_place(folder, row % sample.files), _place(folder, row))
    return sample


def _ray_can_read(data: bytes) -> bool:
    try:
        PIL.Image.open(io.BytesIO(data), formats=_RAY_FORMATS).convert("RGB")
    except (OSError, ValueError, PIL.Image.DecompressionBombError):
        return False
    return True


def _place(folder: Path, row: int) -> Path:
    # Readers choose files by extension, and pass over others in silence, but decode them by content.
    return folder / f"{row:06}.jpg"
