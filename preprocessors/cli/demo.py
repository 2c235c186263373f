"""`tvprep demo`: the train recipe on Ray Data, with our preprocessor and with Ray's."""

import contextlib
import importlib.util
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torchvision.transforms import v2

from preprocessors.cli import drawing, importing, output, sampling, sheets
from preprocessors.cli.bench import ROUNDS, median_rates
from preprocessors.pipeline import Pipeline

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TRAIN = v2.Compose(
    [
        v2.ToImage(),
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
    ]
)
_SHEET_ROWS, _SHEET_COLUMNS = 4, 8


def run(folder: str | None, sheet: Path, rows: int, as_json: bool) -> None:
    if importlib.util.find_spec("ray") is None:
        raise ImportError("The demo needs Ray. Install tvprep with its `ray` extra.")
    sheets.check_path(sheet)
    from preprocessors.ray_data import demo_jobs

    with tempfile.TemporaryDirectory(prefix="tvprep-demo-") as temporary:
        photos = Path(temporary, "photos")
        with output.working("Gathering the images"):
            sample = sampling.lay_out(folder or drawing.draw_pictures(Path(temporary, "drawn")), photos, rows)
        if sample.left_out:
            output.warn(f"Files left out of both sides: {len(sample.left_out):,}. The first: {sample.left_out[0]}")
        if sample.converted:
            output.warn(f"Files that Ray cannot read, timed as PNG on both sides: {sample.converted:,}.")
        plan = Pipeline(TRAIN).explain().splitlines()
        if not as_json:
            output.say("Plan", style="bold")
            output.say(*plan, "")

        with output.working("Starting Ray, warming up and timing"), contextlib.ExitStack() as stack:
            with importing.hiding_shadowed_modules(temporary):  # Ray's workers import from where Ray was started
                cpus = stack.enter_context(demo_jobs.local_ray())
            ours, rays = demo_jobs.with_ours(photos, TRAIN), demo_jobs.with_rays(photos, TRAIN)
            _save_sheet(ours, sheet)
            for dataset in ours, rays:  # which starts the workers, and compiles
                _rate(dataset, sample.rows)
            rates = median_rates({"tvprep": ours, "ray": rays}, lambda dataset: _rate(dataset, sample.rows))

    facts = {"plan": plan, "cpus": cpus, "rows": sample.rows, "images_per_second": rates, "sheet": str(sheet)}
    origin = f"{sample.files:,} {'files' if folder else 'drawn pictures'}"
    output.report(facts, as_json, lambda facts: _show(facts, origin))


def _show(facts: dict[str, Any], origin: str) -> None:
    fast, slow = facts["images_per_second"].values()
    output.say(f"Speed, from file to float32 batch, on {facts['cpus']} CPUs", style="bold")
    output.table([("tvprep", f"{fast:6,.0f} images/s"), ("Ray's own class", f"{slow:6,.0f} images/s")])
    output.say(
        f"tvprep ran at {fast / slow:.1f}× the speed: the median of {ROUNDS} alternating passes, after a warm-up, "
        f"over {facts['rows']:,} rows from {origin}.",
        "",
        f"Contact sheet: {facts['sheet']}",
    )


def _rate(dataset: Any, rows: int) -> float:
    """Images a second, over one pass."""
    start = time.perf_counter()
    count = sum(len(batch["image"]) for batch in dataset.iter_batches(batch_size=64))
    if count != rows:
        raise RuntimeError(f"A pass gave {count} rows of {rows}, so the speeds cannot be compared.")
    return rows / (time.perf_counter() - start)


def _save_sheet(dataset: Any, path: Path) -> None:
    levels = sheets.in_levels(
        torch.tensor(dataset.take_batch(_SHEET_ROWS * _SHEET_COLUMNS)["image"]), Pipeline(TRAIN).plan()
    )
    sheets.save([list(map(sheets.cell, row)) for row in levels.split(_SHEET_COLUMNS)], path)
