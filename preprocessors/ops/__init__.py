"""What each transform means. A module here defines its ops and registers the classes that lower to them."""

from preprocessors.ops import colour, containers, convert, crop, erase, filters, flip, noise, pad, presets, resize, warp

__all__ = [
    "colour",
    "containers",
    "convert",
    "crop",
    "erase",
    "filters",
    "flip",
    "noise",
    "pad",
    "presets",
    "resize",
    "warp",
]
