"""Drawn parameters as users see and store them: their names, and which values a replay may bring."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from preprocessors.ops import blends, filters, tones, warp
from preprocessors.ops.base import Op
from preprocessors.ops.elastic import Elastic
from preprocessors.ops.erase import Erase
from preprocessors.ops.geometry import Border, Crop, Flip, Pad, Resample
from preprocessors.ops.library import Recompress
from preprocessors.ops.mixing import Mix
from preprocessors.ops.noise import Noise
from preprocessors.ops.pixels import Choose
from preprocessors.ops.registered import Registered
from preprocessors.ops.weighted_sum import WeightedSum

_LONGEST_SIDE, _LARGEST_FACTOR = 2**23, 10**6
_KEYS = "key_low key_high"

Check = Callable[[Any, np.ndarray, np.ndarray], np.ndarray]  # from the op, sizes and parameters, to True where allowed


class _Entry(NamedTuple):
    names: str  # a single one that starts with a star takes all the values, as a list
    check: Check


def _within(least: float, most: float) -> Check:
    return lambda op, sizes, params: (least <= params) & (params <= most)


def _box(least: int) -> Check:
    def check(op: Op, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        corners, sides = params[:, :2], params[:, 2:4]
        return (corners >= 0) & (sides >= least) & (corners + sides <= sizes)

    return check


def _margins(op: Pad, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
    mirrors = op.border >= Border.REFLECT and not op.repeats
    return (params >= 0) & (params <= (np.tile(sizes - (op.border is Border.REFLECT), 2) if mirrors else _LONGEST_SIDE))


def _branches(op: Choose, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
    ordered = np.sort(params, axis=1)
    repeats = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(axis=1, keepdims=True)
    return (params >= -1) & (params < len(op.branches)) & ~repeats


def _turns(op: blends.Blend, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
    kinds, factors = np.moveaxis(op.turns(params), 2, 0)
    hue = kinds == blends.Adjustment.HUE
    sound = np.where(hue, np.abs(factors) <= 0.5, (factors >= 0) & (factors <= _LARGEST_FACTOR))
    once = (kinds == blends.Adjustment.CONTRAST).sum(axis=1, keepdims=True) <= 1
    return (kinds == blends.Adjustment.NOTHING) | (np.isin(kinds, range(4)) & sound & once)


def _warp(op: warp.Warp, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        scales = np.abs(np.linalg.det(op.matrices(sizes, params)))[:, None]
    new_sizes = op.sizes_after(sizes, params)
    return (
        (scales > 1e-12) & (scales < 1e12) & (new_sizes >= 1) & (new_sizes <= 2 * sizes.max(axis=1, keepdims=True) + 2)
    )


_ENTRIES: dict[type, _Entry] = {
    Crop: _Entry("top left height width", _box(1)),
    Flip: _Entry("flipped", _within(0, 1)),
    Pad: _Entry("pad_top pad_left pad_bottom pad_right", _margins),
    Resample: _Entry("new_height new_width", _within(1, _LONGEST_SIDE)),
    warp.Rotate: _Entry("angle new_height new_width", _warp),
    warp.Shear: _Entry("slope", _warp),
    warp.Translate: _Entry("shift", _warp),
    warp.Affine: _Entry("angle shift_x shift_y scale shear_x shear_y", _warp),
    warp.Perspective: _Entry("*corners", _warp),
    Elastic: _Entry(_KEYS, _within(0, 2**31 - 1)),
    Noise: _Entry(f"{_KEYS} frame", _within(0, 2**31 - 1)),
    Erase: _Entry(f"top left height width {_KEYS}", _box(0)),
    blends.Adjust: _Entry("factor", _turns),
    blends.Jitter: _Entry("*turns", _turns),
    tones.Solarize: _Entry("threshold", _within(-_LARGEST_FACTOR, 1)),
    tones.Posterize: _Entry("bits", _within(0, 8)),
    tones.PermuteChannels: _Entry("*channels", lambda op, sizes, params: (params >= 0) & (params < op.channels)),
    filters.Blur: _Entry("sigma", lambda op, sizes, params: params > 0),
    filters.Sharpness: _Entry("factor", _within(0, _LARGEST_FACTOR)),
    Recompress: _Entry("quality", _within(1, 100)),
    WeightedSum: _Entry("*weights", _within(0, 1)),
    Choose: _Entry("*branches", _branches),
    Mix: _Entry("seed", _within(0, 2**53)),
    Op: _Entry("", _within(-np.inf, np.inf)),
}


def named(op: Op, params: list[Any]) -> dict[str, Any]:
    """One row of parameters as plain values."""
    if isinstance(op, Registered):
        return op.named(params)
    names = _entry(op).names
    return {names[1:]: params} if names.startswith("*") else dict(zip(names.split(), params, strict=False))


def unnamed(op: Op, values: Any, like: np.ndarray) -> np.ndarray | None:
    """The row of parameters behind `values`, or None unless it has the length and kind of number of `like`."""
    names = named(op, like.tolist())
    if not isinstance(values, dict) or values.keys() != names.keys():
        return None
    try:
        row = np.array([values[name] for name in names], np.float64).ravel()
    except (TypeError, ValueError, OverflowError):
        return None
    if row.shape != like.shape or not (np.abs(row) <= 2**53).all() or (row.astype(like.dtype) != row).any():
        return None
    return row.astype(like.dtype)


def allowed(op: Op, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
    """The rows whose parameters the kernels, which check nothing, can take."""
    return np.asarray(_entry(op).check(op, sizes, params).all(axis=1))


def _entry(op: Op) -> _Entry:
    return next(_ENTRIES[kind] for kind in type(op).__mro__ if kind in _ENTRIES)
