"""The processor time of listing, packing and loading at a usual size and at ten times that, in fresh processes."""

import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from preprocessors import Loader, pack
from preprocessors.sources import open_source

PIXELS = np.zeros((8, 8, 3), np.uint8)


class Rows:
    def __init__(self, count, others):
        self.count, self.others = count, others

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return {"image": PIXELS, **self.others(i)}


def names(count):
    return [f"class {i}" for i in range(count)]


# A case's usual size, and for a size: the rows, pack's options and the Loader's.
CASES = {
    "rows": (20_000, lambda n: (Rows(n, lambda i: {"label": i}), {}, {})),
    "shards": (200, lambda n: (Rows(n, lambda i: {"label": i}), {"shard_bytes": 1}, {"shuffle": False})),
    "columns": (100, lambda n: (Rows(500, lambda i: {f"c{k}": i for k in range(n)}), {}, {})),
    "classes": (
        2_000,
        lambda n: (
            Rows(n, lambda i: {"label": i}),
            {"classes": names(n)},
            {"classes": names(n)[::-1], "class_weights": "balanced"},
        ),
    ),
    "named labels": (1_000, lambda n: (Rows(n, lambda i: {"label": f"class {i}"}), {"classes": names(n)}, {})),
}
FOLDERS = {"files": (10_000, lambda n: (10, n // 10)), "class folders": (2_000, lambda n: (n, 1))}


def seconds(work):
    def run():
        gc.freeze()  # One sweep over the objects of all imports would outweigh a small case.
        start = time.process_time()
        work()
        theirs.send(time.process_time() - start)

    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    theirs.close()
    result = ours.recv()
    child.join()
    return result


def epoch(path, **options):
    for _ in Loader(path, **{"batch_size": 64, "shuffle": True, "threads": 1} | options):
        pass


def packed_case(make, size, work):
    rows, packing, loading = make(size)
    yield "pack", seconds(lambda: pack(rows, work / "out", raw=True, threads=1, progress=False, **packing))
    yield "Loader", seconds(lambda: epoch(work / "out", **loading))


def folder_case(make, size, work):
    classes, each = make(size)
    for number in range(classes):
        (folder := work / "in" / str(number)).mkdir(parents=True)
        (folder / "0.ppm").write_bytes(b"P6 8 8 255\n" + PIXELS.tobytes())
        for i in range(1, each):
            os.link(folder / "0.ppm", folder / f"{i}.ppm")
    yield "listing", seconds(lambda: open_source(work / "in"))
    yield "Loader", seconds(lambda: epoch(work / "in"))


def run_case(name, size):
    case, (_, make) = (packed_case, CASES[name]) if name in CASES else (folder_case, FOLDERS[name])
    with tempfile.TemporaryDirectory() as work:
        return dict(case(make, size, Path(work)))


def measure(photos: Path, work: Path) -> Iterator[tuple[str, str]]:
    epoch(pack(Rows(9, lambda i: {"label": i}), work / "raw", raw=True, progress=False)["path"])  # loads the kernels
    (work / "0.ppm").write_bytes(b"P6 8 8 255\n" + PIXELS.tobytes())
    epoch(work)
    factors = {}
    for name, (size, _) in (CASES | FOLDERS).items():
        usual, tenfold = run_case(name, size), run_case(name, 10 * size)
        factors |= {f"{step}, {name}": tenfold[step] / usual[step] for step in usual}
    worst = max(factors, key=factors.__getitem__)
    yield "Time for ten times the rows, files, shards, columns or classes", f"at most {factors[worst]:.0f}× ({worst})"
