"""`tvprep preview`: the user's images beside what the transform makes of them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torchvision import tv_tensors

from preprocessors import storage
from preprocessors.cli import sheets
from preprocessors.loader import Loader
from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.tracking.annotations import rewrapped
from preprocessors.pipeline.tracking.inverse import as_results
from preprocessors.storage.options import SourceOptions
from preprocessors.targets import Boxes, KeyPoints, Mask
from preprocessors.targets.coordinates import sides_of


def run(
    transform: Any, source: str, reading: SourceOptions, sheet: Path, rows: int, draws: int, seed: int
) -> dict[str, Any]:
    sheets.check_path(sheet)
    count = len(storage.open_source(source, **vars(reading)))
    chosen = np.sort(np.random.default_rng(seed).choice(count, min(rows, count), replace=False))
    views = list(transform.values()) if isinstance(transform, Mapping) else [transform]
    lines: dict[int, list[Image.Image]] = {}
    for view, passes in [(None, 1), *((view, draws) for view in views)]:
        options: dict[str, Any] = {"indices": chosen, "seed": seed, "threads": 1, "processes": False}
        loader = Loader(source, view, batch_size=1, **options, **vars(reading))
        for _ in range(passes):
            for row, cell in _cells(loader):
                lines.setdefault(row, []).append(cell)
    sheets.save(list(lines.values()), sheet)
    return {"sheet": str(sheet), "rows": list(lines)}


def _cells(loader: Loader) -> Iterator[tuple[int, Image.Image]]:
    plan = Pipeline(loader.transform).plan()
    classes = dict(enumerate(loader.classes or ()))
    declarations = as_results(loader.targets, plan)
    boxes = next((declared for declared in loader.targets.values() if isinstance(declared, Boxes)), None)
    labels = next(iter(["labels"] if boxes is None or boxes.labels is None else boxes.labels), None)
    for batch in loader:
        targets = [
            _typed(batch[name][0], declared, batch["image"][0].shape[-2:]) for name, declared in declarations.items()
        ]
        names = batch[labels][0] if boxes and labels in batch else ()
        names = [classes.get(name, name) if isinstance(name, int) else name for name in np.asarray(names).tolist()]
        levels = sheets.in_levels(batch["image"][0], plan)
        yield int(batch["row_id"][0]), sheets.cell(levels, targets, names)


def _typed(value: Any, declared: Any, size: Any) -> Any:
    """A target as a tv_tensor, also after ToPureTensor. Of keypoints, only the visible ones."""
    if getattr(declared, "normalized", False):
        value = rewrapped(value * value.new_tensor(sides_of(value.shape[-1], size)), value)
    if isinstance(declared, Boxes):
        return tv_tensors.BoundingBoxes(value, format=getattr(value, "format", declared.format), canvas_size=(0, 0))
    if isinstance(declared, KeyPoints):
        return tv_tensors.KeyPoints(
            value[value[..., 2] > 0][:, :2] if value.shape[-1] == 3 else value, canvas_size=(0, 0)
        )
    return tv_tensors.Mask(value) if isinstance(declared, Mask) else None
