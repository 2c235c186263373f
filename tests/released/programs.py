"""Programs that store things. Run with release 0.2.0 first on the path, this file wrote the folder of that name."""

import hashlib
import itertools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch.utils.data import RandomSampler
from torchvision.transforms import v2

from preprocessors import Augment, Boxes, Loader, Mask, Pipeline, pack

ORDERS = {
    "sequential": {},
    "shuffled": {"shuffle": True},
    "blocks": {"shuffle": "blocks", "window": 2},
    "weighted": {"class_weights": "balanced"},
    "sampler": {"sampler": RandomSampler(range(12))},
    "ranks": {"shuffle": True, "rank": 1, "world_size": 2},
}


def augment():
    return v2.Compose([v2.ToImage(), v2.RandomResizedCrop(8), v2.RandomHorizontalFlip(), v2.RandomInvert()])


def with_a_function():
    return v2.Compose([v2.ToImage(), v2.RandomCrop(9), torch.bitwise_not, v2.RandomRotation(20)])


def pictures():
    return [np.random.default_rng(row).integers(0, 256, (12 + row % 3, 14, 3), np.uint8) for row in range(12)]


def columns():
    images = np.stack([picture[:12] for picture in pictures()])
    boxes = np.tile(np.float32([[[2, 1, 9, 10]]]), (12, 1, 1))
    return {"image": images, "boxes": boxes, "mask": images[..., 0] // 64, "id": np.arange(12), "label": np.arange(12)}


def preprocessors():
    from preprocessors import TorchVisionPreprocessor

    targets = {"boxes": Boxes("XYXY"), "mask": Mask()}
    views = {"a": augment(), "b": v2.Compose([v2.CenterCrop(6), Augment("Rotate", [20])])}
    options = {"seed": 5, "id_column": "id", "epoch": 2}
    return {
        "targets": TorchVisionPreprocessor(["image"], augment(), targets=targets, params_column="params", **options),
        "views": TorchVisionPreprocessor(["image"], views, targets={}, on_error="skip", batch_size=4, **options),
        "batched": TorchVisionPreprocessor(["image"] * 2, augment(), ["x", "y"], True, targets={}, **options),
    }


def digest(image):
    return hashlib.sha256(np.ascontiguousarray(image).tobytes()).hexdigest()[:8]


def rows(batches):
    return [
        f"{row} {digest(image)}"
        for batch in batches
        for row, image in zip(batch["row_id"].tolist(), batch["image"], strict=True)
    ]


def transformed(preprocessor):
    batch = preprocessor.transform_batch(columns())
    return {name: digest(np.stack(batch[name])) for name in ("image", "a", "b", "x", "y", "mask") if name in batch}


def _train(folder, expected):
    import ray.train
    from ray.data.preprocessors import Chain, StandardScaler

    from preprocessors import TorchTrainer, TorchVisionPreprocessor

    def loop():
        batches = ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=4)
        first = iter(batches)
        next(first)
        with tempfile.TemporaryDirectory() as empty:
            checkpoint = ray.train.Checkpoint.from_directory(empty)
            ray.train.report({}, checkpoint=checkpoint)
        expected.write_text(json.dumps(rows(first) + rows(batches)))

    chain = Chain(TorchVisionPreprocessor(["image"], augment()), StandardScaler(["label"], ["scaled"]))
    result = TorchTrainer(
        loop,
        datasets=dict.fromkeys(["train", "valid"], str(folder / "pack")),
        preprocessor={"train": chain, "valid": TorchVisionPreprocessor(["image"], v2.CenterCrop(8))},
        run_config=ray.train.RunConfig(storage_path=tempfile.mkdtemp()),
    ).fit()
    shutil.copytree(result.checkpoint.path, folder / "checkpoint")


def write(folder):
    from ray.data.preprocessors import Chain

    with tempfile.TemporaryDirectory() as files:
        for row, picture in enumerate(pictures()):
            Path(files, f"class{row // 8}").mkdir(exist_ok=True)
            PIL.Image.fromarray(picture).save(f"{files}/class{row // 8}/{row:02}.{'png' if row % 4 else 'jpg'}")
        dataset = [{"image": path.read_bytes(), "label": int(path.parent.name[-1])} for path in Path(files).glob("*/*")]
        pack(dataset, folder / "pack", classes=["class0", "class1"], shard_bytes=2500)
    stored = {"states": {}, "preprocessors": {}}
    for name, options in ORDERS.items():
        loader = Loader(folder / "pack", augment(), batch_size=2, **options)
        list(loader)
        batches = iter(loader)
        list(itertools.islice(batches, 2))
        stored["states"][name] = {"state": loader.state_dict(), "rest": rows(batches), "next": rows(loader)}
    stored["seeded"] = {
        name: rows(Loader(folder / "pack", with_a_function(), batch_size=2, seed=3, **options))
        for name, options in ORDERS.items()
    }
    images, params = Pipeline(with_a_function())(pictures()[:3], return_params=True)
    stored["replay"] = {"params": params, "pixels": digest(images)}
    for name, preprocessor in preprocessors().items():
        (folder / f"{name}.preprocessor").write_bytes(preprocessor.serialize())
        stored["preprocessors"][name] = transformed(preprocessor)
    (folder / "chain.preprocessor").write_bytes(Chain(preprocessors()["targets"]).serialize())
    (folder / "stored.json").write_text(json.dumps(stored))
    _train(folder, folder / "after_checkpoint.json")


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
