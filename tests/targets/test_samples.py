"""Nested and declared samples: their shapes, their labels, bad ones, and user code on them."""

import gc
import io
import weakref
from collections import namedtuple

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import BadRowError, Boxes, ExtraImage, KeyPoints, Mask, Pipeline
from preprocessors.codecs.masks import decode_mask, encode_mask
from preprocessors.errors import BadImage
from preprocessors.pipeline.tracking.side_inputs import SideInputs, reading_samples
from tests.targets.oracle import assert_same, scene
from tests.transforms.parity import devices

FLIP = v2.RandomHorizontalFlip(1)
IMAGE = np.zeros((20, 30, 3), np.uint8)
TARGETS = {"boxes": Boxes("XYXY"), "masks": Mask()}
CLEAN = v2.Compose([v2.ClampBoundingBoxes(), v2.SanitizeBoundingBoxes()])


def png(picture, **options):
    file = io.BytesIO()
    (PIL.Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(file, "PNG", **options)
    return file.getvalue()


def row(boxes, **others):
    masks = np.arange(len(boxes), dtype=np.uint8)[:, None, None] * np.ones((20, 30), np.uint8)
    return {"image": IMAGE, "boxes": boxes, "labels": list(range(len(boxes))), "masks": masks} | others


def test_structures_come_back_as_they_went_in():
    Pair = namedtuple("Pair", "picture rest")
    given = scene(0)
    samples = [
        (given["image"], {"boxes": given["boxes"], "id": 7, "names": ["a", "b"], "more": [given["classes"]]}),
        Pair(given["image"], given["labels"]),
        [given["labels"], given["image"], given["points"]],
    ]
    for ours, sample in zip(Pipeline(FLIP)(samples), samples, strict=True):
        assert_same(ours, FLIP(sample), levels=0)


def test_encoded_images_count_as_images():
    given = scene(1)
    transform = v2.Compose(
        [v2.Pad(2, {tv_tensors.Image: 9}), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None})]
    )
    [ours] = Pipeline(transform)([(png(given["image"].permute(1, 2, 0).numpy()), given["boxes"])])
    assert_same(ours, transform((given["image"], given["boxes"])), levels=0)


def test_nothing_writes_into_a_sample_or_shares_memory_with_it():
    def vandal(sample):
        for value in sample.values():
            value.zero_()
        return sample

    sample = scene(2)
    [result] = Pipeline(None)([sample])
    vandal({name: value for name, value in result.items() if name != "labels"})
    Pipeline(vandal, hook=lambda step, targets: vandal(targets))([sample])
    assert_same(sample, scene(2), levels=0)


def test_results_go_as_soon_as_the_caller_drops_them():
    gc.disable()
    try:
        [result] = Pipeline(FLIP)([scene(0)])
        mask = weakref.ref(result["masks"].untyped_storage())
        del result
        assert mask() is None
    finally:
        gc.enable()


@devices
def test_a_row_with_no_boxes_left_stays(device):
    transform = v2.Compose([v2.CenterCrop((6, 8)), v2.SanitizeBoundingBoxes()])
    rows = [
        row([]),
        row([[0.0, 0, 3, 3], [25, 15, 30, 20]]),
        {"image": IMAGE, "boxes": None, "labels": None, "masks": []},
    ]
    for result in Pipeline(transform, targets=TARGETS, device=device)(rows):
        assert (result["boxes"].shape, result["labels"].shape, result["masks"].shape) == ((0, 4), (0,), (0, 6, 8))
        assert (result["boxes"].dtype, result["labels"].dtype) == (torch.float32, torch.int64)


def test_boxes_at_the_edge():
    boxes = [[-0.5, 2, 30.4, 9], [5, 5, 5.2, 9], [29, 19, 30, 20]]
    targets = TARGETS | {"boxes": Boxes("xyxy", ["labels", "names", "joints"]), "joints": KeyPoints()}
    joints = np.arange(18.0).reshape(3, 2, 3)
    [result] = Pipeline(CLEAN, targets=targets)([row(boxes, names=["a", "b", "c"], joints=joints, id=4)])
    assert result["boxes"].tolist() == [[0, 2, 30, 9], [29, 19, 30, 20]]
    assert (result["labels"].tolist(), result["names"], result["id"]) == ([0, 2], ["a", "c"], 4)
    assert result["masks"][:, 0, 0].tolist() == [0, 2]
    assert result["joints"].tolist() == joints[[0, 2]].tolist()


