"""Pack, transform, predict and train on Ray nodes that share no disk, from S3 and without a seed. Each loses a node.

pytest -s release_tests/test_cluster.py          # or one of them, with -k
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import ray.train.torch
import torch
import xxhash
from PIL import Image
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig
from torchvision.transforms import v2

from preprocessors import Loader, TorchTrainer, TorchVisionPreprocessor, pack, predict, read_image_folder, read_packed
from preprocessors.storage import describe, verify
from release_tests import nodes
from release_tests.nodes import lose_this_node
from release_tests.s3_server import s3_server

ROWS, CLASS_ROWS, FATAL_ROW, EPOCHS = 301, 100, 230, 2
EVERY_ROW = list(range(ROWS))
AUGMENT = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(32), v2.ToDtype(torch.float32, scale=True)])


def picture(row):
    """Any crop's red and green give the row's number. Its blue tells one crop from another."""
    pixels = np.empty((96, 128, 3), np.uint8)
    pixels[..., :2] = 40 + 9 * np.array(divmod(row, 20))
    pixels[..., 2] = 60 + np.add.outer(np.arange(96), np.arange(128)) // 2
    return Image.fromarray(pixels)


def rows_in(means):
    """From the images' mean colours, on the scale from 0 to 1."""
    return [int(round((255 * red - 40) / 9) * 20 + round((255 * green - 40) / 9)) for red, green, _ in means.tolist()]


