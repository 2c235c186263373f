"""A retry repeats its draws, and no two executions share theirs."""

import os

import numpy as np
import pytest
import ray
import torch
from ray.data.expressions import col
from torchvision.transforms import v2

from preprocessors import Pipeline, TorchVisionPreprocessor
from tests.pictures import distinct, noise, train
from tests.ray_data.support import column, copies


def never_alike():
    """Two crops of so small a picture are the same once in 75,000 pairs. An angle is continuous."""
    return v2.Compose([train(), v2.RandomRotation(30, v2.InterpolationMode.BILINEAR)])


@pytest.mark.parametrize("seed", [None, 0])
def test_every_kind_of_execution_is_an_epoch(ray_cluster, tmp_path, seed):
    source, preprocessor = copies(1, 4), TorchVisionPreprocessor(["image"], never_alike(), seed=seed)
    dataset = preprocessor.transform(source)
    dataset.write_parquet(str(tmp_path))
    runs = [dataset.materialize(), dataset, *(preprocessor.transform(source).split(1)[0] for _ in range(2))]
    runs.append(ray.data.read_parquet(str(tmp_path)))
    assert distinct(image for run in runs for image in column(run, by="n")) == 20


def test_torchs_seed_repeats_a_job(ray_cluster):
    def run(seed):
        torch.manual_seed(seed)
        transform = v2.Compose([train(), lambda image: image + torch.rand(())])
        return np.stack(column(TorchVisionPreprocessor(["image"], transform).transform(copies(2)), by="n")).tobytes()

    assert run(0) == run(0) != run(1)


def test_a_row_that_comes_twice_draws_twice(ray_cluster):
    rows = ray.data.from_items([{"image": noise(40, 56), "row_id": row} for row in range(4)])
    preprocessor = TorchVisionPreprocessor(["image"], never_alike())
    once = preprocessor.transform(rows)
    assert distinct(column(preprocessor.transform(rows.union(rows)))) == distinct(column(once.union(once))) == 8


@pytest.mark.parametrize(
    "options", [{}, {"compute": ray.data.ActorPoolStrategy(size=1)}, pytest.param({"device": "cuda"}, id="cuda")]
)
def test_no_row_is_lost_when_a_worker_dies_among_blocks_of_random_sizes(ray_cluster, tmp_path, options):
    own = np.random.default_rng()

    def dies_once(image):
        with (tmp_path / "sizes").open("a") as log:
            log.write(f"{image.shape[-1]} {(rows := own.integers(1, 20))} {torch.rand(()).item()}\n")
        if len((tmp_path / "sizes").read_text().splitlines()) == 40:
            os._exit(1)
        return image[:, :rows]

    source = copies(1, 48)
    source.context.target_max_block_size = 4000
    transform = v2.Compose([v2.ToImage(), v2.RandomShortestSize([20, 40, 80, 160]), dies_once])
    dataset = TorchVisionPreprocessor(["image"], transform, batch_size=4, **options).transform(source)
    assert sorted(row["n"] for row in dataset.take_all()) == list(range(48))
    draws = (tmp_path / "sizes").read_text().splitlines()
    assert draws[:40] == draws[40:80]


def test_a_pipeline_in_a_users_stage_draws_apart_in_every_task_and_execution(ray_cluster):
    pipe = Pipeline(never_alike(), seed=0)

    def own(batch):
        return {"image": pipe(batch["image"]).numpy(), "n": batch["n"]}

    dataset = copies(4).map_batches(own)
    assert distinct(image for _ in range(3) for image in column(dataset, by="n")) == 48


@pytest.mark.parametrize("compute", [None, ray.data.ActorPoolStrategy(size=1)])
def test_branches_of_one_execution_are_in_one_epoch(ray_cluster, compute):
    image = noise(40, 56)
    rows = ray.data.from_items([{"image": image, "row_id": row} for row in range(4)])
    first, second = (TorchVisionPreprocessor(["image"], train(), seed=0, compute=each) for each in (compute, None))
    branches = [first.transform(rows.filter(expr=half)) for half in (col("row_id") < 2, col("row_id") >= 2)]
    joined = branches[0].union(branches[1])
    whole = second.transform(rows)
    for _ in range(2):
        assert np.array_equal(column(joined.materialize()), column(whole))


def test_a_job_on_actors_fails_if_it_skips_every_row(ray_cluster):
    pool = ray.data.ActorPoolStrategy(size=1)
    preprocessor = TorchVisionPreprocessor(["image"], train(), on_error="skip", compute=pool)
    with pytest.raises(Exception, match="Every row was skipped"):
        preprocessor.transform(ray.data.from_items([{"image": b"no image"}] * 2)).materialize()
