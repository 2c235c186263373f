"""`error_column=`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
from ray.data.preprocessors import Chain, LabelEncoder
from torchvision.transforms import v2

from preprocessors import Boxes, Encode, ExtraImage, KeyPoints, Mask, Pipeline, TorchVisionPreprocessor, predict
from preprocessors.ray_data import batches
from preprocessors.ray_data.steady_types import SteadyTypes
from tensor_extension import is_ragged_type, to_arrow, to_numpy
from tests.pictures import encoded, evaluation, noise, train
from tests.ray_data import halves
from tests.ray_data.support import column

GOOD = [encoded(noise(20, 30, seed=i), "JPEG") for i in range(3)]
MIXED = [b"junk", GOOD[0], None, GOOD[1], GOOD[2][:-40], GOOD[2]]
IMAGES = Pipeline(evaluation(8))(GOOD).numpy()
KINDS = {
    "dict": lambda columns: {name: np.array(values, object) for name, values in columns.items()},
    "pandas": lambda columns: pd.DataFrame(columns, index=np.arange(len(columns["image"]))[::-1]),
    "arrow": pa.table,
}


def marking(transform=None, columns=("image",), **options):
    return TorchVisionPreprocessor(columns, transform or evaluation(8), error_column="error", **options)


def cells(batch, name):
    if not isinstance(batch, pa.Table):
        return list(batch[name])
    return (
        list(to_numpy(batch[name])) if isinstance(batch[name].type, pa.BaseExtensionType) else batch[name].to_pylist()
    )


def assert_marked(images, errors, expected=IMAGES):
    assert [image is None for image in images] == [error is not None for error in errors] == [True, False] * 3
    np.testing.assert_array_equal(np.stack(images[1::2]), expected)


def blocks(files=MIXED):
    """Only bad rows, then some, then none."""
    table = pa.table({"image": files, "row_id": range(6), "name": list("aabbab")})
    return ray.data.from_arrow([table[:1], table[1:5], table[5:]])


@pytest.mark.parametrize("kind", KINDS)
def test_a_junk_upload_fails_alone(kind):
    preprocessor = marking()
    result = preprocessor.transform_batch(KINDS[kind]({"image": MIXED, "n": range(6)}))
    assert_marked(cells(result, "image"), cells(result, "error"))
    assert cells(result, "n") == list(range(6)) and preprocessor.skipped == 0
    assert "Row 2 of the batch, column 'image': It holds no image" in cells(result, "error")[2]
    alone, good = (preprocessor.transform_batch(KINDS[kind]({"image": files})) for files in ([b"junk"], GOOD))
    assert cells(alone, "image") == [None] and "Row 0" in cells(alone, "error")[0]
    assert cells(good, "error") == [None] * 3 and np.array_equal(cells(good, "image"), IMAGES)
    assert kind != "arrow" or alone.schema == good.schema


def annotated(files):
    count = len(files)
    return pa.table(
        {
            "image": pa.array(files, pa.binary()),
            "label": [1] * count,
            "boxes": [[[1.0, 2, 9, 8]]] * count,
            "labels": [["cat"]] * count,
            "points": to_arrow(np.ones((count, 2, 3), np.float64)),
            "classes": [encoded(np.full((20, 30), 300, np.uint16))] * count,
            "instances": to_arrow(np.ones((count, 1, 20, 30), bool)),
            "depth": to_arrow(np.ones((count, 20, 30, 2), np.float32)),
            "twin": GOOD[:1] * count,
        }
    )


TARGETS = {
    "boxes": Boxes("XYXY"),
    "points": KeyPoints(),
    "classes": Mask(),
    "instances": Mask(instances=True),
    "depth": ExtraImage(),
    "twin": ExtraImage(colour=True),
}
CASES = {
    "targets": {"transform": train(8), "targets": TARGETS, "params_column": "params"},
    "views": {"transform": {"a": train(8), "b": v2.Compose([v2.Resize(4), Encode("PNG")])}, "targets": TARGETS},
    "two draws": {"transform": train(8), "columns": ["image"] * 2, "output_columns": ["a", "b"], "targets": {}},
    "crops": {"transform": v2.FiveCrop(8), "targets": {}},
    "mixing": {"transform": train(8), "batch_transform": v2.MixUp(num_classes=3), "targets": {}},
}


@pytest.mark.parametrize("case", CASES)
def test_bad_rows_have_the_types_of_good_ones_also_after_two_halves(case):
    preprocessor, table = marking(**CASES[case], seed=0), annotated(MIXED).append_column("row_id", [range(6)])
    skipping = TorchVisionPreprocessor(**{"columns": ["image"]} | CASES[case], seed=0, on_error="skip")
    expected, good = skipping.transform_batch(table), table.take([1, 3, 5])
    results = [
        name
        for name in expected.column_names
        if name in preprocessor.get_output_columns() or name not in good.schema.names
    ]

    def in_halves(rows):
        feeder = preprocessor.stages.feeder
        done = halves.wire_format.receive(feeder, halves.send(preprocessor, rows))()
        return SteadyTypes(feeder, lambda done, _: done.merged())(done, torch.device("cpu"))

    for run in preprocessor.transform_batch, in_halves:
        mixed, bad = run(table), run(table.take([0, 2]))
        assert mixed.schema == bad.schema == run(good).schema
        assert mixed.take([1, 3, 5]).select(expected.column_names).equals(expected)
        assert {(mixed[name].null_count, bad[name].null_count) for name in results} == {(3, 2)}


def test_a_bad_target_or_tensor_marks_its_row():
    table = annotated(GOOD[:1]).set_column(2, "boxes", [[[[1.0, 2, np.nan, 8]]]]).set_column(5, "classes", [[b"junk"]])
    result = marking(train(8), targets=TARGETS).transform_batch(table)
    assert "NaN" in result["error"][0].as_py() and result["image"].type.shape == (3, 8, 8)
    assert all(result[name].null_count and result[name].type != pa.null() for name in TARGETS)
    pixels = pa.table({"image": to_arrow([noise(5, 6).astype(np.float32), None])})
    flip = marking(v2.RandomHorizontalFlip())
    assert flip.transform_batch(pixels[1:]).schema == flip.transform_batch(pixels[:1]).schema


def test_sizes_that_follow_the_source_are_variable_even_where_they_match():
    preprocessor = marking({"any": v2.Resize(10), "one": v2.CenterCrop(4)}, targets={"classes": Mask()})
    table = annotated(MIXED).select(["image", "classes"])
    bad, good, mixed = (preprocessor.transform_batch(rows) for rows in (table[:1], table[1:2], table))
    assert bad.schema == good.schema == mixed.schema
    assert [field.name for field in good.schema if is_ragged_type(field.type)] == ["any", "any_classes"]
    assert_marked(cells(mixed, "any"), cells(mixed, "error"), Pipeline(v2.Resize(10))(GOOD))


@pytest.mark.parametrize(
    "last",
    [v2.RandomApply([v2.CenterCrop(4)]), v2.RandomResize(4, 30), v2.RandomRotation(40, expand=True)],
    ids=["a choice", "a resize", "a turn"],
)
def test_so_are_sizes_that_are_drawn(last):
    table = pa.table({"image": GOOD[:1]})
    assert is_ragged_type(marking(v2.Compose([v2.CenterCrop(8), last])).transform_batch(table)["image"].type)
    assert marking(v2.Compose([last, v2.CenterCrop(4)])).transform_batch(table)["image"].type.shape == (3, 4, 4)


def test_a_choice_among_resizes_is_fixed_only_if_they_agree():
    for side in 4, 5:
        choice = v2.RandomChoice([v2.Resize((4, 4)), v2.Resize((side, side), v2.InterpolationMode.BICUBIC)])
        result = marking(choice).transform_batch(pa.table({"image": GOOD[:1]}))
        assert is_ragged_type(result["image"].type) == (side == 5)


def test_inverse_passes_over_bad_rows():
    preprocessor = marking(v2.Resize((40, 60)), targets={"boxes": Boxes("XYXY")}, params_column="params")
    result = preprocessor.transform_batch(annotated(MIXED).select(["image", "boxes"]))
    boxes = cells(preprocessor.inverse(result), "boxes")
    assert_marked(boxes, cells(result, "error"), [[[1, 2, 9, 8]]] * 3)
    assert cells(preprocessor.inverse(result[:1]), "boxes") == [None]


def test_inverse_gives_bad_rows_alone_the_types_of_good_ones():
    preprocessor = marking(v2.Resize((40, 60)), targets=TARGETS, params_column="params")
    result = preprocessor.transform_batch(annotated(MIXED))
    found = {"lists": [[[1, 2, 9, 8]]] * 6, "fixed": to_arrow(np.float64([[[1, 2, 9, 8]]] * 6))}
    result = batches.with_columns(result, {"lists": pa.array(found["lists"]), "fixed": found["fixed"]})
    for targets in None, dict.fromkeys(found, Boxes("XYXY")):
        bad, good = (preprocessor.inverse(rows, targets=targets) for rows in (result[:1], result[1:2]))
        assert bad.schema == good.schema and all(bad[name].null_count for name in targets or TARGETS)


def test_a_row_keeps_its_first_cause_along_a_chain():
    chain = Chain(marking(v2.Resize(12)), marking(v2.Compose(evaluation(8).transforms[2:]), layout="CHW"))
    result = chain.transform_batch(pa.table({"image": MIXED}))
    assert_marked(cells(result, "image"), cells(result, "error"))
    assert result["error"] == marking().transform_batch(pa.table({"image": MIXED}))["error"]


def test_other_faults_are_still_raised(caplog):
    def picky(image):
        raise KeyError("no face")

    with pytest.raises(KeyError, match="no face"):
        marking(picky).transform_batch({"image": MIXED})
    assert list(marking(picky).transform_batch({"image": [b"junk"]})["image"]) == [None] and "no face" in caplog.text
    with pytest.raises(OSError, match="cannot be opened"):
        marking().transform_batch({"image": ["unknown://store/a.jpg"]})
    for use, message in [
        (lambda: marking(on_error="skip"), "cannot go with on_error='skip'"),
        (lambda: marking(params_column="error"), "a column of its own"),
        (lambda: marking().transform_batch({"image": GOOD, "error": [0.1] * 3}), "a column that is not text"),
        (lambda: marking().transform_batch(np.array(GOOD, object)), "Pass a dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            use()


def through_parquet(dataset, folder):
    dataset.write_parquet(folder)
    schemas = [pq.read_schema(file) for file in folder.iterdir()]
    assert len(schemas) > 1 and all(schema == schemas[0] for schema in schemas)
    return ray.data.read_parquet(folder).materialize()


@pytest.mark.usefixtures("ray_cluster")
def test_every_block_of_a_dataset_has_one_schema(tmp_path):
    result = through_parquet(marking().transform(blocks()), tmp_path)
    assert_marked(column(result), column(result, "error"))
    assert marking().transform(blocks([b"junk"] * 6)).count() == 6


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_model_gets_only_good_rows(tmp_path, device):
    def model(images):
        return {"corner": images[:, :, 0, 0], "rows": [len(images)] * len(images)}

    dataset, options = blocks(), {"device": device, "batch_size": 1 if device == "cuda" else 4}
    chain = Chain(marking(), LabelEncoder("name").fit(dataset))
    result = through_parquet(predict(dataset, model, preprocessor=chain, **options), tmp_path)
    corners = column(result, "corner")
    assert [corner is None for corner in corners] == [bool(error) for error in column(result, "error")]
    np.testing.assert_allclose(np.stack(corners[1::2]), IMAGES[:, :, 0, 0], atol=1e-5)
    assert column(result, "rows") == ([None, 2, None, 2, None, 1] if device == "cpu" else [None, 1] * 3)
    assert column(result, "name") == [0, 0, 1, 1, 0, 1]


@pytest.mark.usefixtures("ray_cluster")
def test_a_block_of_missing_paths_keeps_their_column(tmp_path):
    (tmp_path / "a.jpg").write_bytes(GOOD[0])
    paths = pa.array([str(tmp_path / "a.jpg")])
    for own in [paths, pa.nulls(1)], [paths.dictionary_encode()]:
        dataset = ray.data.from_arrow([pa.table({"image": each}) for each in own])
        result = predict(dataset, torch.nn.Flatten(), preprocessor=marking())
        tables = list(result.iter_batches(batch_size=None, batch_format="pyarrow"))
        assert [table["image"].type for table in tables] == [own[0].type] * len(own)
