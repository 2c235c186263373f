"""What release 0.2.0 stored still opens, and gives the same rows and pixels."""

import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from ray import cloudpickle
from ray.data.preprocessors import Chain
from ray.train import Checkpoint

from preprocessors import Loader, Pipeline, TorchTrainer, TorchVisionPreprocessor, operation, predict, read_packed
from preprocessors.ray_data import checkpoints
from tests.ray_data.support import RAY
from tests.ray_train.support import batches, shard
from tests.released import programs
from tests.released.programs import ORDERS, augment, rows, with_a_function

FOLDER = Path(__file__).parent / "0.2.0"
STORED = json.loads((FOLDER / "stored.json").read_text())
needs_todays_chain = pytest.mark.skipif(RAY < (2, 55), reason="Ray cannot open the Chain of a later release")


@pytest.mark.parametrize("order", ORDERS)
def test_a_loader_state_resumes(order):
    loader, stored = Loader(FOLDER / "pack", augment(), batch_size=2, **ORDERS[order]), STORED["states"][order]
    loader.load_state_dict(stored["state"])
    loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert rows(loader) == stored["rest"] and rows(loader) == stored["next"]


@pytest.mark.parametrize("order", ORDERS)
def test_a_seed_gives_the_same_order_and_pixels(order):
    loader = Loader(FOLDER / "pack", with_a_function(), batch_size=2, seed=3, **ORDERS[order])
    assert rows(loader) == STORED["seeded"][order]


def test_recorded_parameters_replay():
    images = Pipeline(with_a_function())(programs.pictures()[:3], params=STORED["replay"]["params"])
    assert programs.digest(images) == STORED["replay"]["pixels"]


@pytest.mark.parametrize("name", STORED["preprocessors"])
def test_a_serialised_preprocessor_opens(name):
    opened = TorchVisionPreprocessor.deserialize((FOLDER / f"{name}.preprocessor").read_bytes())
    again = TorchVisionPreprocessor.deserialize(opened.serialize())
    for preprocessor in (opened, again, programs.preprocessors()[name]):
        assert programs.transformed(preprocessor) == STORED["preprocessors"][name]


def test_what_is_stored_today_names_no_inner_module():
    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    registered = operation(layout="HWC", moves_pixels=False)(lambda image: image)
    stored, modules = [*programs.preprocessors().values(), TorchVisionPreprocessor(["image"], registered)], set()
    Noting(io.BytesIO(cloudpickle.dumps(Chain(*stored)))).load()
    assert {module for module in modules if module.startswith("preprocessors")} == {"preprocessors"}


@needs_todays_chain
def test_a_serialised_chain_opens():
    chain = Chain.deserialize((FOLDER / "chain.preprocessor").read_bytes())
    assert programs.transformed(chain) == STORED["preprocessors"]["targets"]


@needs_todays_chain
def test_a_trainer_checkpoint_resumes_and_predicts(ray_cluster):
    checkpoint = Checkpoint.from_directory(FOLDER / "checkpoint")
    chain = TorchTrainer.preprocessors_in(checkpoint)["train"]
    resumed = shard(chain, FOLDER / "pack", position=checkpoints.positions_in(checkpoint)["train"])
    rest, following = list(batches(resumed, 4)), list(batches(resumed, 4))
    assert rows(rest + following) == json.loads((FOLDER / "after_checkpoint.json").read_text())
    assert abs(torch.cat([batch["scaled"] for batch in following]).mean()) < 1e-6
    answers = predict(read_packed(FOLDER / "pack"), torch.nn.Flatten(), preprocessor=checkpoint).take_all()
    assert [row["prediction"].shape for row in answers] == [(3 * 8 * 8,)] * 12
