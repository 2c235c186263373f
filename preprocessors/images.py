"""A batch of images of any sizes, held so that compiled code reaches each without Python."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

Bytes = bytes | bytearray | memoryview | np.ndarray

# Columns of `Pixels.views`. Addresses are in bytes, strides in elements.
ADDRESS, HEIGHT, WIDTH, ROW_STRIDE, PIXEL_STRIDE, CHANNEL_STRIDE = range(6)


class ChannelsLast(np.ndarray):
    """An image or a clip that is known to have its channels last, whatever its shape suggests."""


@dataclass(frozen=True)
class Encoded:
    """Image files in memory."""

    files: Sequence[Bytes]
    headers: np.ndarray  # int64 (N, 3): each file's `codecs.Header`
    indexes: Sequence[Bytes | None]  # JPEG seek indexes

    def __len__(self) -> int:
        return len(self.headers)

    def take(self, rows: np.ndarray) -> "Encoded":
        picked = rows.tolist()
        return Encoded([self.files[i] for i in picked], self.headers[rows], [self.indexes[i] for i in picked])


@dataclass(frozen=True)
class Pixels:
    """Decoded images of one dtype and channel count, each planar or interleaved without gaps in a row.

    Kernels follow `views` unchecked, so whoever builds one proves that it lies inside `owner`.
    """

    views: np.ndarray  # int64 (N, 6)
    channels: int
    dtype: torch.dtype
    owner: Any  # keeps the memory alive
    device: torch.device = torch.device("cpu")  # noqa: RUF009  (immutable)
    # Where the views are only parts, int64 (N, 5): each image's full height and width, then its `origins`.
    frames: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.views)

    @property
    def sizes(self) -> np.ndarray:
        return self.views[:, HEIGHT : WIDTH + 1] if self.frames is None else self.frames[:, :2]

    @property
    def origins(self) -> np.ndarray:
        """The top and left of each view in its image, on a grid reduced by the third column."""
        return whole_origins(len(self)) if self.frames is None else self.frames[:, 2:].copy()

    def is_dense_on(self, device: torch.device) -> bool:
        """Whether these are whole images on `device`, each one CHW without gaps."""
        views = self.views
        if self.frames is not None or self.device != device or views[0, PIXEL_STRIDE] != 1:
            return False
        dense = (views[:, PIXEL_STRIDE] == 1) & (views[:, ROW_STRIDE] == views[:, WIDTH])
        if self.channels > 1:
            dense &= views[:, CHANNEL_STRIDE] == views[:, HEIGHT] * views[:, WIDTH]
        return bool(dense.all())

    def take(self, rows: np.ndarray) -> "Pixels":
        return replace(self, views=self.views[rows], frames=None if self.frames is None else self.frames[rows])


def whole_origins(count: int) -> np.ndarray:
    """`Pixels.origins` for views of whole images."""
    origins = np.zeros((count, 3), np.int64)
    origins[:, 2] = 1
    return origins
