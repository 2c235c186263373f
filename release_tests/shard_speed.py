"""Tar shards and Parquet files in place: the first pass, S3, the mix of sorted data, and ten million rows.

python release_tests/shard_speed.py PHOTOS [speed] [mixing] [scale]
"""

import io
import itertools
import os
import shutil
import sys
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from s3_server import s3_server

from benchmarks.recipes import RECIPES
from preprocessors import Loader, files
from preprocessors.sources.shards import contents, listing, parquet


def write(folder, kind, images, labels, shards):
    folder.mkdir()
    for number, rows in enumerate(np.array_split(range(len(images)), shards)):
        if kind == "parquet":  # as on the Hugging Face hub
            cells = [{"bytes": images[row] + b"%d" % row, "path": f"{row}.jpg"} for row in rows]
            table = pa.table({"image": cells, "label": [labels[row] for row in rows]})
            pq.write_table(table, folder / f"{number:05}.parquet", row_group_size=100)
            continue
        with tarfile.open(folder / f"{number:05}.tar", "w") as tar:
            for row in rows:
                for suffix, data in ("jpg", images[row]), ("cls", b"%d" % labels[row]):
                    (member := tarfile.TarInfo(f"{row:09}.{suffix}")).size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return folder


def two_passes(source, work, **options):
    """The first counts from before the Loader is made, with nothing cached."""
    with tempfile.TemporaryDirectory(dir=work) as cache:
        start, rates = time.perf_counter(), []
        loader = Loader(source, RECIPES["train"], batch_size=64, shuffle=True, cache_dir=cache, **options)
        for _ in range(2):
            rows = sum(len(batch["image"]) for batch in loader)
            rates.append(rows / (time.perf_counter() - start))
            start = time.perf_counter()
        del loader
        while any(thread.name == "tvprep-fetch" for thread in threading.enumerate()):  # for the next epoch
            time.sleep(0.01)
        return rates


def speed(photos, work, rows=4000, rounds=3):
    images = list(itertools.islice(itertools.cycle(photos), rows))
    with s3_server(work, latency=0.02) as s3:
        for kind in ("tar", "parquet"):
            folder = write(work / kind, kind, images, range(rows), 16)
            two_passes(folder, work)  # loads the kernels
            small = {"cache_bytes": sum(map(len, images)) // 2}
            cases = [("local", folder, {}), ("S3", s3.uri(kind), {}), ("S3, twice the cache", s3.uri(kind), small)]
            for name, source, options in cases + [("local, twice the cache", folder, small)] * (kind == "parquet"):
                first, later = np.median([two_passes(source, work, **options) for _ in range(rounds)], axis=0)
                print(f"{kind}, {name}: {first:,.0f} images/s in the first pass, and {later:,.0f} after it")
            start = time.perf_counter()
            with ThreadPoolExecutor(8) as pool:
                sum(
                    pool.map(lambda uri: len(files.read_file(uri)), [s3.uri(f"{kind}/{n}") for n in os.listdir(folder)])
                )
            print(f"{kind}, the download alone: {rows / (time.perf_counter() - start):,.0f} images/s")


def mixing(_, work):
    """ImageNet on the hub, sorted by class: 12,800 row groups, and nine times the cache. Its images are tiny here."""
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "JPEG")
    labels = np.arange(128_000) // 128
    (folder := work / "sorted").mkdir()
    for number, part in enumerate(np.array_split(labels, 256)):
        table = pa.table({"image": [image.getvalue()] * len(part), "label": part})
        pq.write_table(table, folder / f"{number:03}.parquet", 10, use_dictionary=False, compression=None)
    parquet._PIECE_BYTES, size = 1, sum(path.stat().st_size for path in folder.iterdir())
    cases = [("a full shuffle", 1, 1), ("1 rank", 1, 1), ("8 ranks on 1 machine", 8, 8), ("16 ranks on 2", 16, 8)]
    for name, ranks, local in cases:
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(local))
        options = {"cache_dir": work / name, "cache_bytes": 2 * size if "full" in name else size // 9, "rank": 0}
        batches = itertools.islice(Loader(folder, batch_size=256, shuffle=True, world_size=ranks, **options), 3)
        print(f"{name}: {np.mean([len(batch['label'].unique()) for batch in batches]):.0f} classes in a batch")
    del os.environ["WORLD_SIZE"], os.environ["LOCAL_WORLD_SIZE"]


def scale(_, work, shards=1000, rows=10_000):
    """The shards are links to one file, so its table of contents is copied in place of indexing each."""
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "JPEG")
    folder = write(work / "many", "tar", [image.getvalue()] * rows, range(rows), 1)
    options = {"batch_size": 256, "shuffle": True, "cache_dir": work / "cache", "index_bytes": 0}
    next(iter(Loader(folder, **options)))  # loads the kernels
    shutil.rmtree(work / "cache")
    start = time.perf_counter()
    Loader(folder, **options)
    print(f"indexing: {rows / (time.perf_counter() - start):,.0f} rows/s")
    for number in range(1, shards):
        os.link(folder / "00000.tar", folder / f"{number:05}.tar")
    first, *others = (work / "cache/contents" / contents.identity(s) for s in listing.list_shards(str(folder)).shards)
    for other in others:
        shutil.copyfile(first, other)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    loader = Loader(folder, **options)
    opened = time.perf_counter() - start
    next(batches := iter(loader))
    print(f"{len(loader.dataset):,} rows: opened in {opened:.2f} s, first batch at {time.perf_counter() - start:.2f} s")
    sum(1 for _ in itertools.islice(batches, 100))  # which reach every shard
    print(f"{(psutil.Process().memory_info().rss - before) / shards / rows:.0f} bytes of memory a row")


if __name__ == "__main__":
    found = [path.read_bytes() for path in sorted(Path(sys.argv[1]).rglob("*")) if path.suffix.lower()[:3] == ".jp"]
    for part in sys.argv[2:] or ["speed", "mixing", "scale"]:
        with tempfile.TemporaryDirectory() as work:
            globals()[part](found, Path(work))
