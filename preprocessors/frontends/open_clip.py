"""open_clip's transforms. Its resize and crop were taken from timm's."""

from dataclasses import replace
from typing import Any

import torch

from preprocessors.frontends.registry import LOWERINGS, NotNative, lower
from preprocessors.frontends.timm.transforms import resize_keep_ratio
from preprocessors.frontends.torchvision.geometry import center_crop
from preprocessors.ops.base import ByType, Kind, Op
from preprocessors.ops.containers import Maybe
from preprocessors.ops.convert import ToUnitTensor
from preprocessors.ops.processors import PILToRGB

_MODULE = "open_clip.transform"


def _center_crop_or_pad(transform: Any) -> tuple[Op, ...]:
    pad, crop = center_crop(transform.size)
    return replace(pad, fills=ByType.of(transform.fill)), crop


def _convert_mode(transform: Any) -> Op:
    if transform.mode != "RGB":
        raise NotNative("it converts to another mode than RGB")
    return PILToRGB()


def _sometimes(transform: Any) -> Op:
    return Maybe((lower(transform.transf),), float(transform.p))


LOWERINGS.update(
    {
        f"{_MODULE}.CenterCropOrPad": _center_crop_or_pad,
        f"{_MODULE}.MaybeConvertMode": _convert_mode,
        f"{_MODULE}.MaybeToTensor": lambda _: ToUnitTensor(torch.get_default_dtype(), tuple(Kind)),
        f"{_MODULE}.ResizeKeepRatio": resize_keep_ratio,
        f"{_MODULE}._convert_to_rgb": lambda _: PILToRGB(),
        f"{_MODULE}.color_jitter": _sometimes,
        f"{_MODULE}.gray_scale": _sometimes,
        "clip.clip._convert_image_to_rgb": lambda _: PILToRGB(),  # in OpenAI's own package
    }
)
