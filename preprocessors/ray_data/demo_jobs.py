"""One job written for our preprocessor and for Ray's, to time the two."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray
from ray.data import DataContext, Dataset, preprocessors

from preprocessors.ray_data.folders import read_image_folder
from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor


@contextlib.contextmanager
def local_ray() -> Iterator[int]:
    """A quiet Ray on this machine, unless this process has one already. Gives its number of CPUs."""
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            stack.callback(ray.shutdown)
            ray.init(address="local", include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            DataContext.get_current().enable_progress_bars = False
        yield int(ray.cluster_resources()["CPU"])


def with_ours(folder: Path, transform: Callable[..., Any]) -> Dataset:
    chain = preprocessors.Chain(TorchVisionPreprocessor(["image"], transform))
    return chain.transform(read_image_folder(folder))


def with_rays(folder: Path, transform: Callable[..., Any]) -> Dataset:
    return preprocessors.Chain(rays_preprocessor(transform)).transform(ray.data.read_images(str(folder), mode="RGB"))


def rays_preprocessor(transform: Callable[..., Any]) -> preprocessors.TorchVisionPreprocessor:
    def from_hwc(image: Any) -> Any:  # Ray's class passes HWC tensors, which torchvision would take for CHW
        return transform(image.permute(2, 0, 1))

    return preprocessors.TorchVisionPreprocessor(["image"], from_hwc)
