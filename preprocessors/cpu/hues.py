"""The colour wheel, which torchvision and Pillow share."""

from preprocessors.simd.lanes import Lanes, where


def sector(r: Lanes, g: Lanes, b: Lanes, value: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """The hue of the strongest channel in sixths, and the channels behind it and ahead of it."""
    red, green = value.equals(r), value.equals(g)
    behind, ahead = where(red, b, where(green, r, g)), where(red, g, where(green, b, r))
    return where(red, r.like(0), where(green, r.like(2), 4)), behind, ahead


def channels_at(sixths: Lanes, value: Lanes, low: Lanes, falling: Lanes, rising: Lanes) -> list[Lanes]:
    return [
        where(sixths < 1, value, where(sixths < 2, falling, where(sixths < 4, low, where(sixths < 5, rising, value)))),
        where(sixths < 1, rising, where(sixths < 3, value, where(sixths < 4, falling, low))),
        where(sixths < 2, low, where(sixths < 3, rising, where(sixths < 5, value, falling))),
    ]
