"""Albumentations runs as written. It takes HWC arrays by keyword, and draws from generators of its own.

Declared boxes and keypoints are converted to the formats of its `bbox_params` and `keypoint_params`, and back. A box
that it drops takes its labels, mask and keypoints along. A keypoint that it drops stays, with the visibility 0. Its
generators are seeded for each row, unless the Compose has a seed of its own.
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from preprocessors.frontends.adapters import Adapter, Parts, as_tensor, dropping, full_name
from preprocessors.frontends.registry import ADAPTERS
from preprocessors.ops.cleanup import Sanitize

_FLIP = "albumentations.augmentations.geometric.flip"
_MIRRORS = {f"{_FLIP}.{name}" for name in ("D4", "HorizontalFlip", "Transpose", "VerticalFlip")}
_PARAMS = {
    "bboxes": "bbox_params=A.BboxParams('pascal_voc')",
    "keypoints": "keypoint_params=A.KeypointParams('xy', remove_invisible=False)",
}


class Albumentations(Adapter):
    draws = True

    def __init__(self, transform: Any, batched: bool = False) -> None:
        super().__init__(transform, batched)
        self._numpy, self._python = np.random.default_rng(0), random.Random(0)

    def forward(self, image: Any, seed: int | None = None) -> Any:
        if self.batched:
            return torch.stack([self._run(row, {}, None)[0] for row in image]).to(image.device)
        return self._run(image, {}, seed)[0]

    def on_parts(self, parts: Parts, seed: int) -> Parts:
        data = self._further_images(parts.images) | _masks_in(parts.masks)
        size = as_tensor(parts.image).shape[-2:]
        if parts.boxes is not None and (boxes := self._params("bboxes")):
            data |= _numbered("bboxes", _boxes_in(parts.boxes.numpy(), boxes.format, size), boxes)
        if parts.points is not None and (points := self._params("keypoints")):
            data |= _numbered("keypoints", _points_in(parts.points.numpy(), points.format), points)
        image, data = self._run(parts.image, data, seed)
        size = image.shape[-2:]
        images = {name: as_tensor(data[name]) for name in parts.images}
        result = Parts(image, images, _masks_out(parts.masks, data, size), parts.boxes, parts.points)
        if "bboxes" in data:
            rows, result.box_places = _unnumbered(data["bboxes"], 4)
            result.boxes = torch.from_numpy(_boxes_out(rows, boxes.format, size))
        if "keypoints" in data:
            rows, result.point_places = _unnumbered(data["keypoints"], len(points.format))
            result.points = torch.from_numpy(rows[:, [points.format.index(axis) for axis in "xy"]])
        return result

    @property
    def sanitizers(self) -> list[Sanitize]:
        return dropping(*map(self._label_fields, _PARAMS))

    @property
    def mirrors(self) -> bool:
        return any(full_name(base) in _MIRRORS for step in _steps(self.transform) for base in type(step).__mro__)

    def _run(self, image: Any, data: dict[str, Any], seed: int | None) -> tuple[torch.Tensor, dict[str, Any]]:
        array = _channels_last(image)
        key = "images" if array.ndim > 3 else "image"  # a clip
        data = {field: [] for name in _PARAMS for field in self._label_fields(name)} | data  # It insists on them.
        with self.turn:
            self._seed(seed)
            data = self.transform(**{key: array}, **data)
        return as_tensor(data[key]), data

    def _seed(self, seed: int | None) -> None:
        """A transform with a seed of its own keeps its sequence, unless each worker of a DataLoader would repeat it."""
        if getattr(self.transform, "seed", None) is not None and get_worker_info() is None:
            return
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        self._python.seed(seed)
        self._numpy.bit_generator.state = np.random.PCG64(seed).state
        if hasattr(self.transform, "set_random_state"):  # Old versions draw from the global generators.
            self.transform.set_random_state(self._numpy, self._python)

    def _label_fields(self, key: str) -> list[str]:
        processor = getattr(self.transform, "processors", {}).get(key)
        return list((processor and processor.params.label_fields) or ())

    def _params(self, key: str) -> Any:
        """Its settings for boxes or keypoints. None if no step would touch them."""
        if processor := self.transform.processors.get(key):
            return processor.params
        if key in self.transform.available_keys:
            raise TypeError(f"Albumentations moves {key} only in an A.Compose with {_PARAMS[key]}. Add that.")
        return None

    def _further_images(self, images: dict[str, Any]) -> dict[str, Any]:
        for name in images:
            if self.transform._additional_targets.get(name) != "image":
                raise TypeError(f"Albumentations needs A.Compose(..., additional_targets={{{name!r}: 'image'}}).")
        return {name: _channels_last(image) for name, image in images.items()}


def _steps(transform: Any) -> Iterator[Any]:
    yield transform
    for member in getattr(transform, "transforms", ()):
        yield from _steps(member)


def _channels_last(image: Any) -> np.ndarray:
    array = np.ascontiguousarray(as_tensor(image).movedim(-3, -1).numpy(force=True))
    return array[..., 0] if array.shape[2:] == (1,) else array


def _numbered(key: str, rows: np.ndarray, params: Any) -> dict[str, Any]:
    """Each row takes its number along, and our labels follow by that. The transform's own label fields only ride."""
    numbers = np.arange(len(rows))
    fields = dict.fromkeys(params.label_fields or (), numbers)
    return {key: np.column_stack([rows, numbers]).astype(np.float32), **fields}


