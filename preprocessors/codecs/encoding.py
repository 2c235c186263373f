"""Pixels to JPEG, for packs that are re-encoded."""

import numpy as np
import simplejpeg


def encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    """Encode uint8 HWC pixels, grey or RGB, as a baseline 4:2:0 JPEG."""
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
        raise ValueError(f"JPEG holds uint8 HWC pixels of 1 or 3 channels, not {pixels.dtype} {pixels.shape}.")
    if not 1 <= quality <= 100:
        raise ValueError(f"quality must be from 1 to 100, not {quality!r}.")
    space, sampling = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "420")
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), int(quality), space, sampling, fastdct=False)
