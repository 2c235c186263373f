"""Drawn image files, and what Pillow makes of them."""

import io

import numpy as np
from PIL import Image, ImageOps


def draw(height, width, seed=0):
    """Flat ground, saturated edges and a band of noise: empty, ordinary and full JPEG blocks."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    pixels = np.stack([x * 2, y * 3, x + y], axis=-1).astype(np.uint8)
    for _ in range(12):
        top, left = rng.integers(height), rng.integers(width)
        pixels[top : top + height // 4 + 1, left : left + width // 4 + 1] = rng.choice([0, 90, 255], 3)
    band = pixels[height // 3 : height // 2]
    band[:] = rng.integers(256, size=band.shape)
    return Image.fromarray(pixels)


def save(image, format="JPEG", orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def reference(data, mode="RGB", exif=True):
    image = Image.open(io.BytesIO(data))
    image = ImageOps.exif_transpose(image) if exif else image
    return np.atleast_3d(np.asarray(image.convert(mode)))


def boxes(height, width, count, seed=0):
    """The whole picture, its corner pixels, and random boxes."""
    rng = np.random.default_rng(seed)
    yield 0, 0, height, width
    for top in (0, height - 1):
        for left in (0, width - 1):
            yield top, left, 1, 1
    for _ in range(count):
        top, left = int(rng.integers(height)), int(rng.integers(width))
        yield top, left, int(rng.integers(height - top)) + 1, int(rng.integers(width - left)) + 1


def inside(region, box):
    """The part of `decode_region`'s result that lies under `box`."""
    pixels, top, left, shrink = region
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous
    y, x, bottom, right = reduced(box, shrink)
    assert top <= y and left <= x and bottom <= top + pixels.shape[0] and right <= left + pixels.shape[1]
    return pixels[y - top : bottom - top, x - left : right - left]


def crop(pixels, box, shrink=1):
    y, x, bottom, right = reduced(box, shrink)
    return pixels[y:bottom, x:right]


def reduced(box, shrink):
    top, left, height, width = box
    return top // shrink, left // shrink, -(-(top + height) // shrink), -(-(left + width) // shrink)
