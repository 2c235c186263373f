"""Batch inference from a Parquet file of image addresses to Parquet. Ray and Daft each go their usual way."""

import io
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import torch

import preprocessors
from benchmarks import storage
from benchmarks.job import Contender, Job, Pass, Peer
from benchmarks.on_ray import start_ray
from release_tests.s3_server import KEY, REGION, SECRET

Program = Callable[[Job, str], Callable[[str], object]]  # from the file of addresses to a function that writes results


def model(images: torch.Tensor) -> torch.Tensor:
    return images[:, 0, 0, :8].argmax(dim=1)


def _with_tvprep(job: Job, source: str) -> Any:
    ours, ray = preprocessors.TorchVisionPreprocessor(["url"], job.transform, ["image"]), start_ray(job)
    options = {"preprocessor": ours, "batch_size": job.batch}
    return lambda out: preprocessors.predict(ray.data.read_parquet(source), model, **options).write_parquet(out)


def _with_ray(job: Job, source: str) -> Any:
    transform, ray = job.transform, start_ray(job)

    def prepare(row: dict[str, Any]) -> dict[str, Any]:
        image = np.array(PIL.Image.open(io.BytesIO(row["bytes"])).convert("RGB"))
        return {"url": row["url"], "image": transform(image).numpy()}

    def infer(batch: dict[str, Any]) -> dict[str, Any]:
        return {"url": batch["url"], "prediction": model(torch.from_dlpack(batch["image"])).numpy()}

    def write(out: str) -> None:
        files = ray.data.read_parquet(source).with_column("bytes", ray.data.expressions.download("url"))
        files.map(prepare).map_batches(infer, batch_size=job.batch).write_parquet(out)

    return write


def _with_daft(job: Job, source: str) -> Any:
    import daft
    from daft.functions import decode_image, download

    transform = job.transform

    @daft.func(return_dtype=daft.DataType.tensor(daft.DataType.float32(), (3, 224, 224)))
    def prepare(image: Any) -> np.ndarray:
        return transform(np.array(image)).numpy()

    @daft.func.batch(return_dtype=daft.DataType.int64(), batch_size=job.batch)
    def infer(images: Any) -> np.ndarray:
        return model(torch.from_numpy(np.stack(images.to_pylist()))).numpy()

    torch.set_num_threads(1)
    store = {"region_name": REGION, "key_id": KEY, "access_key": SECRET, "use_ssl": False}
    config = daft.io.IOConfig(s3=daft.io.S3Config(endpoint_url=os.environ.get("AWS_ENDPOINT_URL"), **store))
    results = infer(prepare(decode_image(download(daft.col("url"), io_config=config), mode="RGB"))).alias("prediction")
    return lambda out: daft.read_parquet(source).into_batches(job.batch).select("url", results).write_parquet(out)


def _contender(program: Program, on_s3: bool) -> Contender:
    def build(job: Job) -> Pass:
        urls, source = job.paths, f"{tempfile.mkdtemp(dir=job.work)}/addresses.parquet"
        if on_s3:
            os.environ.update((s3 := storage.served(job)).environment)
            os.environ["RAY_DATA_USE_OBSTORE"] = "0"  # With it, Ray may ask AWS itself for the bucket's region.
            urls = [f"s3://{s3.path(os.path.relpath(url, job.work))}" for url in urls]
        pq.write_table(pa.table({"url": urls}), source)
        write = program(job, source)

        def one_pass() -> list[range]:
            write(out := tempfile.mkdtemp(dir=job.work))
            return [range(pyarrow.dataset.dataset(out).count_rows())]

        return one_pass

    return build


def contenders(on_s3: bool) -> tuple[Contender, tuple[Peer, ...]]:
    peers = Peer("Ray", "ray", _contender(_with_ray, on_s3)), Peer("Daft", "daft", _contender(_with_daft, on_s3))
    return _contender(_with_tvprep, on_s3), peers
