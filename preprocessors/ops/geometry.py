"""The four families of ops that a `Window` can hold. Their members differ only in how they draw."""

import math
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as F

from preprocessors.errors import BadImage
from preprocessors.ops.alpha import has_alpha, in_pillow
from preprocessors.ops.base import LONGEST_SIDE, ByType, Form, Kind, Motion, Op, within
from preprocessors.ops.matrices import stretching
from preprocessors.ops.pixels import PixelOp
from preprocessors.ops.rng import RowRng
from preprocessors.ops.window import FIRST, TIES, Ties, Window

_PILLOW = tuple(map(int, PIL.__version__.split(".")[:2]))
_SMALL_SIDES = 128  # up to this height plus width of the result, torch's nearest takes another kernel
_MOST_SUMMED = 1 << 20  # a sliver's long side can become more pixels than there is time to count


class Filter(IntEnum):
    NEAREST = 0
    NEAREST_EXACT = 1
    BILINEAR = 2
    BICUBIC = 3
    LANCZOS = 4  # and the next two: as in Pillow, whatever the image's type
    BOX = 5
    HAMMING = 6

    @property
    def overshoots(self) -> bool:
        return self in (Filter.BICUBIC, Filter.LANCZOS)


SUPPORTS = 0.5, 0.5, 1.0, 2.0, 3.0, 0.5, 1.0  # how far each reaches, in pixels
# Taylor's series of cos(πx) in x², highest power first. Up to a half it is exact to 1e-12, and it vectorises.
COSINE = tuple((-(math.pi**2)) ** k / math.factorial(2 * k) for k in range(8, -1, -1))


FILTERS_BY_MODE: dict[Any, Filter] = {  # by torchvision's name and by Pillow's number
    **{member.name.lower().replace("_", "-"): member for member in Filter},
    **{int(PIL.Image.Resampling[member.name]): member for member in Filter if member is not Filter.NEAREST_EXACT},
}


class Border(IntEnum):
    CONSTANT = 0
    EDGE = 1
    REFLECT = 2
    SYMMETRIC = 3


class Geometry(Motion):
    def fold(self, window: Window, params: np.ndarray) -> None:
        raise NotImplementedError


