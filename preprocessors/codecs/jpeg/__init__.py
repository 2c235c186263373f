"""JPEG files: the header, the seek index, and cutting a rectangle out without decoding it."""

from preprocessors.codecs.jpeg.files import MIN_PIXELS, as_array, build_index, cut
from preprocessors.codecs.jpeg.header import parse_header

__all__ = ["MIN_PIXELS", "as_array", "build_index", "cut", "parse_header"]
