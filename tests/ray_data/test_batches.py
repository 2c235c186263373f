"""`transform_batch`, and programs written for Ray's own class."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pytest
import ray.data.preprocessors
import torch
from ray import cloudpickle
from ray.data.preprocessor import SerializablePreprocessorBase
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors import BadRowError, TorchVisionPreprocessor
from tensor_extension import to_arrow, to_numpy
from tests.pictures import chw, distinct, encoded, evaluation, noise, train

IMAGES = np.stack([noise(32, 40, seed=i) for i in range(3)])
EXPECTED = np.stack([evaluation()(chw(image)) for image in IMAGES])
FILES = [encoded(image) for image in IMAGES]


def permute(tensor):
    return tensor.permute(2, 0, 1)


def rows_of(column):
    return np.stack(to_numpy(column) if isinstance(column, pa.ChunkedArray) else [np.asarray(row) for row in column])


@pytest.mark.parametrize(
    "batch",
    [
        {"image": IMAGES},
        {"image": IMAGES.transpose(0, 3, 1, 2)},
        {"image": FILES},
        {"image": np.array([{"bytes": data, "path": None} for data in FILES])},
        {"image": [PIL.Image.fromarray(image) for image in IMAGES]},
        pd.DataFrame({"image": list(IMAGES)}, index=[7, 8, 9]),
        pd.DataFrame({"image": pd.array(FILES, pd.ArrowDtype(pa.binary()))}),
        pa.table({"image": to_arrow(IMAGES)}).to_pandas(),
        pa.table({"image": pa.chunked_array([to_arrow(IMAGES[:1]), to_arrow(IMAGES)[1:]])}),
        pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES)}),
        pa.table({"image": to_arrow(IMAGES, ragged=True)}),
        pa.table({"image": pa.array(IMAGES.tolist(), pa.list_(pa.list_(pa.list_(pa.uint8()))))}),
        pa.table({"image": [b"", *FILES]})[1:],
        pa.table({"image": [{"bytes": data, "path": "elsewhere.png"} for data in FILES]}),
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_each_kind_of_batch_and_column(batch):
    result = TorchVisionPreprocessor(["image"], evaluation()).transform_batch(batch)
    assert type(result) is type(batch) and result is not batch
    np.testing.assert_allclose(rows_of(result["image"]), EXPECTED, atol=1e-5)


def test_paths_in_a_struct(tmp_path):
    (tmp_path / "a.png").write_bytes(FILES[0])
    table = pa.table({"image": [{"bytes": None, "path": str(tmp_path / "a.png")}, {"bytes": FILES[1], "path": None}]})
    result = TorchVisionPreprocessor(["image"], evaluation()).transform_batch(table)
    np.testing.assert_allclose(rows_of(result["image"]), EXPECTED[:2], atol=1e-5)


def test_a_v2_transform_reaches_every_image_column():
    result = TorchVisionPreprocessor(["a", "b"], v2.Resize((8, 8))).transform_batch({"a": IMAGES, "b": IMAGES[::-1]})
    assert np.array_equal(result["a"][0], v2.Resize((8, 8))(chw(IMAGES[0])))
    assert np.array_equal(result["a"], result["b"][::-1])


@pytest.mark.parametrize("options", [{"transform": train()}, {"transform": train(), "batched": True}])
def test_views_and_rows_are_drawn_apart(options):
    preprocessor = TorchVisionPreprocessor(["x", "x"], output_columns=["a", "b"], seed=0, **options)
    result = preprocessor.transform_batch({"x": IMAGES[[0] * 32]})
    assert list(result) == ["x", "a", "b"] and distinct([*result["a"], *result["b"]]) == 64


def test_skipping_keeps_every_column_aligned():
    columns = {"a": [FILES[0], b"junk", FILES[1], FILES[2]], "b": [FILES[0], FILES[0], None, FILES[2]]}
    table = pa.table({**columns, "n": pa.array([None, 1, 2, 3], pa.int8()), "row_id": [10, 11, 12, 13]})
    with pytest.raises(BadRowError, match="Row 11, column 'a'"):
        TorchVisionPreprocessor(["a", "b"], evaluation()).transform_batch(table)
    preprocessor = TorchVisionPreprocessor(["a", "b"], evaluation(), on_error="skip")
    for batch in (table, table.to_pandas(), table.to_pydict()):
        result = preprocessor.transform_batch(batch)
        assert np.array(result["row_id"]).tolist() == [10, 13]
        for name in columns:
            np.testing.assert_allclose(rows_of(result[name]), EXPECTED[[0, 2]], atol=1e-5)
    assert preprocessor.skipped == 6
    assert preprocessor.transform_batch(table)["n"].equals(pa.chunked_array([pa.array([None, 3], pa.int8())]))
    assert len(preprocessor.transform_batch(table[1:3])) == len(preprocessor.transform_batch(table[:0])) == 0


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
@pytest.mark.parametrize(
    ("transform", "batched"),
    [
        (v1.ToTensor(), False),
        (permute, False),
        (v1.Lambda(permute), False),
        (lambda image: v1.ToTensor()(image), False),
        (lambda image: image.sum(dim=2), False),
        (lambda image: image.numpy().transpose(2, 0, 1), False),
        (v1.Compose([lambda image: image[2:9], v1.ToTensor()]), False),
        (v1.Compose([v1.ToTensor(), v1.CenterCrop(9), v1.Normalize([0.5], [0.2])]), False),
        (v1.Compose([v1.Lambda(permute), v1.CenterCrop(9)]), False),
        (v1.Compose([lambda batch: batch.permute(0, 3, 1, 2), v1.CenterCrop(9)]), True),
    ],
)
def test_programs_for_rays_class_give_what_they_gave(transform, batched, dtype):
    theirs = ray.data.preprocessors.TorchVisionPreprocessor(["image"], transform, batched=batched)
    ours = TorchVisionPreprocessor(["image"], transform, batched=batched)
    assert repr(ours) == repr(theirs)
    result, expected = (p.transform_batch({"image": IMAGES.astype(dtype)})["image"] for p in (ours, theirs))
    np.testing.assert_allclose(result, expected, atol=1e-5, strict=True)


def test_a_function_that_leaves_its_layout_open_must_state_it():
    def run(**options):
        transform = v2.Compose([lambda image: image.flip(0), v2.CenterCrop(8)])
        return TorchVisionPreprocessor(["image"], transform, **options).transform_batch({"image": IMAGES})["image"][0]

    with pytest.raises(ValueError, match=r"callable_layout='HWC' or callable_layout='CHW'"):
        run()
    assert np.array_equal(run(callable_layout="CHW"), v2.CenterCrop(8)(chw(IMAGES[0]).flip(0)))
    assert np.array_equal(run(callable_layout="HWC"), v2.CenterCrop(8)(chw(IMAGES[0]).flip(1)))


def test_batch_transform_receives_nchw_whatever_is_stored():
    preprocessor = TorchVisionPreprocessor(["image"], batch_transform=lambda batch: batch[:, :1])
    assert np.array_equal(preprocessor.transform_batch({"image": IMAGES})["image"][:, 0], IMAGES[..., 0])


def test_an_opening_function_cannot_write_into_the_column():
    images = IMAGES.copy()
    TorchVisionPreprocessor(["image"], lambda image: permute(image.zero_())).transform_batch({"image": images})
    assert np.array_equal(images, IMAGES)


def test_serialisation():
    class Mine(TorchVisionPreprocessor):
        pass

    original = Mine(["image"], v2.Compose([train(), lambda x: x + 1]), ["out"], seed=4)
    data = original.serialize()
    copy = SerializablePreprocessorBase.deserialize(data)
    assert data.startswith(b"CPKL:") and type(copy) is Mine and copy.output_columns == ["out"]
    assert np.array_equal(*(p.transform_batch({"image": IMAGES})["out"] for p in (original, copy)))
    plain = pickle.loads(pickle.dumps(TorchVisionPreprocessor(["image"], v1.ToTensor())))
    assert plain.transform_batch({"image": noise(32, 32)})["image"].shape == (32, 1, 32, 3)
    assert plain.transform_batch(IMAGES).shape == (3, 3, 32, 40)


def test_a_fresh_process_deserialises_without_importing_us_first():
    script = (
        "import sys; from ray.data.preprocessor import SerializablePreprocessorBase as Base;"
        "assert Base.deserialize(sys.stdin.buffer.read()).columns == ['x']"
    )
    subprocess.run(
        [sys.executable, "-c", script], input=TorchVisionPreprocessor(["x"], train()).serialize(), check=True
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_columns": ["a", "b"]}, "length of columns"),
        ({"columns": ["image", "image"]}, "its own in output_columns"),
        ({"columns": []}, "list of names"),
        ({"transform": None}, "nothing to do"),
        ({"batched": True, "batch_transform": train()}, "Drop it"),
        ({"epoch": 0.5}, "epoch must be"),
        ({"num_gpus": 1}, "need device='cuda'"),
        ({"decoder": "gpu"}, "need device='cuda'"),
        ({"device": "cuda:1"}, "Ray chooses"),
        ({"device": "cuda", "num_gpus": 0}, "each actor's share"),
        ({"device": "cuda", "compute": ray.data.TaskPoolStrategy()}, "ActorPoolStrategy"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"mode": "BGR"}, "mode"),
    ],
)
def test_contradictory_options_fail_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        TorchVisionPreprocessor(**{"columns": ["image"], "transform": train(), **arguments})


def test_a_result_that_is_no_array_is_refused():
    with pytest.raises(ValueError, match="returned a str"):
        TorchVisionPreprocessor(["image"], lambda image: "no").transform_batch({"image": IMAGES})


def test_a_step_may_be_a_method_of_the_object_that_holds_the_preprocessor():
    class Halving(TorchVisionPreprocessor):
        def __init__(self, divisor):
            super().__init__(["image"], v2.Compose([v2.ToImage(), self.divide]))
            self.divisor = divisor

        def divide(self, image):
            return image // self.divisor

    transform = cloudpickle.loads(cloudpickle.dumps(Halving(2).torchvision_transform))  # as it goes to a task
    copy = transform.transforms[1].__self__
    assert np.array_equal(copy.transform_batch(IMAGES), IMAGES.transpose(0, 3, 1, 2) // 2)


def test_seeding_torch_again_repeats_a_call():
    def call():
        torch.manual_seed(0)
        return preprocessor.transform_batch(IMAGES)

    preprocessor = TorchVisionPreprocessor(["image"], train())
    assert np.array_equal(call(), call()) and not np.array_equal(call(), preprocessor.transform_batch(IMAGES))
