"""A decoder for common JPEGs that can start anywhere in a file, and gives libjpeg's pixels bit for bit."""

from preprocessors.codecs.jpeg.files import as_array, build_index, decode_box
from preprocessors.codecs.jpeg.header import parse_header

__all__ = ["as_array", "build_index", "decode_box", "parse_header"]
