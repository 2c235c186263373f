"""Albumentations and Kornia."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import Boxes, ExtraImage, KeyPoints, Loader, Mask, Pipeline
from tests.pictures import chw, class_folder, distinct, encoded, noise

A = pytest.importorskip("albumentations")
K = pytest.importorskip("kornia.augmentation")

ARRAY = noise(40, 60)
BOXES = np.array([[2, 3, 12, 14], [30, 10, 60, 40], [20, 5, 35, 25]], np.float32)
POINTS = np.array([[[3, 4, 2], [9, 9, 1]], [[40, 20, 2], [0, 0, 0]], [[21, 6, 2], [33, 20, 1]]], np.float32)


def instances():
    masks = np.zeros((3, 40, 60), bool)
    for mask, (left, top, right, bottom) in zip(masks, BOXES.astype(int), strict=True):
        mask[top:bottom, left:right] = True
    return masks


def random_steps(**options):
    return A.Compose([A.RandomResizedCrop((16, 16)), A.HorizontalFlip(), A.GaussNoise(p=1)], **options)


@pytest.mark.parametrize("last", [[], [A.Normalize()], [A.Normalize(), A.ToTensorV2()]])
def test_albumentations_gives_its_own_pixels_as_nchw(last):
    transform = A.Compose([*random_steps(), *last], seed=3)
    twin = copy.deepcopy(transform)
    for sample in encoded(ARRAY), ARRAY, chw(ARRAY):
        wanted = [twin(image=ARRAY)["image"] for _ in range(3)]
        wanted = torch.stack([chw(each) if isinstance(each, np.ndarray) else each for each in wanted])
        assert torch.equal(Pipeline(transform)([sample] * 3), wanted)


def test_albumentations_among_other_steps_and_on_batches():
    steps = v2.Compose([v2.CenterCrop(20), A.VerticalFlip(p=1), v2.ToDtype(torch.float32, scale=True)])
    torch.testing.assert_close(Pipeline(steps)([encoded(ARRAY)])[0], chw(ARRAY[10:30, 20:40][::-1]) / 255)
    assert distinct(Pipeline(None, batch_transform=random_steps())([ARRAY] * 4)) == 4
    grey = Pipeline(A.VerticalFlip(p=1), mode="L")([encoded(ARRAY[..., 0])])
    assert torch.equal(grey[0], chw(ARRAY[::-1, :, 0]))


def test_albumentations_draws_by_seed_and_row():
    rows = Pipeline(random_steps(), seed=1)([ARRAY] * 4, ids=range(4))
    assert distinct(rows) == 4
    assert torch.equal(Pipeline(random_steps(), seed=1)([ARRAY], ids=[2])[0], rows[2])
    assert not torch.equal(Pipeline(random_steps(), seed=2)([ARRAY], ids=[2])[0], rows[2])
    unseeded = Pipeline(random_steps())
    assert distinct(unseeded([ARRAY]) for _ in range(3)) == 3
    with pytest.raises(ValueError, match="cannot be replayed"):
        unseeded([ARRAY], params=unseeded([ARRAY], return_params=True)[1])


@pytest.mark.parametrize(
    "make", [random_steps, lambda: random_steps(seed=5), lambda: K.RandomGaussianNoise(p=1.0)], ids=["A", "seeded", "K"]
)
def test_workers_draw_apart_and_a_seed_repeats_a_run(make):
    def run():
        loader = Loader([{"image": ARRAY}] * 12, make(), batch_size=2, threads=2, seed=7)
        return torch.cat([batch["image"] for _ in range(2) for batch in loader])

    first = run()
    assert distinct(first) == 24 and torch.equal(first, run())


def test_threads_keep_each_rows_own_draws():
    def run(**options):
        steps = A.Compose([A.Affine(rotate=(-90, 90), p=1), *random_steps()])
        loader = Loader([{"image": ARRAY}] * 64, steps, batch_size=4, seed=7, processes=False, **options)
        return torch.cat([batch["image"] for batch in loader])

    assert torch.equal(run(threads=4), run(threads=1))


def test_threads_keep_kornias_targets_on_their_images():
    targets = {"right": ExtraImage(colour=True), "mask": Mask()}
    rows = [{"image": ARRAY, "right": ARRAY, "mask": ARRAY[..., 0]}] * 32
    steps = K.AugmentationSequential(K.RandomAffine(90, p=1.0, resample="nearest"), K.RandomCrop((20, 20)))
    for batch in Loader(rows, steps, targets=targets, batch_size=4, threads=4, processes=False):
        assert torch.equal(batch["image"], batch["right"])
        assert ((batch["image"][:, 0] * 255).round() != batch["mask"]).float().mean() < 0.02


def test_workers_do_not_wait_for_the_threads_of_opencv(tmp_path):
    import cv2

    cv2.setNumThreads(4)
    cv2.GaussianBlur(noise(600, 600), (9, 9), 2)  # starts them
    step = A.Compose([A.Resize(600, 600), A.Lambda(image=lambda image, **_: image * 0 + cv2.getNumThreads())])
    for batch in Loader(class_folder(tmp_path), step, batch_size=3, threads=2):
        assert batch["image"].unique().tolist() == [1]


@pytest.mark.parametrize("format", ["pascal_voc", "coco", "yolo", "albumentations"])
def test_albumentations_drops_an_instance_from_all_its_targets(format):
    transform = A.Compose(
        [A.Crop(25, 0, 60, 40), A.ToTensorV2()],
        bbox_params=A.BboxParams(format, label_fields=["names"]),
        keypoint_params=A.KeypointParams("yx" if format == "coco" else "xya"),
    )
    xywh = np.hstack([BOXES[:, :2], BOXES[:, 2:] - BOXES[:, :2]])
    row = {"image": encoded(ARRAY), "boxes": xywh, "names": ["a", "b", "c"], "labels": [4, 5, 6], "masks": instances()}
    row |= {"classes": ARRAY[..., 0].astype(np.int64) * 1000, "depth": ARRAY[None, ..., 1] / np.float32(7)}
    targets = {"boxes": Boxes("XYWH"), "masks": Mask(), "classes": Mask(), "depth": ExtraImage()}
    [result] = Pipeline(transform, targets=targets)([row])
    torch.testing.assert_close(result["boxes"].data, torch.tensor([[5.0, 10, 30, 30], [0, 5, 10, 20]]))
    assert list(result["names"]) == ["b", "c"] and result["labels"].tolist() == [5, 6]
    assert torch.equal(result["masks"], torch.from_numpy(instances()[1:, :, 25:]))
    assert torch.equal(result["classes"], torch.from_numpy(row["classes"][:, 25:]))
    assert torch.equal(result["depth"], torch.from_numpy(row["depth"][..., 25:]))

    targets = {"boxes": Boxes("XYWH", labels=["points"]), "points": KeyPoints()}
    [result] = Pipeline(transform, targets=targets)([{"image": ARRAY, "boxes": xywh, "points": POINTS}])
    assert result["points"].tolist() == [[[15, 20, 2], [0, 0, 0]], [[0, 0, 0], [8, 20, 1]]]


@pytest.mark.parametrize("seed", range(8))
def test_albumentations_moves_nested_targets_as_when_called_alone(seed):
    def make():
        return A.Compose(
            [A.RandomCrop(24, 30), A.Affine(rotate=(-30, 30), scale=0.7, border_mode=seed % 2 * 4, p=1)],
            bbox_params=A.BboxParams("pascal_voc", label_fields=["labels"], min_visibility=0.3),
            keypoint_params=A.KeypointParams("xy"),
            additional_targets={"right": "image"},
            seed=seed,
        )

    points, mask = POINTS[:, 0, :2], ARRAY[..., 0]
    wanted = make()(image=ARRAY, right=255 - ARRAY, bboxes=BOXES, labels=[4, 5, 6], keypoints=points, mask=mask)
    target = {
        "boxes": tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(40, 60)),
        "labels": torch.tensor([4, 5, 6]),
        "points": tv_tensors.KeyPoints(points, canvas_size=(40, 60)),
        "mask": tv_tensors.Mask(mask),
        "right": tv_tensors.Image(chw(255 - ARRAY)),
    }
    [(image, result)] = Pipeline(make())([(tv_tensors.Image(chw(ARRAY)), target)])
    assert torch.equal(image, chw(wanted["image"])) and torch.equal(result["right"], chw(wanted["right"]))
    assert result["labels"].tolist() == list(wanted["labels"]) and np.array_equal(result["mask"], wanted["mask"])
    np.testing.assert_allclose(result["boxes"], wanted["bboxes"], atol=1e-4)
    np.testing.assert_allclose(result["points"], wanted["keypoints"], atol=1e-4)


@pytest.mark.parametrize("library", ["A", "K"])
def test_a_loader_keeps_boxes_on_their_masks_with_or_without_instances(library):
    if library == "A":
        steps = [A.Resize(80, 120), A.HorizontalFlip(), A.RandomCrop(60, 60)]
        # Without min_area, its rounding keeps a box that only touches the crop.
        transform = A.Compose(steps, bbox_params=A.BboxParams("coco", label_fields=["kinds"], min_area=1))
    else:
        transform = K.AugmentationSequential(K.RandomHorizontalFlip(), K.RandomVerticalFlip(), K.PadTo((44, 64)))
    rows = [
        {"image": encoded(ARRAY), "boxes": BOXES[:count], "kinds": np.arange(count), "masks": instances()[:count]}
        for count in [3, 0, 1, 3] * 3
    ]
    for batch in Loader(rows, transform, targets={"boxes": Boxes("XYXY"), "masks": Mask(instances=True)}, batch_size=4):
        for boxes, kinds, masks in zip(batch["boxes"], batch["kinds"], batch["masks"], strict=True):
            assert len(boxes) == len(kinds) == len(masks) and masks.shape[1:] == batch["image"].shape[2:]
            for box, mask in zip(boxes.tolist(), masks, strict=True):
                ys, xs = mask.nonzero().T.tolist()
                assert box == pytest.approx([min(xs), min(ys), max(xs) + 1, max(ys) + 1], abs=1e-3)


def test_what_would_leave_targets_behind_is_refused():
    row = {"image": ARRAY, "boxes": BOXES}
    with pytest.raises(TypeError, match="bbox_params"):
        Pipeline(A.Compose([A.HorizontalFlip()]), targets={"boxes": Boxes("XYXY")})([row])
    assert np.array_equal(Pipeline(A.Blur(p=1), targets={"boxes": Boxes("XYXY")})([row])[0]["boxes"], BOXES)
    with pytest.raises(TypeError, match="additional_targets"):
        Pipeline(A.Blur(), targets={"right": ExtraImage(colour=True)})([{"image": ARRAY, "right": ARRAY}])
    crop = A.Compose([A.Crop(25, 0, 60, 40), A.OneOf([A.D4()])], keypoint_params=A.KeypointParams("xy"))
    with pytest.raises(ValueError, match="remove_invisible"):
        Pipeline(crop, targets={"points": KeyPoints()})([{"image": ARRAY, "points": POINTS[..., :2]}])
    for flips in crop, K.RandomHorizontalFlip():
        with pytest.raises(TypeError, match="swap the pairs"):
            Pipeline(flips, targets={"points": KeyPoints([(0, 1)])})([{"image": ARRAY, "points": POINTS}])


def test_kornia_gives_its_own_pixels_on_rows_and_batches():
    floats = chw(ARRAY)[None] / 255
    container = K.AugmentationSequential(K.RandomAffine(30, p=1.0), K.ColorJiggle(0.3, p=1.0), data_keys=["input"])
    for transform in container, K.RandomRotation(30, p=1.0), torch.nn.Sequential(K.RandomInvert(p=1.0), K.Resize(9)):
        for pipe in Pipeline(transform), Pipeline(None, batch_transform=transform):
            torch.manual_seed(0)
            wanted = transform(floats)
            torch.manual_seed(0)
            torch.testing.assert_close(pipe([encoded(ARRAY)]), wanted)


def test_kornia_moves_points_and_further_images():
    targets = {"points": KeyPoints(), "right": ExtraImage(colour=True), "mask": Mask()}
    row = {"image": ARRAY, "right": ARRAY, "points": POINTS, "mask": ARRAY[..., 0]}
    [result] = Pipeline(K.CenterCrop((40, 20)), targets=targets)([row])
    assert result["points"][..., 2].tolist() == [[0, 0], [0, 0], [2, 1]]
    torch.testing.assert_close(result["points"][2, :, :2], torch.tensor([[1.0, 6], [13, 20]]))
    assert np.array_equal(result["mask"], ARRAY[:, 20:40, 0])
    [result] = Pipeline(K.RandomAffine(40, p=1.0), targets=targets)([row])
    torch.testing.assert_close(result["right"].data, result["image"].data)


def test_kornias_geometry_refuses_targets_wherever_it_stands():
    from kornia.geometry import Hflip

    for flip in Hflip(), type("Mine", (Hflip,), {})(), K.AugmentationSequential(K.RandomInvert(), Hflip()):
        with pytest.raises(TypeError, match="moves targets only"):
            Pipeline(flip, targets={"mask": Mask()})([{"image": ARRAY, "mask": ARRAY[..., 0]}])


def test_no_front_end_imports_its_library():
    libraries = {"albumentations", "cv2", "kornia", "open_clip", "timm", "transformers"}
    code = f"import sys, preprocessors.frontends; sys.exit(len({libraries} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_batches_that_are_stacked_in_shared_memory_stay_as_they_were():
    def views(image):
        return [image.float(), image.flip(-1).float()]

    rows = [{"image": noise(64, 64, seed=row)} for row in range(40)]
    wanted = torch.stack([chw(row["image"]) for row in rows]).flip(-1)
    for transform, pick in (A.HorizontalFlip(p=1), lambda batch: batch), (views, lambda batch: batch[1]):
        kept = [pick(batch["image"]) for batch in Loader(rows, transform, batch_size=2, threads=2)]
        assert torch.equal(torch.cat(kept).byte(), wanted)
