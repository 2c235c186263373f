"""Image files to pixels: headers, whole and partial decoding, and the JPEG seek index."""

from preprocessors.codecs.batch import BatchDecoder, is_decoded_alone
from preprocessors.codecs.decoding import decode, decode_region, read_header
from preprocessors.codecs.encoding import encode, encode_16_bit_png, encode_jpeg
from preprocessors.codecs.high_bit_depth import decode_wide, is_wide
from preprocessors.codecs.jpeg import build_index
from preprocessors.codecs.options import Bytes, Decoding, Header
from preprocessors.codecs.orientation import upright_sizes

__all__ = [
    "BatchDecoder",
    "Bytes",
    "Decoding",
    "Header",
    "build_index",
    "decode",
    "decode_region",
    "decode_wide",
    "encode",
    "encode_16_bit_png",
    "encode_jpeg",
    "is_decoded_alone",
    "is_wide",
    "read_header",
    "upright_sizes",
]
