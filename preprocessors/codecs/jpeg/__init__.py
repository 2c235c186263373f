"""A decoder for common JPEGs that can start anywhere in a file, and gives libjpeg's pixels bit for bit."""

from preprocessors.codecs.jpeg.files import as_array, blank_index, build_index, decode_box
from preprocessors.codecs.jpeg.header import parse_header
from preprocessors.codecs.jpeg.index import BlankIndex

__all__ = ["BlankIndex", "as_array", "blank_index", "build_index", "decode_box", "parse_header"]
