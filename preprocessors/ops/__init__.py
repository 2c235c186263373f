"""What each transform means. A module here defines its ops and registers the classes that lower to them."""

from preprocessors.ops import containers, convert, crop, flip, pad, presets, resize

__all__ = ["containers", "convert", "crop", "flip", "pad", "presets", "resize"]
