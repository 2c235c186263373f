"""Figures on disk, a line for each as soon as it is known, and the targets that they are held to."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

FILE = "results.jsonl"
RECIPES = "train", "randaugment", "simclr"
CORES = 16, 1, 2, 4, 8  # the whole machine first, in case time runs out

OURS, V2, KORNIA, COPY = "tvprep", "torchvision v2", "Kornia", "a plain copy"
ON_CPU, NVJPEG, DATALOADER, TORCHCODEC = "tvprep, CPU only", "tvprep, decoder='gpu'", "DataLoader", "torchcodec"
BANDWIDTH = "train, GB/s on the device"

Figures = Mapping[str, float]  # by contender


def resident(recipe: str) -> str:
    return f"{recipe}, from images on the device"


def files(cores: int) -> str:
    return f"train, from JPEGs on {cores} core{'s' * (cores > 1)}"


def begin(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (out / FILE).write_text("")


def record(out: Path, **values: Any) -> None:
    with (out / FILE).open("a") as file:
        file.write(json.dumps(values) + "\n")


def read(out: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (out / FILE).read_text().splitlines()]


def summary(records: Sequence[Mapping[str, Any]], doubt: str | None) -> Iterator[str]:
    """With a `doubt`, no target is judged."""

    def figures(case: str) -> Figures:
        return {each["who"]: each["value"] for each in records if each.get("case") == case}

    targets = [(resident(name), [V2, KORNIA], 10.0) for name in RECIPES] + [(BANDWIDTH, [COPY], 0.5)]
    for case, peers, target in targets + [(files(cores), [DATALOADER, TORCHCODEC], 2) for cores in sorted(CORES)]:
        yield f"{case}: {verdict(figures(case), peers, target, doubt)}"
    for who in OURS, NVJPEG, ON_CPU:
        rates = {cores: figures(files(cores)).get(who) for cores in sorted(CORES)}
        shown = (f"{cores}: {'none' if rate is None else f'{rate:,.0f}'}" for cores, rate in rates.items())
        yield f"Loader ({who}), images/s by cores: {'; '.join(shown)}"
    yield from (f"{each['part']}: {each['outcome']}" for each in records if each.get("outcome", "done") != "done")


def verdict(figures: Figures, peers: Sequence[str], target: float, doubt: str | None) -> str:
    if missing := [who for who in (OURS, *peers) if who not in figures]:
        return f"not judged, with no figure for {' or '.join(missing)}"
    best = max(peers, key=figures.__getitem__)
    ratio = figures[OURS] / figures[best]
    judged = f"not judged, as {doubt}" if doubt else f"{'meets' if ratio >= target else 'MISSES'} {target:g}×"
    return f"{figures[OURS]:,.0f} is {ratio:.2f}× {best}: {judged}"
