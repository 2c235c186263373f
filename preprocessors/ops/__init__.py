"""What each transform means. A module here defines its ops and registers the classes that lower to them."""

from preprocessors.ops import convert, crop, flip, pad, presets, resize

__all__ = ["convert", "crop", "flip", "pad", "presets", "resize"]
