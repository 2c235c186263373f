"""`predict(inverse=)`. Each model finds a white rectangle, whose place in the source is known."""

import numpy as np
import pyarrow as pa
import pytest
import ray
import torch
from ray.data.preprocessor import Preprocessor
from ray.data.preprocessors import Chain
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from preprocessors import Boxes, ExtraImage, KeyPoints, Mask, TorchVisionPreprocessor, predict
from preprocessors.targets.predictions import declare_outputs
from tests.pictures import encoded
from tests.ray_data.support import column
from tests.ray_data.test_predict import module

pytestmark = pytest.mark.usefixtures("ray_cluster")
BOXES = [[[4, 2, 12, 10]], [], [[10, 6, 30, 14]]]
MASKS = [np.zeros((16 + 2 * i, 32), np.uint8) for i in range(3)]
for mask, boxes in zip(MASKS, BOXES, strict=True):
    for left, top, right, bottom in boxes:
        mask[top:bottom, left:right] = 1
GROW = v2.Compose([v2.Pad([2, 0, 0, 4]), v2.Resize(None, max_size=68, interpolation=v2.InterpolationMode.NEAREST)])
FLIP = v2.RandomHorizontalFlip(1)


def rows(**columns):
    images = [encoded(mask * 255) for mask in MASKS]
    return ray.data.from_arrow(pa.table({"image": images, "row_id": range(3), **columns}))


def make(*steps, **options):
    return TorchVisionPreprocessor(["image"], v2.Compose(steps), **options)


def detect(images):
    """As torchvision's detectors answer."""
    found = []
    for image in images:
        masks = (image[:1] > 127)[[bool(image.any())]]
        boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1], device=image.device)
        points = torch.cat([boxes.view(-1, 2, 2), boxes.new_ones(len(boxes), 2, 1)], dim=2)
        found.append({"boxes": boxes, "scores": torch.ones(len(boxes)), "masks": masks[:, None].float()})
        found[-1] |= {"keypoints": points, "labels": torch.ones(len(boxes), dtype=torch.int64)}
    return found


@pytest.mark.parametrize(
    "preprocessor",
    [make(GROW, FLIP), make(GROW, FLIP, device="cuda"), Chain(make(GROW), make(FLIP))],
    ids=["cpu", "cuda", "chain"],
)
def test_a_detectors_answers_come_back_in_the_source(preprocessor):
    result = predict(rows(), module(detect), preprocessor=preprocessor, as_list=True, inverse=True).materialize()
    assert result.columns() == ["row_id", "boxes", "scores", "masks", "keypoints", "labels"]
    for row, boxes, mask in zip(sorted(result.take_all(), key=lambda row: row["row_id"]), BOXES, MASKS, strict=True):
        np.testing.assert_allclose(row["boxes"], np.reshape(boxes, (-1, 4)), atol=1e-4)
        assert row["masks"].shape == (len(boxes), 1, *mask.shape)
        assert ((row["masks"] > 0.5) == mask).all()
        mirrored = [[[right - 0.5, top, 1], [left - 0.5, bottom, 1]] for left, top, right, bottom in boxes]
        np.testing.assert_allclose(row["keypoints"], np.reshape(mirrored, (-1, 2, 3)), atol=1e-4)  # a flip is W-1-x


