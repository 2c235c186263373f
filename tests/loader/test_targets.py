import io
import json
import os
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
from PIL import ExifTags
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from preprocessors import Boxes, KeyPoints, Loader, Mask, Pipeline, operation, rule
from preprocessors.errors import BadRowError
from tests.annotated import FOLLOWERS, TARGETS, assert_same, expected, recipe, row, rows_of
from tests.loader.support import packed, saved, take
from tests.pictures import encoded, noise

ROWS = [row(seed) for seed in range(12)]
IN_A_WORKER = v2.Lambda(lambda value: value)


@pytest.fixture(scope="module")
def undeclared(tmp_path_factory):
    return packed(ROWS, tmp_path_factory.mktemp("undeclared"))


def load(source, transform, **options):
    return Loader(source, transform, **{"batch_size": 4, "seed": 0, "targets": TARGETS, "threads": 2} | options)


@pytest.mark.parametrize("size", [16, None])
@pytest.mark.parametrize("last", [[], [IN_A_WORKER]], ids=["threads", "processes"])
def test_targets_are_those_of_a_pipeline(undeclared, size, last):
    transform = recipe(*last, size=size)
    loader = load(undeclared, transform)
    for epoch in range(2):
        batches = list(loader)
        for found, wanted in zip(rows_of(batches), expected(transform, ROWS, epoch=epoch), strict=True):
            assert_same(found, wanted)
            assert found["boxes"].format is tv_tensors.BoundingBoxFormat.XYXY
            assert found["boxes"].canvas_size == found["image"].shape[1:]
            assert type(found["masks"]) is tv_tensors.Mask
        for batch in batches:
            assert {type(batch[name]) for name in ("boxes", "labels", "masks", "joints")} == {list}
            assert {isinstance(batch[name], list) for name in ("image", "classes", "depth")} == {size is None}


def test_equal_counts_are_lists_too(tmp_path):
    source = packed([row(15 * seed, count=1) for seed in range(3)], tmp_path)
    for batch in load(source, v2.ToImage(), batch_size=2):
        assert {type(batch[name]) for name in ("boxes", "labels", "masks", "joints")} == {list}
        assert type(batch["classes"]) is tv_tensors.Mask
        assert batch["classes"].shape[1:] == (24, 32)
        assert batch["classes"].max() == 20  # the palette's indices


@pytest.mark.gpu
@pytest.mark.parametrize("resident", [False, True])
def test_on_the_gpu(tmp_path, resident):
    source, transform = packed(ROWS[:4], tmp_path, raw=resident), recipe()
    (batch,) = load(source, transform, device="cuda", resident=resident, pad_multiple=8)
    for found, wanted in zip(rows_of([batch]), expected(transform, ROWS[:4]), strict=True):
        assert_same(found, wanted, ["boxes", "labels", "masks", "classes", "joints"])
        assert {found[name].device for name in FOLLOWERS} == {batch["image"].device}


def test_a_row_that_loses_every_box_stays(undeclared):
    (batch,) = load(undeclared, recipe(v2.SanitizeBoundingBoxes(min_size=17)), batch_size=12)
    shapes = {tuple(each[name].shape for name in ("boxes", "labels", "masks", "joints")) for each in rows_of([batch])}
    assert shapes == {((0, 4), (0,), (0, 16, 16), (0, 2, 3))}


def test_boxes_at_the_edge_and_points_in_a_mirror(tmp_path):
    cells = {"boxes": [[30.0, 2, 33, 9], [40, 2, 50, 9], [31, 23, 32, 24]], "labels": [1, 2, 3]}
    source = packed([{"image": encoded(noise(24, 32)), "eyes": [[31.0, 5, 2], [9, 6, 1]], **cells}], tmp_path)
    targets, flip = {"boxes": Boxes("XYXY"), "eyes": KeyPoints([(0, 1)])}, v2.RandomHorizontalFlip(1)
    (clean,) = load(source, v2.Compose([v2.ClampBoundingBoxes(), v2.SanitizeBoundingBoxes()]), targets=targets)
    assert clean["boxes"][0].tolist() == [[30, 2, 32, 9], [31, 23, 32, 24]]
    assert clean["labels"][0].tolist() == [1, 3]
    (once,), (twice,) = (load(source, v2.Compose([flip] * n), targets=targets) for n in (1, 2))
    assert once["eyes"][0].tolist() == [[22, 6, 1], [0, 5, 2]]
    assert twice["eyes"][0].tolist() == [[31, 5, 2], [9, 6, 1]]


