"""Coordinates that are fractions of an image's sides."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import BadRowError, Boxes, KeyPoints, Loader, Pipeline, pack
from tests.codecs.pictures import draw, save
from tests.pictures import encoded, noise

YOLO = {"boxes": Boxes("CXCYWH", normalized=True)}
BOXES = [[0.25, 0.5, 0.25, 0.5], [0.75, 0.25, 0.125, 0.25]]
ROWS = [{"image": encoded(noise(*size)), "boxes": BOXES, "labels": [1, 2]} for size in [(32, 64), (48, 40)]]
FLIPPED = torch.tensor([[0.75, 0.5, 0.25, 0.5], [0.25, 0.25, 0.125, 0.25]])
FLIP = v2.Compose([v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes()])


def plain(value):
    return value.as_subclass(torch.Tensor)


@pytest.mark.parametrize(
    ("declaration", "fractions", "sides"),
    [
        (lambda **options: Boxes("CXCYWH", **options), BOXES, [64, 32] * 2),
        (lambda **options: Boxes("CXCYWHR", **options), [[0.5, 0.5, 0.25, 0.5, 30]], [64, 32, 64, 32, 1]),
        (lambda **options: KeyPoints([(0, 1)], **options), [[0.25, 0.5, 2], [0.5, 0.75, 1]], [64, 32, 1]),
    ],
)
def test_fractions_move_as_their_pixels_do(declaration, fractions, sides):
    transform = v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop((24, 48)), v2.Resize((32, 64))])
    results = [
        Pipeline(transform, targets={"at": declaration(normalized=normalized)})([{"image": noise(32, 64), "at": at}])
        for normalized, at in [(True, np.float32(fractions)), (False, np.float32(fractions) * np.float32(sides))]
    ]
    assert_close(plain(results[0][0]["at"]) * torch.tensor(sides), plain(results[1][0]["at"]))


def test_sanitize_keeps_them_and_results_can_go_in_again():
    pipe = Pipeline(FLIP, targets=YOLO)
    once = pipe(ROWS)
    for first, second in zip(once, pipe(once), strict=True):
        assert first["boxes"].canvas_size == (1, 1) and first["labels"].tolist() == [1, 2]
        assert_close(plain(first["boxes"]), FLIPPED)
        assert_close(plain(second["boxes"]), torch.tensor(BOXES))


def test_they_are_fractions_of_the_upright_picture():
    row = {"image": save(draw(32, 64), orientation=6), "boxes": [[0.5, 0.5, 1.0, 0.25]]}
    (result,) = Pipeline(v2.Pad([0, 0, 32, 0]), targets=YOLO, exif=True)([row])
    assert result["boxes"].tolist() == [[0.25, 0.5, 0.5, 0.25]]


@pytest.mark.parametrize(
    ("declared", "cell", "message"),
    [
        (Boxes("CXCYWH"), BOXES, "between 0 and 1.*normalized=True"),
        (KeyPoints(), [[0.5, 0.5, 2], [0, 0, 0]], "between 0 and 1.*normalized=True"),
        (YOLO["boxes"], [[10, 10, 5, 5]], "far above 1"),
        (YOLO["boxes"], tv_tensors.BoundingBoxes(BOXES, format="CXCYWH", canvas_size=(32, 64)), "says pixels"),
    ],
)
def test_values_that_belie_their_declaration_are_refused(declared, cell, message):
    with pytest.raises(BadRowError, match=f"Sample 0.*'at'.*{message}"):
        Pipeline(None, targets={"at": declared})([{"image": noise(32, 64), "at": cell}])


@pytest.mark.parametrize(("normalized", "boxes"), [(None, [[0, 0, 1.0, 1]]), (None, []), (False, [[0, 0, 0.5, 0.5]])])
def test_placeholders_and_declared_specks_are_pixels(normalized, boxes):
    targets = {"boxes": Boxes("XYXY", normalized=normalized)}
    assert Pipeline(None, targets=targets)([{"image": noise(9, 9), "boxes": boxes}])[0]["boxes"].tolist() == boxes


@pytest.mark.parametrize("max_side", [None, 20])
def test_they_survive_a_pack_and_padding(tmp_path, max_side):
    pack(ROWS, tmp_path, targets=YOLO, max_side=max_side, progress=False)
    loader = Loader(tmp_path, FLIP, batch_size=2, pad_to="largest")
    (batch,) = loader
    assert loader.targets["boxes"].normalized
    for boxes in batch["boxes"]:
        assert boxes.canvas_size == (1, 1)
        assert_close(plain(boxes), FLIPPED)


@pytest.fixture
def padded(tmp_path):
    pack([{"image": row["image"]} for row in ROWS], tmp_path, progress=False)
    loader = Loader(tmp_path, v2.RandomHorizontalFlip(1), batch_size=2, pad_to="largest", params_column="params")
    (batch,) = loader
    return lambda predictions, **options: loader.inverse(predictions, batch["params"], **options)


def on_canvas(size):
    return tv_tensors.BoundingBoxes(FLIPPED * torch.tensor(size[::-1] * 2), format="CXCYWH", canvas_size=size)


def assert_on_the_sources(results):
    for result, (height, width) in zip(results, [(32, 64), (48, 40)], strict=True):
        assert tuple(result["boxes"].canvas_size) == (height, width)
        assert_close(plain(result["boxes"]), torch.tensor(BOXES) * torch.tensor([width, height] * 2))


@pytest.mark.parametrize("boxes", [FLIPPED, on_canvas((1, 1))], ids=["plain", "tv_tensor"])
def test_declared_predictions_cover_the_image_without_its_padding(padded, boxes):
    assert_on_the_sources(padded([{"boxes": boxes}] * 2, targets=YOLO))


def test_an_undeclared_unit_canvas_is_refused_after_padding(padded):
    with pytest.raises(ValueError, match=r"Sample 0.*'boxes'.*normalized=True.*\(48, 64\)"):
        padded([{"boxes": on_canvas((1, 1))}] * 2)


def test_predictions_of_the_images_own_size_have_no_padding(padded):
    masks = [tv_tensors.Mask(noise(*size, 1)[..., 0]) for size in [(32, 64), (48, 40)]]
    results = padded([{"boxes": on_canvas(tuple(mask.shape)), "mask": mask} for mask in masks])
    assert_on_the_sources(results)
    assert all(torch.equal(result["mask"], mask.flip(-1)) for result, mask in zip(results, masks, strict=True))
