"""Time packing and reading: python release_tests/storage_figures.py FOLDER_OF_PHOTOS"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from preprocessors import pack
from preprocessors.sources import open_source

PACKINGS = {"default": {}, "q90": {"max_side": 500, "quality": 90}, "raw": {"max_side": 500, "raw": True}}


def time_reading(name, path):
    source, costs = open_source(path), []
    for epoch in range(3):
        batches = np.array_split(np.random.default_rng(epoch).permutation(len(source)), -(-len(source) // 64))
        start = time.perf_counter()
        for rows in batches:
            source.read(rows)
        costs.append((time.perf_counter() - start) / len(source) * 1e6)
    print(f"read {name}: {costs[0]:.2f} µs a row at first, then {min(costs[1:]):.2f}")


def main(photos, work):
    paths = open_source(photos).paths.to_pylist()
    size = sum(Path(path).stat().st_size for path in paths)
    pack(paths[:8], work / "warm-up", progress=False)
    open_source(work / "warm-up").read(np.arange(1))
    time_reading("folder", photos)
    for name, options in PACKINGS.items():
        start = time.perf_counter()
        facts = pack(photos, work / name, progress=False, **options)
        print(
            f"pack {name}: {len(paths) / (time.perf_counter() - start):.0f} rows/s, {facts['bytes'] / size:.2f}× size"
        )
        time_reading(name, work / name)
    small = np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), np.uint8)
    pack([(image, 0) for image in small], work / "small", raw=True, shard_bytes=2 << 20, progress=False)
    time_reading("32×32 raw", work / "small")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        main(sys.argv[1], Path(work))
