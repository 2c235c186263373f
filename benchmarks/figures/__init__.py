"""Figures that have no peer. Each module's `measure` yields what it measured, with the value as text."""

import importlib
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

PARTS = "startup", "transforms", "task_memory", "shuffle_scale", "shards", "growth"


def _measure_here(part: str, photos: Path) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix="tvprep-benchmark-") as work:
        return dict(importlib.import_module(f"{__name__}.{part}").measure(photos, Path(work)))


def measure(part: str, photos: Path) -> dict[str, str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
        return fresh.submit(_measure_here, part, photos).result()