def test_labels_getters_are_followed():
    sample = scene(3) | {"crowd": torch.arange(5), "other": torch.arange(5)}
    sample["boxes"][1] = 0
    for getter in "default", None, lambda given: (given["crowd"], given["labels"]):
        step = v2.SanitizeBoundingBoxes(labels_getter=getter)
        assert_same(Pipeline(step)([sample])[0], step(sample), levels=0)


@pytest.mark.parametrize("apart", [False, True])
def test_keypoints_swap_and_lose_visibility(apart):
    points = np.array([[[29, 3, 2], [8, 5, 1], [12, 5, 0], [29.5, 19.5, 2]]], np.float32)
    sample = (
        {"image": IMAGE, "joints": points[..., :2], "seen": points[..., 2]}
        if apart
        else {"image": IMAGE, "joints": points}
    )

    def run(*steps):
        targets = {"joints": KeyPoints([(1, 2)], visibility="seen" if apart else None)}
        [result] = Pipeline(v2.Compose(steps), targets=targets)([sample])
        return (torch.cat([result["joints"], result["seen"][..., None]], -1) if apart else result["joints"])[0].tolist()

    assert run(FLIP) == [[0, 3, 2], [17, 5, 0], [21, 5, 1], [-0.5, 19.5, 2]]
    assert run(FLIP, FLIP) == points[0].tolist()
    assert [point[2] for point in run(FLIP, v2.Pad([0, 0, -10, 0]))] == [2, 0, 0, 2]
    assert [point[2] for point in run(v2.CenterCrop(16), v2.Pad(20))] == [0, 1, 0, 0]  # once gone, it stays gone


def test_masks_as_files(tmp_path):
    ids = np.random.default_rng(0).integers(0, 5, (20, 30), np.uint8)
    palette = PIL.Image.fromarray(ids).convert("P")
    palette.putpalette([200, 0, 0, 0, 200, 0, 0, 0, 200, 9, 9, 9, 99, 0, 99])
    (tmp_path / "mask.png").write_bytes(png(palette))
    cells = [png(palette), palette, tmp_path / "mask.png", png(np.dstack([ids] * 3)), encode_mask(ids), ids.tolist()]
    pipe = Pipeline(FLIP, targets={"mask": Mask()})
    for result in pipe([{"image": IMAGE, "mask": cell} for cell in cells]):
        assert result["mask"].tolist() == ids[:, ::-1].tolist()
    deep, bits = pipe(
        [{"image": IMAGE, "mask": cell} for cell in (png(ids * np.uint16(9000)), [png(ids > 1), png(ids > 3)])]
    )
    assert deep["mask"].tolist() == (ids[:, ::-1] * np.uint16(9000)).tolist()
    assert bits["mask"].tolist() == np.stack([ids > 1, ids > 3])[..., ::-1].tolist()
    with pytest.raises(BadRowError, match=r"Sample 0.*'mask'.*colour picture"):
        pipe([{"image": IMAGE, "mask": png(palette.convert("RGB"))}])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, ">i4", np.int64, np.float32])
@pytest.mark.parametrize("shape", [(1, 1), (7, 9), (0, 4, 5), (3, 4, 5)])
def test_run_lengths_lose_nothing(shape, dtype):
    mask = np.random.default_rng(0).choice([0, 0, 0, 1, 100], shape).astype(dtype)
    decoded = decode_mask(encode_mask(mask))
    assert decoded.dtype == np.dtype(dtype).newbyteorder("=") and np.array_equal(decoded, mask)
    if shape[0] == 3:
        assert np.array_equal(decode_mask(encode_mask(mask), planes=np.array([2, 0])), mask[[2, 0]])


def test_damaged_run_lengths_are_refused():
    data, rng = encode_mask(np.eye(9, dtype=np.uint8)[None]), np.random.default_rng(0)
    for at in range(6, len(data)):
        with pytest.raises(BadImage):
            decode_mask(data[:at])
    for at in range(8, 20):
        with pytest.raises(BadImage):
            decode_mask(data[:at] + bytes([data[at] ^ rng.integers(1, 255)]) + data[at + 1 :])


