"""The arithmetic of warps, for whole batches.

A matrix is float64 3×3. It takes a point (x, y, 1) of the result to its place in the source, which is the
direction that sampling needs. Points count pixels from the top-left corner, so pixel centres are at halves.
"""

from typing import Any

import numpy as np

_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])  # clockwise from the top left


def identities(count: int) -> np.ndarray:
    matrices = np.zeros((count, 9))
    matrices[:, ::4] = 1
    return matrices.reshape(count, 3, 3)


def stretching(factors: np.ndarray | float, shifts: np.ndarray) -> np.ndarray:
    """Scale, then shift. Both are (N, 2), vertical axis first as in sizes."""
    matrices = identities(len(shifts))
    matrices[:, [1, 0], [1, 0]], matrices[:, [1, 0], 2] = factors, shifts
    return matrices


def mapped(matrices: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Points (N, K, 2), each row of them through its own matrix."""
    results = points @ matrices[:, :, :2].transpose(0, 2, 1) + matrices[:, None, :, 2]
    return results[..., :2] / results[..., 2:]


def turning(degrees: np.ndarray) -> np.ndarray:
    """Anticlockwise about the origin. As in PIL, rounding makes right angles exact."""
    radians, matrices = np.radians(degrees), identities(len(degrees))
    cos, sin = np.cos(radians).round(15), np.sin(radians).round(15)
    matrices[:, 0, 0], matrices[:, 0, 1], matrices[:, 1, 0], matrices[:, 1, 1] = cos, -sin, sin, cos
    return matrices


def shearing(axis: int, slopes: np.ndarray) -> np.ndarray:
    """Along x for axis 1, and along y for axis 0."""
    matrices = identities(len(slopes))
    matrices[:, 1 - axis, axis] = slopes
    return matrices


def pinned(matrices: np.ndarray, result: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Set the shifts of affine `matrices`, in place, so that the points `result` (N, 2) come from `source`."""
    matrices[:, :2, 2] = source - matrices[:, :2, 0] * result[..., :1] - matrices[:, :2, 1] * result[..., 1:]
    return matrices


def corners(sides: np.ndarray) -> np.ndarray:
    """The corners (N, 4, 2) of rectangles at the origin, from their (width, height)."""
    return _CORNERS * sides[:, None]


def unprojecting(quadrilaterals: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """From four points (N, 4, 2) to `corners(sides)`, ending in 1. The identity, where there is no such matrix."""
    ends, starts = (np.insert(points, 2, 1, axis=2) for points in (quadrilaterals, corners(sides)))
    # Three corners are a projective basis and the fourth fixes its scales, which for a rectangle are 1, -1 and 1.
    adjugates = np.cross(ends[:, [1, 2, 0]], ends[:, [2, 0, 1]])
    areas = adjugates @ ends.transpose(0, 2, 1)
    with np.errstate(all="ignore"):
        matrices = starts[:, :3].transpose(0, 2, 1) @ (adjugates * ([[1], [-1], [1]] / areas[:, :, 3:]))
        matrices /= matrices[:, 2:, 2:]
    exists = (areas[:, 0, 0] != 0) & (np.abs(matrices) < 1e12).all(axis=(1, 2))
    return np.where(exists[:, None, None], matrices, np.eye(3))


def spans(matrices: np.ndarray, sides: np.ndarray, as_pil: bool) -> np.ndarray:
    """The (width, height) in whole pixels that `corners(sides)` cover after affine `matrices`."""
    linear, halves = matrices[:, :2, :2], sides / 2
    points: Any
    if as_pil:
        points = corners(sides) @ linear.transpose(0, 2, 1) + matrices[:, None, :2, 2]
    else:  # torchvision works in float32 from the centre, and ignores less than 1e-4 of a pixel
        shifts = (linear * halves[:, None]).sum(axis=2) + matrices[:, :2, 2] - halves
        points = (corners(sides) - halves[:, None]).astype("f4") @ linear.transpose(0, 2, 1).astype("f4")
        points = np.trunc((points + shifts[:, None].astype("f4") + halves[:, None].astype("f4")) * 1e4) * 1e-4
    return (np.ceil(points.max(axis=1)) - np.floor(points.min(axis=1))).astype(np.int64)
