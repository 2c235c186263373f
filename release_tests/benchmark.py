"""Time tvprep beside whichever peers are installed, and print the rows of a Markdown table.

python release_tests/benchmark.py PHOTOS --recipes train eval --contenders tvprep-packed dali
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from contenders import CONTENDERS, CORES, Job

from benchmarks.recipes import RECIPES
from preprocessors.cli.sampling import lay_out


def time_here(name: str, job: Job, seconds: float) -> float:
    """Images a second. Whole epochs are timed, so that nobody gains from what it fetched ahead."""
    with contextlib.closing(CONTENDERS[name].epochs(job)) as epochs:
        for batch in next(epochs):
            image = np.asarray(batch[0])
            if (image.shape, image.dtype) != ((3, 224, 224), np.float32):
                raise SystemExit(f"{name} gives {image.dtype} {image.shape}, which is not the recipe's result.")
        images, start = 0, time.perf_counter()
        while True:
            images += sum(map(len, next(epochs)))
            if (elapsed := time.perf_counter() - start) >= seconds:
                return images / elapsed


def time_apart(name: str, job: Job, seconds: float) -> float | None:
    """`time_here` in a new process, as these libraries disturb each other's threads. None if it fails."""
    result = job.work / "rate"  # not the standard output, which some of them write to
    options = ["--worker", "--contenders", name, "--recipes", job.recipe, "--seconds", str(seconds)]
    run = subprocess.run([sys.executable, __file__, job.work, *options], capture_output=True, text=True)
    if run.returncode:
        print(f"{name} failed on {job.recipe}:", *run.stderr.splitlines()[-10:], sep="\n  ", file=sys.stderr)
        return None
    print(f"{job.recipe}, {name}: {float(result.read_text()):,.0f} images/s", file=sys.stderr)
    return float(result.read_text())


def compare(names: list[str], job: Job, rounds: int, seconds: float) -> bool:
    """Print one recipe's rows. Returns whether every contender ran."""
    rates: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in list(rates):
            if (rate := time_apart(name, job, seconds)) is None:
                del rates[name]
            else:
                rates[name].append(rate)
    medians = {name: statistics.median(found) for name, found in rates.items()}
    for name, found in rates.items():
        speed = f"{medians[name]:,.0f} | {min(found):,.0f} to {max(found):,.0f}"
        print(f"| {job.recipe} | {CONTENDERS[name].league} | {name} | {speed} | {lead(name, medians)} |", flush=True)
    return len(rates) == len(names)


def lead(name: str, medians: dict[str, float]) -> str:
    """For one of ours, its ratio to the fastest peer that reads the same."""
    league = CONTENDERS[name].league
    peers = [peer for peer in medians if CONTENDERS[peer].league == league and not peer.startswith("tvprep")]
    if name in peers or not peers:
        return ""
    best = max(peers, key=medians.__getitem__)
    return f"{medians[name] / medians[best]:.2f}× {best}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of JPEG photos")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="by default, all that are installed")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="the least that each contender is timed in a round")
    parser.add_argument("--rows", type=int, default=2000, help="the files in an epoch; photos repeat to make them up")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.rounds, args.rows) < 1:
        parser.error("--rounds and --rows must be at least 1")
    if args.worker:
        rate = time_here(args.contenders[0], Job(args.photos, args.recipes[0]), args.seconds)
        (args.photos / "rate").write_text(str(rate))
        return 0

    names = args.contenders or [name for name, contender in CONTENDERS.items() if contender.installed]
    with tempfile.TemporaryDirectory(prefix="tvprep-benchmark-") as work:
        jobs = [Job(Path(work), recipe) for recipe in args.recipes]
        sample = lay_out(args.photos, jobs[0].photos, args.rows)
        print(f"{sample.rows:,} rows from {sample.files:,} photos, {CORES} cores, {args.rounds} rounds.\n")
        print("| recipe | input | contender | images/s | range | against the best peer |", "| --- " * 6 + "|", sep="\n")
        ran = [
            compare([name for name in names if job.recipe in CONTENDERS[name].recipes], job, args.rounds, args.seconds)
            for job in jobs
        ]
    return 0 if all(ran) else 1


if __name__ == "__main__":
    sys.exit(main())
