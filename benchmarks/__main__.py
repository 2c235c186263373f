"""Time tvprep beside its peers, and write docs/performance.md, the README's table and its chart.

Results are saved after each heat, so a run can be stopped. A part replaces only its own cells.
"""

import argparse
import importlib.util
import json
import os
import re
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", RAY_USAGE_STATS_ENABLED="0", DO_NOT_TRACK="1")  # They would go online.

from benchmarks import figures, page, pictures, timing
from benchmarks.job import Job, Peer
from benchmarks.matrix import CELLS, Cell, Heat
from benchmarks.target_recipes import RECIPES as WITH_TARGETS


def installed(peer: Peer) -> bool:
    try:
        return importlib.util.find_spec(peer.library) is not None
    except ModuleNotFoundError:  # the parent of a dotted name
        return False


def run_heat(heat: Heat, cells: list[Cell], work: Path, args: argparse.Namespace) -> dict[str, Any]:
    job = Job(
        work / f"{list(pictures.KINDS).index(heat.pictures)}-{heat.rows}", heat.rows, heat.recipe, heat.batch, args.coco
    )
    if not job.folder.exists():
        pictures.lay_out(pictures.find_photos(args.photos), pictures.KINDS[heat.pictures], heat.rows, job.folder)
    peers = list(filter(installed, heat.peers))
    contenders = [*(cell.ours for cell in cells), *(peer.build for peer in peers)]
    rates = [
        [round(rate, 1) for rate in own] for own in timing.take_turns(contenders, job, heat, args.rounds, args.seconds)
    ]
    theirs = {peer.name: own for peer, own in zip(peers, rates[len(cells) :], strict=True)}
    missing = [peer.name for peer in heat.peers if peer not in peers]
    return {
        cell.name: {"ours": own, "peers": theirs, "missing": missing} for cell, own in zip(cells, rates, strict=False)
    }


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("photos", type=Path, nargs="?", help="a folder of JPEG photos; without it, nothing is timed")
    parser.add_argument("--coco", type=Path, nargs=2, metavar=("JSON", "IMAGES"), help="for the recipes with targets")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cells and figures whose names match")
    parser.add_argument("--list", action="store_true", help="print those names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="the least that a turn lasts")
    parser.add_argument("--results", type=Path, default=page.RESULTS, help="with another file, no page is written")
    args = parser.parse_args()
    if args.photos and not pictures.find_photos(args.photos):
        parser.error(f"there are no JPEG files in {args.photos}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def main() -> int:
    args = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or suspended contenders would be left behind
    cells = [cell for cell in CELLS if re.search(args.only, f"{cell.section}: {cell.name}")]
    parts = [name for name in figures.PARTS if re.search(args.only, f"Figures: {name}")]
    if args.list:
        print(*(f"{cell.section}: {cell.name}" for cell in cells), *(f"Figures: {name}" for name in parts), sep="\n")
        return 0
    results = json.loads(args.results.read_text()) if args.results.exists() else {"cells": {}, "figures": {}}

    def save() -> None:
        args.results.write_text(page.as_json(results))
        if args.results == page.RESULTS:
            page.write(results)

    failures = 0
    if args.photos:
        results["machine"] = page.describe_machine(args.photos)
        with tempfile.TemporaryDirectory(prefix="tvprep-benchmark-") as work:
            for heat in dict.fromkeys(cell.heat for cell in cells if args.coco or cell.heat.recipe not in WITH_TARGETS):
                own = [cell for cell in cells if cell.heat == heat]
                try:
                    results["cells"] |= run_heat(heat, own, Path(work), args)
                except timing.Failed as error:
                    print(f"The heat of {own[0].name} failed:\n{error}", file=sys.stderr)
                    failures += 1
                    continue
                print(*(page.row(cell, results["cells"][cell.name]) for cell in own), sep="\n", flush=True)
                save()
        for name in parts:
            results["figures"][name] = figures.measure(name, args.photos)
            print(*map(": ".join, results["figures"][name].items()), sep="\n", flush=True)
            save()
    save()
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
