"""timm's crops, resizes, conversions and erasing."""

import math
from dataclasses import replace
from typing import Any

import torch

from preprocessors.frontends.registry import NotNative
from preprocessors.frontends.torchvision.geometry import center_crop, crop_area
from preprocessors.frontends.torchvision.resize import pair, sampling_by
from preprocessors.ops.base import ByType, Kind, Op
from preprocessors.ops.containers import OneOf, branch, maybe
from preprocessors.ops.convert import Become, ToUnitTensor
from preprocessors.ops.erase import Erase, Paint
from preprocessors.ops.geometry import Resample
from preprocessors.ops.resize import ResizeKeepRatio, ResizeTo

_NOT_TENSORS = Kind.PIL, Kind.ARRAY


def _resample(transform: Any, kind: type[Resample], *settings: Any) -> Op:
    """timm's interpolation may be several, to choose among."""
    modes = transform.interpolation if isinstance(transform.interpolation, tuple | list) else [transform.interpolation]
    ops = [kind(*settings, **sampling_by(mode, antialias=True, is_v2=False)) for mode in modes]
    return ops[0] if len(ops) == 1 else OneOf(tuple(branch("", op) for op in ops), (1.0,) * len(ops))


def random_resized_crop(transform: Any) -> tuple[Op, ...]:
    return crop_area(transform), _resample(transform, ResizeTo, pair(transform.size))


def resize_keep_ratio(transform: Any) -> Op:
    if transform.random_scale_prob or transform.random_aspect_prob:
        raise NotNative("no op has its random scale and aspect")
    return _resample(transform, ResizeKeepRatio, pair(transform.size), transform.longest)


def center_crop_or_pad(transform: Any) -> tuple[Op, ...]:
    if transform.padding_mode != "constant":
        raise NotNative("it pads with another mode than constant")
    pad, crop = center_crop(transform.size)
    return replace(pad, fills=ByType.of(transform.fill)), crop


def random_erasing(transform: Any) -> tuple[Op, ...]:
    if transform.num_splits > 1:
        raise NotNative("it spares a part of each batch")
    paint = Paint.PIXEL_NOISE if transform.per_pixel else Paint.CHANNEL_NOISE if transform.rand_color else Paint.VALUE
    narrow, tall = map(math.exp, transform.log_aspect_ratio)
    counts = range(transform.min_count, transform.max_count + 1)
    erasures = [
        (Erase((transform.min_area / count, transform.max_area / count), (narrow, tall), paint, takes_pil=False),)
        * count
        if count
        else ()
        for count in counts
    ]
    return maybe(transform.probability, OneOf(tuple(branch("", *ops) for ops in erasures), (1.0,) * len(counts)))


def maybe_to_tensor(_: Any) -> Op:
    return ToUnitTensor(torch.get_default_dtype(), _NOT_TENSORS)


def maybe_pil_to_tensor(_: Any) -> Op:
    return Become(Kind.TENSOR, _NOT_TENSORS)
