"""Pillow's GaussianBlur by our kernel, within the steps that run as written.

Self-supervised recipes call it from a class of their own, where it takes longer than all their other steps together.
The pixels are the same to the bit.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from preprocessors.cpu.box_blur import blur_plane
from preprocessors.ops.filters import box_of
from preprocessors.pipeline.rows.samples import pixels_of

_LARGEST_RADIUS = 8  # Pillow's time does not grow with it, and ours does
_active: ContextVar[bool] = ContextVar("fast_blur", default=False)


class fast_blur:  # a class, since it is entered for each step and a generator takes five times as long
    def __enter__(self) -> None:
        _install()
        self._token = _active.set(True)

    def __exit__(self, *_: object) -> None:
        _active.reset(self._token)


@functools.cache
def _install() -> None:
    blur: Any = ImageFilter.GaussianBlur
    blur.filter = functools.partialmethod(_filter, blur.filter)


def _filter(blur: Any, by_pillow: Callable[..., Any], core: Any) -> Any:
    radius = blur.radius
    suits = _active.get() and isinstance(radius, int | float) and 0 < radius <= _LARGEST_RADIUS
    if not (suits and core.mode == "RGB" and min(core.size)):
        return by_pillow(blur, core)
    pixels = pixels_of(Image.Image()._new(core))
    if pixels.strides[1] != 4:
        return by_pillow(blur, core)
    out = np.empty((*pixels.shape[:2], 4), np.uint8)
    blur_plane(pixels.ctypes.data, out.ctypes.data, *out.shape, np.array(box_of(np.float32(radius))))
    return Image.frombytes("RGB", core.size, out, "raw", "RGBX").im
