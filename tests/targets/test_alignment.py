"""Nothing stays behind when the image moves or a box goes, however the sample says what it is."""

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import Boxes, ExtraImage, KeyPoints, Loader, Mask, Pipeline, TorchVisionPreprocessor, pack
from tests.pictures import encoded
from tests.targets.oracle import assert_same, scene

FLIP = v2.RandomHorizontalFlip(1)
PIXELS = np.random.default_rng(0).integers(0, 5, (20, 30, 3), np.uint8)
IMAGE = tv_tensors.Image(PIXELS.transpose(2, 0, 1))
BOXES = [[0.0, 0, 0, 0], [1, 1, 9, 9], [2, 2, 9, 9]]


@pytest.mark.parametrize(
    ("getter", "linked"),
    [
        ("default", ["class_labels"]),
        (lambda sample: [sample[1][key] for key in ("class_labels", "size")], ["class_labels", "size"]),
    ],
)
def test_the_labels_getter_counts_for_columns_too(tmp_path, getter, linked):
    target = {"class_labels": torch.arange(3), "size": torch.arange(3.0)}
    step = v2.SanitizeBoundingBoxes(labels_getter=getter)
    pack([(IMAGE, target | {"boxes": tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(20, 30))})], tmp_path)
    columns = {
        "image": PIXELS[None],
        "boxes": np.array([BOXES]),
        **{key: value.numpy()[None] for key, value in target.items()},
    }
    targets = {"boxes": Boxes("XYXY")}
    batches = (
        next(iter(Loader(tmp_path, step, batch_size=1))),
        TorchVisionPreprocessor(["image"], step, targets=targets).transform_batch(columns),
    )
    rows = [{key: batch[key][0] for key in target} for batch in batches]
    for row in *rows, Pipeline(step, targets=targets)([{key: value[0] for key, value in columns.items()}])[0]:
        assert [row[key].tolist() for key in target] == [[1, 2] if key in linked else [0, 1, 2] for key in target]


def test_a_getter_that_fits_no_column_is_refused():
    pipe = Pipeline(
        v2.SanitizeBoundingBoxes(labels_getter=lambda s: s["target"]["labels"]), targets={"boxes": Boxes("XYXY")}
    )
    with pytest.raises(TypeError, match=r"labels_getter finds nothing.*labels=\["):
        pipe([{"image": IMAGE, "boxes": BOXES}])


def test_box_sets_that_share_labels_lose_the_same_instances():
    targets = {"full": Boxes("XYXY", ["ids"]), "seen": Boxes("XYXY", ["ids"])}
    sample = {"image": IMAGE, "full": BOXES, "seen": BOXES[::-1], "ids": [[1, 0], [1700000000.5, 0], [3, 0]]}
    [result] = Pipeline(v2.SanitizeBoundingBoxes(), targets=targets)([sample])
    assert (
        result["full"].tolist() == result["seen"].tolist() == BOXES[1:2]
        and result["ids"].tolist() == sample["ids"][1:2]
    )


def test_labels_with_nulls_keep_their_values():
    table = pa.table(
        {
            "image": [b""] * 2,
            "boxes": [BOXES, None],
            "names": [["a", "b", "c"], None],
            "hard": [[True, None, False], []],
        }
    )
    table = table.set_column(0, "image", pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([PIXELS] * 2)))
    targets = {"boxes": Boxes("XYXY", ["names", "hard"])}
    result = TorchVisionPreprocessor(["image"], v2.SanitizeBoundingBoxes(), targets=targets).transform_batch(table)
    assert result.select(["names", "hard"]).to_pydict() == {"names": [["b", "c"], []], "hard": [[None, False], []]}


def test_pack_declares_what_torchvision_would_move(tmp_path):
    mask = PIL.Image.fromarray(PIXELS[..., 0])
    pack([(PIL.Image.fromarray(PIXELS), mask)], tmp_path / "pairs")
    assert next(iter(Loader(tmp_path / "pairs", FLIP, batch_size=1)))["label"].tolist() == [PIXELS[:, ::-1, 0].tolist()]
    pack([{"image": IMAGE, "right": IMAGE, "thumbnail": tv_tensors.Image(IMAGE[:, :5])}], tmp_path / "stereo")
    batch = next(iter(Loader(tmp_path / "stereo", FLIP, batch_size=1)))
    assert torch.equal(batch["right"][0], FLIP(IMAGE)) and torch.equal(batch["thumbnail"][0], IMAGE[:, :5])


def test_a_target_inside_a_column_is_refused(tmp_path):
    row = {"image": IMAGE, "mask": PIXELS[..., 0], "target": {"boxes": scene(0)["boxes"]}}
    for attempt in lambda: pack([row], tmp_path), lambda: Pipeline(FLIP, targets={"mask": Mask()})([row]):
        with pytest.raises(TypeError, match="'target' has the target 'boxes' inside it"):
            attempt()


def test_a_palette_picture_beside_the_image_keeps_its_ids():
    palette = PIL.Image.fromarray(PIXELS[..., 0]).convert("P")
    palette.putpalette(range(99, 114))
    transform, sample = v2.Compose([FLIP, v2.PILToTensor()]), (PIL.Image.fromarray(PIXELS), palette)
    assert all(map(torch.equal, Pipeline(transform)([sample])[0], transform(sample)))


