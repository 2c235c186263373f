"""What callers ask of a decoder, and what a file says about itself."""

from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from preprocessors.errors import BadImage

Bytes = bytes | bytearray | memoryview | np.ndarray
Box = tuple[int, int, int, int]  # top, left, height, width

_CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4}


class Header(NamedTuple):
    """The size as stored in the file, before any turning, and the EXIF orientation (1 to 8)."""

    height: int
    width: int
    orientation: int


@dataclass(frozen=True)
class Decoding:
    """How files become pixels.

    Args:
        mode: "RGB", "L" or "RGBA", as in Pillow.
        exif: Turn each image upright by its EXIF tag.
        draft: Callers may ask `decode_region` to shrink large JPEGs while decoding them.
        max_pixels: Larger images are refused from their header.
    """

    mode: str = "RGB"
    exif: bool = True
    draft: bool = False
    max_pixels: int = 200_000_000

    def __post_init__(self) -> None:
        if self.mode not in _CHANNELS:
            raise ValueError(f"mode must be 'RGB', 'L' or 'RGBA', not {self.mode!r}.")
        for name in ("exif", "draft"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not (isinstance(self.max_pixels, Real) and self.max_pixels >= 1):
            raise ValueError(f"max_pixels must be a positive number, not {self.max_pixels!r}.")

    @property
    def channels(self) -> int:
        return _CHANNELS[self.mode]

    def check_size(self, height: int, width: int) -> None:
        if height * width > self.max_pixels:
            raise BadImage(
                f"The header claims {width} × {height} pixels, over the limit of {self.max_pixels:,}. "
                f"If the image is really that large, pass max_pixels={height * width} or more."
            )
