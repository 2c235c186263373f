"""Contact sheets: results as people can look at them, with their targets drawn."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from preprocessors.ops.convert import Normalize
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.targets import Sample
from preprocessors.targets.rasters import Raster

_CELL, _GAP = 224, 4


def check_path(sheet: Path) -> None:
    if sheet.suffix.lower() not in (".png", ".jpg", ".jpeg") or not sheet.parent.is_dir():
        raise ValueError(f"Cannot save {sheet}. Give --sheet a .png or .jpg file in a folder that exists.")


def in_levels(image: torch.Tensor, plan: Plan) -> torch.Tensor:
    """A result (..., C, H, W) as floats from 0 to 255, with the plan's Normalize steps undone."""
    values = image.as_subclass(torch.Tensor).cpu().double()
    for op in reversed([node.op for node in plan.nodes]):
        if isinstance(op, Normalize):
            values = values * torch.tensor(op.std)[:, None, None] + torch.tensor(op.mean)[:, None, None]
    return values * 255 if image.is_floating_point() and values.abs().max() < 8 else values


def cell(levels: torch.Tensor, targets: Sample | None = None, names: Sequence[Any] = ()) -> Image.Image:
    """A CHW result at the sheet's size. `names` are for its boxes."""
    if levels.ndim != 3:
        raise ValueError(f"A result of shape {tuple(levels.shape)} cannot be shown. End the transform with one image.")
    rgb = levels[:3] if len(levels) >= 3 else levels[:1].expand(3, -1, -1)
    pixels = rgb.nan_to_num().round().clamp(0, 255).byte().permute(1, 2, 0).numpy()
    picture = ImageOps.contain(Image.fromarray(pixels), (_CELL, _CELL))
    if targets:
        targets.resize((picture.height, picture.width))
        for target in sorted(targets.followers.values(), key=lambda each: not isinstance(each, Raster)):  # lines on top
            target.draw(picture, names)
    return picture


def save(rows: Sequence[Sequence[Image.Image]], path: Path) -> None:
    pitch = _CELL + _GAP
    sheet = Image.new("RGB", (pitch * max(map(len, rows)) + _GAP, pitch * len(rows) + _GAP), "white")
    for y, row in enumerate(rows):
        for x, picture in enumerate(row):
            margins = (_CELL - picture.width) // 2, (_CELL - picture.height) // 2
            sheet.paste(picture, (x * pitch + _GAP + margins[0], y * pitch + _GAP + margins[1]))
    sheet.save(path)
