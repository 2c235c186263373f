"""Whole runs of Ray Train. Each takes many seconds, so each shows a lot."""

import json
import logging
import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import ray.train
import torch
from ray.data.preprocessors import Chain, MaxAbsScaler
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig
from torchvision.transforms import v2

from preprocessors import Pipeline, TorchTrainer, TorchVisionPreprocessor, predict, read_image_folder, read_packed
from tests.pictures import evaluation, train

pytestmark = pytest.mark.usefixtures("ray_cluster")


def run(loop, tmp_path, failures=0, **options):
    return TorchTrainer(
        loop,
        train_loop_config={"notes": str(tmp_path)},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(tmp_path / "runs"), failure_config=FailureConfig(max_failures=failures)),
        **options,
    ).fit()


@pytest.mark.parametrize("route", ["fused", "Ray Data"])
def test_both_routes_through_the_death_of_a_worker(route, folder, packed, tmp_path, caplog):
    def loop(config):
        """As it is written for Ray's own trainer. What a rank has seen is part of its checkpoint."""
        rank, seen, start = ray.train.get_context().get_world_rank(), [], 0
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as path:
                seen, start = torch.load(f"{path}/{rank}.pt")

        def save(epoch):
            with tempfile.TemporaryDirectory() as path:
                torch.save((seen, epoch), f"{path}/{rank}.pt")
                ray.train.report({"epoch": epoch}, checkpoint=Checkpoint.from_directory(path))

        for epoch in range(start, 3):
            for step, batch in enumerate(ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=4)):
                seen.append(("train", epoch, batch))
                if not checkpoint and (epoch, step) == (1, 1):
                    save(epoch)
                if not checkpoint and (epoch, step, rank) == (1, 3, 1):
                    ray.train.get_all_reported_checkpoints()  # waits until the checkpoint counts
                    os._exit(1)
                torch.distributed.barrier()  # as a step of training would
            for name in others:
                batches = ray.train.get_dataset_shard(name).iter_torch_batches(batch_size=4)
                seen += [(name, epoch, batch) for batch in batches]
        save(3)

    others = ["streamed", "valid"] if route == "fused" else []
    scaler = MaxAbsScaler(["row_id"], ["scaled"])
    augmenting = Chain(TorchVisionPreprocessor(["image"], train(), seed=5), scaler)
    plain = Chain(scaler, TorchVisionPreprocessor(["image"], v2.Compose([evaluation(), lambda image: image])))  # forks
    datasets = {
        "train": packed if route == "fused" else read_packed(packed).filter(lambda row: row["row_id"] < 40),
        "streamed": read_packed(packed, override_num_blocks=3).filter(lambda row: True),
        "valid": read_image_folder(folder),
    }
    datasets = {name: datasets[name] for name in ["train", *others]}
    with caplog.at_level(logging.INFO, "tvprep.train"):
        preprocessor = {name: plain if name == "valid" else augmenting for name in datasets}
        result = run(loop, tmp_path, 1, datasets=datasets, preprocessor=preprocessor)

    routes = [message.split(" route, because ")[0] for message in caplog.messages if " route, because " in message]
    assert [line.split(" takes the ")[1] for line in routes] == [route, "Ray Data", "fused"][: len(datasets)]
    ranks = [torch.load(f"{result.checkpoint.path}/{rank}.pt")[0] for rank in range(2)]
    files = sorted(folder.glob("*/*.jpg"))
    orders = set()
    for name in datasets:
        for epoch in range(3):
            shares = [[batch for *key, batch in seen if key == [name, epoch]] for seen in ranks]
            rows = {key: torch.cat([b[key] for b in shares[0] + shares[1]]) for key in ("row_id", "image", "scaled")}
            ids = rows["row_id"].tolist()
            assert sorted(ids) == list(range(41 - ((name, route) == ("train", "Ray Data")))), (name, epoch)
            pipe = Pipeline(evaluation() if name == "valid" else train(), seed=5)
            assert torch.equal(rows["image"], pipe([files[i] for i in ids], ids, epoch)), (name, epoch)
            assert rows["scaled"].tolist() == pytest.approx([i / (40 if route == "fused" else 39) for i in ids])
            if name == "train":
                assert len(shares[0]) == len(shares[1])
                orders.add(tuple(ids))
    assert len(orders) == 3

    if route != "fused":
        return
    answers = predict(read_image_folder(folder), torch.nn.Flatten(), preprocessor=result).take_all()
    found = np.stack([row["prediction"] for row in sorted(answers, key=lambda row: row["row_id"])])
    assert np.array_equal(found, Pipeline(evaluation())(files).flatten(1))


def test_a_lazy_dataset_trains_on_two_cpus_until_a_transform_raises_on_one_rank(folder, tmp_path):
    def loop(config):
        rank = ray.train.get_context().get_world_rank()
        batches = ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=4)
        epochs = [[batch["row_id"].tolist() for batch in batches] for _ in range(2)]
        Path(config["notes"], f"{rank}.json").write_text(json.dumps(epochs))
        torch.distributed.barrier()
        os.environ["FAIL"] = "yes" * rank
        for _ in batches:
            torch.distributed.barrier()

    def fragile(images):
        if os.environ.get("FAIL"):
            raise ArithmeticError("no such pixel")
        return images

    def spoil(row):
        return row | {"image": "/no/such/file.jpg"} if row["row_id"] < 4 else row

    preprocessor = TorchVisionPreprocessor(["image"], train(), batch_transform=fragile, on_error="skip")
    with pytest.raises(ray.train.TrainingFailedError, match="no such pixel"):
        datasets = {"train": read_image_folder(folder).map(spoil)}
        run(loop, tmp_path, datasets=datasets, preprocessor=preprocessor, decode_in_tasks=True)

    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for ours, theirs in zip(first, second, strict=True):
        assert list(map(len, ours)) == list(map(len, theirs)) == [4, 4, 4, 4, 2]
        counts = Counter(row for batch in ours + theirs for row in batch)
        assert len(counts) == 36 and min(counts) >= 4
        assert ours[0] + ours[1] != sorted(ours[0] + ours[1])
    assert first[0] != first[1]
    assert preprocessor.skipped >= 8