@pytest.mark.parametrize("last", [[], [IN_A_WORKER]], ids=["threads", "processes"])
def test_bad_targets_name_their_row_and_column(tmp_path, last):
    rows = [row(seed, count=2) for seed in range(8)]
    rows[2]["labels"], rows[3]["classes"], rows[5]["boxes"][1, 0] = np.arange(3), encoded(noise(9, 9)[..., 0]), np.nan
    source, transform = packed(rows, tmp_path), recipe(*last)
    for number, column in ((2, "labels"), (3, "classes"), (5, "boxes")):
        with pytest.raises(BadRowError, match=f"Row {number} .*column '{column}'"):
            list(load(source, transform, indices=[0, 1, number], batch_size=2))
    loader = load(source, transform, on_error="skip", batch_size=2, params_column="params", pad_to="largest")
    batches, good = list(loader), [0, 1, 4, 6, 7]
    for found, wanted in zip(rows_of(batches), expected(transform, [rows[i] for i in good], good), strict=True):
        assert_same(found, wanted)
    full, empty = batches[:2]
    assert loader.skipped == 3
    assert {name: type(value) for name, value in empty.items()} == {name: type(value) for name, value in full.items()}
    assert (empty["boxes"], empty["params"], empty["classes"].shape) == ([], [], (0, 16, 16))


@pytest.mark.parametrize(
    ("options", "size"),
    [({"pad_to": "largest"}, (27, 34)), ({"pad_multiple": 16}, (32, 48)), ({"pad_to": (30, 40)}, (30, 40))],
)
def test_padding_is_torchvisions_at_the_bottom_and_right(undeclared, options, size):
    transform, targets = v2.RandomHorizontalFlip(), TARGETS | {"classes": Mask()}
    batch = next(iter(load(undeclared, transform, targets=targets, memory_format=torch.channels_last, **options)))
    assert (batch["image"].shape, batch["classes"].shape) == ((4, 3, *size), (4, *size))
    assert batch["image"].is_contiguous(memory_format=torch.channels_last)
    for found, wanted in zip(rows_of([batch]), expected(transform, ROWS[:4]), strict=True):
        height, width = wanted["image"].shape[1:]
        margins = [0, 0, size[1] - width, size[0] - height]
        for name in ("image", "masks", "classes", "depth"):
            wanted[name] = F.pad(wanted[name], margins, fill=255 * (name == "classes"))
        assert_same(found, wanted)
        assert found["image_size"].tolist() == [height, width]
        assert found["boxes"].canvas_size == size


def padded_batch(folder, masks, targets, **columns):
    rows = [{"image": encoded(noise(*mask.shape[-2:])), "mask": mask, **columns} for mask in masks]
    return next(iter(load(packed(rows, folder), None, targets=targets, pad_to=(6, 7))))


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_one_plane_of_classes_is_padded_to_be_ignored(tmp_path, dtype):
    masks = padded_batch(tmp_path, [np.ones((1, 4, 5), dtype), np.ones((1, 6, 3), dtype)], {"mask": Mask()})["mask"]
    assert type(masks) is tv_tensors.Mask and masks.shape == (2, 1, 6, 7)
    assert (masks[0, 0, :4, :5] == 1).all() and (masks == 255).sum() == 2 * 42 - 20 - 18


def test_one_plane_beside_one_box_is_an_instance(tmp_path):
    targets = {"mask": Mask(), "boxes": Boxes("XYXY")}
    (mask,) = padded_batch(tmp_path, [np.ones((1, 4, 5), np.uint8)], targets, boxes=np.array([[0.0, 0, 3, 3]]))["mask"]
    assert mask.shape == (1, 6, 7) and mask.sum() == 20


@pytest.mark.parametrize(("planes", "boxes"), [(2, {}), (1, {"boxes": Boxes("XYXY")})])
def test_masks_that_could_be_either_must_say_which(tmp_path, planes, boxes):
    masks, columns = [np.ones((planes, 4, 5), np.uint8)], {"boxes": np.array([[0.0, 0, 3, 3]] * 2)}
    with pytest.raises(ValueError, match=r"'mask' may hold classes.*Mask\(instances=False\)"):
        padded_batch(tmp_path / "unsaid", masks, {"mask": Mask(), **boxes}, **columns)
    said = padded_batch(tmp_path / "said", masks, {"mask": Mask(instances=planes > 1), **boxes}, **columns)
    assert said["mask"][0][0, -1, -1] == (0 if planes > 1 else 255)


def test_an_image_larger_than_the_padding_is_named(undeclared):
    with pytest.raises(ValueError, match=r"Row 2 .* 26×34, which does not fit in pad_to=\(26, 33\)"):
        next(iter(load(undeclared, None, pad_to=(26, 33))))