@devices
def test_depth_shares_only_the_geometry(device):
    depth = np.random.default_rng(0).uniform(0, 80, (20, 30)).astype(np.float32)
    geometry = [v2.Resize((31, 17)), FLIP, v2.Pad(1, 50)]
    transform = v2.Compose(
        [*geometry, v2.RandomInvert(1), v2.ToDtype(torch.float32, scale=True), v2.Normalize([1], [2])]
    )
    targets = {
        "depth": ExtraImage(fill=-1),
        "millimetres": ExtraImage(interpolation="nearest"),
        "normals": ExtraImage(),
    }
    sample = {
        "image": IMAGE,
        "depth": depth,
        "millimetres": png((depth * 800).astype(np.uint16)),
        "normals": np.dstack([depth] * 3),
    }
    [result] = Pipeline(transform, targets=targets, device=device)([sample])
    expected = v2.Compose(geometry[:2])(torch.from_numpy(depth)[None])
    torch.testing.assert_close(result["depth"].cpu(), v2.Pad(1, -1)(expected), atol=1e-3, rtol=0)
    torch.testing.assert_close(result["normals"].cpu(), v2.Pad(1)(expected).expand(3, -1, -1), atol=1e-3, rtol=0)
    assert result["millimetres"].dtype == torch.uint16
    assert set(result["millimetres"].flatten().tolist()) <= {0, *(depth * 800).astype(np.uint16).ravel().tolist()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": [1]}, "'labels' has 1 entries for the 2 in 'boxes'"),
        ({"boxes": [[0, 0, 1, 1], [0, float("nan"), 1, 1]]}, "'boxes'.*box 1 has a NaN"),
        ({"boxes": [[0, 0, 1], [0, 0, 1]]}, "'boxes'.*XYXY boxes are N×4"),
        ({"boxes": [[0, 0, 1, 1], [0, 0, 1]]}, "'boxes'.*differ in length"),
        ({"masks": np.zeros((2, 30, 20), np.uint8)}, "'masks' is for an image of 30×20, and the image is 20×30"),
        ({"masks": np.zeros((3, 20, 30), np.uint8)}, r"'masks' has 3 entries.*instances=False"),
        ({"masks": None}, "'masks'.*missing"),
        ({"masks": png(np.zeros((20, 30), np.uint8))[:-25]}, "'masks'.*cut off"),
        ({"image": b"<html>"}, "HTML"),
    ],
)
def test_bad_rows_are_named_or_skipped(changes, message):
    rows = [row([[0, 0, 5, 5]] * 2, id=i) for i in range(3)]
    rows[1] |= changes
    with pytest.raises(BadRowError, match=f"Row 11.*{message}"):
        Pipeline(FLIP, targets=TARGETS)(rows, ids=[10, 11, 12])
    pipe = Pipeline(FLIP, targets=TARGETS, on_error="skip")
    assert [result["id"] for result in pipe(rows)] == [0, 2] and pipe.skipped == 1


def test_a_row_that_a_step_refuses_takes_its_targets_with_it():
    samples = [scene(seed) for seed in range(12)]
    results = Pipeline(v2.Compose([FLIP, v2.RandomCrop(45)]), seed=0, on_error="skip")(samples)
    large = [(i, sample) for i, sample in enumerate(samples) if min(sample["image"].shape[1:]) >= 45]
    assert 0 < len(large) < 12
    assert_same(
        results,
        Pipeline(v2.Compose([FLIP, v2.RandomCrop(45)]), seed=0)([s for _, s in large], [i for i, _ in large]),
        levels=0,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": v2.FiveCrop(4)}, "FiveCrop"),
        ({"transform": v2.RandomApply([v2.AugMix()], 0.01)}, "AugMix"),
        ({"transform": v2.Pad(2, padding_mode="reflect")}, "constant"),
        ({"transform": None, "batch_transform": v2.CutMix(num_classes=2)}, "CutMix"),
        ({"transform": None, "batch_transform": torch.fliplr}, "fliplr"),
    ],
)
def test_steps_that_targets_cannot_follow_are_refused(options, message):
    with pytest.raises(TypeError, match=message):
        Pipeline(**options, targets=TARGETS)
    with pytest.raises(TypeError, match=message):
        Pipeline(**options)([scene(0)])


