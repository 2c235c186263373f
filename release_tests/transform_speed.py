"""Time each transform on one thread through `Pipeline`, beside torchvision v2 and Albumentations.

    python release_tests/transform_speed.py [NAME ...] [--sizes 32 224 1024] [--write docs/transforms.md]

Every library gets the same batch of uint8 pictures in its own layout, and returns all the results. The peers
do not have to stack theirs.
"""

import argparse
import importlib.util
import os
import re
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from transform_cases import CASES, albumentations_cases

from preprocessors import Pipeline

BATCHES = {32: 256, 224: 64, 1024: 4}


def pictures(size, count):
    """Smooth colour with grain, so that histograms and branches behave as on photos."""
    rng = np.random.default_rng(0)
    smooth = (
        PIL.Image.fromarray(rng.integers(20, 230, (6, 6, 3), np.uint8)).resize((size, size)) for _ in range(count)
    )
    return np.stack([(np.asarray(image) + rng.normal(0, 6, (size, size, 3))).clip(0, 255) for image in smooth]).astype(
        np.uint8
    )


def best_times(runs, seconds):
    """The least seconds for each function over three alternating rounds. Random ones are averaged within a round."""
    best = [float("inf")] * len(runs)
    runs[0]()  # compiles
    for _ in range(3):
        for i, run in enumerate(runs):
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds / 3 or not calls:
                run()
                calls += 1
            best[i] = min(best[i], elapsed / calls)
    return best


def measure(case, theirs, size, seconds):
    count = BATCHES.get(size, 16)
    hwc = pictures(size, count)
    batch = torch.from_numpy(hwc).permute(0, 3, 1, 2).contiguous()
    if case.floats:
        hwc, batch = hwc.astype(np.float32) / 255, batch / 255
    transform = case.make(size)
    pipe = Pipeline(transform, threads=1)
    runs = [lambda: pipe(batch), lambda: [transform(image) for image in batch]]
    if theirs:
        step = theirs(size)
        runs.append(lambda: [np.ascontiguousarray(step(image=image)["image"]) for image in hwc])
    return [best / count * 1e6 for best in best_times(runs, seconds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--sizes", nargs="+", type=int, default=list(BATCHES))
    parser.add_argument("--seconds", type=float, default=0.15, help="for each library, transform and size")
    parser.add_argument("--write", type=Path, help="replace the table in this page")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    peers = albumentations_cases() if importlib.util.find_spec("albumentations") else {}
    lines = ["| transform | runs as | " + " | ".join(f"{size}×{size}" for size in args.sizes) + " |"]
    lines.append("| --- | --- |" + " ---: |" * len(args.sizes))
    ratios, misses = {size: [] for size in args.sizes}, []
    for name in args.names:
        case, cells = CASES[name], []
        for size in args.sizes:
            if case.make is None or size > case.largest:
                cells.append("")
                continue
            ours, torchvision, *other = measure(case, peers.get(name), size, args.seconds)
            cells.append(f"{ours:,.1f} µs · {torchvision / ours:.1f}×" + "".join(f" · {t / ours:.1f}×" for t in other))
            if case.runs_as == "kernel":
                ratios[size].append(torchvision / ours)
                misses += [f"{name} at {size}"] * (torchvision < 2 * ours or any(t < ours for t in other))
        lines.append(f"| {name} | {case.runs_as} | " + " | ".join(cells) + " |")
        print(lines[-1], flush=True)
    means = [f"**{statistics.geometric_mean(found):.1f}×**" if found else "" for found in ratios.values()]
    lines.append("| **geometric mean of the kernels** | | " + " | ".join(means) + " |")
    print(lines[-1])
    if args.write:
        table = "<!-- speed -->\n" + "\n".join(lines) + "\n<!-- /speed -->"
        args.write.write_text(re.sub(r"(?s)<!-- speed -->.*<!-- /speed -->", lambda _: table, args.write.read_text()))
    sys.exit(f"Under 2× torchvision, or slower than Albumentations: {', '.join(misses)}" if misses else 0)


if __name__ == "__main__":
    main()
