"""Rotations, shears, translations, and affine and perspective warps."""

import math
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

from preprocessors.ops.alpha import has_alpha, is_pillows
from preprocessors.ops.base import LONGEST_SIDE, ByType, Form, Motion, Op, refuse, within
from preprocessors.ops.geometry import Filter, fill_for
from preprocessors.ops.matrices import corners, identities, mapped, pinned, shearing, spans, turning, unprojecting
from preprocessors.ops.pixels import PixelOp
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import Between, Value

WARP_FILTERS = (Filter.NEAREST, Filter.BILINEAR, Filter.BICUBIC)
PIL_NUDGE = 2.0**-12  # Pillow truncates its float64 sums, and float32 may fall just short of a whole level.
_LARGEST_SQUARE = 45_000  # kernels number pixels in int32

Point = tuple[float, float]  # x and y, from the top-left corner


class Warp(PixelOp, Motion, kw_only=True):
    """Sample the source where `matrices` say, and fill what lies outside it."""

    random = True
    projective: ClassVar[bool] = False
    in_pil: ClassVar[bool] = True  # whether torchvision leaves PIL images to PIL

    filter: Filter
    fills: ByType
    # For each channel, once the form is known. None is black too, but a fill blends a bilinear edge a second time.
    fill: tuple[float, ...] | None = None
    as_pil: bool = False  # whether to sample as PIL does

    @property
    def kernel(self) -> str:  # type: ignore[override]
        return "smooth_warp" if self.as_pil and self.filter is not Filter.NEAREST else "warp"

    def on(self, form: Form) -> tuple[Op, Form]:
        is_pil = self.in_pil and is_pillows(form)
        op = replace(self, as_pil=is_pil)
        if (setting := self.fills.get(form.kind)) is None:
            return op, form
        fill = fill_for(form, setting)
        fill = np.trunc(fill).clip(0, 255) if is_pil else fill
        return replace(op, fill=tuple(fill.tolist())), form

    def runs_on(self, form: Form) -> bool:
        if self.filter is Filter.BICUBIC or self.kernel == "smooth_warp":  # Pillow weighs colours by their alpha.
            return self.as_pil and not has_alpha(form)
        fits = form.dtype != torch.uint8 or all(0 <= level <= 255 for level in self.fill or ())
        return fits and super().runs_on(form)

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        if sizes.max(initial=0) > _LARGEST_SQUARE:
            too_large = (sizes.max(axis=1) > LONGEST_SIDE) | (sizes.prod(axis=1) > _LARGEST_SQUARE**2)
            refuse(too_large, sizes, lambda size: f"at {size} it is too large to warp. Resize or crop it first.")
        return self._roll(sizes, rng)

    def allows(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            scales = np.abs(np.linalg.det(self.matrices(sizes, params)))
        longest = 2 * sizes.max(axis=1, keepdims=True) + 2
        return (scales > 1e-12) & (scales < 1e12) & within(self.sizes_after(sizes, params), 1, longest)

    def matrices(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        """(N, 3, 3), from points of the result to points of the source, as `ops.matrices` describes."""
        raise NotImplementedError

    def forward(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray | None:
        return np.linalg.inv(self.matrices(sizes, params))

    def blends(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray | bool:
        """Which rows are bilinear."""
        return self.filter is Filter.BILINEAR

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        options = {"interpolation": InterpolationMode[self.filter.name], "fill": self.fill and list(self.fill)}
        if self.as_pil:
            return F.pil_to_tensor(self._call(F.to_pil_image(image), params, **options)).to(image.device)
        return self._call(image, params, **options)

    def _roll(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        """`draw`, for sizes that the kernels can address."""
        raise NotImplementedError

    def _call(self, image: Any, params: list[Any], **options: Any) -> Any:
        """torchvision's function, on a tensor or a PIL image."""
        raise NotImplementedError


class Rotate(Warp):
    """In degrees anticlockwise. Only with `expand` is the new size among the parameters."""

    param_names = "angle", "new_height", "new_width"
    angle: Value
    expand: bool = False
    center: Point | None = None

    def _roll(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        angles = self.angle.at(rng.uniform(1))
        return np.concatenate([angles, self.expanded(sizes, angles)], axis=1) if self.expand else angles

    def sizes_after(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return params[:, 1:].astype(np.int64) if self.expand else sizes

    def expanded(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        """It depends on whether PIL would turn the image, and its masks must get the same."""
        spanned = spans(self._unexpanded(sizes, params), sizes[:, ::-1], self.as_pil)[:, ::-1]
        turned = np.where(params % 180 == 0, sizes, sizes[:, ::-1])
        return np.where(self._is_exact(sizes, params)[:, None], turned, spanned)

    def matrices(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        matrices = self._unexpanded(sizes, params)
        if not self.expand:
            return matrices
        return pinned(matrices, (self.sizes_after(sizes, params) - sizes)[:, ::-1] / 2, matrices[:, :2, 2])

    def forward(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        matrices = np.linalg.inv(self._unexpanded(sizes, params))
        if self.expand:  # torchvision puts the turned corners against the edges, though it centres the pixels
            matrices[:, :2, 2] -= mapped(matrices, corners(sizes[:, ::-1])).min(axis=1)
        return matrices

    def blends(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray | bool:
        return super().blends(sizes, params) and ~self._is_exact(sizes, params)

    def _unexpanded(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        centres = _centres(sizes, self.center)
        return pinned(turning(params[:, 0] % 360), centres, centres)

    def _is_exact(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        """Where torchvision moves whole pixels, without sampling."""
        steps = np.where((sizes[:, 0] == sizes[:, 1]) | self.expand, 90, 180)
        return (params[:, 0] % steps == 0) & (self.center is None)

    def _call(self, image: Any, params: list[Any], **options: Any) -> Any:
        return F.rotate(image, params[0], expand=self.expand, center=self.center and list(self.center), **options)


class Shear(Warp):
    """About the top-left corner, along x for axis 1 and y for axis 0."""

    param_names = ("slope",)
    axis: int
    slope: Value

    def _roll(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return self.slope.at(rng.uniform(1))

    def matrices(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return shearing(self.axis, params[:, 0])

    def _call(self, image: Any, params: list[Any], **options: Any) -> Any:
        degrees = _along(self.axis, math.degrees(math.atan(params[0])))
        return F.affine(image, 0.0, [0, 0], 1.0, degrees, center=[0, 0], **options)


class Translate(Warp):
    """By whole pixels, along x for axis 1 and y for axis 0."""

    param_names = ("shift",)
    axis: int
    amount: Value
    relative: bool  # whether the amount is a share of that side, or pixels

    def _roll(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        amounts = self.amount.at(rng.uniform(1)) * (sizes[:, self.axis, None] if self.relative else 1)
        return amounts.astype(np.float32).astype(np.int64)

    def matrices(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        matrices = identities(len(sizes))
        matrices[:, 1 - self.axis, 2] = -params[:, 0]
        return matrices

    def _call(self, image: Any, params: list[Any], **options: Any) -> Any:
        return F.affine(image, 0.0, _along(self.axis, params[0]), 1.0, [0.0, 0.0], **options)


class Slide(Translate):
    """By any part of a pixel."""

    def _roll(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return self.amount.at(rng.uniform(1)) * (sizes[:, self.axis, None] if self.relative else 1)


class Affine(Warp):
    """The angle is in degrees clockwise, the shifts in whole pixels, and the shears in degrees."""

    param_names = "angle", "shift_x", "shift_y", "scale", "shear_x", "shear_y"
    ranges: tuple[Between, ...]  # of each parameter, with shifts as shares of the side
    center: Point | None

    def _roll(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        params = rng.uniform(6)
        for column, between in zip(params.T, self.ranges, strict=True):
            column[:] = between.at(column)
        params[:, 1:3] = np.rint(params[:, 1:3] * sizes[:, ::-1])
        return params

    def matrices(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        slopes, centres = np.tan(np.radians(params[:, 4:])), _centres(sizes, self.center)
        matrices = shearing(1, slopes[:, 0]) @ shearing(0, slopes[:, 1]) @ turning(-params[:, 0])
        matrices[:, :2] /= params[:, 3, None, None]
        return pinned(matrices, centres + params[:, 1:3], centres)

    def _call(self, image: Any, params: list[Any], **options: Any) -> Any:
        center = self.center and list(self.center)
        return F.affine(image, params[0], params[1:3], params[3], params[4:], center=center, **options)


class Perspective(Warp):
    """Parameters: x and y of the pixels to which the corners move, clockwise from the top left."""

    projective = True
    param_names = "corners"
    distortion: float

    def _roll(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        refuse(sizes < 2, sizes, lambda size: f"at {size} it has no four corners to move. Resize it first.")
        sides = sizes[:, ::-1]
        choices = (self.distortion * (sides // 2)).astype(np.int64) + 1
        offsets = (rng.uniform(8).reshape(-1, 4, 2) * choices[:, None]).astype(np.int64)
        return (corners(sides - choices) + offsets).reshape(-1, 8)

    def matrices(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        exact = unprojecting(params.reshape(-1, 4, 2), sizes[:, ::-1] - 1)
        return exact.astype(np.float32).astype(np.float64)  # as torchvision rounds them

    def _call(self, image: Any, params: list[Any], **options: Any) -> Any:
        matrix = self.matrices(np.array([F.get_size(image)]), np.array([params]))
        return F.perspective(image, None, None, coefficients=matrix.ravel()[:8].tolist(), **options)


def _centres(sizes: np.ndarray, center: Point | None) -> np.ndarray:
    return sizes[:, ::-1] / 2 if center is None else np.array(center)


def _along(axis: int, value: float) -> list[float]:
    return [value, 0.0] if axis else [0.0, value]


class Warping(NamedTuple):
    """The settings that every `Warp` has."""

    filter: Filter
    fills: ByType
