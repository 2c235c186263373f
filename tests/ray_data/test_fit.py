"""`FitNormalize`, against NumPy's float64 sums of torchvision's pixels."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import ray
import torch
from ray.data.preprocessor import PreprocessorNotFittedException
from ray.data.preprocessors import Chain, LabelEncoder
from ray.train import Checkpoint
from torchvision.transforms import v2

from preprocessors import FitNormalize, Loader, Pipeline, TorchVisionPreprocessor, predict
from preprocessors.ray_data import checkpoints
from preprocessors.ray_data.fitting import Moments
from preprocessors.ray_train import recipe
from tests.pictures import class_folder, decoded, encoded, noise
from tests.ray_data.support import column
from tests.ray_train import support

# The larger images are the darker ones, so that a mean of the images' means would be far off.
FILES = [encoded(noise(8 + 9 * i, 20, seed=i) // np.uint8([i + 1, 2, 3])) for i in range(6)]
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def rows(files=FILES):
    table = pa.table({"image": files, "name": ["ab"[i % 2] for i in range(len(files))], "row_id": range(len(files))})
    return ray.data.from_arrow([table[:1], table[1:]])


def statistics(images):
    pixels = np.concatenate([np.asarray(image, np.float64).reshape(len(image), -1) for image in images], axis=1)
    return pixels.mean(axis=1), pixels.std(axis=1)


@pytest.mark.usefixtures("ray_cluster")
def test_every_pixel_that_reaches_the_step_counts_alike_and_the_values_travel():
    step, before = FitNormalize(), v2.Compose([v2.RandomInvert(1), *FLOATS])
    transform = v2.Compose([before, step, v2.CenterCrop(4)])
    preprocessor = TorchVisionPreprocessor(["image"], transform, error_column="error")
    assert preprocessor.fit(rows([*FILES, b"junk"])) is preprocessor and preprocessor.skipped == 0
    np.testing.assert_allclose((step.mean, step.std), statistics(Pipeline(before)(FILES)), rtol=1e-12)
    np.testing.assert_allclose((step.mean, step.std), statistics(before(decoded(file)) for file in FILES), rtol=1e-6)
    assert preprocessor.stats_ == {"mean": step.mean, "std": step.std}

    plain = Pipeline(v2.Compose([before, v2.Normalize(step.mean, step.std), v2.CenterCrop(4)]))
    assert preprocessor.explain().count("pass from") == plain.explain().count("pass from")
    assert torch.equal(Pipeline(transform)(FILES), plain(FILES))
    np.testing.assert_allclose(transform(decoded(FILES[0])), plain(FILES)[0], atol=1e-5)
    stored = [type(preprocessor).deserialize(preprocessor.serialize()), pickle.loads(pickle.dumps(preprocessor))]
    step.mean = []
    for copy in stored:
        assert np.array_equal(copy.transform_batch({"image": FILES})["image"], plain(FILES))


@pytest.mark.usefixtures("ray_cluster")
def test_in_a_chain_it_sees_what_the_members_before_it_made():
    shrink = TorchVisionPreprocessor(["image"], v2.CenterCrop((6, 5)))
    views = {"plain": v2.Compose(FLOATS), "dark": v2.Compose([*FLOATS, torch.square, FitNormalize()])}
    chain = Chain(
        shrink, TorchVisionPreprocessor(["image"], views, batch_transform=FitNormalize()), LabelEncoder("name")
    )
    result = Chain.deserialize(chain.fit(rows()).serialize()).transform(rows()).materialize()
    both = statistics(column(result, "plain") + column(result, "dark"))
    np.testing.assert_allclose(both, [[0] * 3, [1] * 3], atol=1e-5)
    assert column(result, "name") == [0, 1] * 3


@pytest.mark.usefixtures("ray_cluster")
def test_random_steps_give_the_same_values_every_time_and_a_constant_channel_is_only_shifted():
    steps = [FitNormalize(), FitNormalize()]
    for step in steps:
        transform = v2.Compose([v2.RandomCrop(5), *FLOATS, step])
        recipe.fit(TorchVisionPreprocessor(["image"], transform, mode="RGBA"), rows())
    np.testing.assert_allclose(steps[0].mean, steps[1].mean, rtol=1e-12)
    assert (steps[0].mean[3], steps[0].std[3]) == (1, 1)


@pytest.mark.usefixtures("ray_cluster")
def test_a_trainer_fits_every_step_on_train_and_keeps_it_in_checkpoints(tmp_path):
    shared, own = FitNormalize(), FitNormalize()

    def cropping(size, step):
        return TorchVisionPreprocessor(
            ["image"], v2.Compose([v2.CenterCrop(size), *FLOATS, step]), error_column="error"
        )

    by_name = {"valid": cropping(4, shared), "test": cropping(4, own), "train": cropping(8, shared)}
    datasets = {"valid": rows(FILES[4:]), "test": rows(FILES[4:]), "train": rows([*FILES, b"junk"])}
    support.trainer(by_name, **datasets)._plan()
    for step, size in (shared, 8), (own, 4):
        expected = statistics(Pipeline(v2.Compose([v2.CenterCrop(size), *FLOATS]))(FILES))
        np.testing.assert_allclose((step.mean, step.std), expected, rtol=1e-12)
    (batch,) = support.batches(support.shard(by_name["train"], datasets["train"]))
    assert len(batch["image"]) == 6
    np.testing.assert_allclose(statistics(batch["image"]), [[0] * 3, [1] * 3], atol=1e-5)

    checkpoint = Checkpoint.from_directory(tmp_path)
    checkpoints.add_to(checkpoint, ray.cloudpickle.dumps(by_name), {}, report=0, rank=0)
    assert checkpoints.preprocessors_in(checkpoint)["test"].torchvision_transform.transforms[-1].std == own.std


def test_the_sums_lose_no_digits_and_grey_counts_in_every_channel():
    torch.manual_seed(0)
    images = [1e8 + torch.rand(channels, 5, 6 + channels, dtype=torch.float64) for channels in (1, 3)]
    total, kept = Moments.of(images[0]).joined(Moments.of(images[1])), images[0].clone()
    mean, std = statistics([images[0].expand(3, -1, -1), images[1]])
    np.testing.assert_allclose((total.mean, np.sqrt(total.squares / total.pixels)), (mean, std), rtol=1e-7)
    assert kept.min() >= 1e8
    with pytest.raises(ValueError, match=r"images of \[3, 4\] channels"):
        total.joined(Moments.of(torch.ones(4, 2, 2)))


@pytest.mark.usefixtures("ray_cluster")
def test_it_cannot_run_before_it_is_fitted(tmp_path):
    transform = v2.Compose([*FLOATS, FitNormalize()])
    preprocessor = TorchVisionPreprocessor(["image"], transform, on_error="skip")
    assert "FitNormalize" in preprocessor.explain()
    for use in (
        lambda: preprocessor.transform(rows()),
        lambda: preprocessor.transform_batch({"image": FILES}),
        lambda: predict(rows(), torch.nn.Flatten(), preprocessor=preprocessor),
    ):
        with pytest.raises(PreprocessorNotFittedException):
            use()
    hidden = TorchVisionPreprocessor(["image"], v2.RandomApply([transform]))
    for use in (
        lambda: transform(decoded(FILES[0])),
        lambda: Pipeline(transform, on_error="skip")(FILES),
        lambda: next(iter(Loader(class_folder(tmp_path), transform, batch_size=2))),
        lambda: hidden.fit(rows()),
    ):
        with pytest.raises(ValueError, match=r"FitNormalize has no mean and std yet. Call fit"):
            use()
    with pytest.raises(ValueError, match="No image reaches FitNormalize"):
        preprocessor.fit(rows().limit(0))
