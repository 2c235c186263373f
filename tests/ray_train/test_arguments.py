import shutil

import pytest
import ray.train.torch
from ray.data.preprocessors import StandardScaler
from ray.train import DataConfig, ScalingConfig

from preprocessors import TorchTrainer, TorchVisionPreprocessor, pack, read_image_folder
from preprocessors.loader.ranks import Ranks
from preprocessors.ray_train.cpus import leaving_cpus
from preprocessors.ray_train.fused import FusedShard
from tests.pictures import evaluation, train
from tests.ray_train.support import batches, by_row, shard, trainer

pytestmark = pytest.mark.usefixtures("ray_cluster")
AUGMENTING, PLAIN = TorchVisionPreprocessor(["image"], train()), TorchVisionPreprocessor(["image"], evaluation())


@pytest.mark.parametrize(
    ("preprocessor", "names", "error", "message"),
    [
        (AUGMENTING, ["train", "valid"], ValueError, "preprocessor={'train': augmenting, 'valid': plain}"),
        ({"train": AUGMENTING, "vaild": PLAIN}, ["train", "valid"], ValueError, "names the dataset 'vaild'"),
        (PLAIN, [], ValueError, "nothing to apply it to"),
        (train(), ["train"], TypeError, "Wrap a transform"),
        (StandardScaler(["label"]), ["valid"], ValueError, "fitted on 'train', and there is none"),
        (TorchVisionPreprocessor(["photo"], train()), ["train"], KeyError, "no column 'photo'"),
    ],
)
def test_mistakes_are_refused_before_a_worker_starts(preprocessor, names, error, message, packed):
    with pytest.raises(error, match=message):
        trainer(preprocessor, **dict.fromkeys(names, packed)).fit()


def test_what_is_no_dataset_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        trainer(PLAIN, train=tmp_path / "absent")
    with pytest.raises(TypeError, match=r"datasets\['train'\]: An image is of type int"):
        trainer(PLAIN, train=[1, 2])
    with pytest.raises(ValueError, match="loader_options cannot set 'rank'"):
        TorchTrainer(lambda: None, loader_options={"rank": 0})


def test_class_lists_must_agree(folder, packed, tmp_path):
    fewer = shutil.copytree(folder, tmp_path / "fewer", ignore=shutil.ignore_patterns("class0"))
    pack(fewer, tmp_path / "packed", progress=False)
    for valid in (fewer, tmp_path / "packed", read_image_folder(fewer).map(lambda row: row)):
        with pytest.raises(ValueError, match=r"classes of 'valid' are not those of 'train'.*Not in both: 'class0'"):
            trainer(PLAIN, train=packed, valid=valid)
    valid = read_image_folder(fewer, classes=["class0", "class1", "class2"])
    rows = by_row(batches(FusedShard(trainer(PLAIN, train=packed, valid=valid)._plan()[0]["valid"], Ranks(), {})))
    assert {int(row["label"]) for row in rows.values()} == {1, 2}


def test_a_dataset_that_is_not_to_be_split_goes_whole_to_every_rank(packed):
    datasets, config = {"train": packed, "valid": packed}, DataConfig(datasets_to_split=["train"])
    made = TorchTrainer(lambda: None, preprocessor=PLAIN, datasets=datasets, dataset_config=config)
    assert isinstance(made, ray.train.torch.TorchTrainer)
    counts = {name: len(by_row(batches(FusedShard(feed, Ranks(1, 2), {})))) for name, feed in made._plan()[0].items()}
    assert counts == {"train": 20, "valid": 41}


def test_workers_leave_ray_data_a_cpu():
    for roomy in (ScalingConfig(num_workers=1), ScalingConfig(num_workers=16), ScalingConfig(use_gpu=True)):
        assert leaving_cpus(roomy) is roomy
    assert leaving_cpus(ScalingConfig(num_workers=2)).num_cpus_per_worker == 0
    with pytest.raises(ValueError, match="leave Ray Data none of the cluster's 2 CPUs"):
        leaving_cpus(ScalingConfig(num_workers=1, resources_per_worker={"CPU": 2}))


@pytest.mark.skipif(not hasattr(ScalingConfig, "max_workers"), reason="This Ray has no elastic training.")
def test_an_elastic_job_starts_as_many_workers_as_under_rays_trainer(monkeypatch):
    for most in (2, 5):
        fixed = leaving_cpus(ScalingConfig(num_workers=(1, most)))
        assert (fixed.num_workers, fixed.num_cpus_per_worker) == ((1, 2), 0)
    monkeypatch.setattr("preprocessors.ray_data.internals.may_add", lambda resource: True)
    assert leaving_cpus(growing := ScalingConfig(num_workers=(1, 5))) is growing


def test_rays_first_train_is_refused(monkeypatch):
    from ray.train.torch.torch_trainer import TorchTrainer as First

    monkeypatch.setattr(ray.train.torch, "TorchTrainer", First)
    with pytest.raises(RuntimeError, match="RAY_TRAIN_V2_ENABLED=0"):
        TorchTrainer(lambda: None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("in_tasks", [False, True])
def test_lightning_validates_on_a_shard(packed, in_tasks):
    lightning, rows = pytest.importorskip("lightning.pytorch"), []

    class Model(lightning.LightningModule):
        def validation_step(self, batch):
            rows.extend(batch["row_id"].tolist())

    quiet = {"logger": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", **quiet).validate(
        Model(), batches(shard(PLAIN, packed, "valid", in_tasks=in_tasks))
    )
    assert rows == list(range(41))