def test_maps_at_a_stride_and_what_was_cropped_away():
    def segment(images):
        return {"ids": tv_tensors.Mask(images[:, 0, ::2, ::2] // 255), "heat": images[:, :2, ::2, ::2] / 255}

    preprocessor = make(v2.CenterCrop((16, 24)), v2.Resize((32, 48)), FLIP)
    declared = predict(rows(), module(segment), preprocessor=preprocessor, inverse={"heat": ExtraImage()}, fill=np.nan)
    heat = column(declared, "heat")[0]
    assert heat.shape == (2, 16, 32) and np.isnan(heat[..., :4]).all() and not np.isnan(heat[..., 4:28]).any()
    assert heat[0, 5, 7] == 1 and heat[0, 12, 20] == 0
    ids = column(predict(rows(), module(segment), preprocessor=preprocessor, inverse=True, fill=9), "ids")[0]
    assert (ids[5, 7], ids[12, 20], ids[0, 0], ids.shape) == (1, 0, 9, (16, 32))


def test_targets_are_in_the_same_frame_as_the_predictions():
    preprocessor = make(GROW, FLIP, targets={"truth": Boxes("XYXY")}, params_column="params")
    for inverse in (False, True):
        result = predict(rows(truth=BOXES), module(detect), preprocessor=preprocessor, inverse=inverse).materialize()
        assert "params" in result.columns()
        for truth, found in zip(column(result, "truth"), column(result, "boxes"), strict=True):
            np.testing.assert_allclose(np.reshape(truth, (-1, 4)), found, atol=1e-4)
    later = preprocessor.inverse(
        predict(rows(), module(detect), preprocessor=preprocessor), targets={"boxes": Boxes("XYXY")}
    )
    np.testing.assert_allclose(column(later, "boxes")[2], BOXES[2], atol=1e-4)


def test_pairs_swap_back():
    points = tv_tensors.KeyPoints([[1.0, 2], [5, 6]], canvas_size=(1, 1))
    eyes = module(
        lambda images: [{"keypoints": tv_tensors.wrap(points, like=points, canvas_size=i.shape[1:])} for i in images]
    )
    result = predict(rows(), eyes, preprocessor=make(FLIP, targets={"eyes": KeyPoints([(0, 1)])}), inverse=True)
    assert column(result, "keypoints")[0].tolist() == [[26, 6], [30, 2]]


LOGITS = torch.zeros(1, 3, 4, 4)


@pytest.mark.parametrize(
    ("outputs", "declared"),
    [
        ({"out": LOGITS, "aux": LOGITS}, {"out": ExtraImage(), "aux": ExtraImage()}),
        ({"out": LOGITS, "aux": torch.rand(1, 9), "features": torch.rand(1, 9, 7, 7)}, {"out": ExtraImage()}),
        ({"prediction": torch.zeros(1, 8, 9, dtype=torch.int64)}, {"prediction": Mask()}),
        ({"boxes": torch.zeros(1, 3, 4), "masks": [LOGITS.bool()]}, {"boxes": Boxes("XYXY"), "masks": Mask()}),
        (
            {"ids": tv_tensors.Mask(LOGITS), "keypoints": torch.zeros(1, 17, 2)},
            {"ids": Mask(), "keypoints": KeyPoints()},
        ),
    ],
)
def test_torchvisions_names_need_no_declaration(outputs, declared):
    assert declare_outputs(outputs, {}) == declared


def test_boxes_and_scores_alone_come_back():
    model = module(lambda images: [{key: row[key] for key in ("boxes", "scores")} for row in detect(images)])
    result = predict(rows(), model, preprocessor=make(GROW, FLIP), as_list=True, inverse=True)
    np.testing.assert_allclose(column(result, "boxes")[2], BOXES[2], atol=1e-4)


@pytest.mark.parametrize(
    ("key", "row", "message"),
    [
        ("boxes", torch.full((3, 4), 0.5), "between 0 and 1"),
        ("out", torch.ones(17, 2), "coordinates or a map"),
        ("prediction", torch.ones(2, 17, 3), "coordinates or a map"),
    ],
)
def test_an_output_that_could_mean_two_things_is_refused(key, row, message):
    model = module(lambda images: [{key: row} for _ in images])
    with pytest.raises(Exception, match=message):
        predict(rows(), model, preprocessor=make(FLIP), inverse=True).take_all()


def test_where_nothing_can_be_restored_it_says_so():
    class Unknown(Preprocessor):
        _is_fittable = False

    model, views = module(detect), TorchVisionPreprocessor(["image"], {"a": FLIP, "b": GROW})
    for preprocessor, inverse, message in [
        (make(FLIP, lambda image: image), True, "runs as written"),
        (Chain(make(FLIP), Unknown()), True, "Unknown may move the pixels"),
        (views, True, "takes one of"),
        (make(FLIP), ["boxes"], "inverse must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            predict(rows(), model, preprocessor=preprocessor, inverse=inverse)
    with pytest.raises(Exception, match="is known to lie in the picture"):
        predict(rows(), module(lambda x: torch.ones(len(x), 10)), preprocessor=make(FLIP), inverse=True).take_all()
