"""Seconds from the end of a new process's imports to its first batch of 64 files."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.recipes import RECIPES
from preprocessors import Loader


def measure(photos: Path, work: Path) -> Iterator[tuple[str, str]]:
    command, environment = [sys.executable, "-m", __name__, photos], os.environ | {"TVPREP_CACHE_DIR": str(work)}
    cold, warm = (float(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)) for _ in range(2))
    yield "From the imports to a `Loader`'s first batch", f"{warm:.1f} s, or {cold:.0f} s with no kernel cached"


if __name__ == "__main__":
    start = time.perf_counter()
    next(iter(Loader(sys.argv[1], RECIPES["train"], batch_size=64, shuffle=True)))
    print(time.perf_counter() - start)
