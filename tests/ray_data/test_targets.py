import json
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import torch
from ray.data.preprocessors import Chain, StandardScaler
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import (
    Boxes,
    ExtraImage,
    KeyPoints,
    Mask,
    TorchVisionPreprocessor,
    operation,
    pack,
    read_packed,
    rule,
)
from preprocessors.errors import BadRowError
from preprocessors.ray_data.batches import cells_of
from tensor_extension import is_ragged_type, to_arrow
from tests.annotated import FOLLOWERS, TARGETS, assert_same, expected, recipe, row
from tests.pictures import encoded, noise
from tests.ray_data import halves

ROWS = [row(seed, count) | {"row_id": seed} for seed, count in enumerate([0, 0, 0, 2, 0, 3, 1, 1, 1])]
FORMATS = ["numpy", "pandas", "pyarrow", "halves", "files"]  # the last two as on a GPU actor, by decoder


def table(rows):
    columns = {name: [each[name] for each in rows] for name in rows[0]}
    return pa.table({name: to_arrow(own) if np.ndim(own[0]) else own for name, own in columns.items()})


def blocks(rows=ROWS):
    """The first has no boxes, and the last has one in every row."""
    return ray.data.from_arrow([table(rows[start : start + 3]) for start in range(0, len(rows), 3)])


def make(transform, **options):
    return TorchVisionPreprocessor(["image"], transform, **{"targets": TARGETS, "seed": 0, "epoch": 0} | options)


def apply(preprocessor, rows, format):
    if format in ("halves", "files"):
        sent = halves.send(preprocessor, table(rows), decoder="gpu" if format == "files" else "cpu")
        return halves.receive(preprocessor, sent)
    if format == "pyarrow":
        return preprocessor.transform_batch(table(rows))
    batch = {name: [each[name] for each in rows] for name in rows[0]}
    return preprocessor.transform_batch(pd.DataFrame(batch) if format == "pandas" else batch)


def rows_in(batch):
    names = batch.column_names if isinstance(batch, pa.Table) else list(batch)
    columns = [cells_of(batch[name]) for name in names]
    return [dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True)]


def tables_of(dataset):
    return ray.get(dataset.materialize().to_arrow_refs())


def rows_of(tables):
    return sorted((each for block in tables for each in rows_in(block)), key=lambda each: each["row_id"])


def assert_all_same(found, wanted, *names):
    for own, other in zip(found, wanted, strict=True):
        assert_same(own, other, *names)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [16, None])
def test_targets_are_those_of_a_pipeline(format, size):
    transform = recipe(v2.ConvertBoundingBoxFormat("CXCYWH"), v2.ToPureTensor(), size=size)
    found = rows_in(apply(make(transform), ROWS, format))
    assert_all_same(found, expected(transform, ROWS))
    for each in found:
        assert each["boxes_format"] == "CXCYWH"
        assert tuple(each["boxes_canvas_size"]) == tuple(each["joints_canvas_size"]) == each["image"].shape[1:]


@pytest.mark.parametrize("format", FORMATS)
def test_rows_without_boxes_keep_their_shapes(format):
    for rows in (ROWS[:3], ROWS[3:]):
        for each in rows_in(apply(make(recipe(v2.SanitizeBoundingBoxes(min_size=17))), rows, format)):
            assert [(each[name].shape, each[name].dtype) for name in ("boxes", "labels", "masks", "joints")] == [
                ((0, 4), np.float32),
                ((0,), np.int64),
                ((0, 16, 16), np.uint8),
                ((0, 2, 3), np.float32),
            ]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_block_has_one_type(ray_cluster, device):
    transform = recipe()
    dataset = make(transform, device=device, batch_size=3, params_column="params").transform(blocks()).materialize()
    tables, wanted = tables_of(dataset), expected(transform, ROWS)
    assert len({tuple(map(str, block.schema.types)) for block in tables}) == 1
    assert all(is_ragged_type(tables[0][name].type) for name in ("boxes", "labels", "masks", "joints"))
    assert_all_same(rows_of(tables), wanted, ["boxes", "labels", "masks", "classes", "joints"])
    for format in ("numpy", "pandas", "pyarrow"):
        for size in (1, 3, 9):
            found = rows_of(dataset.iter_batches(batch_size=size, batch_format=format))
            assert_all_same(found, wanted, ["boxes", "labels", "masks"])


