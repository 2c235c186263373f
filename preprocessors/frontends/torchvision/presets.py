"""What `weights.transforms()` returns for models that take one image."""

from typing import Any

import torch
from torchvision.transforms import _presets

from preprocessors.frontends.registry import lowers
from preprocessors.frontends.torchvision.convert import normalize
from preprocessors.frontends.torchvision.geometry import center_crop
from preprocessors.frontends.torchvision.resize import resize, sampling
from preprocessors.ops.base import Op
from preprocessors.ops.convert import Cast

PRESETS = (_presets.ImageClassification, _presets.SemanticSegmentation, _presets.ObjectDetection)
_TO_FLOAT = Cast(torch.float32, scale=True)


@lowers(_presets.ImageClassification)
def _classification(preset: Any) -> tuple[Op, ...]:
    resized = resize(preset.resize_size, None, **sampling(preset))
    return resized, *center_crop(preset.crop_size), _TO_FLOAT, normalize(preset.mean, preset.std)


@lowers(_presets.SemanticSegmentation)
def _segmentation(preset: Any) -> tuple[Op, ...]:
    resized = [] if preset.resize_size is None else [resize(preset.resize_size, None, **sampling(preset))]
    return *resized, _TO_FLOAT, normalize(preset.mean, preset.std)


@lowers(_presets.ObjectDetection)
def _detection(preset: Any) -> tuple[Op, ...]:
    return (_TO_FLOAT,)