def test_a_second_array_is_an_image_too():
    sample, transform = {"image": PIXELS, "right": PIXELS + 1}, v2.Compose([v2.ToImage(), FLIP])
    for steps in transform, FLIP:
        assert_same(Pipeline(steps)([sample])[0], transform(sample), levels=0)


def test_which_value_is_the_image(tmp_path):
    PIL.Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    others = {"image": "a.jpg"}, {"points": torch.rand(1, 17, 3)}, 7
    for sample in zip((IMAGE, path, str(path)), others, strict=True):
        assert_same(Pipeline(FLIP)([sample])[0], (FLIP(IMAGE), sample[1]), levels=0)


def test_subclasses_cannot_undo_the_declarations():
    class Invert(v2.RandomInvert):
        def transform(self, value, params):
            return super().transform(value, params)

    class Flip(v2.RandomHorizontalFlip):
        def transform(self, value, params):
            return super().transform(value, params)

    class CompiledFlip(v2.RandomHorizontalFlip):
        pass

    sample = {"image": IMAGE, "depth": np.full((20, 30), 0.25), "eyes": [[1.0, 1], [2, 2]]}
    [result] = Pipeline(v2.Compose([Invert(1), Flip(1)]), targets={"depth": ExtraImage()})([sample])
    assert type(result["depth"]) is tv_tensors.Image and (result["depth"] == 0.25).all()
    targets = {"eyes": KeyPoints([(0, 1)]), "depth": None}
    with pytest.raises(TypeError, match="would not swap the pairs of 'eyes'"):
        Pipeline(Flip(1), targets=targets)([sample])
    [result] = Pipeline(CompiledFlip(1), targets=targets)([sample])
    assert result["eyes"].tolist() == [[27, 2], [28, 1]]


@pytest.mark.parametrize("masks", [[PIXELS[..., 0]] * 2, [encoded(PIXELS[..., 0])] * 2], ids=["arrays", "files"])
def test_an_undeclared_list_of_masks_is_not_left_behind(masks, tmp_path):
    row, targets = {"image": encoded(PIXELS), "boxes": [[1.0, 2, 8, 9]] * 2, "masks": masks}, {"boxes": Boxes("XYXY")}
    pack([row | {"masks": np.stack(masks) if isinstance(masks[0], np.ndarray) else masks}], tmp_path, targets=targets)
    for attempt in (
        lambda: Pipeline(FLIP, targets=targets)([row]),
        lambda: list(Loader(tmp_path, FLIP, batch_size=1)),
        lambda: TorchVisionPreprocessor(["image"], FLIP, targets=targets).transform_batch({k: [row[k]] for k in row}),
    ):
        with pytest.raises(ValueError, match=r"'masks' has the size of the image.*targets="):
            attempt()


def test_an_undeclared_column_of_tv_tensors_is_not_left_behind():
    batch = {
        "image": [encoded(PIXELS)],
        "boxes": [tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(20, 30))],
    }
    with pytest.raises(ValueError, match=r"'boxes' holds BoundingBoxes.*targets="):
        TorchVisionPreprocessor(["image"], FLIP).transform_batch(batch)
    kept = TorchVisionPreprocessor(["image"], FLIP, targets={"boxes": None}).transform_batch(batch)
    assert kept["boxes"][0].tolist() == BOXES


def test_the_layout_of_a_predicted_array_is_not_guessed():
    pipe, heat = Pipeline(FLIP), np.random.default_rng(0).random((7, 10, 15), np.float32)
    _, params = pipe([IMAGE], return_params=True)
    with pytest.raises(ValueError, match="pass that as a C×H×W tensor"):
        pipe.inverse([{"heat": heat}], params, targets={"heat": ExtraImage()})
    [restored] = pipe.inverse([{"heat": torch.from_numpy(heat)}], params, targets={"heat": ExtraImage()})
    assert restored["heat"].shape == (7, 20, 30)


@pytest.mark.parametrize("declared", [{}, {"boxes": Boxes("XYXY")}], ids=["nested", "columns"])
@pytest.mark.parametrize("steps", [[FLIP], [lambda sample: sample, FLIP]], ids=["native", "user_code"])
def test_a_value_that_is_declared_to_stay_does_so_whatever_its_class(declared, steps):
    logo, prior = PIL.Image.fromarray(PIXELS), tv_tensors.Mask(PIXELS[..., 0])
    row = {"logo": logo, "photo": encoded(255 - PIXELS), "prior": prior, "boxes": [[1.0, 2, 8, 9]]}
    [result] = Pipeline(v2.Compose([v2.ToImage(), *steps]), targets=declared | {"logo": None, "prior": None})([row])
    assert np.array_equal(result["photo"].permute(1, 2, 0), 255 - PIXELS[:, ::-1])
    assert np.array_equal(result["logo"], PIXELS) and torch.equal(result["prior"], prior)


def test_a_second_image_that_does_not_fit_is_its_own_rows_fault():
    seconds = [encoded(PIXELS), b"<html>", encoded(PIXELS[1:]), PIXELS]
    rows = [{"image": encoded(PIXELS), "right": second, "id": number} for number, second in enumerate(seconds)]
    results = Pipeline(FLIP, targets={"right": ExtraImage(colour=True)}, on_error="skip")(rows)
    assert [result["id"] for result in results] == [0, 3]
    assert all(torch.equal(result["right"], result["image"]) for result in results)