def test_lists_have_one_type_too(ray_cluster):
    image = encoded(noise(24, 32))
    none = {"image": image, "boxes": [], "labels": [], "names": [], "joints": []}
    whole = {"image": image, "boxes": [[1, 2, 9, 8]], "labels": [7], "names": ["cat"], "joints": [[[3, 4, 2]]]}
    parts = [none, whole, whole | {"boxes": [[1.5, 2, 9, 8]]}]
    dataset = ray.data.from_arrow([pa.Table.from_pylist([each | {"row_id": i}]) for i, each in enumerate(parts)])
    targets = {"boxes": Boxes("XYXY", labels=["labels", "names", "joints"]), "joints": KeyPoints()}
    tables = tables_of(make(v2.RandomHorizontalFlip(1), targets=targets).transform(dataset))
    assert len({tuple(map(str, block.schema.types)) for block in tables}) == 1
    found = rows_of(tables)
    assert [each["boxes"].tolist() for each in found] == [[], [[23, 2, 31, 8]], [[23, 2, 30.5, 8]]]
    assert [each["names"].tolist() for each in found] == [[], ["cat"], ["cat"]]


def test_a_later_member_of_a_chain_reads_the_targets(ray_cluster):
    first = [v2.Resize((20, 30)), v2.ConvertBoundingBoxFormat("XYWH")]
    second = [v2.RandomHorizontalFlip(1), v2.CenterCrop(12), v2.SanitizeBoundingBoxes()]
    converted = TARGETS | {"boxes": Boxes("XYWH", labels=["labels", "joints"])}
    chain = Chain(make(v2.Compose(first)), StandardScaler(["x"]), make(v2.Compose(second), targets=converted))
    rows = [each | {"x": float(each["row_id"])} for each in ROWS]
    wanted = expected(v2.Compose(first + second), ROWS)
    assert_all_same(rows_of(tables_of(chain.fit_transform(blocks(rows)))), wanted)
    for format in ("pandas", "pyarrow"):
        assert_all_same(rows_in(apply(chain, rows, format)), wanted)
    assert_all_same(rows_in(apply(Chain(*chain.preprocessors[::2]), rows, "numpy")), wanted)
    with pytest.raises(BadRowError, match="declared as XYXY and says that it is XYWH"):
        apply(Chain(make(v2.Compose(first)), make(v2.Compose(second))), ROWS, "pyarrow")


@pytest.mark.parametrize("format", FORMATS)
def test_bad_targets_name_their_row_and_column(format):
    rows = [row(seed, count=2) | {"row_id": seed} for seed in range(6)]
    rows[2]["labels"], rows[3]["classes"], rows[5]["boxes"][1, 0] = np.arange(3), encoded(noise(9, 9)[..., 0]), np.nan
    for number, column in ((2, "labels"), (3, "classes"), (5, "boxes")):
        with pytest.raises(BadRowError, match=f"Row {number},.*column '{column}'"):
            apply(make(recipe()), [rows[0], rows[number]], format)
    skipping = make(recipe(), on_error="skip", params_column="params")
    found = rows_in(apply(skipping, rows, format))
    assert_all_same(found, expected(recipe(), [rows[i] for i in (0, 1, 4)], [0, 1, 4]))
    if format in FORMATS[:3]:
        nothing = apply(skipping, rows[2:4], format)
        assert {len(nothing[name]) for name in found[0]} == {0}


def test_boxes_at_the_edge_and_points_in_a_mirror():
    cells = {"boxes": [[30, 2, 33, 9], [40, 2, 50, 9], [31, 23, 32, 24]], "labels": [1, 2, 3]}
    batch = pa.Table.from_pylist([{"image": encoded(noise(24, 32)), "eyes": [[31, 5, 2], [9, 6, 1]], **cells}])
    targets = {"boxes": Boxes("XYXY"), "eyes": KeyPoints([(0, 1)])}
    clean = make(v2.Compose([v2.ClampBoundingBoxes(), v2.SanitizeBoundingBoxes()]), targets=targets)
    (found,) = rows_in(clean.transform_batch(batch))
    assert (found["boxes"].tolist(), found["labels"].tolist()) == ([[30, 2, 32, 9], [31, 23, 32, 24]], [1, 3])
    flip = make(v2.RandomHorizontalFlip(1), targets=targets)
    once = flip.transform_batch(batch)
    assert rows_in(once)[0]["eyes"].tolist() == [[22, 6, 1], [0, 5, 2]]
    assert rows_in(flip.transform_batch(once))[0]["eyes"].tolist() == [[31, 5, 2], [9, 6, 1]]