def _unnumbered(rows: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.asarray(rows, np.float32) if len(rows) else np.zeros((0, width + 1), np.float32)
    return rows[:, :width], rows[:, width].round().astype(np.int64)


def _boxes_in(corners: np.ndarray, format: str, size: Any) -> np.ndarray:
    if format in ("albumentations", "yolo"):
        corners = corners / np.tile(size[::-1], 2)
    start, end = corners[:, :2], corners[:, 2:]
    if format in ("coco", "yolo"):
        return np.hstack([start if format == "coco" else (start + end) / 2, end - start])
    return corners


def _boxes_out(boxes: np.ndarray, format: str, size: Any) -> np.ndarray:
    if format in ("coco", "yolo"):
        start = boxes[:, :2] - boxes[:, 2:] / 2 * (format == "yolo")
        boxes = np.hstack([start, start + boxes[:, 2:]])
    sides = np.tile(size[::-1], 2).astype(np.float32)
    # It has clipped them, but a sum may be a rounding past the edge, where SanitizeBoundingBoxes would drop the box.
    return (boxes * sides if format in ("albumentations", "yolo") else boxes).clip(0, sides)


def _points_in(points: np.ndarray, format: str) -> np.ndarray:
    """Formats may add an angle, a scale or a depth, which our points lack."""
    columns = {"x": points[:, 0], "y": points[:, 1]}
    return np.column_stack([columns.get(letter, np.zeros(len(points))) for letter in format])


def _main_mask(masks: dict[str, torch.Tensor]) -> str | None:
    """The one that steps such as CropNonEmptyMaskIfExists look at."""
    return next((name for name, mask in masks.items() if mask.ndim == 2), None)


def _masks_in(masks: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    main = _main_mask(masks)
    others = [mask.reshape(-1, *mask.shape[-2:]) for name, mask in masks.items() if name != main and mask.numel()]
    data = {} if main is None else {"mask": _for_opencv(masks[main])}
    return data | {"masks": _for_opencv(torch.cat(others))} if others else data


def _for_opencv(mask: torch.Tensor) -> np.ndarray:
    dtype = torch.float32 if mask.is_floating_point() else torch.uint8 if mask.itemsize == 1 else torch.int32
    return np.ascontiguousarray(mask.to(dtype).numpy())


def _masks_out(before: dict[str, torch.Tensor], data: dict[str, Any], size: Any) -> dict[str, torch.Tensor]:
    main, masks, start = _main_mask(before), {}, 0
    for name, like in before.items():
        count = like.shape[:-2].numel()
        if name == main:
            planes = data["mask"]
        else:
            planes, start = data["masks"][start : start + count] if count else torch.empty(0), start + count
        planes = planes if isinstance(planes, torch.Tensor) else torch.from_numpy(np.array(planes))
        masks[name] = planes.to(like.dtype).reshape(*like.shape[:-2], *size)
    return masks


ADAPTERS["albumentations.core.composition.BaseCompose"] = Albumentations
ADAPTERS["albumentations.core.transforms_interface.BasicTransform"] = Albumentations
