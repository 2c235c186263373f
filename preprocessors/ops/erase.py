"""RandomErasing."""

import math
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2 import functional as F

from preprocessors.errors import BadImage
from preprocessors.ops.base import Form, Kind, Op, within
from preprocessors.ops.normals import KEY_NAMES, draw_keys, normals
from preprocessors.ops.pixels import PixelOp
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import Between

_TRIES = 10


class Paint(IntEnum):
    VALUE = 0
    CHANNEL_NOISE = 1  # one normal number for each channel
    PIXEL_NOISE = 2


class Erase(PixelOp):
    """Paint over a box with a share `scale` of the area, and a height over width in `ratio`.

    Where no such box fits, the box is all 0.
    """

    kernel = "erase"
    in_place = True
    random = True
    param_names = "top", "left", "height", "width", *KEY_NAMES
    scale: tuple[float, float]
    ratio: tuple[float, float]
    paint: Paint = Paint.VALUE
    value: tuple[float, ...] = (0.0,)  # one, or one for each channel
    takes_pil: bool = True

    def on(self, form: Form) -> tuple[Op | None, Form]:
        if form.kind is Kind.PIL and not self.takes_pil:
            raise TypeError("it erases only in tensors, and this is a PIL image. Put ToTensor before it.")
        if len(self.value) not in (1, form.channels):
            raise BadImage(f"it has {form.channels} channels, and value has {len(self.value)}. Give one, or one each.")
        value = torch.tensor(self.value).expand(form.channels)
        if form.dtype == torch.uint8:
            value = value.to(torch.uint8)  # which truncates and wraps
        return replace(self, value=tuple(value.float().tolist())), form

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        rolls = rng.uniform(4 + 2 * _TRIES)[:, 2:]  # the first two are the key's
        areas = sizes[:, :1] * sizes[:, 1:] * Between(*self.scale).at(rolls[:, 2::2])
        ratios = np.exp(Between(*map(math.log, self.ratio)).at(rolls[:, 3::2]))
        tries = np.rint(np.sqrt([areas * ratios, areas / ratios]))
        fits = (tries[0] < sizes[:, :1]) & (tries[1] < sizes[:, 1:])
        rows, first = np.arange(len(sizes)), fits.argmax(axis=1)
        sides = tries[:, rows, first].T
        boxes = np.concatenate([np.floor(rolls[:, :2] * (sizes - sides + 1)), sides], axis=1)
        return np.concatenate([boxes * fits[rows, first, None], draw_keys(rng)], axis=1).astype(np.int64)

    def allows(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        corners, sides = params[:, :2], params[:, 2:4]
        return within(sides, 0, sizes) & within(corners, 0, sizes - sides)

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        top, left, height, width, *key = map(int, params)
        if self.paint is Paint.VALUE:
            paint = torch.tensor(self.value)[:, None, None]
        else:
            paint = normals(key, (image.shape[-3], *((height, width) if self.paint is Paint.PIXEL_NOISE else (1, 1))))
        return F.erase(image, top, left, height, width, paint.to(image.device))
