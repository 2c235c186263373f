"""The forms in which a job's folder is stored. Each function gives a source for the Loader."""

import csv
import io
import os
import tarfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torchvision.datasets.folder import pil_loader

from benchmarks.job import Job, Rows
from preprocessors import mix, pack
from release_tests.s3_server import S3, s3_server

SHARDS, LATENCY = 8, 0.02
COLUMNS = {f"feature_{number}": number + 0.5 for number in range(200)}


def folder(job: Job) -> Path:
    return job.folder


def _packing(name: str, **options: Any) -> Callable[[Job], Path]:
    return lambda job: job.stored(name, lambda path: pack(job.folder, path, progress=False, **options))


packed = _packing("packed")
packed_q90 = _packing("q90", max_side=500, quality=90)
packed_raw = _packing("raw", max_side=500, raw=True)


def write_tar(path: Path, images: Sequence[bytes]) -> None:
    with tarfile.open(path, "w") as tar:
        for row, image in enumerate(images):
            for suffix, data in ("jpg", image), ("cls", b"%d" % (row % 10)):
                (member := tarfile.TarInfo(f"{path.stem}-{row}.{suffix}")).size = len(data)
                tar.addfile(member, io.BytesIO(data))


def _write_parquet(path: Path, images: Sequence[bytes]) -> None:
    """As on the Hugging Face hub. Without a dictionary, as the photos repeat."""
    cells = [{"bytes": image, "path": f"{row}.jpg"} for row, image in enumerate(images)]
    table = pa.table({"image": cells, "label": np.arange(len(cells)) % 10})
    pq.write_table(table, path, row_group_size=100, use_dictionary=False)


def _sharding(suffix: str, write_shard: Callable[[Path, Sequence[bytes]], None]) -> Callable[[Job], Path]:
    def write(job: Job, root: Path) -> None:
        root.mkdir()
        for shard in range(SHARDS):
            write_shard(root / f"{shard:05}.{suffix}", [Path(path).read_bytes() for path in job.paths[shard::SHARDS]])
        os.sync()

    return lambda job: job.stored(suffix, lambda root: write(job, root))


tars = _sharding("tar", write_tar)
parquet = _sharding("parquet", _write_parquet)

_servers: dict[Path, S3] = {}


def served(job: Job) -> S3:
    """The job's files as a bucket. The server is started once, so that a first pass does not include that."""
    if job.work not in _servers:
        _servers[job.work] = job.exits.enter_context(s3_server(job.work, LATENCY))
    return _servers[job.work]


def tars_on_s3(job: Job) -> str:
    return served(job).uri(tars(job).name)


def wide_csv(job: Job) -> Path:
    def write(path: Path) -> None:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["path", "label", *COLUMNS], *([p, 0, *COLUMNS.values()] for p in job.paths)])

    return job.stored("wide.csv", write)


def mixed(job: Job) -> Any:
    return mix([job.folder, packed(job)], [1, 1])


def dataset(job: Job) -> Rows:
    return Rows(job.paths, lambda path: {"image": Image.open(path).convert("RGB"), "label": 0})


class Iterated(torch.utils.data.IterableDataset):
    def __init__(self, job: Job) -> None:
        self.paths = job.paths

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        paths = self.paths[worker.id :: worker.num_workers] if worker else self.paths
        return ({"image": Path(path).read_bytes(), "label": 0} for path in paths)


def arrays(job: Job) -> list[np.ndarray]:
    return [np.array(pil_loader(path)) for path in job.paths]


def tensors(job: Job) -> torch.utils.data.TensorDataset:
    images = torch.from_numpy(np.stack(arrays(job))).permute(0, 3, 1, 2).contiguous()
    return torch.utils.data.TensorDataset(images, torch.arange(len(images)))
