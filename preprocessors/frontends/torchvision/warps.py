"""Rotation, and affine, perspective and elastic warps."""

from typing import Any

from preprocessors.frontends.registry import NotNative
from preprocessors.frontends.torchvision.geometry import fills_of
from preprocessors.frontends.torchvision.resize import filter_of
from preprocessors.ops.base import Op
from preprocessors.ops.containers import maybe
from preprocessors.ops.elastic import Elastic
from preprocessors.ops.values import Between
from preprocessors.ops.warp import WARP_FILTERS, Affine, Perspective, Point, Rotate, Warping


def random_rotation(transform: Any) -> Op:
    angle = _between(*transform.degrees)
    return Rotate(angle, bool(transform.expand), _center(transform), **warping(transform)._asdict())


def random_affine(transform: Any) -> Op:
    shifts = [(-share, share) for share in transform.translate or (0, 0)]
    shears = [*(transform.shear or ()), 0, 0, 0, 0]
    ranges = transform.degrees, *shifts, transform.scale or (1, 1), shears[:2], shears[2:4]
    return Affine(tuple(_between(*ends) for ends in ranges), _center(transform), **warping(transform)._asdict())


def random_perspective(transform: Any) -> tuple[Op, ...]:
    return maybe(transform.p, Perspective(float(transform.distortion_scale), **warping(transform)._asdict()))


def elastic(transform: Any) -> Op:
    alpha, sigma = (tuple(map(float, setting)) for setting in (transform.alpha, transform.sigma))
    if min(sigma) <= 0 < max(sigma):
        raise ValueError(f"ElasticTransform smooths along both axes or neither, so sigma cannot be {sigma}.")
    return Elastic(alpha, sigma, **warping(transform)._asdict())


def warping(transform: Any) -> Warping:
    filter = filter_of(transform.interpolation)
    if filter not in WARP_FILTERS:
        raise NotNative(f"no kernel warps with the interpolation {filter.name.lower()!r}")
    return Warping(filter, fills_of(transform))


def _between(low: float, high: float) -> Between:
    if low > high:
        raise ValueError(f"A range goes from low to high, not from {low} to {high}.")
    return Between(float(low), float(high))


def _center(transform: Any) -> Point | None:
    return None if transform.center is None else (float(transform.center[0]), float(transform.center[1]))
