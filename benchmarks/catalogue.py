"""Every recipe by its name, and how a peer applies one to a file."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.datasets.folder import pil_loader
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks import public_recipes, target_recipes
from benchmarks.recipes import MEAN, RECIPES, STD
from preprocessors import Encode

_to_image, _crop, *_rest = RECIPES["train"].transforms
FOR_TENSORS = RECIPES | {
    "cifar": v2.Compose([_to_image, v2.RandomCrop(32, 4), *_rest]),
    "small": v2.Compose([_to_image, v2.RandomResizedCrop(96), *_rest]),
    "lambda": v2.Compose([_to_image, _crop, v2.Lambda(lambda image: image // 2), *_rest]),
}


def _halve(image: np.ndarray, **_: Any) -> np.ndarray:
    return image // 2


def for_albumentations(recipe: str) -> Any:
    """The nearest equivalent. Its resize does not antialias, which is less work."""
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    train = [A.RandomResizedCrop((224, 224)), A.HorizontalFlip()]
    colours = A.OneOf([A.RandomBrightnessContrast(), A.HueSaturationValue()], p=0.8)
    steps = {
        "train": train,
        "eval": [A.SmallestMaxSize(256), A.CenterCrop(224, 224)],
        "cifar": [A.Pad(4), A.RandomCrop(32, 32), A.HorizontalFlip()],
        "small": [A.RandomResizedCrop((96, 96)), A.HorizontalFlip()],
        "lambda": [train[0], A.Lambda(image=_halve), train[1]],
        "simclr": [
            *train,
            A.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur((23, 23), (0.1, 2)),
        ],
        "kaggle": [*train, A.Affine(scale=(0.9, 1.1), rotate=(-15, 15), p=0.5), colours, A.CoarseDropout(p=0.5)],
    }[recipe]
    return A.Compose([*steps, A.Normalize(MEAN, STD), A.ToTensorV2()])


def _processor() -> Any:
    """As facebook/dinov2-small has it."""
    from transformers import BitImageProcessor

    return BitImageProcessor(size={"shortest_edge": 256}, crop_size=224, image_mean=MEAN, image_std=STD)


BUILDERS: dict[str, Callable[[], Any]] = {
    **{name: functools.partial(FOR_TENSORS.get, name) for name in FOR_TENSORS},
    **{name: functools.partial(target_recipes.RECIPES.get, name) for name in target_recipes.RECIPES},
    **public_recipes.BUILDERS,
    "processor": _processor,
    "kaggle": functools.partial(for_albumentations, "kaggle"),
    "lanczos": lambda: public_recipes.normalized(v1.Resize(224, v1.InterpolationMode.LANCZOS), v1.RandomCrop(224)),
    "weights": lambda: v1.Compose([v1.ToTensor(), public_recipes.resnet_preset()]),
    "thumbnail": lambda: v2.Compose([v2.Resize(256), Encode("JPEG", quality=90)]),
    "none": lambda: None,
}


def on_file(recipe: str, transform: Any) -> Callable[[str], Any]:
    """With torchvision's decoder, which is faster than Pillow's, where the recipe takes a tensor."""
    if recipe in FOR_TENSORS:
        return lambda path: transform(decode_image(path, "RGB"))
    if recipe == "processor":
        return lambda path: transform(pil_loader(path), return_tensors="pt")["pixel_values"][0]
    if recipe == "kaggle":
        return lambda path: transform(image=np.asarray(pil_loader(path)))["image"]
    return lambda path: transform(pil_loader(path))


def on_bytes(transform: Any) -> Callable[[bytes], torch.Tensor]:
    return lambda data: transform(decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8), "RGB"))
