"""The memory of a Ray task that turns one block of paths into floats, beside one that only fills arrays.

The peak is the worker's anonymous memory, sampled every millisecond, above what it held after a task of a few rows.
So it leaves out the libraries and Ray's object store. Each case has a Ray of its own, with one worker.
"""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import ray
import torch
from torchvision.transforms import v2

from preprocessors import TorchVisionPreprocessor
from preprocessors.ray_data.chunking import CHUNK_BYTES
from preprocessors.sources import open_source

MIB = 1 << 20
RECIPE = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(224), v2.ToDtype(torch.float32, scale=True)])


def anonymous_bytes(pid: int) -> int:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10


def only_fill(dataset: ray.data.Dataset) -> ray.data.Dataset:
    """The same output, in pieces of the same size, with no other work."""
    rows = CHUNK_BYTES // (3 * 224 * 224 * 4)

    def fill(block: pa.Table) -> Iterator[dict[str, np.ndarray]]:
        for start in range(0, len(block), rows):
            yield {"image": np.ones((len(block[start : start + rows]), 3, 224, 224), np.float32)}

    return dataset.map_batches(fill, batch_size=None, batch_format="pyarrow")


def peak_bytes(stage: Callable[[ray.data.Dataset], ray.data.Dataset], paths: np.ndarray) -> int:
    ray.init(address="local", num_cpus=1, include_dashboard=False, logging_level="ERROR")
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    few, many = (stage(ray.data.from_arrow(pa.table({"image": some}))) for some in (paths[:4], paths))
    pid = few.map_batches(lambda _: {"pid": [os.getpid()]}, batch_size=None).take_all()[0]["pid"]
    samples, done = [anonymous_bytes(pid)], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(anonymous_bytes(pid))

    threading.Thread(target=sample, daemon=True).start()
    blocks = [block.nbytes for block in many.iter_batches(batch_size=None, batch_format="pyarrow")]
    done.set()
    ray.shutdown()
    peak = max(samples) - samples[0]
    if peak < max(blocks) / 2:
        raise RuntimeError("That is too little to be true: another worker must have run the task. Run this again.")
    return peak


def measure(photos: Path, work: Path) -> Iterator[tuple[str, str]]:
    paths = np.resize(list(map(str, open_source(photos).paths)), 5000)
    ours, floor = (
        peak_bytes(stage, paths) / MIB for stage in (TorchVisionPreprocessor(["image"], RECIPE).transform, only_fill)
    )
    yield "Peak memory of a Ray task of 5,000 rows", f"{ours:.0f} MiB; only filling arrays takes {floor:.0f}"
