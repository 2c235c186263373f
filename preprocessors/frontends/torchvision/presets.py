"""What `weights.transforms()` returns for models that take one image."""

from typing import Any

import torch
from torchvision.transforms import _presets

from preprocessors.frontends.registry import Lowering
from preprocessors.frontends.torchvision.convert import normalize
from preprocessors.frontends.torchvision.geometry import center_crop
from preprocessors.frontends.torchvision.resize import resize_op, sampling
from preprocessors.ops.base import Op
from preprocessors.ops.convert import Cast

_TO_FLOAT = Cast(torch.float32, scale=True)


def _classification(preset: Any) -> tuple[Op, ...]:
    resized = resize_op(preset.resize_size, None, **sampling(preset))
    return resized, *center_crop(preset.crop_size), _TO_FLOAT, normalize(preset.mean, preset.std)


def _segmentation(preset: Any) -> tuple[Op, ...]:
    resized = [] if preset.resize_size is None else [resize_op(preset.resize_size, None, **sampling(preset))]
    return *resized, _TO_FLOAT, normalize(preset.mean, preset.std)


PRESETS: dict[Any, Lowering] = {
    _presets.ImageClassification: _classification,
    _presets.SemanticSegmentation: _segmentation,
    _presets.ObjectDetection: lambda _: _TO_FLOAT,
}
