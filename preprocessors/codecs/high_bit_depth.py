"""Files with more than 8 bits to a sample, decoded without losing any.

That is 16-bit PNG, TIFF and PPM, 12-bit grey TIFF and grey JPEG 2000. Where built-in steps take such a file to a
conversion that scales, they run on floats, with fills and thresholds from 0 to 255, so one batch can also hold 8-bit
files. Otherwise it is what torchvision makes of Pillow's image: uint16 if grey, and uint8 if colour. Bicubic warps and
timm's policies take 8 bits of every file.
"""

import sys
from typing import Any

import numpy as np

from preprocessors.codecs import pillow
from preprocessors.codecs.options import Bytes, Decoding, Header
from preprocessors.codecs.orientation import turn
from preprocessors.errors import BadImage

_PNG_DEPTH = 24  # where a PNG states its bits, and then its colour type
_MAY_HAVE_16_BITS = (b"II", b"MM", b"P2", b"P5", b"P6", b"\xff\x4f", b"\0\0\0\x0cjP")  # TIFF, PPM and JPEG 2000
_GREY_WEIGHTS = np.array([0.299, 0.587, 0.114])  # Pillow's

# Pillow keeps the high byte of a 16-bit colour. Told the opposite byte order, it keeps the low one.
_OPPOSITES = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTES = {
    f"{bands};16{order}": f"{bands};16{opposite}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, opposite in _OPPOSITES.items()
} | {"LA;16B": "RGBA"}  # which gives the four bytes as they are


def is_wide(data: Bytes, options: Decoding, grey: bool = False) -> bool:
    """Whether `decode_wide` takes this file; with `grey`, only if Pillow too opens it with over 8 bits.

    It is quick for JPEG and PNG.
    """
    start = bytes(data[: _PNG_DEPTH + 2])
    if not start.startswith(_MAY_HAVE_16_BITS):
        return start.startswith(b"\x89PNG") and start.startswith(b"\x10\0" if grey else b"\x10", _PNG_DEPTH)
    try:
        with pillow.opened(data, options) as (image, _):
            if grey or image.mode.startswith("I"):
                return image.mode.startswith("I")
            return _is_16_bit_ppm(image) or _raw_mode(image.tile[0]) in _LOW_BYTES
    except BadImage:  # any decoder will say why
        return False


def decode_wide(data: Bytes, options: Decoding, stretch: bool = True) -> np.ndarray:
    """Upright uint16 HWC pixels in `options.mode`, except that a grey file has one channel for "RGB".

    White is 65535. Without `stretch`, a 12-bit TIFF keeps its own numbers, as in Pillow.
    """
    with pillow.opened(data, options) as (image, header):
        if image.mode.startswith("I"):
            white = pillow.white_of(image) if stretch else 65535
            samples = _stretched(pillow.load(image, header, _as_array), white)
        elif _is_16_bit_ppm(image):
            _, _, offset, (_, white) = image.tile[0]
            samples = _stretched(np.ndarray((*header[:2], 3), ">u2", bytes(data), offset), white)
        else:
            samples = pillow.load(image, header, _as_array).astype(np.uint16) << 8 | _low_bytes(data, options, header)
        transparent = image.info.get("transparency")
    return turn(_in_mode(samples, options.mode, transparent), header.orientation if options.exif else 1)


def _as_array(image: Any) -> np.ndarray:
    return np.atleast_3d(np.asarray(image, np.uint16 if image.mode.startswith("I") else np.uint8))


def _is_16_bit_ppm(image: Any) -> bool:
    codec, _, _, arguments = image.tile[0]
    return codec == "ppm" and image.mode == "RGB" and arguments[1] > 255


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _low_bytes(data: Bytes, options: Decoding, header: Header) -> np.ndarray:
    with pillow.opened(data, options) as (image, _):
        stored = _raw_mode(image.tile[0])
        low = _LOW_BYTES[stored]
        image.tile = [
            tile._replace(args=low if isinstance(tile.args, str) else (low, *tile.args[1:])) for tile in image.tile
        ]
        pixels = pillow.load(image, header, _as_array)
    return pixels[..., [1, 1, 1, 3]] if stored == "LA;16B" else pixels


def _stretched(samples: np.ndarray, white: int) -> np.ndarray:
    if white != 65535:
        samples = (np.minimum(samples, white).astype(np.uint32) * 65535 + white // 2) // white
    return samples.astype(np.uint16, copy=False)


def _in_mode(samples: np.ndarray, mode: str, transparent: Any) -> np.ndarray:
    """From 1, 3 or 4 channels. `transparent` is the colour that stands for no alpha, if there is one."""
    colours = samples[..., :3]
    if mode == "L" and colours.shape[2] == 3:
        return np.rint(colours @ _GREY_WEIGHTS).astype(np.uint16)[..., None]
    if mode != "RGBA":
        return np.ascontiguousarray(colours)
    pixels = np.full((*samples.shape[:2], 4), 65535, np.uint16)
    pixels[..., : max(samples.shape[2], 3)] = samples
    if transparent is not None:
        pixels[(colours == transparent).all(axis=2), 3] = 0
    return pixels
