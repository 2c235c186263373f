"""Landscapes for a demo without photos. The lettering shows crops and flips."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_SIZES = [(500, 375), (500, 333), (375, 500)]


def draw_pictures(folder: Path, count: int = 64) -> Path:
    """Fill a new folder with JPEGs of a photo's size."""
    folder.mkdir()
    for number in range(count):
        _landscape(number).save(folder / f"{number:03}.jpg", quality=92)
    return folder


def _landscape(number: int) -> Image.Image:
    rng = np.random.default_rng(number)
    width, height = _SIZES[number % len(_SIZES)]
    hue = rng.random()
    sky = np.linspace(_colour(hue, 0.6, 0.8), _colour(hue + 0.2, 0.2, 1), height)
    picture = Image.fromarray(np.repeat(sky[:, None], width, axis=1).astype(np.uint8))
    draw = ImageDraw.Draw(picture)
    draw.circle((rng.uniform(0.2, 0.8) * width, 0.22 * height), rng.uniform(20, 45), fill=(255, 244, 200))
    for depth in range(4):
        tops = height * (0.42 + 0.13 * depth + rng.normal(0, 0.045, 12))
        ridge = zip(np.linspace(0, width, len(tops)), tops, strict=True)
        draw.polygon([(0, height), *ridge, (width, height)], fill=_colour(hue + 0.1, 0.55, 0.7 - 0.15 * depth))
    draw.text((width / 2, 0.6 * height), f"tvprep {number}", "white", ImageFont.load_default(56), anchor="mm")
    # Without grain the files would be far smaller than photos, and quicker to decode.
    grain = rng.normal(0, 7, (height, width, 1))
    return Image.fromarray(np.clip(np.asarray(picture) + grain, 0, 255).astype(np.uint8))


def _colour(hue: float, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue % 1, saturation, value))
