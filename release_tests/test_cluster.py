"""Pack, transform and train on four Ray nodes on this machine, while a worker is killed and a node is removed.

pytest -s release_tests/test_cluster.py
"""

import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray.train.torch
import torch
import xxhash
from ray.cluster_utils import Cluster
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig

from preprocessors import Pipeline, TorchTrainer, TorchVisionPreprocessor, pack, read_image_folder, read_packed
from tests.pictures import class_folder, evaluation, train

ROWS, EPOCHS, SEED = 301, 3, 11


@pytest.fixture
def cluster(monkeypatch):
    """A head without CPUs, and three nodes that each have room for one worker."""
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for the path of a socket
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        memory = {"object_store_memory": 200 << 20}
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **memory})
        try:
            for _ in range(3):
                nodes.add_node(num_cpus=1, **memory)
            ray.init(address=nodes.address, logging_level="ERROR", log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


def test_every_row_is_accounted_for(cluster, tmp_path):
    def digests(batch):
        images = (torch.as_tensor(image).numpy().tobytes() for image in batch["image"])
        return list(zip(batch["row_id"].tolist(), map(xxhash.xxh3_64_hexdigest, images), strict=True))

    def loop():
        """The record of what was trained on is saved with the model, so it goes back whenever the model does."""
        context = ray.train.get_context()
        rank, size = context.get_world_rank(), context.get_world_size()
        model, state = torch.nn.Linear(3, 3), {"epoch": 0, "record": []}
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as path:
                state = torch.load(f"{path}/state.pt")
            model.load_state_dict(state["model"])
        parallel, optimizer = ray.train.torch.prepare_model(model), torch.optim.SGD(model.parameters(), 0.1)

        def note(name, epoch, rows):
            gathered = [None] * size
            torch.distributed.all_gather_object(gathered, rows)
            state["record"] += [(name, epoch, size, *row) for rows in gathered for row in rows]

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
                note("train", epoch, digests(batch))
                if step == 3:
                    save(epoch)
                mark = tmp_path / f"fault{epoch}"
                if (step, rank) == (6, 1) and epoch < 2 and not mark.exists():  # three steps after the checkpoint
                    mark.with_suffix(".new").write_text(ray.get_runtime_context().get_node_id())
                    mark.with_suffix(".new").rename(mark)
                    if epoch == 0:
                        os.kill(os.getpid(), signal.SIGKILL)
                    time.sleep(600)  # until the driver removes this node
            batches = ray.train.get_dataset_shard("valid").iter_torch_batches(batch_size=8)
            note("valid", epoch, [row for batch in batches for row in digests(batch)])
            save(epoch + 1)

    def expected(transform, epoch):
        return digests(
            {"row_id": torch.arange(ROWS), "image": Pipeline(transform, seed=SEED)(files, range(ROWS), epoch)}
        )

    files = sorted(class_folder(tmp_path / "folder", ROWS).glob("*/*.jpg"))
    pack(read_image_folder(tmp_path / "folder"), tmp_path / "packed", progress=False)
    augmenting, plain = (TorchVisionPreprocessor(["image"], each, seed=SEED) for each in (train(), evaluation()))
    transformed = plain.transform(read_packed(tmp_path / "packed")).iter_batches()
    assert sorted(row for batch in transformed for row in digests(batch)) == expected(evaluation(), 0)

    trainer = TorchTrainer(
        loop,
        datasets={"train": tmp_path / "packed", "valid": tmp_path / "folder"},
        preprocessor={"train": augmenting, "valid": plain},
        scaling_config=ScalingConfig(num_workers=(2, 3)),
        run_config=RunConfig(storage_path=str(tmp_path / "runs"), failure_config=FailureConfig(max_failures=4)),
    )
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(trainer.fit)
        while not (tmp_path / "fault1").exists() and not running.done():
            time.sleep(0.2)
        if not running.done():
            (doomed,) = (node for node in cluster.worker_nodes if node.node_id == (tmp_path / "fault1").read_text())
            cluster.remove_node(doomed)
        record = torch.load(f"{running.result().checkpoint.path}/state.pt")["record"]

    for epoch in range(EPOCHS):
        for name, transform in (("train", train()), ("valid", evaluation())):
            rows = [entry[2:] for entry in record if entry[:2] == (name, epoch)]
            print(f"epoch {epoch}, {name}: {len(rows)} rows, on {sorted({row[0] for row in rows})} workers")
            assert sorted(row[1:] for row in rows) == expected(transform, epoch)
    assert (tmp_path / "fault0").exists()
    assert {size for name, epoch, size, *_ in record if (name, epoch) == ("train", 1)} == {2, 3}
