"""tvprep: torchvision transforms, compiled into fused kernels."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from preprocessors.errors import UnsupportedRay

if TYPE_CHECKING:
    from preprocessors.errors import BadRowError
    from preprocessors.frontends.tvprep import Encode, FitNormalize
    from preprocessors.loader.loader import Loader
    from preprocessors.ops.policies import Augment
    from preprocessors.ops.registered import operation
    from preprocessors.packing import pack
    from preprocessors.pipeline import Pipeline
    from preprocessors.pipeline.single.compiled import compile
    from preprocessors.ray_data.folders import read_image_folder
    from preprocessors.ray_data.inference import predict
    from preprocessors.ray_data.packed import read_packed
    from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor
    from preprocessors.ray_train.trainer import TorchTrainer
    from preprocessors.sources.mix import mix
    from preprocessors.sources.paired.pairing import Folder
    from preprocessors.targets import AppliedStep, Boxes, ExtraImage, KeyPoints, Mask, rule

# Each name is imported on first use, so that only those who need Ray load it.
_HOMES = {
    "AppliedStep": "targets",
    "Augment": "ops.policies",
    "BadRowError": "errors",
    "Boxes": "targets",
    "Encode": "frontends.tvprep",
    "ExtraImage": "targets",
    "FitNormalize": "frontends.tvprep",
    "Folder": "sources.paired.pairing",
    "KeyPoints": "targets",
    "Loader": "loader.loader",
    "Mask": "targets",
    "Operation": "ops.registered",  # not public, but named by stored preprocessors
    "Pipeline": "pipeline",
    "TorchTrainer": "ray_train.trainer",
    "TorchVisionPreprocessor": "ray_data.preprocessor",
    "compile": "pipeline.single.compiled",
    "mix": "sources.mix",
    "operation": "ops.registered",
    "pack": "packing",
    "predict": "ray_data.inference",
    "read_image_folder": "ray_data.folders",
    "read_packed": "ray_data.packed",
    "rule": "targets",
}
__all__ = [
    "AppliedStep",
    "Augment",
    "BadRowError",
    "Boxes",
    "Encode",
    "ExtraImage",
    "FitNormalize",
    "Folder",
    "KeyPoints",
    "Loader",
    "Mask",
    "Pipeline",
    "TorchTrainer",
    "TorchVisionPreprocessor",
    "compile",
    "mix",
    "operation",
    "pack",
    "predict",
    "read_image_folder",
    "read_packed",
    "rule",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "ray":
            raise
        if (ray := sys.modules.get("ray")) is None:
            raise ImportError(f"{name} needs Ray. Install tvprep with its `ray` extra.") from error
        raise UnsupportedRay.for_feature(name, ray.__version__, error) from error


def __dir__() -> list[str]:
    return __all__
