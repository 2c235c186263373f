"""How well sorted Parquet mixes beyond the cache, and what ten million rows in tar shards cost."""

import io
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.storage import write_tar
from preprocessors import Loader
from preprocessors.sources.shards import contents, listing, parquet


def mixing(work: Path) -> tuple[str, str]:
    """ImageNet on the hub, sorted by class: 12,800 row groups, and nine times the cache. Its images are tiny here."""
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "JPEG")
    labels = np.arange(128_000) // 128
    (folder := work / "sorted").mkdir()
    for number, part in enumerate(np.array_split(labels, 256)):
        table = pa.table({"image": [image.getvalue()] * len(part), "label": part})
        pq.write_table(table, folder / f"{number:03}.parquet", 10, use_dictionary=False, compression=None)
    parquet._PIECE_BYTES, size = 1, sum(path.stat().st_size for path in folder.iterdir())
    cases = [("in a full shuffle", 1, 1), ("on 1 rank", 1, 1), ("on 8", 8, 8), ("on 16 over two machines", 16, 8)]
    found = []
    for name, ranks, local in cases:
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(local))
        options = {"cache_dir": work / name, "cache_bytes": 2 * size if "full" in name else size // 9, "rank": 0}
        batches = itertools.islice(Loader(folder, batch_size=256, shuffle=True, world_size=ranks, **options), 3)
        found.append(f"{np.mean([len(batch['label'].unique()) for batch in batches]):.0f} {name}")
    del os.environ["WORLD_SIZE"], os.environ["LOCAL_WORLD_SIZE"]
    return "Classes of 1,000 in a batch of 256, from sorted Parquet of nine times the cache", ", ".join(found)


def scale(work: Path, shards: int = 1000, rows: int = 10_000) -> tuple[str, str]:
    """The shards are links to one file, so its table of contents is copied in place of indexing each."""
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "JPEG")
    (folder := work / "many").mkdir()
    write_tar(folder / "00000.tar", [image.getvalue()] * rows)
    options = {"batch_size": 256, "shuffle": True, "cache_dir": work / "cache", "index_bytes": 0}
    next(iter(Loader(folder, **options)))  # loads the kernels
    shutil.rmtree(work / "cache")
    Loader(folder, **options)
    for number in range(1, shards):
        os.link(folder / "00000.tar", folder / f"{number:05}.tar")
    first, *others = (work / "cache/contents" / contents.identity(s) for s in listing.list_shards(str(folder)).shards)
    for other in others:
        shutil.copyfile(first, other)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    loader = Loader(folder, **options)
    opened = time.perf_counter() - start
    batches = iter(loader)
    sum(1 for _ in itertools.islice(batches, 101))  # which reach every shard
    each = (psutil.Process().memory_info().rss - before) / shards / rows
    return "Ten million rows in indexed tars, with `index_bytes=0`", f"open in {opened:.2f} s, {each:.0f} bytes a row"


def measure(photos: Path, work: Path) -> Iterator[tuple[str, str]]:
    yield scale(work)
    yield mixing(work)
