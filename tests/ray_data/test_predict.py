"""`predict` on the CPU."""

import threading
from collections import OrderedDict, namedtuple
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import ray
import torch
from ray.data.preprocessor import Preprocessor, PreprocessorNotFittedException
from ray.data.preprocessors import Chain, LabelEncoder, StandardScaler
from torchvision.transforms import v2

from preprocessors import Pipeline, TorchVisionPreprocessor, predict, read_image_folder
from preprocessors.ray_data import models
from preprocessors.ray_data.predictions import as_columns, chosen
from tensor_extension import is_ragged_type, to_numpy
from tests.pictures import class_folder, encoded, evaluation, finish, noise
from tests.ray_data.support import column

pytestmark = pytest.mark.usefixtures("ray_cluster")
FILES = [encoded(noise(20 + i, 30, seed=i)) for i in range(6)]
IMAGES = Pipeline(evaluation())(FILES)
EVALUATION = TorchVisionPreprocessor(["image"], evaluation())


def module(forward):
    return type("Model", (torch.nn.Module,), {"forward": lambda self, *inputs: forward(*inputs)})()


def rows(**columns):
    return ray.data.from_arrow(pa.table({"image": FILES, "row_id": np.arange(6), **columns}))


def test_a_module_runs_in_eval_mode_in_the_reading_task_and_is_left_as_it_was(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.BatchNorm2d(3), torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(768, 4)
    )
    dataset = read_image_folder(class_folder(tmp_path))
    result = predict(dataset, model, preprocessor=EVALUATION).materialize()
    assert model.training and result.columns() == ["label", "path", "row_id", "prediction"]
    assert "ReadImageFolder->MapBatches(Predict)" in result.stats()
    expected = model.eval()(Pipeline(evaluation())(sorted(tmp_path.glob("*/*")))).detach()
    np.testing.assert_allclose(column(result, "prediction"), expected, atol=1e-5)


@pytest.mark.parametrize("compute", [None, ray.data.ActorPoolStrategy(size=1)], ids=["tasks", "actors"])
def test_a_function_builds_the_model_once_in_each_worker_and_every_call_is_for_inference(tmp_path, compute):
    class Restless(torch.nn.Module):
        def forward(self, batch):
            seen = torch.is_inference_mode_enabled() and not self.training
            self.train()
            return {"right": [seen] * len(batch), "rows": torch.full([len(batch)], len(batch))}

    def build():
        (tmp_path / str(ray.get_runtime_context().get_worker_id())).touch(exist_ok=False)
        return Restless()

    dataset = ray.data.from_arrow([pa.table({"image": FILES[:4]})] * 5)
    result = predict(dataset, build, preprocessor=EVALUATION, batch_size=2, compute=compute).take_all()
    assert result == [{"right": True, "rows": 2}] * 20


def test_the_model_has_the_threads_of_its_task():
    def threads(images):
        return [torch.get_num_threads()] * len(images)

    for cpus in 1, 2, 1:
        assert column(predict(rows(), threads, preprocessor=EVALUATION, num_cpus=cpus), "prediction") == [cpus] * 6


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.Dropout()

    def embed(self, images):
        return self.dropout(images.flatten(1))


def test_any_callable_is_a_model_and_the_modules_that_it_holds_are_in_eval_mode():
    encoder, cpu = Encoder(), torch.device("cpu")

    class Service:
        def __init__(self, held=encoder):
            self.held = {"encoder": held}

        def __call__(self, images):
            return self.held["encoder"].embed(images)

    def closure(images):
        return encoder.embed(images)

    callables = [
        encoder.embed,
        closure,
        Service(),
        partial(Encoder.embed, encoder),
        partial(torch.flatten, start_dim=1),
    ]
    for model in *callables, Service, partial(Service, encoder), lambda: closure:
        assert torch.equal(models.load(models.publish(model, ["image"]), cpu)(IMAGES), IMAGES.flatten(1))
    assert encoder.training
    with pytest.raises(TypeError, match="takes no arguments, so it is to build one"):
        models.load(models.publish(lambda: None, ["image"]), cpu)


