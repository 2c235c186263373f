"""Time the first batch of a new process, from the end of its imports. The exit status is 1 if a limit is missed.

python release_tests/startup.py PHOTOS
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import preprocessors
import tensor_extension
from benchmarks.recipes import RECIPES
from preprocessors.sources import open_source

WARM_LIMIT, COLD_LIMIT = 1.5, 15  # seconds
CROWD = 8

Outcome = tuple[str, list[tuple[float, int]], float, int]  # the case, its processes, its limit, the notices expected


def first_batch(interface: str, photos: Path) -> float:
    build = getattr(preprocessors, interface)  # the import
    start = time.perf_counter()
    if interface == "Loader":
        images = next(iter(build(photos, RECIPES["train"], batch_size=64, shuffle=True)))["image"]
    else:
        images = build(RECIPES["train"])(open_source(photos).paths[:64].to_pylist())
    seconds = time.perf_counter() - start
    assert images.shape[1:] == (3, 224, 224) and images.isfinite().all()
    return seconds


def launch(interface: str, photos: Path, count: int = 1, **variables: str | Path) -> list[tuple[float, int]]:
    """For each of `count` processes that start together, its seconds and the times it said it was compiling."""
    command = [sys.executable, __file__, photos, "--worker", "--interfaces", interface]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    processes = [subprocess.Popen(command, env=environment, text=True, **pipes) for _ in range(count)]
    outputs = [process.communicate() for process in processes]
    for process, (_, errors) in zip(processes, outputs, strict=True):
        if process.returncode:
            raise SystemExit(f"{interface} failed to start:\n{errors}")
    return [(float(seconds), errors.count("compiling")) for seconds, errors in outputs]


def alone(interface: str, photos: Path, work: Path) -> Iterator[Outcome]:
    yield "cold", launch(interface, photos, TVPREP_CACHE_DIR=work), COLD_LIMIT, 1
    yield "warm", launch(interface, photos, TVPREP_CACHE_DIR=work), WARM_LIMIT, 0


def read_only(interface: str, photos: Path, work: Path) -> Iterator[Outcome]:
    install = work / "install"
    for package in (preprocessors, tensor_extension):
        shutil.copytree(package.__path__[0], install / package.__name__)
    contents = set(install.rglob("*"))
    for path in (install, *contents):
        path.chmod(0o555)
    # Permissions do not bind root. So the home is a file, and the install is checked afterwards.
    variables = {"HOME": os.devnull, "XDG_CACHE_HOME": "", "TVPREP_CACHE_DIR": "", "PYTHONDONTWRITEBYTECODE": "1"}
    for case, limit, notices in (("cold", COLD_LIMIT, 1), ("warm", WARM_LIMIT, 0)):
        runs = launch(interface, photos, PYTHONPATH=install, TMPDIR=work, **variables)
        yield f"{case}, read-only install and no home", runs, limit, notices
    if written := set(install.rglob("*")) - contents:
        raise SystemExit(f"{interface} wrote into the install: {min(written)}")


def crowd(interface: str, photos: Path, work: Path) -> Iterator[Outcome]:
    runs = launch(interface, photos, CROWD, TVPREP_CACHE_DIR=work)
    yield f"cold, the slowest of {CROWD} at once", runs, float("inf"), CROWD  # they may have to share cores
    yield "warm, from the cache that they left", launch(interface, photos, TVPREP_CACHE_DIR=work), WARM_LIMIT, 0


CASES = {"alone": alone, "read-only": read_only, "crowd": crowd}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of JPEG photos")
    parser.add_argument("--interfaces", nargs="+", choices=["Pipeline", "Loader"], default=["Pipeline", "Loader"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(first_batch(args.interfaces[0], args.photos))
        return 0

    print("| interface | kernel cache | seconds | verdict |", "| --- " * 4 + "|", sep="\n")
    verdicts = set()
    for interface in args.interfaces:
        for case in args.cases:
            with tempfile.TemporaryDirectory(prefix="tvprep-startup-") as work:
                for title, runs, limit, expected in CASES[case](interface, args.photos, Path(work)):
                    seconds, notices = max(run[0] for run in runs), sum(run[1] for run in runs)
                    verdict = "ok" if seconds <= limit else f"over {limit} s"
                    if not min(expected, 1) <= notices <= expected:
                        verdict = f"said {notices} times that it was compiling"
                    print(f"| `{interface}` | {title} | {seconds:.2f} | {verdict} |", flush=True)
                    verdicts.add(verdict)
    return 0 if verdicts == {"ok"} else 1


if __name__ == "__main__":
    sys.exit(main())