class Crop(Geometry):
    """Keep a box that lies inside the image."""

    param_names = "top", "left", "height", "width"

    def allows(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        corners, sides = params[:, :2], params[:, 2:]
        return within(sides, 1, sizes) & within(corners, 0, sizes - sides)

    def sizes_after(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return params[:, 2:]

    def fold(self, window: Window, params: np.ndarray) -> None:
        window.crop(params[:, :2], params[:, 2:])

    def forward(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return stretching(1, -params[:, :2])

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        return F.crop(image, *params)


class Flip(Geometry):
    param_names = ("flipped",)
    param_limits = 0, 1
    random = True
    axis: int  # 0 reverses the rows, 1 the columns
    p: float

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return (rng.uniform(1) < self.p).astype(np.int64)

    def fold(self, window: Window, params: np.ndarray) -> None:
        window.flip(self.axis, params[:, 0])

    def forward(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        flipped = params * (np.arange(2) == self.axis)
        return stretching(1 - 2 * flipped, sizes * flipped)

    def acts(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return params[:, 0] > 0

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        size = image.shape[self.axis - 2]  # indexing, because `flip` lacks some dtypes
        order = torch.arange(size - 1, -1, -1, device=image.device)
        return (image[..., order] if self.axis else image[..., order, :]) if params[0] else image


class Pad(Geometry, kw_only=True):
    param_names = "pad_top", "pad_left", "pad_bottom", "pad_right"
    param_limits = 0, LONGEST_SIDE
    border: Border = Border.CONSTANT
    fills: ByType = ByType(())
    fill: tuple[float, ...] = ()  # for each channel, once the form is known
    repeats: bool = False  # whether a mirrored border may be wider than the image, as in PIL

    def on(self, form: Form) -> tuple[Op, Form]:
        fill = fill_for(form, self.fills.get(form.kind) or 0)
        if not form.dtype.is_floating_point:
            fill = np.trunc(fill)
        if form.dtype == torch.uint8 and self.border is Border.CONSTANT and not 0 <= fill.min() <= fill.max() <= 255:
            if form.kind is not Kind.PIL:
                raise ValueError(f"the fill {fill.tolist()} does not fit uint8. Use 0 to 255, or convert first.")
            fill = fill.clip(0, 255)
        return replace(self, fill=tuple(fill.tolist()), repeats=form.kind is Kind.PIL), form

    @property
    def mirrors_once(self) -> bool:
        return self.border >= Border.REFLECT and not self.repeats

    def allows(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        if self.mirrors_once:
            return within(params, 0, np.tile(sizes - (self.border is Border.REFLECT), 2))
        return super().allows(sizes, params)

    def sizes_after(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return sizes + params[:, :2] + params[:, 2:]

    def fold(self, window: Window, params: np.ndarray) -> None:
        window.pad(params[:, :2], params[:, 2:])

    def forward(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return stretching(1, params[:, :2])

    def acts(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return params.max(axis=1) > 0

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        top, left, bottom, right = params
        fill = list(self.fill) if self.border is Border.CONSTANT else None
        return F.pad(image, [left, top, right, bottom], fill, self.border.name.lower())


class Resample(Geometry, kw_only=True):
    param_names = "new_height", "new_width"
    param_limits = 1, LONGEST_SIDE
    filter: Filter
    antialias: bool
    filters_masks: bool = True  # whether torchvision passes nearest-exact on to masks
    in_floats: bool = False  # whether uint8 is filtered as floats and clamped only at the end, as in v1
    as_pil: bool = False  # whether Pillow would do it, once the form is known

    def on(self, form: Form) -> tuple[Op, Form]:
        if form.kind is not Kind.PIL and self.filter < Filter.LANCZOS:
            return self, form
        # PIL always filters, and its nearest samples pixel centres.
        op = replace(self, filter=max(self.filter, Filter.NEAREST_EXACT), antialias=True, in_floats=False, as_pil=True)
        if has_alpha(form) and op.filter >= Filter.BILINEAR:
            return ResampleByAlpha(op, filter=op.filter, antialias=True), form
        return op, form

    def sizes_after(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return params

    def fold(self, window: Window, params: np.ndarray) -> None:
        sizes = window.sizes.copy()
        window.resize(params)
        if self.filter is Filter.NEAREST_EXACT and self.as_pil:
            window.table[TIES] = np.where(params <= _MOST_SUMMED, Ties.SUMMED, Ties.PRODUCT)
        elif self.filter is Filter.NEAREST_EXACT:
            window.table[TIES] = np.where(params.sum(axis=1, keepdims=True) > _SMALL_SIDES, Ties.SHIFTED, Ties.PRODUCT)
        elif self.filter.overshoots and self.as_pil:  # its first pass clamps, so the order shows
            window.table[FIRST, :, 0] = _pillow_starts_vertically(sizes, params)

    def forward(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return stretching(params / sizes, np.zeros_like(sizes))

    def acts(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return (params != sizes).any(axis=1)

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        if self.as_pil and self.filter is not Filter.BILINEAR and isinstance(image, torch.Tensor):
            return _resized_by_pillow(image, params, self.filter)
        resize = v1.resize if self.in_floats and not isinstance(image, tv_tensors.TVTensor) else F.resize
        return resize(image, params, InterpolationMode[self.filter.name], antialias=self.antialias)


class ResampleByAlpha(PixelOp, Resample):
    """`plain`, with colours weighed by their alpha, so that those of transparent pixels do not bleed."""

    plain: Resample

    def on(self, form: Form) -> tuple[Op, Form]:
        return self.plain.on(form)

    def runs_on(self, form: Form) -> bool:
        return False  # dividing by a small alpha would enlarge a kernel's one level to hundreds

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return self.plain.draw(sizes, rng)

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        if image.dtype == torch.uint8:
            return in_pillow(self.plain.reference, image, params)
        weighed = self.plain.reference(torch.cat([image[:-1] * image[-1:], image[-1:]]), params)
        return torch.cat([(weighed[:-1] / weighed[-1:]).where(weighed[-1:] > 0, 0), weighed[-1:]])


def fill_for(form: Form, setting: Any) -> np.ndarray:
    """A fill for each channel, from one or several."""
    fill = np.atleast_1d(np.asarray(setting, np.float64))
    if len(fill) not in (1, form.channels):
        raise BadImage(f"it has {form.channels} channels and the fill has {len(fill)}. Make them agree.")
    return np.broadcast_to(fill, form.channels)


def _pillow_starts_vertically(sizes: np.ndarray, new_sizes: np.ndarray) -> np.ndarray:
    """Whether the installed Pillow filters each image's columns before its rows."""
    lost_rows, lost_columns = (sizes - new_sizes).T
    if _PILLOW >= (13, 0):
        return (lost_rows > 0) & (lost_rows > 2 * lost_columns)
    return (lost_rows > 0) & (sizes[:, 0] > 100 * sizes[:, 1]) & (_PILLOW >= (12, 2))


def _resized_by_pillow(image: torch.Tensor, size: list[int], filter: Filter) -> torch.Tensor:
    method = PIL.Image.Resampling[filter.name.removesuffix("_EXACT")]
    planes = (image.float() if image.is_floating_point() else image).flatten(end_dim=-3).numpy(force=True)
    resized = np.stack([np.asarray(PIL.Image.fromarray(plane).resize((size[1], size[0]), method)) for plane in planes])
    return torch.from_numpy(resized).view(*image.shape[:-2], *size).to(image.device, image.dtype)
