"""tvprep: torchvision transforms, compiled into fused kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from preprocessors.errors import BadRowError
    from preprocessors.loader import Loader
    from preprocessors.ops.policies import Augment
    from preprocessors.packing import pack
    from preprocessors.pipeline import Pipeline
    from preprocessors.ray_data.folders import read_image_folder
    from preprocessors.ray_data.inference import predict
    from preprocessors.ray_data.packed import read_packed
    from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor

# Each name is imported on first use, so that only those who need Ray load it.
_HOMES = {
    "Augment": "ops.policies",
    "BadRowError": "errors",
    "Loader": "loader",
    "Pipeline": "pipeline",
    "TorchVisionPreprocessor": "ray_data.preprocessor",
    "pack": "packing",
    "predict": "ray_data.inference",
    "read_image_folder": "ray_data.folders",
    "read_packed": "ray_data.packed",
}
__all__ = [
    "Augment",
    "BadRowError",
    "Loader",
    "Pipeline",
    "TorchVisionPreprocessor",
    "pack",
    "predict",
    "read_image_folder",
    "read_packed",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "ray":
            raise
        raise ImportError(f"{name} needs Ray. Install tvprep with its `ray` extra.") from error


def __dir__() -> list[str]:
    return __all__