@pytest.mark.parametrize("format", FORMATS[2:])
@pytest.mark.parametrize("twice", [False, True], ids=["dict", "columns"])
def test_views_record_replay_and_invert_apart(format, twice):
    transform = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomZoomOut(side_range=(1, 2))])

    def views(**options):
        if twice:
            return TorchVisionPreprocessor(["image", "image"], transform, ["a", "b"], targets=TARGETS, **options)
        return TorchVisionPreprocessor(["image"], {"a": transform, "b": transform}, targets=TARGETS, **options)

    recording = views(seed=0, params_column="params")
    batch = apply(recording, ROWS, format)
    found = rows_in(batch)
    assert_all_same(found, ROWS, ["boxes", "masks"])  # they still belong to "image"
    assert json.loads(found[0]["params"]).keys() == {"a", "b"}
    assert any(each["a"].shape != each["b"].shape for each in found)
    rows = [each | {"params": own["params"]} for each, own in zip(ROWS, found, strict=True)]
    names = ["a", "b", *(f"{view}_{name}" for view in "ab" for name in FOLLOWERS)]
    assert_all_same(rows_in(apply(views(replay_column="params"), rows, format)), found, names)
    for view in "ab":
        assert_all_same(rows_in(recording.inverse(batch, view=view)), ROWS, ["boxes", "masks", "joints"], f"{view}_")
    with pytest.raises(ValueError, match="Set view="):
        recording.inverse(batch)


@pytest.mark.parametrize("format", [*FORMATS[:3], "dataset"])
def test_inverse_gives_the_sources_targets(format, request):
    steps = [v2.Pad([1, 2, 3, 4]), v2.RandomHorizontalFlip(), v2.ConvertBoundingBoxFormat("XYWH")]
    preprocessor = make(v2.Compose(steps), params_column="params")
    if format == "dataset":
        request.getfixturevalue("ray_cluster")
        found = rows_of(tables_of(preprocessor.inverse(preprocessor.transform(blocks()))))
    else:
        found = rows_in(preprocessor.inverse(apply(preprocessor, ROWS, format)))
    assert_all_same(found, ROWS, ["labels", "masks", "joints"])
    for each, source in zip(found, ROWS, strict=True):
        np.testing.assert_array_equal(each["depth"][0], source["depth"])
        np.testing.assert_array_equal(each["boxes"][:, :2], source["boxes"][:, :2])
        np.testing.assert_array_equal(each["boxes"][:, 2:], source["boxes"][:, 2:] - source["boxes"][:, :2])
        assert (each["boxes_format"], tuple(each["boxes_canvas_size"])) == ("XYWH", source["depth"].shape)


