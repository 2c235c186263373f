"""Time a job that shrinks photos to JPEGs of 256 pixels, with `Encode` and with a Pillow stage written by hand.

python release_tests/encode_speed.py FOLDER
"""

import argparse
import functools
import io
import logging
import statistics
import time
from typing import Any

import numpy as np
import ray
import ray.data
from PIL import Image
from torchvision.transforms import v2

from preprocessors import Encode, TorchVisionPreprocessor, read_image_folder

SIDE, QUALITY = 256, 90


def by_hand(rows: dict[str, Any], draft: bool) -> dict[str, Any]:
    resize, files = v2.Resize(SIDE), []
    for path in rows["image"]:
        with Image.open(path) as image:
            if draft:
                image.draft("RGB", (SIDE, SIDE))
            resize(image.convert("RGB")).save(file := io.BytesIO(), "JPEG", quality=QUALITY)
        files.append(file.getvalue())
    return rows | {"image": np.array(files, object)}


def rate(dataset: ray.data.Dataset) -> float:
    start = time.perf_counter()
    rows = sum(map(len, dataset.iter_batches(batch_size=None, batch_format="pyarrow")))
    return rows / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="a few thousand photos")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--draft", action="store_true", help="both decode large JPEGs at a reduced scale")
    arguments = parser.parse_args()
    ray.init(address="local", include_dashboard=False, logging_level="ERROR", log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    photos, shrink = read_image_folder(arguments.folder), v2.Compose([v2.Resize(SIDE), Encode("JPEG", QUALITY)])
    datasets = {
        "Encode": TorchVisionPreprocessor(["image"], shrink, draft=arguments.draft).transform(photos),
        "Pillow by hand": photos.map_batches(functools.partial(by_hand, draft=arguments.draft), batch_size=None),
    }
    rounds = [[rate(dataset) for dataset in datasets.values()] for _ in range(1 + arguments.rounds)]
    ray.shutdown()
    for name, rates in zip(datasets, zip(*rounds[1:], strict=True), strict=True):  # the first round warms up
        print(f"{name:16}{statistics.median(rates):7,.0f} images/s  ({min(rates):,.0f} to {max(rates):,.0f})")


if __name__ == "__main__":
    main()
