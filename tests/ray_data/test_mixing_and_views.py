"""MixUp, CutMix and several views."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import Pipeline, TorchVisionPreprocessor, predict, read_image_folder
from tensor_extension import to_numpy
from tests.pictures import class_folder, encoded, noise, train
from tests.ray_data.halves import receive, send
from tests.ray_data.support import column

MIX = v2.RandomApply([v2.MixUp(num_classes=3)], 0.7)
VIEWS = {"big": train(16), "small": train(8)}


@pytest.mark.usefixtures("ray_cluster")
def test_in_a_dataset(tmp_path):
    files, dataset = sorted(class_folder(tmp_path).glob("*/*")), read_image_folder(tmp_path, override_num_blocks=2)
    mixer = TorchVisionPreprocessor(["image"], train(), batch_transform=MIX, batch_size=6, seed=1, epoch=0)
    mixed, pipe = mixer.transform(dataset).materialize(), Pipeline(train(), batch_transform=MIX, seed=1)
    halves = [pipe(files[at : at + 6], range(at, at + 6), labels=np.arange(at, at + 6) // 4) for at in (0, 6)]
    for i, name in enumerate(["image", "label"]):
        np.testing.assert_allclose(column(mixed, name), np.concatenate([half[i] for half in halves]), atol=1e-6)
    viewed = TorchVisionPreprocessor(["image"], VIEWS, seed=1, epoch=0).transform(dataset).materialize()
    for name, expected in Pipeline(VIEWS, seed=1)(files).items():
        assert np.array_equal(column(viewed, name), expected)
    with pytest.raises(KeyError, match="'y'"):
        TorchVisionPreprocessor(["image"], train(), batch_transform=MIX, label_column="y").transform(dataset)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"transform": VIEWS}, {"transform": train(), "batch_transform": MIX}])
def test_through_gpu_actors_halves(options):
    table = pa.table(
        {"image": [encoded(noise(20, 30, seed=i)) for i in range(3)], "label": [0, 1, 2], "row_id": [5, 6, 7]}
    )
    preprocessor = TorchVisionPreprocessor(["image"], seed=3, **options)
    expected = preprocessor.transform_batch(table)
    result = receive(preprocessor, send(preprocessor, table, 2), device="cuda")
    assert result.schema == expected.schema
    for name in preprocessor.get_output_columns():
        np.testing.assert_allclose(to_numpy(result[name]), to_numpy(expected[name]), atol=1e-5)


def test_contradictions():
    with pytest.raises(ValueError, match="names its own outputs"):
        TorchVisionPreprocessor(["image"], VIEWS, ["out"])
    with pytest.raises(ValueError, match="take one image column"):
        TorchVisionPreprocessor(["a", "b"], train(), batch_transform=MIX)


@pytest.mark.usefixtures("ray_cluster")
def test_refused_on_the_driver(tmp_path):
    dataset = read_image_folder(class_folder(tmp_path))
    views = {"first": v2.Compose([train(), v2.ToDtype(torch.bfloat16)]), "last": train()}
    with pytest.raises(ValueError, match="bfloat16"):
        TorchVisionPreprocessor(["image"], views).transform(dataset)
    mixer = TorchVisionPreprocessor(["image"], train(), batch_transform=MIX)
    with pytest.raises(ValueError, match="blend each image"):
        predict(dataset, torch.nn.Flatten(), preprocessor=mixer)
