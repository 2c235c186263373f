"""JPEG files: the header, the seek index, and cutting a rectangle out without decoding."""

import numpy as np

from preprocessors.codecs.jpeg.header import parse_header
from preprocessors.codecs.options import Bytes

__all__ = ["as_array", "build_index", "parse_header"]


def as_array(data: Bytes) -> np.ndarray:
    return np.frombuffer(memoryview(data).toreadonly(), np.uint8)  # type: ignore[arg-type]


def build_index(data: Bytes) -> bytes | None:
    return None
