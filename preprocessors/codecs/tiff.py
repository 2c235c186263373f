"""Refuse the TIFFs of which Pillow would read only a part, and say nothing."""

import io
from collections.abc import Iterator
from typing import Any

from PIL import ExifTags, TiffImagePlugin

from preprocessors.errors import BadImage

_Tag = ExifTags.Base
_MOST_PAGES = 100  # that are looked at
_COPY_OR_MASK = 0b101  # in NewSubfileType: a smaller copy of another page, or its transparency
_COLOURS = {2: 3, 3: 1, 5: 4, 6: 3, 8: 3}  # samples by PhotometricInterpretation: RGB, palette, CMYK, YCbCr and Lab
_REMEDY = "Read it with a library such as tifffile, and pass it as an array."


def check_is_one_picture(data: bytes, mode: str) -> None:
    """Spare channels beside a picture's colours are dropped as alpha is, unless `mode` asks for a fourth channel."""
    first, *others = [*_pages(data)] or [{}]  # without a page, Pillow says what is wrong
    pages = 1 + sum(not page.get(_Tag.NewSubfileType, 0) & _COPY_OR_MASK for page in others if _Tag.ImageWidth in page)
    if pages > 1:
        count = f"{pages} or more" if 1 + len(others) == _MOST_PAGES else pages
        raise BadImage(f"This TIFF holds {count} pages, and only the first could be decoded. {_REMEDY}")
    bands, extras = first.get(_Tag.SamplesPerPixel, 1), first.get(_Tag.ExtraSamples, ())
    colours = _COLOURS.get(first.get(_Tag.PhotometricInterpretation, 0))
    spare = extras.count(0) if extras else max(bands - 4, 0)  # 0 marks a band that is not alpha
    if spare and (colours is None or mode == "RGBA" or spare > 3):
        raise BadImage(f"This TIFF holds {bands} bands, and not all are colour or alpha. {_REMEDY}")


def _pages(data: bytes) -> Iterator[Any]:
    file, header = io.BytesIO(data), data[: 16 if data[2] == 43 else 8]  # 43 marks a BigTIFF
    seen: set[int] = set()
    at = TiffImagePlugin.ImageFileDirectory_v2(header).next
    while at and at < len(data) and at not in seen and len(seen) < _MOST_PAGES:
        seen.add(at)
        page = TiffImagePlugin.ImageFileDirectory_v2(header)
        file.seek(at)
        page.load(file)
        yield page
        at = page.next