def test_outputs_picks_from_what_the_model_returns():
    def model(images):
        return OrderedDict(hidden_states=(images, images), pooled=images.mean((2, 3)), logits=images[:, 0, 0])

    result = predict(rows(), model, preprocessor=EVALUATION, outputs=["logits", "pooled"]).materialize()
    assert result.columns() == ["row_id", "logits", "pooled"]
    np.testing.assert_allclose(column(result, "pooled"), IMAGES.mean((2, 3)), atol=1e-6)
    for output in namedtuple("Output", "a b")([1], [2]), [{"a": 1, "b": 2}]:
        assert chosen(output, ["b"]) == {"b": [2]}
        with pytest.raises(ValueError, match=r"names 'c', and the model returned only \['a', 'b'\]"):
            chosen(output, ["c"])
    with pytest.raises(ValueError, match="which has no names"):
        chosen(IMAGES, ["logits"])


def test_unlabelled_paths_give_predictions_with_their_paths(tmp_path):
    paths = list(map(str, sorted(class_folder(tmp_path, 3).glob("*/*"))))
    shrink, encoder = TorchVisionPreprocessor(["image"], v2.Resize(20)), LabelEncoder("name")
    encoder.fit(rows(name=list("ababab")))
    dataset, expected = ray.data.from_arrow(pa.table({"image": paths})), Pipeline(evaluation())(paths).flatten(1)
    for members in (encoder, EVALUATION), (shrink, encoder, EVALUATION, encoder):
        result = predict(dataset, torch.nn.Flatten(), preprocessor=Chain(*members)).materialize()
        assert result.columns() == ["image", "prediction"] and column(result, by="image") == paths
        np.testing.assert_allclose(column(result, "prediction", by="image"), expected, atol=1e-5)


def test_hugging_faces_bytes_and_path_give_predictions_with_that_path(tmp_path):
    (on_disk := tmp_path / "1.png").write_bytes(FILES[1])
    cells = [
        {"bytes": FILES[0], "path": "cat.png"},
        {"bytes": None, "path": str(on_disk)},
        {"bytes": b"", "path": "junk"},
    ]
    keeping = TorchVisionPreprocessor(["image"], evaluation(), on_error="skip")
    result = predict(
        ray.data.from_arrow(pa.table({"image": cells})), torch.nn.Flatten(), preprocessor=keeping
    ).take_all()
    assert [row["image"] for row in result] == ["cat.png", str(on_disk)]
    np.testing.assert_array_equal([row["prediction"] for row in result], IMAGES[:2].flatten(1))


def test_a_detector_takes_a_list_and_returns_a_dict_for_each_image():
    def detect(images):
        assert type(images) is list
        return [{"boxes": torch.ones(image.shape[1] - 20, 4), "height": image.shape[1]} for image in images]

    preprocessor = TorchVisionPreprocessor(["image"], v2.ToImage(), ["pixels"], batch_size=1)
    dataset = rows(boxes=pa.array([None, *range(5)], pa.int8()))
    result = predict(dataset, module(detect), preprocessor=preprocessor, as_list=True, prefix="found_").materialize()
    assert result.columns() == ["image", "row_id", "boxes", "found_boxes", "found_height"]
    assert [boxes.shape for boxes in column(result, "found_boxes")] == [(i, 4) for i in range(6)]
    assert column(result, "found_height") == list(range(20, 26)) and column(result) == FILES
    assert result.schema().base_schema.field("boxes").type == pa.int8() and column(result, "boxes")[0] is None
    with pytest.raises(Exception, match=r"\['boxes'\] would replace columns"):
        predict(dataset, module(detect), preprocessor=preprocessor, as_list=True).materialize()


def test_a_chain_runs_on_both_sides_of_the_transform():
    class Doubled(Preprocessor):
        _is_fittable = False

        def _transform_numpy(self, batch):
            return {**batch, "image": batch["image"] * 2}

    dataset = rows(name=list("ababab"), x=[1.0, 3.0] * 3)
    chain = Chain(LabelEncoder("name"), Chain(EVALUATION, StandardScaler(["x"])))
    model = module(lambda images, x: images[:, 0, 0, 0] + x)
    with pytest.raises(PreprocessorNotFittedException):
        predict(dataset, model, preprocessor=chain)
    chain.fit(dataset)
    for factor, preprocessor in enumerate([chain, Chain(chain, Doubled())], start=1):
        result = predict(dataset, model, preprocessor=preprocessor, columns=["image", "x"]).materialize()
        assert result.columns() == ["row_id", "name", "x", "prediction"] and column(result, "name") == [0, 1] * 3
        expected = IMAGES[:, 0, 0, 0].numpy() * factor + [-1, 1] * 3
        np.testing.assert_allclose(column(result, "prediction"), expected, atol=1e-5)


