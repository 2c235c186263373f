"""Choose the decoder for a file, and return its pixels upright."""

import numpy as np

from preprocessors.codecs import jpeg, pillow
from preprocessors.codecs.options import Box, Bytes, Decoding, Header
from preprocessors.codecs.orientation import turn


def read_header(data: Bytes, options: Decoding) -> Header:
    """The stored size and orientation, without decoding. Raises `BadImage`."""
    height, width, orientation, _ = jpeg.parse_header(jpeg.as_array(data))
    if not height:
        return pillow.read_header(data, options)
    options.check_size(height, width)
    return Header(height, width, orientation)


def decode(data: Bytes, options: Decoding) -> np.ndarray:
    """Upright uint8 HWC pixels in `options.mode`, which belong to the caller. Raises `BadImage`."""
    pixels, header = pillow.decode(data, options)
    return turn(pixels, header.orientation if options.exif else 1)


def decode_region(
    data: Bytes, options: Decoding, box: Box, index: Bytes | None = None, shrink: int = 1
) -> tuple[np.ndarray, int, int, int]:
    """Decode at least `box` of the upright image."""
    return decode(data, options), 0, 0, 1