def test_steps_that_need_boxes_say_so():
    for step in v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes():
        for sample in IMAGE, (IMAGE, 3):
            with pytest.raises(TypeError, match=r"needs BoundingBoxes.*targets="):
                Pipeline(step)([sample])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_targets_of_turned_images(orientation):
    stored = np.zeros((20, 30), np.uint8)
    stored[2:6, 3:13], stored[3, 4] = 100, 255
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    file = png(stored, exif=exif)
    upright = np.asarray(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file))))
    targets = {"boxes": Boxes("XYXY"), "point": KeyPoints(), "mask": Mask()}

    def sample(frame):
        rows, columns = frame.nonzero()
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        return {"image": file, "boxes": [box], "point": np.argwhere(frame == 255)[:, ::-1], "mask": frame}

    def agrees(frame, expected, **options):
        [result] = Pipeline(None, targets=targets, **options)([sample(frame)])
        assert np.array_equal(result["image"][0], expected)
        return all(np.array_equal(result[name], sample(expected)[name]) for name in targets)

    assert agrees(upright, upright, exif=True) and agrees(stored, stored, exif=False)
    if orientation > 4:
        assert agrees(stored, upright) and agrees(upright, upright)
        del targets["mask"]
    with pytest.raises(BadRowError, match=r"EXIF.*exif=True.*exif=False"):
        agrees(upright, upright)


def test_user_code_gets_the_whole_sample_in_its_place():
    class Shrink(v2.Resize):
        pass

    class Relabel(torch.nn.Module):
        def forward(self, image, target):
            return image, target | {"labels": target["labels"] * 2}

    given = scene(5)
    sample = given.pop("image"), given
    steps = [FLIP, Shrink(21), Relabel(), v2.CenterCrop(12), v2.SanitizeBoundingBoxes()]
    assert_same(Pipeline(v2.Compose(steps))([sample])[0], v2.Compose(steps)(*sample), levels=0)
    declared = Pipeline(v2.Compose([FLIP, Shrink(21), *steps[3:]]), targets={"boxes": Boxes("XYXY")})
    [result] = declared([given | {"image": sample[0], "boxes": given["boxes"].numpy()}])
    assert_same(result, v2.Compose([FLIP, Shrink(21), *steps[3:]])(given | {"image": sample[0]}), levels=0)


def test_user_code_that_leaves_targets_behind_is_caught():
    with pytest.raises(BadRowError, match=r"After the step <lambda>.*'boxes' is for an image of"):
        Pipeline(lambda sample: sample | {"image": sample["image"][:, :9]})([scene(0)])
    with pytest.raises(TypeError, match="must return a sample"):
        Pipeline(lambda sample: sample["image"])([scene(0)])


def test_each_view_has_its_own_targets():
    views = {"flipped": FLIP, "small": v2.Resize(9)}
    sample = scene(0)
    results = Pipeline(views)([sample | {"image": png(sample["image"].permute(1, 2, 0).numpy())}])
    for name, view in views.items():
        assert_same(results[name][0], view(sample), levels=1)


@pytest.mark.parametrize("middle", [[], [lambda sample: sample], [v2.JPEG(90)]])
def test_two_halves_make_the_same_as_one(middle):
    steps = [v2.RandomIoUCrop(), *middle, v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes(), v2.Resize((20, 20))]
    calls, samples = [], [scene(seed) for seed in range(6)]
    pipe = Pipeline(v2.Compose(steps), seed=0, hook=lambda step, targets: calls.append(step.name))
    expected, records = pipe(samples, ids=range(6), return_params=True)
    images, read = reading_samples(samples, None, pipe.plan())
    half, states = pipe.first_half(
        images, pipe.keys(range(6), 0), str, pipe.plan(), False, SideInputs(read, record=True)
    )
    result = pipe.second_half(half.crops, half.table, str, pipe.plan(), states=states)()
    assert result.params == records and len(calls) == 2 * 6 * len(steps)
    for image, targets, whole in zip(result.images, result.targets, expected, strict=True):
        assert_same(targets | {"image": tv_tensors.Image(image)}, whole, levels=0)


def test_explain_says_which_targets_each_step_handles():
    text = Pipeline(v2.Compose([FLIP, v2.Pad(1, padding_mode="edge"), v2.RandomInvert(), CLEAN, abs])).explain(scene(0))
    assert "RandomHorizontalFlip: moves BoundingBoxes, Mask, KeyPoints, Image" in text
    assert "Pad: moves Mask, Image; refuses BoundingBoxes, KeyPoints" in text
    assert "RandomInvert:" not in text.split("Targets:")[1] and "abs: receives the whole sample" in text
