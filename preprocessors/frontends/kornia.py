"""Kornia's modules run as written. They take batches of floats from 0 to 1."""

import sys
from typing import Any

import torch
from torchvision.transforms.v2 import functional as F

from preprocessors.frontends.adapters import Adapter, Parts, as_tensor
from preprocessors.frontends.registry import ADAPTERS


class Kornia(Adapter):
    def forward(self, image: Any, seed: int | None = None) -> Any:
        image = _floats(image)
        batch = image[None] if image.ndim == 3 else image
        # Its own `data_keys` may list targets that this data lacks.
        with self.turn:
            result = self.transform(batch, data_keys=["input"]) if self._is_container else self.transform(batch)
        is_one = image.ndim == 3 and isinstance(result, torch.Tensor) and result.shape[:1] == (1,)
        return result[0] if is_one else result

    def on_parts(self, parts: Parts, seed: int) -> Parts:
        kinds = (base for each in (self.transform, *self.modules()) for base in type(each).__mro__)
        if any(kind.__module__.startswith("kornia.geometry") for kind in kinds):
            raise TypeError("Kornia moves targets only with the classes of kornia.augmentation. Use one of those.")
        inputs: list[tuple[str, Any]] = [("input", _floats(parts.image))]
        inputs += [("mask", mask.reshape(-1, *mask.shape[-2:])) for mask in parts.masks.values()]
        inputs += [(_box_key(), parts.boxes), ("keypoints", parts.points)]
        given = [(key, value[None]) for key, value in inputs if value is not None and value.numel()]
        container = self.transform if self._is_container else _augmentation().AugmentationSequential(self.transform)
        with self.turn:
            made = container(*(value for _, value in given), data_keys=[key for key, _ in given])
            draws = container._params
            images = {
                name: container(_floats(each)[None], params=draws, data_keys=["input"])[0]
                for name, each in parts.images.items()
            }
        results = iter(made if len(given) > 1 else [made])
        image, *masks, boxes, points = (
            next(results)[0] if value is not None and value.numel() else value for _, value in inputs
        )
        size = image.shape[-2:]
        return Parts(
            image,
            images,
            {n: new.reshape(*old.shape[:-2], *size) for (n, old), new in zip(parts.masks.items(), masks, strict=True)},
            boxes,
            points,
        )

    @property
    def mirrors(self) -> bool:
        flips = _augmentation().RandomHorizontalFlip, _augmentation().RandomVerticalFlip
        return any(isinstance(module, flips) for module in self.modules())

    @property
    def _is_container(self) -> bool:
        return isinstance(self.transform, _augmentation().AugmentationSequential)


def _augmentation() -> Any:
    """It is loaded, since there is an object of Kornia's."""
    return sys.modules["kornia.augmentation"]


def _box_key() -> str:
    """Our boxes run along the pixels' edges. Kornia has had a key for that since 0.10."""
    return "bbox_xyxy_edge" if hasattr(sys.modules["kornia.constants"].DataKey, "BBOX_XYXY_EDGE") else "bbox_xyxy"


def _floats(image: Any) -> torch.Tensor:
    image = as_tensor(image)
    return image if image.is_floating_point() else F.to_dtype(image.contiguous(), torch.float32, scale=True)


ADAPTERS["kornia"] = Kornia