@pytest.mark.parametrize("pad_to", [None, (40, 48)])
def test_parameters_replay_and_take_targets_back(undeclared, pad_to):
    transform = v2.Compose([v2.RandomHorizontalFlip(), v2.Pad([1, 2, 3, 4])])
    loader = load(undeclared, transform, params_column="params", pad_to=pad_to)
    batch = next(iter(loader))
    replayed = Pipeline(transform)([each["image"] for each in ROWS[:4]], params=batch["params"])
    assert all(torch.equal(a, b[:, : a.shape[1], : a.shape[2]]) for a, b in zip(replayed, batch["image"], strict=True))
    predictions = [{name: each[name] for name in ("boxes", "masks", "joints")} for each in rows_of([batch])]
    for restored, source in zip(loader.inverse(predictions, batch["params"]), ROWS, strict=False):
        assert_same(restored, source, ["boxes", "masks", "joints"])


def test_each_view_has_its_own_targets(undeclared):
    views = {"large": recipe(), "small": recipe(size=8)}
    batch = next(iter(load(undeclared, views, params_column="params")))
    wanted = expected(views, ROWS[:4])
    assert "boxes" not in batch
    assert json.loads(batch["params"][0]).keys() == views.keys()
    for view in views:
        for found, own in zip(rows_of([batch]), wanted[view], strict=True):
            assert_same(found, own, FOLLOWERS, f"{view}_")


def test_edits_state_and_pickling(undeclared):
    loader, other = load(undeclared, recipe()), recipe(size=8)
    batches = iter(loader)
    take(batches, 1)
    resumed = pickle.loads(pickle.dumps(load(undeclared, other, seed=None)))
    resumed.load_state_dict(saved(loader))
    loader.transform = other
    for rest in (batches, resumed):
        for found, wanted in zip(rows_of(rest), expected(other, ROWS)[4:], strict=True):
            assert_same(found, wanted)
    loader.transform = v2.FiveCrop(4)
    with pytest.raises(TypeError, match="cannot follow FiveCrop"):
        next(iter(loader))


@pytest.mark.parametrize("processes", [False, True])
def test_a_hook_runs_like_other_python_code(undeclared, processes):
    settings = {"shift": 1}

    def hook(step, targets):
        if step.name == "RandomHorizontalFlip":
            targets["labels"] = torch.full_like(targets["labels"], os.getpid() * 10 + settings["shift"])

    batches = iter(load(undeclared, v2.RandomHorizontalFlip(), hook=hook, processes=processes))
    for shift in 1, 1, 2:
        settings["shift"] = shift
        pid, seen = divmod(torch.cat(next(batches)["labels"])[0].item(), 10)
        assert (pid != os.getpid()) == processes and seen == shift


