"""Shuffle and share out 1.28 million paths, as the trainer does through Ray Data. No file is read.

Memory is the peak of all Ray's processes and the object store together (PSS), over that of an idle Ray with this
driver, which also stands for both ranks. Most of it is Ray's workers and actors with the libraries that they import,
so the job also runs with 2,000 paths.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from torchvision.transforms import v2

from preprocessors import TorchTrainer, TorchVisionPreprocessor
from preprocessors.loader.ranks import Ranks
from preprocessors.loader.streams.batching import batched, shuffled
from preprocessors.loader.streams.seen import NOTHING
from preprocessors.ray_data.demo_jobs import local_ray
from preprocessors.ray_data.folders import ListingDatasource
from preprocessors.ray_train.streamed import StreamedShard
from preprocessors.sources import SourceOptions
from preprocessors.sources.shared.listed_files import ListedFiles


def listing(rows: int, classes: int) -> ListedFiles:
    labels = np.arange(rows) * classes // rows
    paths = pa.array(
        (f"/data/imagenet/train/n{c:08}/n{c:08}_{i}.JPEG" for i, c in enumerate(labels)), pa.large_string()
    )
    source = ListedFiles("/data", SourceOptions(), "/data", paths, {"label": pa.array(labels)})
    source.names, source.classes = paths, [f"n{c:08}" for c in range(classes)]
    return source


def memory() -> int:
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def one_pass(shard: StreamedShard, epoch: int) -> np.ndarray:
    chunks, buffer = shard._stream.open(epoch, epoch + 1, NOTHING, None)
    return np.concatenate([batch.identities for batch in batched(shuffled(chunks, buffer, epoch), 256, False)])


def run(rows: int, classes: int) -> tuple[float, float]:
    """The seconds of the first epoch, and the gigabytes."""
    source, times, samples, done = listing(rows, classes), [], [], threading.Event()

    def sample() -> None:
        while not done.wait(0.5):
            samples.append(memory())

    with local_ray(), ThreadPoolExecutor(3) as threads:
        time.sleep(2)
        idle, start = memory(), time.perf_counter()
        threads.submit(sample)
        try:
            dataset = ListingDatasource(source).to_dataset().map_batches(lambda rows: rows, batch_format="pyarrow")
            preprocessor = TorchVisionPreprocessor(["image"], v2.ToImage(), id_column="row_id")
            feeds, datasets = TorchTrainer(print, preprocessor=preprocessor, datasets={"train": dataset})._plan()
            shares = datasets["train"].streaming_split(2, equal=True)
            shards = [StreamedShard(feeds["train"], own, Ranks(rank, 2), {}) for rank, own in enumerate(shares)]
            for epoch in range(3):
                ids = np.concatenate(list(threads.map(one_pass, shards, [epoch] * 2)))
                times.append(time.perf_counter() - start)
                assert len(np.unique(ids)) == len(ids) == rows // 2 * 2
                assert len(np.unique(ids[:256] * classes // rows)) > min(classes, 256) / 2
                start = time.perf_counter()
        finally:
            done.set()
    return times[0], (max(samples) - idle) / 1e9


def measure(photos: Path, work: Path) -> Iterator[tuple[str, str]]:
    (_, fixed), (seconds, grown) = run(2000, 1000), run(1_281_167, 1000)
    yield (
        "The trainer's first shuffle of 1.28 million paths",
        f"{seconds:.0f} s and {grown:.1f} GB; 2,000 take {fixed:.1f} GB",
    )
