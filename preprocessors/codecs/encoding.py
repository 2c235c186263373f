"""Pixels to files."""

import os
import tempfile
from typing import IO

import numpy as np
import PIL.Image
import simplejpeg

from preprocessors.codecs import png


def encode(pixels: np.ndarray, format: str, quality: int) -> bytes:
    """Pillow's file for these HWC pixels. Other threads run meanwhile."""
    if pixels.dtype == np.uint16:
        return encode_16_bit_png(pixels)
    with _unnamed_file() as file:
        PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, format, quality=quality)
        file.seek(0)
        return file.read()


def _unnamed_file() -> IO[bytes]:
    """Pillow holds the GIL while it writes a JPEG to anything that has no descriptor, such as a BytesIO."""
    return open(os.memfd_create("image"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    """Encode uint8 HWC pixels, grey or RGB, as a baseline 4:2:0 JPEG."""
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
        raise ValueError(f"JPEG holds uint8 HWC pixels of 1 or 3 channels, not {pixels.dtype} {pixels.shape}.")
    space, sampling = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "420")
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), int(quality), space, sampling, fastdct=False)


def encode_16_bit_png(pixels: np.ndarray) -> bytes:
    """Encode uint16 HWC pixels of 1 to 4 channels. Pillow writes only grey ones."""
    height, width, channels = pixels.shape
    lines = pixels.astype(">u2", order="C").reshape(height, -1).view(np.uint8)
    filtered = np.insert(np.diff(lines, axis=0, prepend=np.uint8(0)), 0, 2, axis=1)  # 2: relative to the line above
    return png.assemble(filtered, width, 16, channels)
