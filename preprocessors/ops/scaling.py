"""One draw for two pictures whose sizes differ by a whole factor, as in super-resolution."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from preprocessors.errors import BadImage
from preprocessors.ops.base import Op
from preprocessors.ops.crop import CropAnywhere
from preprocessors.ops.erase import Erase
from preprocessors.ops.geometry import Crop, Flip, Pad, Resample
from preprocessors.ops.rng import RowRng
from preprocessors.ops.warp import Affine, Rotate, Shear, Translate

ONE = Fraction(1)
_IN_PIXELS: dict[Any, slice] = {  # the parameters that are lengths
    Crop | Pad | Resample | Translate: slice(None),
    Erase: slice(4),
    Rotate: slice(1, None),
    Affine: slice(1, 3),
    Flip | Shear: slice(0),
}


def scale_between(own: Sequence[int], size: Sequence[int]) -> Fraction | None:
    """`own` over `size`, if it or its inverse is one whole number for both sides."""
    if not min(*own, *size) or own[0] * size[1] != own[1] * size[0]:
        return None
    scale = Fraction(own[0], size[0])
    return scale if 1 in (scale.numerator, scale.denominator) else None


def scaled_size(size: Sequence[int], scale: Fraction) -> tuple[int, int]:
    return (size[0], size[1]) if scale is ONE else (int(size[0] * scale), int(size[1] * scale))


def draw_on_grids(op: Op, sizes: np.ndarray, rng: RowRng, grids: np.ndarray) -> np.ndarray:
    """As `op.draw`, in whole pixels of a coarser picture. `grids` (N, 1) say how many of the image's make one.

    Lengths that the user has fixed stay as they are, for `scaled_params` to refuse if it must.
    """
    # With that much more room, the last place on the grid is as likely as any other.
    params = np.array(op.draw(sizes + (grids - 1) * isinstance(op, CropAnywhere), rng))
    lengths = params[:, _lengths_of(op) or slice(0)]
    if isinstance(op, Crop) and op.sets_size:
        lengths[:, :2] -= lengths[:, :2] % grids
    elif isinstance(op, Resample | Rotate):
        lengths[:] = lengths if op.sets_size else np.maximum(np.rint(lengths / grids), 1) * grids
    elif op.random:
        lengths -= np.fmod(lengths, grids)
        if isinstance(op, Crop):
            lengths[:, 2:] = np.maximum(lengths[:, 2:], grids)
    return params


def scaled_params(op: Op, params: list[Any], scale: Fraction) -> list[Any]:
    lengths, scaled = _lengths_of(op), list(params)
    if lengths is None or getattr(op, "center", None) is not None:
        if op.moves:
            raise BadImage(
                f"it is at {scale} times the image's size, where it cannot follow {type(op).__name__}. "
                "Use crops, pads, flips, resizes, and rotations or affine warps about the centre."
            )
        return scaled
    if odd := [length for length in params[lengths] if length % scale.denominator]:
        raise BadImage(
            f"each of its pixels covers {scale.denominator} of the image's, and {type(op).__name__} has a length of "
            f"{odd[0]}. Make the transform's sizes multiples of {scale.denominator}."
        )
    scaled[lengths] = [length * scale.numerator // scale.denominator for length in params[lengths]]
    return scaled


def _lengths_of(op: Op) -> slice | None:
    return next((lengths for kinds, lengths in _IN_PIXELS.items() if isinstance(op, kinds)), None)