def test_bad_rows_are_skipped_and_bfloat16_reaches_the_model():
    transform = v2.Compose([v2.CenterCrop(4), *finish(torch.bfloat16)])
    preprocessor = TorchVisionPreprocessor(["image"], transform, on_error="skip")
    dataset = rows(image=[FILES[0], b"junk", None, *FILES[3:]])
    result = predict(dataset, torch.nn.Flatten(), preprocessor=preprocessor).materialize()
    assert column(result, "row_id") == [0, 3, 4, 5] and preprocessor.skipped == 2
    assert np.array_equal(column(result, "prediction"), Pipeline(transform)(FILES)[[0, 3, 4, 5]].flatten(1).float())


def test_running_out_of_memory_names_the_batch_size_and_the_largest_image():
    def greedy(images):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    preprocessor = TorchVisionPreprocessor(["image"], v2.ToImage(), batch_size=6)
    with pytest.raises(Exception, match=r"batch of 6 images. The largest is Row 5, column 'image', at 25×30"):
        predict(rows(), module(greedy), preprocessor=preprocessor).materialize()


@pytest.mark.parametrize(
    ("steps", "remedy"), [([v2.Resize((8, 8))], "If it takes floats"), ([v2.ToTensor()], "give the images one size")]
)
def test_a_model_that_fails_is_told_which_step_the_transform_lacks(steps, remedy):
    preprocessor = TorchVisionPreprocessor(["image"], v2.Compose(steps), batch_size=6)
    with pytest.raises(Exception, match=remedy):
        predict(rows(), torch.nn.Conv2d(3, 1, 1), preprocessor=preprocessor).materialize()


def test_a_path_in_place_of_a_dataset_and_misplaced_arguments_get_a_remedy():
    for call in EVALUATION.transform, partial(predict, model=torch.nn.Identity(), preprocessor=EVALUATION):
        with pytest.raises(TypeError, match=r"a Ray Dataset, not a str\. Make one with read_image_folder"):
            call("photos")
    with pytest.raises(ValueError, match="columns come first"):
        TorchVisionPreprocessor(evaluation())
    with pytest.raises(TypeError, match="Did you mean batch_size="):
        TorchVisionPreprocessor(["image"], evaluation(), batchsize=2)


def test_mistakes_fail_on_the_driver():
    locked = torch.nn.Identity()
    locked.lock = threading.Lock()
    for model, options, error, message in [
        (lambda batch=None: batch, {}, TypeError, "may be the model or a function that builds it"),
        (lambda one, other: one, {}, TypeError, r"an argument for each of the columns \['image'\]"),
        (torch.nn.Linear, {}, TypeError, "or none if it builds the model"),
        ("resnet18", {}, TypeError, "must be a callable on a batch"),
        (locked, {}, TypeError, "Pass a function that builds it"),
        (torch.nn.Identity, {"preprocessor": evaluation()}, TypeError, "a Chain that holds one.*Wrap a transform"),
        (torch.nn.Identity, {"concurrency": 2}, TypeError, "no option 'concurrency'. Pass compute="),
        (torch.nn.Identity, {"preprocessor": TorchVisionPreprocessor(["x"], evaluation())}, KeyError, "no column 'x'"),
        (torch.nn.Identity, {"columns": ["image", "y"]}, KeyError, "no column 'y'"),
        (torch.nn.Identity, {"num_gpus": 1}, ValueError, "need device='cuda'"),
    ]:
        with pytest.raises(error, match=message):
            predict(rows(), model, **{"preprocessor": EVALUATION, **options})


def test_outputs_become_columns():
    scores = torch.arange(6.0).view(2, 3)
    assert as_columns(scores[:, 0], 2) == {"prediction": pa.array([0, 3], pa.float32())}
    assert as_columns(list(scores[:, 0]), 2) == {"prediction": pa.array([0, 3], pa.float32())}
    assert as_columns(namedtuple("Output", "name aux")(["a", "b"], None), 2) == {"name": pa.array(["a", "b"])}
    assert is_ragged_type(as_columns(list(scores), 2)["prediction"].type)
    kept = as_columns({"scores": scores}, 2)["scores"]
    scores.zero_()  # as a model that reuses its buffer would
    assert to_numpy(kept).tolist() == [[0, 1, 2], [3, 4, 5]]
    for wrong in (scores.sum(), scores[:1], (scores, scores), {"a": [1]}, None):
        with pytest.raises(ValueError, match="one entry for each row"):
            as_columns(wrong, 2)