def test_local_operations_rules_and_classes_reach_workers(tmp_path):
    class Spot:
        def __init__(self, xy):
            self.xy = np.asarray(xy, float)

    @operation(layout="HWC", moves_pixels=True, size=lambda height, width: (width, height))
    def transpose(image):
        return image.swapaxes(0, 1)

    @rule(Spot, transpose)
    def swap(spot, step):
        return Spot(spot.xy[::-1])

    source = packed([{"image": noise(8, 9), "spot": [i, 7]} for i in range(8)], tmp_path)
    batches = list(load(source, transpose, targets={"spot": Spot}, hook=lambda step, targets: None))
    assert [(type(each["spot"]), *each["spot"].xy) for each in rows_of(batches)] == [(Spot, 7, i) for i in range(8)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": {"boxes": "XYXY"}}, "is declared as 'XYXY'"),
        ({"targets": Mask()}, "targets must be a dict"),
        ({"targets": ["boxes"]}, "has no target 'boxes' of its own"),
        ({"targets": TARGETS | {"image": Mask()}}, "both an image column and in targets="),
        ({"params_column": "boxes"}, "would replace that column"),
        ({"hook": lambda step: None}, "step, targets"),
        ({"pad_to": 32}, "pad_to must be"),
        ({"pad_multiple": 0}, "pad_multiple"),
        ({"batch_transform": v2.MixUp(num_classes=2)}, "cannot follow MixUp"),
    ],
)
def test_mistakes_fail_when_the_loader_is_made(undeclared, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load(undeclared, recipe(), **options)


@pytest.fixture(scope="module")
def declared(tmp_path_factory):
    return packed(ROWS, tmp_path_factory.mktemp("declared"), targets=TARGETS, raw=True)


@pytest.mark.parametrize("options", [{}, {"device": "cuda", "resident": True}], ids=["cpu", "cuda"])
def test_stored_declarations_are_the_default(declared, options):
    loader = load(declared, recipe(), targets=None, indices=range(4), **options)
    assert loader.targets.keys() == TARGETS.keys()
    for found, wanted in zip(rows_of(loader), expected(recipe(), ROWS[:4]), strict=True):
        assert_same(found, wanted, ["boxes", "labels", "masks", "classes", "joints"])


@pytest.mark.parametrize(
    ("targets", "left"),
    [
        ({}, {"labels"}),
        (["classes"], {"classes", "labels"}),
        (["boxes", "masks"], {"boxes", "labels", "masks"}),
        ({"boxes": Boxes("XYXY", labels=[])}, {"boxes"}),
    ],
)
def test_stored_targets_that_are_left_out_do_not_come_through(declared, targets, left):
    batch = next(iter(load(declared, v2.RandomHorizontalFlip(), targets=targets)))
    assert batch.keys() - {"image", "row_id"} == left


def test_declarations_that_contradict_the_pack_are_refused(declared):
    with pytest.raises(ValueError, match=r"'boxes' was packed as Boxes.format='XYXY'"):
        load(declared, None, targets={"boxes": Boxes("XYWH")})
    with pytest.raises(ValueError, match="packed for the upright images"):
        load(declared, None, exif=False)


def test_a_turned_image_needs_a_known_frame(tmp_path):
    tag = PIL.Image.Exif()
    tag[ExifTags.Base.Orientation] = 6
    rows, targets = (
        [{"image": encoded(noise(8, 16), "JPEG", exif=tag), "boxes": [[0.0, 0, 2, 12]]}],
        {"boxes": Boxes("XYXY")},
    )
    loose, flip = packed(rows, tmp_path / "loose"), v2.RandomHorizontalFlip(1)
    with pytest.raises(BadRowError, match=r"Row 0 .*EXIF"):
        list(load(loose, flip, targets=targets))
    settled = packed(rows, tmp_path / "settled", targets=targets, exif=True)
    for (batch,) in (load(loose, flip, targets=targets, exif=True), load(settled, flip, targets=None)):
        assert (batch["boxes"][0].tolist(), batch["boxes"][0].canvas_size) == ([[6, 0, 8, 12]], (16, 8))


def test_a_mask_that_was_packed_as_an_image(tmp_path):
    source = packed(
        [{"image": each["image"], "mask": each["classes"]} for each in ROWS[:2]], tmp_path, columns=["image", "mask"]
    )
    flip = v2.RandomHorizontalFlip(1)
    with pytest.raises(ValueError, match=r"'mask' has the size of the image.*targets="):
        list(load(source, flip, targets=None))
    (as_stored,), (followed,) = load(source, flip, targets={}), load(source, flip, targets={"mask": Mask()})
    assert as_stored["mask"] == [each["classes"] for each in ROWS[:2]]
    np.testing.assert_array_equal(followed["mask"][1], np.fliplr(PIL.Image.open(io.BytesIO(ROWS[1]["classes"]))))


def test_a_manifest_lists_masks_and_boxes(tmp_path):
    (tmp_path / "a.png").write_bytes(ROWS[0]["image"])
    (tmp_path / "mask.png").write_bytes(ROWS[0]["classes"])
    (tmp_path / "list.csv").write_text(
        'path,mask,boxes,labels\na.png,mask.png,"[[1,2,3,4]]",[7]\na.png,mask.png,[],[]\n'
    )
    (batch,) = load(tmp_path / "list.csv", v2.RandomHorizontalFlip(1), targets={"mask": Mask(), "boxes": Boxes("XYXY")})
    np.testing.assert_array_equal(batch["mask"][1], np.fliplr(PIL.Image.open(tmp_path / "mask.png")))
    assert [each.tolist() for each in (*batch["boxes"], *batch["labels"])] == [[[29, 2, 31, 4]], [], [7], []]


def test_as_tuple_gives_targets_as_torchvisions_models_take_them(undeclared):
    [(images, targets)] = Loader(undeclared, batch_size=len(ROWS), targets=TARGETS, as_tuple=True)
    [batch] = Loader(undeclared, batch_size=len(ROWS), targets=TARGETS)
    assert len(images) == len(targets) == len(ROWS)
    assert all(torch.equal(own[name], batch[name][row]) for row, own in enumerate(targets) for name in TARGETS)
    crop, only = v2.CenterCrop(8), dict.fromkeys(TARGETS) | {"classes": Mask()}
    [(_, masks)] = Loader(undeclared, crop, batch_size=len(ROWS), targets=only, as_tuple=True)
    assert masks.shape == (len(ROWS), 8, 8)
