"""The twin of `cpu/hues.py`."""

import triton
import triton.language as tl


@triton.jit
def sector(r: tl.tensor, g: tl.tensor, b: tl.tensor, value: tl.tensor) -> tl.tuple:
    red, green = value == r, value == g
    behind, ahead = tl.where(red, b, tl.where(green, r, g)), tl.where(red, g, tl.where(green, b, r))
    return tl.where(red, 0.0, tl.where(green, 2.0, 4.0)), behind, ahead


@triton.jit
def channels_at(sixths: tl.tensor, value: tl.tensor, low: tl.tensor, falling: tl.tensor, rising: tl.tensor) -> tl.tuple:
    r = tl.where(sixths < 2, tl.where(sixths < 1, value, falling), tl.where(sixths < 4, low, rising))
    g = tl.where(sixths < 1, rising, tl.where(sixths < 3, value, tl.where(sixths < 4, falling, low)))
    b = tl.where(sixths < 2, low, tl.where(sixths < 3, rising, tl.where(sixths < 5, value, falling)))
    return tl.where(sixths < 5, r, value), g, b
