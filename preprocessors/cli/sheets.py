"""Contact sheets: results as people can look at them, with their targets drawn."""

import colorsys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from preprocessors.ops.convert import Normalize
from preprocessors.pipeline.planning.plan import Plan

_CELL, _GAP = 224, 4
_COLOURS = np.array([colorsys.hsv_to_rgb(number * 0.618 % 1, 0.85, 255) for number in range(256)], np.uint8)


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


def cell(levels: torch.Tensor, targets: Sequence[Any] = (), names: Sequence[Any] = ()) -> Image.Image:
    """A CHW result at the sheet's size. `names` are for its boxes."""
    if levels.ndim != 3:
        raise ValueError(f"A result of shape {tuple(levels.shape)} cannot be shown. End the transform with one image.")
    rgb = levels[:3] if len(levels) >= 3 else levels[:1].expand(3, -1, -1)
    pixels = rgb.nan_to_num().round().clamp(0, 255).byte().permute(1, 2, 0).numpy().copy()
    for mask in (value.numpy() for value in targets if isinstance(value, tv_tensors.Mask)):
        for number, plane in enumerate(mask) if mask.ndim == 3 else [(mask[mask != 0].astype(int), mask)]:
            pixels[plane != 0] = pixels[plane != 0] // 2 + _COLOURS[number % len(_COLOURS)] // 2
    picture = ImageOps.contain(Image.fromarray(pixels), (_CELL, _CELL))
    draw, scale = ImageDraw.Draw(picture), picture.width / pixels.shape[1]
    for value in targets:
        if isinstance(value, tv_tensors.BoundingBoxes):
            for number, corners in enumerate(_corners(value) * scale):
                colour = tuple(_COLOURS[number % len(_COLOURS)].tolist())
                draw.polygon(corners.ravel().tolist(), outline=colour, width=2)
                if len(names) == len(value):
                    draw.text(
                        (corners.min(axis=0) + 3).tolist(), str(names[number]), "white", stroke_width=1, stroke_fill=0
                    )
        elif isinstance(value, tv_tensors.KeyPoints):
            for point in (value.numpy().reshape(-1, 2) * scale).tolist():
                draw.circle(point, 2, "yellow", "black")
    return picture


def save(rows: Sequence[Sequence[Image.Image]], path: Path) -> None:
    pitch = _CELL + _GAP
    sheet = Image.new("RGB", (pitch * max(map(len, rows)) + _GAP, pitch * len(rows) + _GAP), "white")
    for y, row in enumerate(rows):
        for x, picture in enumerate(row):
            margins = (_CELL - picture.width) // 2, (_CELL - picture.height) // 2
            sheet.paste(picture, (x * pitch + _GAP + margins[0], y * pitch + _GAP + margins[1]))
    sheet.save(path)


def _corners(boxes: tv_tensors.BoundingBoxes) -> np.ndarray:
    """(N, 4, 2)."""
    if tv_tensors.is_rotated_bounding_format(boxes.format):
        return F.convert_bounding_box_format(boxes, new_format="XYXYXYXY").numpy().reshape(-1, 4, 2)
    return F.convert_bounding_box_format(boxes, new_format="XYXY").numpy()[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
