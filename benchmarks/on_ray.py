"""tvprep and its peers on a data engine. Each has a Ray of its own."""

import functools
import io
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torchvision.transforms import v2

import preprocessors
from benchmarks import catalogue, storage
from benchmarks.job import Contender, Job, Pass, peer

Reader = Callable[[Job], Any]


def start_ray(job: Job) -> Any:
    import ray

    quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": logging.ERROR}
    job.exits.callback(ray.shutdown)
    ray.init(address="local", object_store_memory=3 << 30, **quiet)  # small enough to be paged in by the warm-up
    ray.data.DataContext.get_current().enable_progress_bars = False
    return ray


def model(images: torch.Tensor) -> torch.Tensor:
    """It costs nothing."""
    return images[:, 0, 0, :8].clone()


def _passes(job: Job, dataset: Any, column: str) -> Pass:
    if job.recipe == "thumbnail":
        return lambda: dataset.iter_batches(batch_size=None, batch_format="pyarrow")
    return lambda: (batch[column] for batch in dataset.iter_batches(batch_size=job.batch))


def folder(job: Job) -> Any:
    read = preprocessors.read_image_folder  # before Ray starts, as a program's imports are
    start_ray(job)
    return read(job.folder)


def packed(job: Job) -> Any:
    read, path = preprocessors.read_packed, storage.packed(job)
    start_ray(job)
    return read(path)


def filtered(job: Job) -> Any:
    from ray.data.expressions import col

    return packed(job).filter(expr=col("row_id") >= 0)


def preprocessor(read: Reader) -> Contender:
    def build(job: Job) -> Pass:
        from ray.data.preprocessors import Chain

        chain = Chain(preprocessors.TorchVisionPreprocessor(["image"], job.transform))
        return _passes(job, chain.transform(read(job)), "image")

    return build


def predict(read: Reader) -> Contender:
    def build(job: Job) -> Pass:
        ours = preprocessors.TorchVisionPreprocessor(["image"], job.transform)
        return _passes(job, preprocessors.predict(read(job), model, preprocessor=ours), "prediction")

    return build


def _by_hand(job: Job, make: Callable[[list[str]], np.ndarray]) -> Pass:
    """What an expert writes: paths in the blocks, and one stage that reads, decodes and transforms."""
    size, block = job.batch, min(500, job.rows // 8)

    def stage(rows: dict[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
        torch.set_num_threads(1)
        for start in range(0, len(rows["path"]), size):
            yield {"result": make(list(map(str, rows["path"][start : start + size])))}

    tables = [pa.table({"path": job.paths[start : start + block]}) for start in range(0, job.rows, block)]
    return _passes(job, start_ray(job).data.from_arrow(tables).map_batches(stage, batch_size=None), "result")


@peer("Ray by hand", "ray")
def by_hand(job: Job) -> Pass:
    load = catalogue.on_file(job.recipe, job.transform)
    return _by_hand(job, lambda paths: torch.stack(list(map(load, paths))).numpy())


@peer("Ray by hand", "ray")
def predict_by_hand(job: Job) -> Pass:
    load = catalogue.on_file(job.recipe, job.transform)
    return _by_hand(job, lambda paths: model(torch.stack(list(map(load, paths)))).numpy())


@peer("Ray by hand", "ray")
def thumbnails_by_hand(job: Job) -> Pass:
    resize = v2.Resize(256)

    def shrink(path: str) -> bytes:
        resize(Image.open(path).convert("RGB")).save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    return _by_hand(job, lambda paths: np.array(list(map(shrink, paths)), object))


@peer("Daft", "daft")
def daft(job: Job) -> Pass:
    import daft
    from daft.functions import decode_image, download

    torch.set_num_threads(1)
    transform = job.transform
    shape = tuple(catalogue.on_file(job.recipe, transform)(job.paths[0]).shape)

    @daft.func(return_dtype=daft.DataType.tensor(daft.DataType.float32(), shape))
    def prepare(image: Any) -> np.ndarray:
        return transform(torch.from_numpy(np.array(image)).permute(2, 0, 1)).numpy()

    def one_pass() -> Iterator[np.ndarray]:
        files = daft.from_pydict({"image": job.paths}).into_batches(job.batch)
        for part in files.select(prepare(decode_image(download(daft.col("image")), mode="RGB"))).to_arrow_iter():
            yield getattr(part["image"], "storage", part["image"]).flatten().to_numpy().reshape(-1, *shape)

    return one_pass


def _on_arrays(job: Job, make: Callable[[Any], Any]) -> Pass:
    torch.set_num_threads(1)
    images = np.empty(job.rows, object)
    images[:] = storage.arrays(job)
    call, batches = make(job.transform).transform_batch, job.batches(images)
    return lambda: (call({"image": batch})["image"] for batch in batches)


def transform_batch(job: Job) -> Pass:
    return _on_arrays(job, functools.partial(preprocessors.TorchVisionPreprocessor, ["image"]))


@peer("Ray's class", "ray")
def rays_transform_batch(job: Job) -> Pass:
    from preprocessors.ray_data.demo_jobs import rays_preprocessor

    return _on_arrays(job, rays_preprocessor)
