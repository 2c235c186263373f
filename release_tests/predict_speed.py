"""Time `predict` on the CPU beside Ray's own class followed by a model stage. Exits with 1 below 4 times.

python release_tests/predict_speed.py FOLDER
"""

import argparse
import logging
import statistics
import sys
import time

import numpy as np
import ray
import ray.data
import torch
from torchvision.transforms import v2

from preprocessors import TorchVisionPreprocessor, predict, read_image_folder
from preprocessors.ray_data.demo_jobs import rays_preprocessor

TARGET = 4
RECIPE = v2.Compose(
    [
        v2.ToImage(),
        v2.Resize(256),
        v2.CenterCrop(224),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)
MODEL = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 10)).eval()


def ours(folder: str) -> ray.data.Dataset:
    return predict(read_image_folder(folder), MODEL, preprocessor=TorchVisionPreprocessor(["image"], RECIPE))


def theirs(folder: str) -> ray.data.Dataset:
    """At its best: the model runs in tasks that Ray fuses with the transform, so no actor has to start."""
    images = rays_preprocessor(RECIPE).transform(ray.data.read_images(folder, mode="RGB"))
    return images.map_batches(model_stage, batch_size=None)


def model_stage(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    with torch.inference_mode():
        return {"prediction": MODEL(torch.from_dlpack(batch["image"])).numpy()}


def rate(dataset: ray.data.Dataset) -> float:
    start = time.perf_counter()
    rows = sum(len(batch["prediction"]) for batch in dataset.iter_batches())
    return rows / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="a few thousand photos")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ray.init(address="local", include_dashboard=False, logging_level="ERROR", log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    datasets = {"tvprep's predict": ours(arguments.folder), "Ray's class and a model stage": theirs(arguments.folder)}
    rounds = [[rate(dataset) for dataset in datasets.values()] for _ in range(1 + arguments.rounds)]
    ray.shutdown()
    medians = []
    for name, rates in zip(datasets, zip(*rounds[1:], strict=True), strict=True):  # the first round warms up
        medians.append(statistics.median(rates))
        print(f"{name:32}{medians[-1]:7,.0f} images/s  ({min(rates):,.0f} to {max(rates):,.0f})")
    print(f"{medians[0] / medians[1]:.1f}×; the target is {TARGET}×")
    sys.exit(medians[0] < TARGET * medians[1])


if __name__ == "__main__":
    main()