def test_inverse_of_predictions_at_another_resolution():
    preprocessor = make(v2.Compose([v2.Resize((8, 8)), v2.RandomHorizontalFlip(1)]), targets=None, params_column="p")
    batch = preprocessor.transform_batch({"image": [encoded(noise(24, 32))], "row_id": np.array([70])})
    heat = np.zeros((1, 2, 4, 4), np.float32)
    heat[0, 1, :, 0] = 1
    batch |= {"found": np.array([[[0.0, 0, 2, 4]]]), "heat": heat}
    restored = preprocessor.inverse(batch, targets={"found": Boxes("XYXY"), "heat": ExtraImage()})
    assert restored["found"][0].tolist() == [[24, 0, 32, 12]]
    assert restored["heat"][0].shape == (2, 24, 32)
    assert restored["heat"][0][1].mean(axis=0).argmax() >= 28
    boxes = tv_tensors.BoundingBoxes([[0.0, 0, 2, 4]], format="XYXY", canvas_size=(8, 8))
    assert preprocessor.inverse([boxes], batch["p"])[0].tolist() == [[24, 0, 32, 12]]
    with pytest.raises(ValueError, match="Row 70 cannot be restored: The column 'found'"):
        preprocessor.inverse(batch | {"found": np.full((1, 1, 4), np.nan)}, targets={"found": Boxes("XYXY")})


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_operations_rules_hooks_and_classes_without_a_module_reach_workers(ray_cluster, device):
    class Spot(tv_tensors.TVTensor):
        def __new__(cls, xy):
            return torch.tensor(np.array(xy)).as_subclass(cls)

    class Word:
        def __init__(self, text):
            self.text = text

    @operation(layout="HWC", moves_pixels=True, size=lambda height, width: (width, height))
    def transpose(image):
        return image.swapaxes(0, 1)

    rule(Spot, transpose)(lambda spot, step: Spot(spot.flip(0)))
    rule(Spot)(lambda spot, step: Spot(step.map(spot.as_subclass(torch.Tensor))))
    rule(Word, transpose, v2.Pad)(lambda word, step: Word(f"{word.text} {step.name}"))
    rule(tv_tensors.Mask, transpose)(lambda mask, step: mask.swapaxes(-1, -2))

    def hook(step, targets):
        targets["word"] = Word(targets["word"].text + "!")

    mask = noise(8, 9)[..., 0]
    rows = [{"image": noise(8, 9), "spot": [i, 7.0], "word": "a", "mask": mask, "row_id": i} for i in range(2)]
    targets = {"spot": Spot, "word": Word, "mask": Mask()}
    preprocessor = make(v2.Compose([v2.Pad(1), transpose]), targets=targets, hook=hook, device=device)
    found = preprocessor.transform(ray.data.from_items(rows)).take_all()
    assert sorted(each["spot"].tolist() for each in found) == [[8, 1], [8, 2]]
    assert {each["word"].text for each in found} == {"a Pad! transpose!"}
    np.testing.assert_array_equal(found[0]["mask"], np.pad(mask, 1).T)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["boxes"]}, "targets must be a dict"),
        ({"targets": TARGETS | {"image": Mask()}}, "both an image column and in targets="),
        ({"targets": {"classes": Mask()}}, "SanitizeBoundingBoxes needs BoundingBoxes"),
        ({"params_column": "image"}, "would replace that column"),
        ({"params_column": True}, "must be the name of a column"),
        ({"hook": lambda step: None}, "step, targets"),
        ({"batch_transform": lambda images: images}, "cannot follow"),
        ({"targets": {"bbox": Boxes("XYXY")}}, "no column 'bbox'"),
        ({"targets": {"row_id": Boxes("XYXY")}}, "'row_id' holds int64"),
        ({"replay_column": "params"}, "no column 'params'"),
        ({"hook": lambda step, targets, lock=threading.Lock(): None}, "The hook cannot be pickled"),  # noqa: B008
    ],
)
def test_mistakes_fail_on_the_driver(ray_cluster, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(recipe(), **options).transform(blocks())


def test_what_cannot_be_inverted_fails_on_the_driver(ray_cluster):
    with pytest.raises(ValueError, match="can follow only one image"):
        TorchVisionPreprocessor(["left", "right"], recipe(), targets=TARGETS)
    with pytest.raises(ValueError, match="params_column="):
        make(recipe()).inverse(blocks())
    with pytest.raises(ValueError, match="no column 'params'"):
        make(recipe(), params_column="params").inverse(blocks())
    with pytest.raises(ValueError, match="runs as written"):
        make(recipe(lambda sample: sample), params_column="params").inverse(blocks())


def test_stored_declarations_are_the_default(ray_cluster, tmp_path):
    pack([{name: each[name] for name in ("image", *FOLLOWERS)} for each in ROWS], tmp_path, targets=TARGETS)
    dataset = make(recipe(), targets=None).transform(read_packed(tmp_path).random_shuffle())
    assert_all_same(rows_of(tables_of(dataset)), expected(recipe(), ROWS))
    only_classes = make(v2.RandomHorizontalFlip(), targets={"classes": Mask()}).transform(read_packed(tmp_path))
    assert set(only_classes.columns()) == {"image", "labels", "classes", "row_id"}
    with pytest.raises(TypeError, match="needs BoundingBoxes"):
        make(recipe(), targets=None).transform(blocks())


def test_a_later_preprocessor_cannot_leave_followed_boxes_behind():
    batch = apply(make(recipe()), ROWS, "pyarrow")
    with pytest.raises(ValueError, match="'boxes' would no longer fit"):
        make(v2.RandomHorizontalFlip(), targets=None).transform_batch(batch)
    assert make(v2.ColorJitter(0.5), targets=None).transform_batch(batch)["boxes"].equals(batch["boxes"])


@pytest.mark.parametrize("format", ["numpy", "pandas"])
def test_transform_batch_in_a_stage_of_the_users(ray_cluster, format):
    dataset = blocks().map_batches(make(recipe()).transform_batch, batch_format=format, batch_size=3)
    assert_all_same(rows_of(dataset.iter_batches(batch_size=9)), expected(recipe(), ROWS), ["boxes", "labels", "masks"])
