"""`tvprep bench`: the user's transform on the user's data, beside a DataLoader."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from preprocessors.cli import output, sheets
from preprocessors.cli.baseline import Baseline
from preprocessors.cli.data import Data
from preprocessors.loader import ranks
from preprocessors.ops.base import Form, Kind
from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.probing import Finding, probe
from preprocessors.pipeline.rows.generators import seed_generators

ROUNDS, _COMPARED, _PROBED = 3, 64, 8
_ADVICE = {
    "read": "Pack the dataset, or move it to a faster disk.",
    "decode": "Packing with --max-side, --quality or --raw makes that less.",
    "user code": "`tvprep explain` says why each step runs as written.",
    "other": "That is Python for each batch, so larger batches need less.",
}


def run(
    transform: Any, data: Data, batch_size: int, rows: int | None, threads: int | None, seconds: float, device: str
) -> dict[str, Any]:
    threads = threads or ranks.default_threads()
    with output.working("Reading a sample and comparing pixels"):
        rows = rows or 8 * batch_size * threads
        numbered, opened = data.numbered(rows)
        if numbered is not data:
            output.warn("This source is a stream, so both loaders take its first rows from memory.")
        baseline = Baseline(numbered, opened, transform, rows)
        difference = _largest_difference(baseline, device)
    with output.working("Warming up and timing"):
        options: dict[str, Any] = {"shuffle": True, "indices": baseline.rows, "threads": threads, "device": device}
        ours = numbered.loader(transform, batch_size=batch_size, **options)
        loaders: dict[str, Any] = {"dataloader": baseline.loader(batch_size, threads), "tvprep": ours}
        _pass(ours, device)  # which compiles, and indexes loose files
        ours.stats(reset=True)
        ahead = 2 * threads + 1
        rates = median_rates(loaders, lambda loader: _rate(loader, len(baseline), ahead, seconds, device))
    stages = ours.stats()["stages"]
    return {
        "rows": len(baseline),
        "threads": threads,
        "images_per_second": rates,
        "speedup": rates["tvprep"] / rates["dataloader"],
        "largest_difference": difference,
        "stage_shares": {stage: spent / sum(stages.values()) for stage, spent in stages.items()},
        "steps_as_written": [finding._asdict() for finding in _findings(baseline)],
    }


def show(facts: dict[str, Any]) -> None:
    rates, shares = facts["images_per_second"], facts["stage_shares"]
    output.say(f"Speed, over {facts['rows']:,} rows on {facts['threads']} cores", style="bold")
    ours = f"{rates['tvprep']:7,.0f} images/s, {facts['speedup']:.1f}× the DataLoader's"
    output.table([("tvprep", ours), ("DataLoader", f"{rates['dataloader']:7,.0f} images/s")])
    output.say("", "Pixels", style="bold")
    output.say(
        f"The largest difference from torchvision, on the same draws: {facts['largest_difference']:.2f} of 255 levels."
    )
    output.say("", "Where tvprep's time goes", style="bold")
    slowest_first = sorted(shares, key=shares.get, reverse=True)
    output.table((stage, f"{shares[stage]:4.0%}") for stage in slowest_first if shares[stage] >= 0.005)
    output.say(f"The largest share is {slowest_first[0]!r}. {_ADVICE.get(slowest_first[0], '')}".strip())
    if facts["steps_as_written"]:
        output.say("", "Steps that run as written, with their time for one of your images", style="bold")
        output.say(*(str(Finding(**finding)) for finding in facts["steps_as_written"]))


def median_rates(contenders: dict[str, Any], rate: Callable[[Any], float]) -> dict[str, float]:
    """They take turns, so that a busy moment of the machine's harms all alike."""
    rounds = [{name: rate(contender) for name, contender in contenders.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(rates[name] for rates in rounds) for name in contenders}


def _rate(loader: Any, rows: int, ahead: int, seconds: float, device: str) -> float:
    """Over whole passes, after using up the `ahead` batches that it may have made during the other's turn."""
    for _ in range(-(-ahead // len(loader))):
        _pass(loader, device)
    passes, start = 0, time.perf_counter()
    while not passes or time.perf_counter() - start < seconds:
        _pass(loader, device)
        passes += 1
    return passes * rows / (time.perf_counter() - start)


def _pass(loader: Iterable[Any], device: str) -> None:
    on_gpu = torch.device(device).type == "cuda" and torch.cuda.is_available()
    for batch in loader:
        if on_gpu:
            torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)
    if on_gpu:
        torch.cuda.synchronize(device)


def _findings(baseline: Baseline) -> list[Finding]:
    stored = [image for image, _ in list(baseline.items.values())[:_PROBED]]
    images = Pipeline(None, **baseline.decoding)(stored)
    return probe(Pipeline(baseline.transform).plan(), Form(Kind.FILE, images[0].dtype, len(images[0])), list(images))


def _largest_difference(baseline: Baseline, device: str) -> float:
    """In levels, between the kernels on the stored rows and torchvision's functions on Pillow's pixels."""
    transform, worst = baseline.transform, 0.0
    for view in transform.values() if isinstance(transform, Mapping) else [transform]:
        pipe = Pipeline(view, seed=0, targets=baseline.targets, device=device, **baseline.decoding)
        reference = Pipeline(view, seed=0, targets=baseline.targets).as_reference()
        for row, (stored, cells) in list(baseline.items.items())[:_COMPARED]:
            levels = []
            for each, sample in (
                (pipe, {"image": stored, **cells} if cells else stored),
                (reference, baseline.sample(row)),
            ):
                seed_generators(row)  # for user code
                [result] = each([sample], ids=[row])
                image = result["image"] if cells else result
                levels.append(sheets.in_levels(torch.stack(image) if isinstance(image, tuple) else image, pipe.plan()))
            worst = max(worst, float((levels[0] - levels[1]).abs().max()))
    return worst
