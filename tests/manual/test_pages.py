"""Run the Python of the README and of each page, block after block, among drawn files.

The README and the guides stand alone. The other pages may use the names in `usual_names` and their own entry in
`FURTHER_NAMES` without defining them. A block that cannot run says why in its first line: see `NOT_RUN`.
"""

import importlib
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import ray.data
import ray.train
import torch
from torchvision.datasets import CocoDetection
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

import preprocessors
from preprocessors import Pipeline, TorchVisionPreprocessor, pack, read_image_folder
from preprocessors.ray_data import checkpoints
from tests import annotated, pictures
from tests.manual import models, pages

NOT_RUN = re.compile(r"\s*# Needs .+, so the tests do not run it\.\n")
MOST_NOT_RUN = 3


def usual_names():
    public = {name: getattr(preprocessors, name) for name in preprocessors.__all__}
    return public | {
        "ray": ray,
        "torch": torch,
        "v2": v2,
        "transform": pictures.train(8),
        "large": pictures.train(16),
        "small": pictures.train(8),
        "paths": sorted(Path("photos").rglob("*.jpg"))[:2],
        "model": models.classifier(),
        "detector": models.Detector(),
    }


def rows_with_targets():
    rows = [annotated.row(seed) for seed in (1, 2)]
    return [{"mask": row["classes"], **{name: row[name] for name in ("image", "boxes", "labels")}} for row in rows]


def for_format():
    pack("photos/train", "packed")
    return {"shard_path": str(next(Path("packed").glob("*.arrow")))}


def for_gpu():
    Path("tiny.jpg").write_bytes(pictures.encoded(pictures.noise(12, 16), "JPEG"))  # for Triton's interpreter
    halves = {"cpu_pipe": Pipeline(pictures.train(8)), "gpu_pipe": Pipeline(pictures.train(8), device="cuda")}
    return halves | {"paths": ["tiny.jpg"], "samples": ["tiny.jpg"], "ids": [0], "epoch": 0}


def for_inference():
    checkpoint = ray.train.Checkpoint.from_directory(Path("checkpoint").resolve())
    trained_with = {"valid": TorchVisionPreprocessor(["image"], pictures.evaluation())}
    checkpoints.add_to(checkpoint, ray.cloudpickle.dumps(trained_with), {}, report=0, rank=0)
    return {
        "result": SimpleNamespace(checkpoint=checkpoint),
        "weights": ResNet18_Weights.DEFAULT,
        "dataset": read_image_folder("photos"),
        "other_model": models.BoxesAndDepth(),
    }


def for_loader():
    pack("photos/valid", "train.packed", max_side=16)  # for Triton's interpreter
    shutil.copytree("train.packed", "curated.packed")
    shutil.copytree("shards", "web")
    other, flip = pictures.train(), v2.RandomHorizontalFlip()
    return {
        "accelerator": importlib.import_module("accelerate").Accelerator(cpu=True),
        "transformers": importlib.import_module("transformers"),
        "optimizer": torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))]),
        "source": "train.packed",
        "epochs": 1,
        "criterion": torch.nn.CrossEntropyLoss(),
        "checkpoint": {},
        "other": other,
        "compose": other,
        "flip": flip,
        "step": flip,
        "my_step": SimpleNamespace(),
    }


def for_ray_data():
    return {
        "annotated": ray.data.from_items(rows_with_targets(), override_num_blocks=1),
        "detect": lambda batch: batch | {"found": np.full((len(batch["image"]), 1, 4), 4, np.float32)},
    }


def for_training():
    pack("photos/train", "packed/train")
    recipes = {"augment": pictures.train(), "centre_crop": pictures.evaluation()}
    return recipes | {"ScalingConfig": ray.train.ScalingConfig, "epochs": 1, "metrics": {}, "checkpoint": None}


def for_transforms():
    pack("photos/valid", "train.packed")
    return {"my_function": torch.clone, "labels": [0, 1]}


FURTHER_NAMES = {
    "decoding.md": lambda: {"data": pictures.encoded(pictures.noise(300, 300), "JPEG")},
    "format.md": for_format,
    "gpu.md": for_gpu,
    "inference.md": for_inference,
    "loader.md": for_loader,
    "packing.md": lambda: {"rows": rows_with_targets()},
    "ray-data.md": for_ray_data,
    "sources.md": lambda: {"CocoDetection": CocoDetection},
    "training.md": for_training,
    "transforms.md": for_transforms,
}


@pytest.fixture(autouse=True)
def no_accelerator_left():
    """Its state is the whole process's."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("page", [page for page in pages.MANUAL if pages.code_blocks(page)], ids=pages.name)
def test_the_code_runs(page, readers_folder):
    names = {"__name__": "__main__"}
    if re.search(r'(Loader|read_image_folder)\("photos"', page.read_text()):  # where it holds classes, not splits
        Path("photos").rename("splits")
        Path("splits/train").rename("photos")
    if not page.name.startswith(("README", "from-")):
        names |= usual_names() | FURTHER_NAMES.get(page.name, dict)()
    for block in pages.code_blocks(page):
        code = compile(block, str(page), "exec")
        if not NOT_RUN.match(block):
            assert "://" not in block, f"This would reach for the network. Open it with a line like {NOT_RUN.pattern}"
            before = dict(names)
            exec(code, names)
            for name, value in names.items():
                if isinstance(value, ray.data.Dataset) and value is not before.get(name):
                    assert value.take_all(), name  # which runs it


def test_few_blocks_are_left_out():
    left_out = [page.name for page in pages.MANUAL for block in pages.code_blocks(page) if NOT_RUN.match(block)]
    assert len(left_out) <= MOST_NOT_RUN, left_out
