"""Rows with every kind of target, for the tests of the Loader and of Ray Data."""

import io

import numpy as np
import PIL.Image
import torch
from torchvision.transforms import v2

from preprocessors import Boxes, ExtraImage, KeyPoints, Mask, Pipeline
from tests.pictures import encoded, noise

TARGETS = {
    "boxes": Boxes("XYXY", labels=["labels", "joints"]),
    "masks": Mask(),
    "classes": Mask(fill=255),
    "joints": KeyPoints(flip_pairs=[(0, 1)]),
    "depth": ExtraImage(),
}
FOLLOWERS = [*TARGETS, "labels"]


def palette_png(ids):
    image = PIL.Image.fromarray(ids)
    image.putpalette(noise(1, 256).tobytes())
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def row(seed, count=None):
    """By default with `seed % 4` objects."""
    rng, count = np.random.default_rng(seed), seed % 4 if count is None else count
    height, width = 24 + seed % 5, 32 + seed % 3
    corners = rng.integers(0, 14, (count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(3, 10, (count, 2))], axis=1)
    masks = np.zeros((count, height, width), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
        mask[top:bottom, left:right] = 1
    joints = np.concatenate([boxes.reshape(-1, 2, 2), np.full((count, 2, 1), 2)], axis=2)
    return {
        "image": encoded(noise(height, width, seed=seed)),
        "boxes": boxes.astype(np.float32),
        "labels": np.arange(count) + 10 * seed,
        "masks": masks,
        "classes": palette_png(rng.integers(0, 21, (height, width), np.uint8)),
        "joints": joints.astype(np.float32),
        "depth": rng.random((height, width), np.float32),
    }


def recipe(*last, size=16):
    crop = [v2.RandomResizedCrop(size, scale=(0.2, 1))] if size else [v2.RandomIoUCrop()]
    return v2.Compose([v2.ToImage(), *crop, v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes(), *last])


def expected(transform, rows, ids=None, epoch=0, targets=TARGETS, **options):
    """What `Pipeline` gives, which tests/targets holds to torchvision."""
    pipe = Pipeline(transform, targets=targets, seed=0, **options)
    return pipe(rows, ids=range(len(rows)) if ids is None else ids, epoch=epoch)


def assert_same(found, wanted, names=("image", *FOLLOWERS), prefix=""):
    """`found` is a row of tensors or arrays."""
    for name in names:
        value = found[prefix + name]
        value = value.cpu() if isinstance(value, torch.Tensor) else value
        np.testing.assert_array_equal(np.asarray(value), np.asarray(wanted[name]), name, strict=True)


def rows_of(batches):
    return [{name: batch[name][i] for name in batch} for batch in batches for i in range(len(batch["row_id"]))]
