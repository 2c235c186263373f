"""Choose the decoder for a file, and return its pixels upright.

Our kernels take baseline JPEGs from 4,096 pixels (grey, 4:4:4, 4:2:2 or 4:2:0) and decode only the region needed. They
use libjpeg's integer arithmetic, and pass on a file whose values would overflow it. Other JPEGs go to libjpeg-turbo,
plain 8-bit PNGs to png.py, and all else to Pillow. The format comes from the bytes, never the name.

A cut-off file is refused whichever region is asked for, and so is a JPEG of more than 500 scans.
"""

from collections.abc import Callable

import numpy as np
import simplejpeg

from preprocessors.codecs import jpeg, pillow, png
from preprocessors.codecs.jpeg import segments
from preprocessors.codecs.memory import Scratch, reserve
from preprocessors.codecs.options import Box, Bytes, Decoding, Header
from preprocessors.codecs.orientation import INVERSE, STEPS, aligned_shrink, turn, turn_box
from preprocessors.errors import BadImage

_pixels = Scratch()
_PIXEL_BYTES = 9  # at the peak of a whole decode: coefficients or filtered lines, the pixels, and a turned copy


def read_header(data: Bytes, options: Decoding) -> Header:
    """The stored size and orientation, without decoding. Raises `BadImage`."""
    file = jpeg.as_array(data)
    height, width, orientation, _ = jpeg.parse_header(file)
    if not height:
        return _other_header(file, options)
    options.check_size(height, width)
    return Header(height, width, orientation or pillow.read_header(file, options).orientation)


def decode(data: Bytes, options: Decoding) -> np.ndarray:
    """Upright uint8 HWC pixels in `options.mode`, which belong to the caller. Raises `BadImage`."""
    return _decode(data, options, None, None, 1, 0, _fresh)[0]


def decode_region(
    data: Bytes, options: Decoding, box: Box, index: Bytes | None = None, shrink: int = 1, orientation: int = 0
) -> tuple[np.ndarray, int, int, int]:
    """Decode a part of the image that covers `box`. Its pixels are exactly those of `decode`.

    Args:
        box: Top, left, height and width in the upright image at full size. What overhangs the image is ignored.
        index: What `build_index` gave for this file.
        shrink: 1, 2, 4 or 8: a JPEG may be reduced by up to this factor while it is decoded.
        orientation: What `read_header` gave for this file, which saves reading unusual metadata again.

    Returns:
        Upright uint8 HWC pixels, valid until this thread's next call; their top and left on the reduced grid;
        and the factor that was used.
    """
    if shrink not in (1, 2, 4, 8):
        raise ValueError(f"shrink must be 1, 2, 4 or 8, not {shrink!r}.")
    return _decode(data, options, box, index, int(shrink), orientation, _pixels.take)


def _other_header(file: np.ndarray, options: Decoding) -> Header:
    if (size := png.plain_size(file.data)) is None:
        return pillow.read_header(file, options)
    options.check_size(*size)
    return Header(*size, 1)


def _fresh(size: int) -> np.ndarray:
    return np.empty(size, np.uint8)


def _decode(
    data: Bytes,
    options: Decoding,
    box: Box | None,
    index: Bytes | None,
    shrink: int,
    known_orientation: int,
    allocate: Callable[[int], np.ndarray],
) -> tuple[np.ndarray, int, int, int]:
    """Try our own decoders, then libjpeg-turbo, then Pillow: each takes more files than the last, more slowly."""
    file = jpeg.as_array(data)
    height, width, orientation, components = jpeg.parse_header(file)
    options.check_size(height, width)
    if not options.exif:
        orientation = 1
    elif components and not orientation:
        orientation = known_orientation if known_orientation in STEPS else read_header(data, options).orientation
    if components in (1, 3):
        box = box or (0, 0, max(height, width), max(height, width))
        if orientation != 1:
            upright = (width, height) if orientation >= 5 else (height, width)
            box = turn_box(box, *upright, INVERSE[orientation])
            shrink = aligned_shrink(shrink, height, width, orientation)
        top, rows = _reduce(box[0], box[2], height, shrink)
        left, columns = _reduce(box[1], box[3], width, shrink)
        box = top, left, rows, columns
        pixels = jpeg.decode_box(file, (height, width), index, box, shrink, options.channels, allocate)
        if pixels is None:
            shrink = shrink if max(height, width) >= 16 else 1  # below that, two factors can give one size
            box = 0, 0, -(-height // shrink), -(-width // shrink)
            reserve(height * width * _PIXEL_BYTES)
            pixels = _libjpeg(file, options, box[2:] if shrink > 1 else (0, 0))
        if pixels is not None:
            if orientation != 1:
                box = turn_box(box, height // shrink, width // shrink, orientation)
                pixels = turn(pixels, orientation)
            return pixels, box[0], box[1], shrink
    elif file.data[:8] == png.SIGNATURE and (pixels := _plain_png(file, options, box)) is not None:
        return pixels, 0, 0, 1
    reserve(height * width * _PIXEL_BYTES)
    # CMYK is left to Pillow's conversion, but libjpeg-turbo is quicker to show that it is whole.
    is_doubtful = file.data[:2] == b"\xff\xd8" and not (components == 4 and _libjpeg(file, options, (1, 1)) is not None)
    if is_doubtful:
        segments.check_scans(file.data)
    pixels, header = pillow.decode(data, options)
    if is_doubtful:
        noisy = segments.with_noise(file.data)
        if noisy is None or not np.array_equal(pillow.decode(noisy, options)[0], pixels):
            raise BadImage(pillow.CUT_OFF)
    return turn(pixels, orientation or header.orientation), 0, 0, 1


def _reduce(start: int, length: int, size: int, shrink: int) -> tuple[int, int]:
    """Along one axis: the start and length, on the reduced grid, of what a range has inside the picture."""
    stop = start + length
    if not 0 <= start < stop <= size:
        start = min(max(start, 0), size - 1)
        stop = min(max(stop, start + 1), size)
    first = int(start) // shrink
    return first, -(-int(stop) // shrink) - first


def _plain_png(file: np.ndarray, options: Decoding, box: Box | None) -> np.ndarray | None:
    """Upright pixels from the origin to the end of `box` or further."""
    height, width, orientation = _other_header(file, options)
    orientation, ends = orientation if options.exif else 1, (height, width)
    if box and orientation == 1:
        ends = sum(_reduce(box[0], box[2], height, 1)), sum(_reduce(box[1], box[3], width, 1))
    reserve(height * width * _PIXEL_BYTES)
    pixels = png.decode_corner(file.data, height, width, *ends)
    return None if pixels is None else turn(pillow.in_mode(pixels, options), orientation)


def _libjpeg(file: np.ndarray, options: Decoding, size: tuple[int, int]) -> np.ndarray | None:
    """The whole picture, reduced to `size` unless that is (0, 0). None if libjpeg-turbo refuses the file or warns."""
    segments.check_scans(file.data)
    try:
        space = "RGBA" if options.mode == "RGBA" else "RGB"
        pixels = simplejpeg.decode_jpeg(file, space, min_height=size[0], min_width=size[1])
    except ValueError:
        return None
    return pillow.in_mode(pixels, options)
