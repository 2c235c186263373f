"""The reference recipes on real annotations, against torchvision v2 with the same draws."""

from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.target_recipes import RECIPES
from preprocessors import Pipeline
from tests.targets.oracle import assert_same, by_torchvision

DATA = Path(__file__).parents[3] / "shared/data/coco"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the COCO sample is not there")


def sample(instances, people, number):
    picture, found = instances.imgs[number], instances.imgToAnns[number]
    size = picture["height"], picture["width"]
    masks = np.array([instances.annToMask(each) for each in found], np.uint8).reshape(-1, *size)
    labels = np.array([each["category_id"] for each in found], np.uint8)
    boxes = torch.tensor([each["bbox"] for each in found]).view(-1, 4)
    points = torch.tensor([each["keypoints"] for each in people.imgToAnns[number]]).view(-1, 17, 3)[..., :2].float()
    return {
        "image": DATA / "images" / picture["file_name"],
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=size),
        "labels": torch.from_numpy(labels),
        "masks": tv_tensors.Mask(masks),
        "classes": tv_tensors.Mask((masks * labels[:, None, None]).max(axis=0, initial=0)),
        "points": tv_tensors.KeyPoints(points, canvas_size=size),
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_same_boxes_points_rows_and_masks(recipe):
    instances, people = COCO(DATA / "instances.json"), COCO(DATA / "keypoints.json")
    pipe, dropped = Pipeline(RECIPES[recipe], seed=0), 0
    # Colour moves no target, and takes torchvision most of its time.
    geometry = v2.Compose(
        [step for step in RECIPES[recipe].transforms if type(step) is not v2.RandomPhotometricDistort]
    )
    for number in instances.imgs:
        given = sample(instances, people, number)
        if recipe == "segmentation":
            del given["masks"]
        [ours], [record] = pipe([given], return_params=True)
        assert_same(ours, by_torchvision(geometry, given | {"image": decode_image(given["image"], "RGB")}, record))
        dropped += len(given["labels"]) - len(ours["labels"])
    assert dropped or recipe == "segmentation"
