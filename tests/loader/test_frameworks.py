import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from preprocessors import Loader
from tests.loader.support import ids
from tests.pictures import train

ROOT = Path(__file__).parents[2]


def test_the_example_learns_in_a_plain_loop(tmp_path):
    assert runpy.run_path(str(ROOT / "examples/train_with_loader.py"))["main"](tmp_path) > 0.9


def on_two_ranks(program, dataset, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    return subprocess.run(
        [sys.executable, *launch, "-m", f"tests.loader.{program}", dataset, tmp_path],
        cwd=ROOT,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=200,
    )


def test_accelerate_and_the_trainer_of_transformers(dataset, tmp_path):
    pytest.importorskip("accelerate")
    run = on_two_ranks("with_hugging_face", dataset, tmp_path)
    assert not run.returncode and "Both ranks are done." in run.stdout, run.stderr


def test_torchrun(dataset, tmp_path):
    run = on_two_ranks("on_two_ranks", dataset, tmp_path)
    assert run.returncode and "ZeroDivisionError" in run.stderr, run.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for ours, theirs in zip(first["epochs"], second["epochs"], strict=True):
        assert len(ours) == len(theirs) == 6 and sorted(r for rows in ours + theirs for r in rows) == list(range(41))
    assert first["seeds"] == second["seeds"] and len(set(first["seeds"])) == 2
    assert first["steps"] == second["steps"] == [6, 11]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("checkpoint, done, seed", [("step=8", 57, None), ("step=6", 41, None), ("end-step=6", 41, 0)])
def test_lightning_trains_validates_and_resumes(dataset, tmp_path, checkpoint, done, seed):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.trained, self.validated = torch.nn.Linear(48, 3), [], []

        def training_step(self, batch):
            self.trained += ids([batch])
            return torch.nn.functional.cross_entropy(self.layer(batch["image"].flatten(1)), batch["label"])

        def validation_step(self, batch):
            self.validated += ids([batch])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(callbacks=None, **options):
        model, quiet = Model(), {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=3, callbacks=callbacks, enable_checkpointing=bool(callbacks), **quiet
        )
        loaders = [Loader(dataset, train(4), batch_size=8, shuffle=shuffle, seed=seed) for shuffle in (True, False)]
        trainer.fit(model, *loaders, **options)
        return model

    saver = lightning.callbacks.ModelCheckpoint
    unbroken = fit(
        [saver(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2), saver(tmp_path, "end-{step}", save_top_k=-1)]
    )
    assert sorted(unbroken.trained) == sorted([*range(41)] * 3) and unbroken.validated[16:] == [*range(41)] * 3
    assert fit(ckpt_path=tmp_path / f"{checkpoint}.ckpt").trained == unbroken.trained[done:]
