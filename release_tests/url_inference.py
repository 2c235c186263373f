"""Time batch inference from a Parquet file of image addresses to Parquet, with the model taken out.

python release_tests/url_inference.py FOLDER [--latency 0.02]

With a latency, the photos come from an S3 server on loopback, which shares the cores. Ray and Daft each download,
decode and transform in their usual way. Daft is left out unless it is installed.
"""

import argparse
import contextlib
import importlib.util
import io
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import ray
import torch
from s3_server import KEY, REGION, SECRET, s3_server
from torchvision import models, transforms

from preprocessors import TorchVisionPreprocessor, predict
from preprocessors.ray_data.demo_jobs import local_ray
from preprocessors.sources import open_source

TRANSFORM = transforms.Compose([transforms.ToTensor(), models.ResNet18_Weights.DEFAULT.transforms()])
BATCH_SIZE = 100
WARM_UP = 1100 * len(os.sched_getaffinity(0))  # rows


def model(images):
    return images[:, 0, 0, :8].argmax(dim=1)


def with_tvprep(source, out):
    preprocessor = TorchVisionPreprocessor(["url"], TRANSFORM, ["image"])
    predict(ray.data.read_parquet(source), model, preprocessor=preprocessor, batch_size=BATCH_SIZE).write_parquet(out)


def with_ray(source, out):
    def prepare(row):
        image = np.array(PIL.Image.open(io.BytesIO(row["bytes"])).convert("RGB"))
        return {"url": row["url"], "image": TRANSFORM(image).numpy()}

    def infer(batch):
        return {"url": batch["url"], "prediction": model(torch.from_dlpack(batch["image"])).numpy()}

    files = ray.data.read_parquet(source).with_column("bytes", ray.data.expressions.download("url"))
    files.map(prepare).map_batches(infer, batch_size=BATCH_SIZE).write_parquet(out)


def with_daft(source, out):
    import daft
    from daft.functions import decode_image, download

    @daft.func(return_dtype=daft.DataType.tensor(daft.DataType.float32(), (3, 224, 224)))
    def prepare(image):
        return TRANSFORM(np.array(image)).numpy()

    @daft.func.batch(return_dtype=daft.DataType.int64(), batch_size=BATCH_SIZE)
    def infer(images):
        return model(torch.from_numpy(np.stack(images.to_pylist()))).numpy()

    torch.set_num_threads(1)
    store = {"region_name": REGION, "key_id": KEY, "access_key": SECRET, "use_ssl": False}
    config = daft.io.IOConfig(s3=daft.io.S3Config(endpoint_url=os.environ.get("AWS_ENDPOINT_URL"), **store))
    images = decode_image(download(daft.col("url"), io_config=config), mode="RGB")
    rows = daft.read_parquet(source).into_batches(BATCH_SIZE)
    rows.select("url", infer(prepare(images)).alias("prediction")).write_parquet(out)


def busy_and_all_ticks() -> np.ndarray:
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return np.array([sum(ticks) - ticks[3] - ticks[4], sum(ticks)])


def timed(job, source: str, rows: int) -> tuple[float, float]:
    """Rows a second, and the share of the cores that was busy."""
    with tempfile.TemporaryDirectory() as out:
        before, start = busy_and_all_ticks(), time.perf_counter()
        job(source, out)
        seconds, (busy, ticks) = time.perf_counter() - start, busy_and_all_ticks() - before
        assert len(pq.read_table(out)) == rows
    return rows / seconds, busy / ticks


def main() -> None:
    jobs = {"tvprep": with_tvprep, "ray": with_ray} | ({"daft": with_daft} if importlib.util.find_spec("daft") else {})
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="some photos")
    parser.add_argument("--latency", type=float, help="in seconds, for each request")
    parser.add_argument("--rows", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=list(jobs), default=list(jobs))
    args = parser.parse_args()
    urls = np.resize(list(map(str, open_source(args.folder).paths)), args.rows).tolist()
    with contextlib.ExitStack() as stack:
        if args.latency is not None:
            s3 = stack.enter_context(s3_server(args.folder, args.latency))
            os.environ.update(s3.environment)
            urls = [f"s3://{s3.path(os.path.relpath(url, args.folder))}" for url in urls]
        work = stack.enter_context(tempfile.TemporaryDirectory())
        for name, some in (("few", urls[:WARM_UP]), ("all", urls)):
            pq.write_table(pa.table({"url": some}), f"{work}/{name}.parquet")
        stack.enter_context(local_ray())
        results = {name: [] for name in args.only}
        for name in args.only:
            timed(jobs[name], f"{work}/few.parquet", len(urls[:WARM_UP]))  # starts its workers
        for name in args.only * args.rounds:
            results[name].append(timed(jobs[name], f"{work}/all.parquet", len(urls)))
    for name, runs in results.items():
        rates, busy = zip(*runs, strict=True)
        spread = f"{min(rates):.0f} to {max(rates):.0f}"
        print(f"{name:8} {statistics.median(rates):6.0f} images/s ({spread}), {statistics.median(busy):.0%} busy")


if __name__ == "__main__":
    main()
