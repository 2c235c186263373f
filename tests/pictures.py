"""Drawn pictures and recipes for the tests."""

import io

import numpy as np
import PIL.Image
import torch
from torchvision.transforms import v2

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def noise(height, width, channels=3, seed=0):
    """uint8 HWC. Noise shows a misplaced tap better than any photo."""
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def chw(array):
    return torch.from_numpy(np.atleast_3d(array).copy()).permute(2, 0, 1).contiguous()


def encoded(array, format="PNG", mode=None, **options):
    image = PIL.Image.fromarray(array)
    buffer = io.BytesIO()
    (image.convert(mode) if mode else image).save(buffer, format, **options)
    return buffer.getvalue()


def decoded(data):
    return chw(np.asarray(PIL.Image.open(io.BytesIO(data)).convert("RGB")))


def finish(dtype=torch.float32):
    return [v2.ToDtype(dtype, scale=True), v2.Normalize(MEAN, STD)]


def train(size=16):
    return v2.Compose([v2.ToImage(), v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), *finish()])


def evaluation(size=16):
    return v2.Compose([v2.ToImage(), v2.Resize(size + 4), v2.CenterCrop(size), *finish()])


def on_tensor(step):
    """Python code gets a file as a PIL image otherwise."""
    return v2.Compose([v2.ToImage(), step])


def class_folder(root, count=12, classes=3):
    """Row i is `noise(24 + i % 5, 32, seed=i)` as a JPEG, in ImageFolder's order."""
    for i in range(count):
        folder = root / f"class{i * classes // count}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{i:04}.jpg").write_bytes(encoded(noise(24 + i % 5, 32, seed=i), "JPEG"))
    return root


def distinct(images):
    return len({np.asarray(image).tobytes() for image in images})
