"""Image files to pixels: headers, whole and partial decoding, and the JPEG seek index."""

from preprocessors.codecs.decoding import decode, decode_region, read_header
from preprocessors.codecs.encoding import encode_jpeg, encode_wide_png
from preprocessors.codecs.jpeg import build_index
from preprocessors.codecs.jpeg.runs import Runs
from preprocessors.codecs.options import Bytes, Decoding, Header
from preprocessors.codecs.orientation import upright_sizes
from preprocessors.codecs.wide import decode_wide, is_wide

__all__ = [
    "Bytes",
    "Decoding",
    "Header",
    "Runs",
    "build_index",
    "decode",
    "decode_region",
    "decode_wide",
    "encode_jpeg",
    "encode_wide_png",
    "is_wide",
    "read_header",
    "upright_sizes",
]
