"""Time and memory to open CSV manifests of 100,000 and 1,000,000 rows: `python release_tests/manifest_scale.py`."""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from preprocessors.sources import open_source

FILES = 1000  # Rows repeat them, and each row is still looked for.


def measure(manifest: Path) -> tuple[float, float]:
    """CPU seconds, and the growth of peak memory in MB."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    open_source(manifest)
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for i in range(FILES):
            Path(folder, f"photo_{i:08}.jpg").touch()
        for rows in (100_000, 1_000_000):
            manifest = Path(folder, "list.csv")
            with manifest.open("w") as file:
                file.write("path,label,id,weight\n")
                file.writelines(f"photo_{i % FILES:08}.jpg,kind {i // 100},{i:08},{i / 8}\n" for i in range(rows))
            with ProcessPoolExecutor(1) as fresh:
                seconds, peak = fresh.submit(measure, manifest).result()
            print(f"{rows:>9,} rows, {manifest.stat().st_size / 1e6:.0f} MB: {seconds:.1f} s, peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
