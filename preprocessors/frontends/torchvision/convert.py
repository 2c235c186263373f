"""Changes of type, dtype and scale."""

from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.frontends.registry import NotNative, lowers
from preprocessors.ops.base import ByType, Kind, Op
from preprocessors.ops.convert import Become, Cast, CastByType, Normalize, Purify, ToRGB, ToUnitTensor


@lowers(v1.ToTensor, v2.ToTensor)
def _to_tensor(transform: Any) -> tuple[Op, ...]:
    sources = tuple(Kind) if type(transform) is v1.ToTensor else (Kind.PIL, Kind.ARRAY)  # v2 passes tensors on
    return (ToUnitTensor(torch.get_default_dtype(), sources),)


@lowers(v1.PILToTensor, v2.PILToTensor)
def _pil_to_tensor(transform: Any) -> tuple[Op, ...]:
    return (Become(Kind.TENSOR, (Kind.PIL, Kind.ARRAY)),)


@lowers(v2.ToImage)
def _to_image(transform: Any) -> tuple[Op, ...]:
    return (Become(Kind.IMAGE, (Kind.PIL, Kind.ARRAY, Kind.TENSOR)),)


@lowers(v2.ToPureTensor)
def _to_pure_tensor(transform: Any) -> tuple[Op, ...]:
    return (Purify(Kind.TENSOR, (Kind.IMAGE, Kind.VIDEO)),)


@lowers(v2.RGB)
def _rgb(transform: Any) -> tuple[Op, ...]:
    return (ToRGB(),)


@lowers(v2.Identity, torch.nn.Identity)
def _identity(transform: Any) -> tuple[Op, ...]:
    return ()


@lowers(v2.ToDtype)
def _to_dtype(transform: Any) -> tuple[Op, ...]:
    if isinstance(transform.dtype, dict):
        return (CastByType(ByType.of(transform.dtype), bool(transform.scale)),)
    return (Cast(transform.dtype, bool(transform.scale)),)


@lowers(v1.ConvertImageDtype, v2.ConvertImageDtype)
def _convert_image_dtype(transform: Any) -> tuple[Op, ...]:
    return (Cast(transform.dtype, scale=True),)


@lowers(v1.Normalize, v2.Normalize)
def _normalize(transform: Any) -> tuple[Op, ...]:
    return (normalize(transform.mean, transform.std),)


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
