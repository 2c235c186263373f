"""`tvprep preview`: the user's images beside what the transform makes of them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torchvision import tv_tensors

from preprocessors import codecs
from preprocessors.cli import sheets
from preprocessors.cli.data import Data
from preprocessors.loader.loader import Loader
from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.tracking.inverse import as_results
from preprocessors.targets import Sample, Schema
from preprocessors.targets.coordinates import UNIT
from preprocessors.targets.predictions import read_declared
from preprocessors.targets.specs import CANVAS

_STREAMED = 256  # rows to choose from


def run(transform: Any, data: Data, sheet: Path, rows: int, draws: int, seed: int) -> dict[str, Any]:
    sheets.check_path(sheet)
    column, (data, opened) = data.image_column, data.numbered(_STREAMED)
    count = len(opened)
    chosen = np.sort(np.random.default_rng(seed).choice(count, min(rows, count), replace=False))
    views = list(transform.values()) if isinstance(transform, Mapping) else [transform]
    lines: dict[int, list[Image.Image]] = {}
    for view, passes in [(None, 1), *((view, draws) for view in views)]:
        options: dict[str, Any] = {"indices": chosen, "seed": seed, "threads": 1, "processes": False}
        loader = data.loader(view, batch_size=1, **options)
        for _ in range(passes):
            for row, cell in _cells(loader, column):
                lines.setdefault(row, []).append(cell)
    sheets.save(list(lines.values()), sheet)
    return {"sheet": str(sheet), "rows": list(lines)}


def _cells(loader: Loader, column: str) -> Iterator[tuple[int, Image.Image]]:
    plan = Pipeline(loader.transform).plan()
    classes = dict(enumerate(loader.classes or ()))
    declarations = as_results(loader.targets, plan)
    for batch in (batch for batch in loader if len(batch["row_id"])):
        size = batch[column][0].shape[-2:]
        schema = Schema(declarations, batch)
        targets = _sample({name: batch[name][0] for name in schema.columns}, schema, (size[0], size[1]))
        labels = schema.links.get(targets.first(tv_tensors.BoundingBoxes) or "")
        names = batch[labels[0]][0] if labels else ()
        names = [classes.get(name, name) if isinstance(name, int) else name for name in np.asarray(names).tolist()]
        levels = sheets.in_levels(batch[column][0], plan)
        yield int(batch["row_id"][0]), sheets.cell(levels, targets, names)


def _sample(row: dict[str, Any], schema: Schema, size: tuple[int, int]) -> Sample:
    """With a canvas size, results may lie anywhere and still pass for what they are declared as."""
    row |= {CANVAS.format(name): UNIT if spec.normalized else size for name, spec in schema.specs.items()}
    sample = read_declared(row, schema.specs, size, codecs.Decoding())
    sample.fit(size)
    return sample
