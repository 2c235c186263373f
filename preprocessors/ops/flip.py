"""RandomHorizontalFlip and RandomVerticalFlip."""

from typing import Any

from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.ops.base import Op
from preprocessors.ops.geometry import Flip
from preprocessors.ops.lower import lowers


@lowers(v1.RandomHorizontalFlip, v2.RandomHorizontalFlip)
def _horizontal(transform: Any) -> tuple[Op, ...]:
    return (Flip(axis=1, p=float(transform.p)),)


@lowers(v1.RandomVerticalFlip, v2.RandomVerticalFlip)
def _vertical(transform: Any) -> tuple[Op, ...]:
    return (Flip(axis=0, p=float(transform.p)),)