def seen(batch):
    """Each row's number and a digest of its pixels, once these and its label are known to be its own."""
    images, rows = torch.tensor(np.asarray(batch["image"])), batch["row_id"].tolist()
    assert rows_in(images.mean((2, 3))) == rows and batch["label"].tolist() == [row // CLASS_ROWS for row in rows]
    return [(row, xxhash.xxh3_64_hexdigest(image.numpy().tobytes())) for row, image in zip(rows, images, strict=True)]


def assert_epochs_have_every_row_and_their_own_draws(epochs, most_left_out=0):
    for epoch in epochs:
        assert len({row for row, _ in epoch}) == len(epoch) >= ROWS - most_left_out
    assert len({entry for epoch in epochs for entry in epoch}) > 0.97 * len(epochs) * ROWS  # A crop may come twice.


@pytest.fixture
def disk():
    with tempfile.TemporaryDirectory() as folder:
        if reason := nodes.why_not(Path(folder)):
            pytest.skip(f"A node cannot have a mount namespace of its own: {reason}")
        yield Path(folder)


@pytest.fixture
def s3(disk):
    """Holds `photos` and `packed`. The keys are only in its URIs and its file system."""
    for row in EVERY_ROW:
        (folder := disk / f"bucket/photos/{row // CLASS_ROWS}").mkdir(parents=True, exist_ok=True)
        picture(row).save(folder / f"{row:03}.jpg", quality=95, subsampling=0)
    pack(disk / "bucket/photos", disk / "bucket/packed", shard_bytes=50_000, progress=False)
    with s3_server(disk / "bucket", latency=0.002) as server:
        yield server


@pytest.fixture
def cluster(disk, s3):
    with nodes.cluster(disk, count=3, cpus=1) as made:
        ray.data.DataContext.get_current().enable_progress_bars = False
        assert not ray.get(ray.remote(lambda: os.path.exists(disk / "bucket")).remote())
        yield made
        assert made.lost == 1


def test_pack(cluster, s3):
    def on_the_way(row):
        if row.pop("row_id") == FATAL_ROW:
            lose_this_node()
        return row

    pack(read_image_folder(s3.uri("photos")).map(on_the_way), s3.uri("again"), shard_bytes=20_000, progress=False)
    assert verify(s3.uri("again")) == []
    loader = Loader(s3.uri("again"), AUGMENT, batch_size=64, cache_dir=cluster.disk / "shards")
    assert [row for batch in loader for row, _ in seen(batch)] == EVERY_ROW
    assert len(os.listdir(cluster.disk / "bucket/again")) == 1 + describe(s3.uri("again"))["shards"]


def test_transform(cluster, s3):
    """The node takes finished blocks with it, which Ray makes again. They must be the same."""
    dataset = TorchVisionPreprocessor(["image"], AUGMENT).transform(read_packed(s3.uri("packed")))
    held = dataset.materialize()
    digests = held.map_batches(lambda batch: {"seen": [repr(entry) for entry in seen(batch)]})
    before = sorted(row["seen"] for row in digests.take_all())

    def on_the_way(batch):
        if FATAL_ROW in batch["row_id"]:
            lose_this_node()
        return batch

    epochs = [
        [entry for batch in each.iter_batches() for entry in seen(batch)]
        for each in (dataset.map_batches(on_the_way), held)
    ]
    assert_epochs_have_every_row_and_their_own_draws(epochs)
    assert sorted(map(repr, epochs[1])) == before


def test_predict(cluster, s3):
    class Means(torch.nn.Module):
        def forward(self, images):
            if FATAL_ROW in rows_in(means := images.mean((2, 3))):
                lose_this_node()
            return means

    (cluster.disk / "bucket/photos/3/junk.jpg").write_bytes(b"no image")
    transform = v2.Compose([v2.ToImage(), v2.CenterCrop(32), v2.ToDtype(torch.float32, scale=True)])
    preprocessor = TorchVisionPreprocessor(["image"], transform, on_error="skip")
    photos = read_image_folder(s3.path("photos"), filesystem=s3.filesystem)
    predict(photos, Means(), preprocessor=preprocessor, batch_size=16).write_parquet(
        s3.path("out"), filesystem=s3.filesystem
    )
    out = ray.data.read_parquet(s3.path("out"), filesystem=s3.filesystem).take_batch(2 * ROWS)
    assert rows_in(out["prediction"]) == out["row_id"].tolist() == [int(Path(path).stem) for path in out["path"]]
    assert sorted(out["row_id"]) == EVERY_ROW and preprocessor.skipped >= 1


@pytest.mark.parametrize("route", ["fused", "files", "crops"])
def test_train(cluster, s3, route):
    """It begins with three workers, and loses one three steps after a checkpoint in mid-epoch."""

    def loop():
        """The record of what was trained on is saved with the model, so it goes back whenever the model does."""
        context = ray.train.get_context()
        rank, size = context.get_world_rank(), context.get_world_size()
        model, state = torch.nn.Linear(3, 4), {"epoch": 0, "record": []}
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as path:
                state = torch.load(f"{path}/state.pt")
            model.load_state_dict(state["model"])
        parallel, optimizer = ray.train.torch.prepare_model(model), torch.optim.SGD(model.parameters(), 0.1)

        def note(name, epoch, rows):
            gathered = [None] * size
            torch.distributed.all_gather_object(gathered, rows)
            state["record"] += [(name, epoch, size, entry) for rows in gathered for entry in rows]

        def save(epoch):
            with tempfile.TemporaryDirectory() as path:
                torch.save(state | {"epoch": epoch, "model": model.state_dict()}, f"{path}/state.pt")
                ray.train.report({}, checkpoint=None if rank else Checkpoint.from_directory(path))
            ray.train.get_all_reported_checkpoints()  # waits until it counts

        for epoch in range(state["epoch"], EPOCHS):
            for step, batch in enumerate(ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=8)):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(parallel(batch["image"].mean((2, 3))), batch["label"]).backward()
                optimizer.step()
                note("train", epoch, seen(batch))
                if step == 3:
                    save(epoch)
                if (epoch, step, rank) == (1, 6, 1):
                    lose_this_node()
            batches = ray.train.get_dataset_shard("valid").iter_torch_batches(batch_size=8)
            note("valid", epoch, [entry for batch in batches for entry in seen(batch)])
            save(epoch + 1)

    datasets = {"train": read_packed(s3.uri("packed")), "valid": read_image_folder(s3.uri("photos"))}
    if route != "fused":
        datasets = {name: dataset.filter(lambda row: True) for name, dataset in datasets.items()}
    result = TorchTrainer(
        loop,
        datasets=datasets,
        preprocessor={name: TorchVisionPreprocessor(["image"], AUGMENT) for name in datasets},
        decode_in_tasks=route == "crops",
        scaling_config=ScalingConfig(num_workers=(2, 3), resources_per_worker={"seat": 1, "CPU": 0}),
        run_config=RunConfig(
            storage_path=s3.path("runs"), storage_filesystem=s3.filesystem, failure_config=FailureConfig(max_failures=3)
        ),
    ).fit()
    with result.checkpoint.as_directory() as path:
        record = torch.load(f"{path}/state.pt")["record"]
    for name in datasets:
        epochs = [[entry for *key, _, entry in record if key == [name, epoch]] for epoch in range(EPOCHS)]
        print(name, "rows in each epoch:", list(map(len, epochs)))
        # So that all ranks take as many steps, Ray's equal split leaves out fewer rows than there are workers.
        assert_epochs_have_every_row_and_their_own_draws(epochs, 2 if name == "train" and route != "fused" else 0)
    assert {size for name, epoch, size, _ in record if (name, epoch) == ("train", 1)} == {2, 3}
