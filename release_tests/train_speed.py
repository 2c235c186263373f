"""Time ingest into two Ray Train workers on the `train` recipe. Exits with 1 if a target is missed.

python release_tests/train_speed.py PHOTOS
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import ray
import ray.data.preprocessors
import ray.train.torch
import torch
from ray.data.expressions import col

from benchmarks.recipes import RECIPES
from preprocessors import Loader, TorchTrainer, TorchVisionPreprocessor, pack, read_image_folder, read_packed
from preprocessors.ray_data.demo_jobs import local_ray

RECIPE, BATCH_SIZE = RECIPES["train"], 64
BARE, FUSED, RAYS = "Loader, without Ray", "fused route, packed", "Ray's own"
FOLDER, PACKED = "Ray Data route, folder", "Ray Data route, packed"
IN_TASKS = "decode_in_tasks, packed"
TARGETS = [(FUSED, RAYS, 10), (FUSED, BARE, 0.9), (FOLDER, RAYS, 4), (PACKED, FUSED, 0.7), (IN_TASKS, RAYS, 4)]


def cpu_seconds(driver):
    """Of the driver and every process below it, which includes all of Ray's."""
    import psutil  # Ray brings it

    total, root = 0, psutil.Process(driver)
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def rate(batches, seconds, driver, add_up=lambda rows, elapsed: (rows, elapsed)):
    """Images a second, and for each second of CPU time, over whole epochs after one to warm up."""
    for _ in batches:
        pass
    before = cpu_seconds(driver)
    add_up(0, 0)
    start, rows = time.perf_counter(), 0
    while True:
        for batch in batches:
            assert batch["image"].shape[1:] == (3, 224, 224) and batch["image"].dtype == torch.float32
            rows += len(batch["image"])
        total, elapsed = add_up(rows, time.perf_counter() - start)
        if elapsed >= seconds:
            return total / elapsed, total / (cpu_seconds(driver) - before)


def loop(config):
    def add_up(rows, elapsed):
        gathered = [None, None]
        torch.distributed.all_gather_object(gathered, (rows, elapsed))
        return sum(rows for rows, _ in gathered), max(elapsed for _, elapsed in gathered)

    batches = ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=BATCH_SIZE)
    measured = rate(batches, config["seconds"], config["driver"], add_up)
    if ray.train.get_context().get_world_rank() == 0:
        Path(config["answer"]).write_text(json.dumps(measured))


def trained(name, work, seconds):
    options = {
        "train_loop_config": {"seconds": seconds, "driver": os.getpid(), "answer": str(work / "answer")},
        "run_config": ray.train.RunConfig(storage_path=str(work / "runs")),
    }
    if name == RAYS:  # at its best: it shuffles only file names, and its tasks get every CPU
        theirs = ray.data.preprocessors.TorchVisionPreprocessor(["image"], lambda x: RECIPE(x.permute(2, 0, 1)))
        dataset = theirs.transform(ray.data.read_images(str(work / "folder"), mode="RGB", shuffle="files"))
        scaling = ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0, "memory": 1})
        trainer = ray.train.torch.TorchTrainer(loop, datasets={"train": dataset}, scaling_config=scaling, **options)
    else:
        dataset = read_image_folder(work / "folder") if name == FOLDER else read_packed(work / "packed")
        trainer = TorchTrainer(
            loop,
            datasets={"train": dataset if name == FUSED else dataset.filter(expr=col("row_id") >= 0)},
            preprocessor=TorchVisionPreprocessor(["image"], RECIPE),
            decode_in_tasks=name == IN_TASKS,
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            **options,
        )
    trainer.fit()
    return json.loads((work / "answer").read_text())


def main():
    names = {"bare": BARE, "fused": FUSED, "folder": FOLDER, "packed": PACKED, "tasks": IN_TASKS, "ray": RAYS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs, which are copied until there are enough")
    parser.add_argument("--rows", type=int, default=6000)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--contenders", nargs="+", choices=names, default=list(names))
    arguments = parser.parse_args()
    chosen, rates = [names[key] for key in arguments.contenders], {}
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        (work / "folder").mkdir()
        photos = sorted(path for path in arguments.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        for number, photo in zip(range(arguments.rows), itertools.cycle(photos)):
            shutil.copyfile(photo, work / "folder" / f"{number:06}.jpg")
        pack(work / "folder", work / "packed", progress=False)
        if BARE in chosen:
            loader = Loader(work / "packed", RECIPE, batch_size=BATCH_SIZE, shuffle=True)
            rates[BARE] = rate(loader, arguments.seconds, os.getpid())
        with local_ray():
            rates |= {name: trained(name, work, arguments.seconds) for name in chosen if name != BARE}
    for name, (measured, by_cpu) in rates.items():
        print(f"{name:26}{measured:7,.0f} images/s {by_cpu:7,.0f} for each CPU second")
    ratios = [(a, b, target, rates[a][0] / rates[b][0]) for a, b, target in TARGETS if a in rates and b in rates]
    for ours, other, target, ratio in ratios:
        print(f"{ours} against {other}: {ratio:.2f}×; the target is {target}×")
    sys.exit(any(ratio < target for *_, target, ratio in ratios))


if __name__ == "__main__":
    main()
