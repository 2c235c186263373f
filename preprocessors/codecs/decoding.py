"""Choose the decoder for a file, and return its pixels upright."""

import numpy as np
import simplejpeg

from preprocessors.codecs import jpeg, pillow
from preprocessors.codecs.options import Box, Bytes, Decoding, Header
from preprocessors.codecs.orientation import INVERSE, aligned_shrink, turn, turn_box
from preprocessors.codecs.scratch import Scratch
from preprocessors.errors import BadImage

_pixels = Scratch()


def read_header(data: Bytes, options: Decoding) -> Header:
    """The stored size and orientation, without decoding. Raises `BadImage`."""
    height, width, orientation, _ = jpeg.parse_header(jpeg.as_array(data))
    if not height:
        return pillow.read_header(data, options)
    options.check_size(height, width)
    return Header(height, width, orientation)


def decode(data: Bytes, options: Decoding) -> np.ndarray:
    """Upright uint8 HWC pixels in `options.mode`, which belong to the caller. Raises `BadImage`."""
    file = jpeg.as_array(data)
    height, width, orientation, components = jpeg.parse_header(file)
    options.check_size(height, width)
    if components in (1, 3):
        try:
            return turn(_decode_jpeg(file, options, components), orientation if options.exif else 1)
        except ValueError as error:
            # Pillow would fill the missing part with grey, and say nothing.
            if "premature end of data segment" in str(error):
                raise BadImage(pillow.CUT_OFF) from None
    pixels, header = pillow.decode(data, options)
    return turn(pixels, (orientation or header.orientation) if options.exif else 1)


def decode_region(
    data: Bytes, options: Decoding, box: Box, index: Bytes | None = None, shrink: int = 1
) -> tuple[np.ndarray, int, int, int]:
    """Decode a part of the image that covers `box`. Inside the box, the pixels are exactly those of `decode`.

    Args:
        box: Top, left, height and width in the upright image at full size. What overhangs the image is ignored.
        index: What `build_index` gave for this file.
        shrink: 1, 2, 4 or 8: a JPEG may be reduced by up to this factor while it is decoded.

    Returns:
        Upright uint8 HWC pixels, valid until this thread's next call; their top and left on the reduced grid;
        and the factor that was used.
    """
    if shrink not in (1, 2, 4, 8):
        raise ValueError(f"shrink must be 1, 2, 4 or 8, not {shrink!r}.")
    file = jpeg.as_array(data)
    height, width, orientation, components = jpeg.parse_header(file)
    if components not in (1, 3) or height * width < jpeg.MIN_PIXELS:
        return decode(data, options), 0, 0, 1
    options.check_size(height, width)
    turned = orientation != 1 and options.exif
    if turned:
        upright = (width, height) if orientation >= 5 else (height, width)
        box = turn_box(box, *upright, INVERSE[orientation])
        shrink = aligned_shrink(shrink, height, width, orientation)

    file, (top, left, rows, columns) = jpeg.cut(file, index, box, shrink) or (file, (0, 0, height, width))
    if shrink > 1:
        top, left, rows, columns = top // shrink, left // shrink, -(-rows // shrink), -(-columns // shrink)
    try:
        buffer = _pixels.take(rows * columns * max(components, options.channels))
        pixels = _decode_jpeg(file, options, components, buffer, (rows, columns) if shrink > 1 else (0, 0))
    except ValueError:
        return decode(data, options), 0, 0, 1
    if turned:
        top, left, _, _ = turn_box((top, left, rows, columns), height // shrink, width // shrink, orientation)
        pixels = turn(pixels, orientation)
    return pixels, top, left, shrink


def _decode_jpeg(
    file: np.ndarray,
    options: Decoding,
    components: int,
    buffer: np.ndarray | None = None,
    size: tuple[int, int] = (0, 0),
) -> np.ndarray:
    """Raises ValueError on anything that libjpeg-turbo refuses or warns about. A `size` reduces the picture."""
    # A colour JPEG's own luma differs from Pillow's grey wherever a colour was clipped.
    space = options.mode if options.mode != "L" else "GRAY" if components == 1 else "RGB"
    pixels = simplejpeg.decode_jpeg(file, space, min_height=size[0], min_width=size[1], buffer=buffer)
    return pixels if pixels.shape[2] == options.channels else pillow.to_grey(pixels)
