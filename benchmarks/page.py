"""From the saved results to docs/performance.md, the README's table and its chart."""

import importlib.metadata
import itertools
import json
import platform
import re
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import chart, figures, pictures
from benchmarks.job import CORES
from benchmarks.matrix import CELLS, Cell

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results.json"
_LIBRARIES = "torch torchvision ray albumentations nvidia-dali-cuda130 turboloader ffcv webdataset datasets daft"
HEADLINES = {
    "pack / train / Ray Data": "`TorchVisionPreprocessor` on a pack",
    "folder / train / Ray Data": "`TorchVisionPreprocessor` on a folder",
    "pack / eval / predict": "`predict` on a pack",
    "pack / train / TorchTrainer": "`TorchTrainer` on a pack",
    "folder / train / Loader": "`Loader` on a folder",
    "tar / train / Loader": "`Loader` on tar shards",
    "COCO pack / lsj / Loader": "`Loader` on COCO, with boxes and masks",
}


def describe_machine(photos: Path) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found = {each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {found[name]}" for name in _LIBRARIES.split() if name in found)
    cores = f"{CORES} cores of {processor[1] if processor else platform.machine()}"
    return (
        f"{len(pictures.find_photos(photos))} photos, on {cores}, with Python {platform.python_version()}, {versions}"
    )


def as_json(results: dict[str, Any]) -> str:
    """With a line for each cell, so that a change reads as one."""
    parts = [f'"machine": {json.dumps(results.get("machine"))}']
    for key in "cells", "figures":
        lines = (json.dumps({name: value}, ensure_ascii=False)[1:-1] for name, value in sorted(results[key].items()))
        parts.append(f'"{key}": {{\n' + ",\n".join(lines) + "\n}")
    return "{\n" + ",\n".join(parts) + "\n}\n"


def best_peer(result: dict[str, Any]) -> tuple[str, list[float]]:
    """Its name, and our ratio to it in each round."""
    name = max(result["peers"], key=lambda name: median(result["peers"][name]))
    return name, [ours / theirs for ours, theirs in zip(result["ours"], result["peers"][name], strict=True)]


def row(cell: Cell, result: dict[str, Any]) -> str:
    peer, ratio = "none", ""
    if result["peers"]:
        peer, ratios = best_peer(result)
        ratio = f"**{median(ratios):.1f}×** {min(ratios):.1f}-{max(ratios):.1f}"
    if result["missing"]:
        peer += f" (without {', '.join(result['missing'])})"
    return (
        f"| {cell.source} | {cell.heat.recipe} | {cell.interface} | {median(result['ours']):,.0f} | {peer} | {ratio} |"
    )


def performance(results: dict[str, Any]) -> str:
    lines = []
    for section, cells in itertools.groupby((c for c in CELLS if c.name in results["cells"]), lambda c: c.section):
        lines += [f"## {section}", "", "| source | recipe | interface | images/s | best peer | ratio |"]
        lines += ["|---|---|---|--:|---|---|", *(row(cell, results["cells"][cell.name]) for cell in cells), ""]
    lines += ["## Other figures", "", "| what | figure |", "|---|---|"]
    lines += [
        f"| {what} | {value} |" for part in figures.PARTS for what, value in results["figures"].get(part, {}).items()
    ]
    rounds = min((len(result["ours"]) for result in results["cells"].values()), default=0)
    template = (ROOT / "benchmarks/page.txt").read_text()
    return template.format(machine=results.get("machine"), rounds=rounds, tables="\n".join(lines))


def headlines(results: dict[str, Any]) -> list[tuple[str, str, float]]:
    found = {title: results["cells"].get(name) for name, title in HEADLINES.items()}
    best = {title: best_peer(result) for title, result in found.items() if result and result["peers"]}
    return [(title, peer, median(ratios)) for title, (peer, ratios) in best.items()]


def files(results: dict[str, Any]) -> dict[Path, str]:
    rows = headlines(results)
    table = "| tvprep | best peer | speed |\n|---|---|---|\n" + "".join(
        f"| {a} | {b} | {c:.1f}× |\n" for a, b, c in rows
    )
    readme = re.sub(
        r"(?ms)(^## Speed$.*?)(?:^\|[^\n]*\n)+", lambda old: old[1] + table, (ROOT / "README.md").read_text(), count=1
    )
    return {
        ROOT / "docs/performance.md": performance(results),
        ROOT / "README.md": readme,
        ROOT / "docs/speed.svg": chart.draw(rows),
    }


def write(results: dict[str, Any]) -> None:
    for path, text in files(results).items():
        path.write_text(text)
