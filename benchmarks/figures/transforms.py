"""Each kernel on one thread through `Pipeline`, beside torchvision v2.

Both get the same batch of pictures, and return all the results. torchvision does not have to stack them.
"""

import statistics
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import PIL.Image
import torch

from benchmarks.figures.transform_cases import CASES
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


def ratio(case, size):
    batch = torch.from_numpy(pictures(size, BATCHES[size])).permute(0, 3, 1, 2).contiguous()
    batch, transform = batch / 255 if case.floats else batch, case.make(size)
    pipe = Pipeline(transform, threads=1)
    ours, theirs = best_times([lambda: pipe(batch), lambda: [transform(image) for image in batch]], 0.1)
    return theirs / ours


def measure(photos: Path, work: Path) -> Iterator[tuple[str, str]]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for size in BATCHES:
        ratios = {name: ratio(case, size) for name, case in CASES.items()}
        mean, least = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
        figure = f"{mean:.1f}× in the geometric mean; `{least}` is least, at {ratios[least]:.2f}×"
        yield f"{len(ratios)} single transforms at {size}×{size}, against torchvision", figure
