"""The same objects through the preprocessor, `predict` and the trainer's two routes."""

import numpy as np
import pytest
import ray
import torch

from preprocessors import Pipeline, TorchVisionPreprocessor, predict, read_image_folder
from tests.pictures import class_folder, distinct, noise
from tests.ray_data.support import column
from tests.ray_train.support import batches, by_row, shard

transformers = pytest.importorskip("transformers")
A = pytest.importorskip("albumentations")
pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.mark.parametrize("model", ["Bit", "Donut"])
def test_a_processor_gives_its_pixel_values_everywhere(model, tmp_path):
    processor = getattr(transformers, f"{model}ImageProcessor")(size={"height": 16, "width": 16}, crop_size=12)
    dataset, preprocessor = read_image_folder(class_folder(tmp_path)), TorchVisionPreprocessor(["image"], processor)
    wanted = Pipeline(processor)(sorted(tmp_path.glob("*/*")))
    assert np.array_equal(column(preprocessor.transform(dataset), "image"), wanted)
    predictions = predict(dataset, torch.nn.Flatten(), preprocessor=preprocessor)
    assert np.array_equal(column(predictions, "prediction"), wanted.flatten(1))
    for in_tasks in False, True:
        rows = by_row(batches(shard(preprocessor, dataset, in_tasks=in_tasks)))
        assert torch.equal(torch.stack([rows[row]["image"] for row in range(12)]), wanted)


def test_albumentations_draws_apart_in_tasks_and_repeats_with_a_seed():
    transform = A.Compose([A.RandomCrop(12, 12), A.GaussNoise(p=1)])
    dataset = ray.data.from_items([{"image": noise(20, 20), "row_id": row} for row in range(8)], override_num_blocks=4)
    first, second = (
        column(TorchVisionPreprocessor(["image"], transform, seed=1, epoch=0).transform(dataset), "image")
        for _ in range(2)
    )
    assert distinct(first) == 8 and first[0].shape == (3, 12, 12) and np.array_equal(first, second)
