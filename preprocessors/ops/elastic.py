"""ElasticTransform."""

from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2 import functional as F

from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.ops.base import refuse, within
from preprocessors.ops.filters import gaussian_taps
from preprocessors.ops.matrices import identities
from preprocessors.ops.normals import KEY_LIMITS, KEY_NAMES, draw_keys, hashes
from preprocessors.ops.pixels import Work
from preprocessors.ops.rng import RowRng
from preprocessors.ops.warp import Warp


class Elastic(Warp):
    """Move each pixel by smoothed noise.

    The noise is `hashes` as int32 over 2**31: a plane for x, then one for y.
    """

    kernel = "elastic"
    in_pil = False
    param_names = KEY_NAMES
    alpha: tuple[float, ...]  # for x and y
    sigma: tuple[float, ...]

    @property
    def radii(self) -> list[int]:
        """Of the square filter for each plane. Both sigmas shape both filters."""
        return [int(8 * sigma + 1) // 2 if sigma > 0 else 0 for sigma in self.sigma]

    def allows(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return within(params, *KEY_LIMITS)

    def matrices(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        return identities(len(sizes))

    def forward(self, sizes: np.ndarray, params: np.ndarray) -> None:
        return None

    def displacement(self, height: int, width: int, params: list[Any]) -> torch.Tensor:
        """(1, H, W, 2), as torchvision's functions take it."""
        noise = torch.from_numpy(hashes(params, (2, height, width)).view(np.int32)).view(2, 1, height, width) / 2**31
        planes = [
            (F.gaussian_blur(plane, [2 * radius + 1] * 2, list(self.sigma)) if radius else plane) * alpha / side
            for plane, radius, alpha, side in zip(noise, self.radii, self.alpha, (width, height), strict=True)
        ]
        return torch.stack(planes, dim=-1)

    def _roll(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        least = max(self.radii) + 1
        remedy = f"this sigma needs at least {least}×{least}. Use a smaller one, or resize first."
        refuse(sizes < least, sizes, lambda size: f"it is {size}, and {remedy}")
        return draw_keys(rng)

    def _call(self, image: Any, params: list[Any], **options: Any) -> Any:
        height, width = F.get_size(image)
        return F.elastic(image, self.displacement(height, width, params), **options)


def field_planes(work: Work) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row's two float32 planes: views that lie end to end from 0, the gain of its hashes, and its taps."""
    op, views = work.op, work.targets.repeat(2, axis=0)
    lengths = 4 * views[:, HEIGHT] * views[:, WIDTH]
    views[:, ADDRESS] = lengths.cumsum() - lengths
    gains = (np.array(op.alpha) / 2**31 / work.targets[:, [WIDTH, HEIGHT]]).astype(np.float32)
    taps = np.zeros((len(gains), 2, 2, max(op.radii) + 2), np.float32)
    for plane, radius in enumerate(op.radii):
        sigmas = np.array([op.sigma[::-1] if radius else [1]])
        taps[:, plane, :, : radius + 2] = gaussian_taps(sigmas, (radius, radius), torch.float32)
    return views, gains.ravel(), taps.reshape(len(views), 2, -1)
