"""Image files to pixels: headers, whole and partial decoding, and the JPEG seek index."""

from preprocessors.codecs.decoding import decode, decode_region, read_header
from preprocessors.codecs.encoding import encode_jpeg
from preprocessors.codecs.jpeg import build_index
from preprocessors.codecs.jpeg.runs import Runs
from preprocessors.codecs.options import Bytes, Decoding, Header
from preprocessors.codecs.orientation import upright_sizes

__all__ = [
    "Bytes",
    "Decoding",
    "Header",
    "Runs",
    "build_index",
    "decode",
    "decode_region",
    "encode_jpeg",
    "read_header",
    "upright_sizes",
]
