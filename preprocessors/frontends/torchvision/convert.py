"""Changes of type, dtype and scale."""

from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1

from preprocessors.frontends.registry import NotNative
from preprocessors.ops.base import ByType, Kind, Op
from preprocessors.ops.convert import Cast, CastByType, Normalize, ToPIL, ToUnitTensor


def to_tensor(transform: Any) -> Op:
    sources = tuple(Kind) if isinstance(transform, v1.ToTensor) else (Kind.PIL, Kind.ARRAY)  # v2 passes tensors on
    return ToUnitTensor(torch.get_default_dtype(), sources)


def to_pil(transform: Any) -> Op:
    if transform.mode is not None:
        raise NotNative("it is given a mode")
    return ToPIL()


def to_dtype(transform: Any) -> Op:
    if isinstance(transform.dtype, dict):
        return CastByType(ByType.of(transform.dtype), bool(transform.scale))
    return Cast(transform.dtype, bool(transform.scale))


def normalize(mean: Any, std: Any) -> Normalize:
    means, stds = _per_channel(mean), _per_channel(std)
    if not all(stds):
        raise ValueError(f"Normalize would divide by zero: std is {std}.")
    return Normalize(means, stds)


def _per_channel(values: Any) -> tuple[float, ...]:
    array = np.array(values.tolist() if isinstance(values, torch.Tensor) else values, np.float64)
    if array.ndim > 1 and array.shape[1:] != (1, 1):
        raise NotNative("its statistics vary by pixel")
    return tuple(array.ravel().tolist())
