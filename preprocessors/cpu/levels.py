"""Pixels in `Lanes`, which are bytes or float32."""

from preprocessors.simd.lanes import I8, I32, Lanes, clamp


def white_of(pixels: Lanes) -> int:
    return 255 if pixels.are_bytes else 1


def to_bytes(floats: Lanes) -> Lanes:
    """Truncated. Outside 0..255 they wrap, and a NaN gives some byte."""
    return floats.to(I32).frozen().to(I8)


def fit(floats: Lanes, like: Lanes) -> Lanes:
    """In the range and the dtype of the pixels `like`. For bytes, `floats` must fit an int32."""
    return clamp(floats.to(I32).frozen(), 0, 255).to(I8) if like.are_bytes else clamp(floats, 0, 1)
