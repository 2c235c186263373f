"""Targets against torchvision v2, on the same draws."""

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import Pipeline
from tests.targets.oracle import assert_same, by_torchvision, scene
from tests.transforms.parity import devices

FILL = {tv_tensors.Image: (123, 117, 104), tv_tensors.Mask: 255}
EXACT = {
    "flips": lambda: [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()],
    "resize": lambda: [v2.Resize(41, max_size=55)],
    "nearest exact": lambda: [v2.Resize((23, 77), v2.InterpolationMode.NEAREST_EXACT)],
    "resized crop": lambda: [v2.RandomResizedCrop(37, interpolation=v2.InterpolationMode.NEAREST_EXACT)],
    "centre crop": lambda: [v2.CenterCrop((45, 52))],
    "crop": lambda: [v2.RandomCrop(48, padding=2, pad_if_needed=True, fill=FILL)],
    "pad": lambda: [v2.Pad([3, 0, 1, 7], fill=9)],
    "pad and trim": lambda: [v2.Pad([0, -1, 10, -2])],
    "zoom out": lambda: [v2.RandomZoomOut(FILL, (1.1, 2))],
    "jitter": lambda: [
        v2.ScaleJitter((64, 64), (0.3, 2)),
        v2.RandomCrop(64, pad_if_needed=True),
        v2.RandomResize(20, 90),
    ],
}
WARPS = {
    "rotation": lambda: [v2.RandomRotation(180, fill=FILL)],
    "expanding": lambda: [v2.RandomRotation(180, expand=True)],
    "right angle": lambda: [v2.RandomRotation((90, 90), expand=True)],
    "affine": lambda: [v2.RandomAffine(40, (0.2, 0.2), (0.7, 1.4), (-9, 9, -5, 5), center=(7, 20))],
    "perspective": lambda: [v2.RandomPerspective(0.4, p=0.8)],
}
KINDS = [(format, torch.float32) for format in ("XYXY", "XYWH", "CXCYWH", "XYWHR", "CXCYWHR", "XYXYXYXY")]
KINDS += [("XYXY", torch.int64), ("CXCYWH", torch.int32), ("XYWH", torch.float64)]


def both(steps, samples, **options):
    transform = v2.Compose(steps)
    results, records = Pipeline(transform, seed=3, **options)(samples, return_params=True)
    return [(ours, by_torchvision(transform, *given)) for ours, *given in zip(results, samples, records, strict=True)]


@pytest.mark.parametrize(("format", "dtype"), KINDS)
@pytest.mark.parametrize("name", EXACT)
def test_crops_pads_flips_and_resizes(name, format, dtype):
    samples = [scene(seed, format, dtype, clamping_mode=["soft", "hard", None][seed % 3]) for seed in range(6)]
    for ours, theirs in both([*EXACT[name](), v2.SanitizeBoundingBoxes()], samples):
        assert_same(ours, theirs, levels=2)


@pytest.mark.parametrize(("format", "dtype"), KINDS)
@pytest.mark.parametrize("name", WARPS)
def test_warps(name, format, dtype):
    for ours, theirs in both(WARPS[name](), [scene(seed, format, dtype) for seed in range(5)]):
        for mask in ("masks", "classes"):  # nearest may fall either way on an exact tie
            assert (ours.pop(mask) != theirs.pop(mask)).float().mean() < 0.002
        for target in theirs["boxes"], theirs["points"]:  # after expanding, torchvision's may not be its image's
            target.canvas_size = theirs["image"].shape[1:]
        assert_same(ours, theirs)


@pytest.mark.parametrize(("format", "judged_as"), [("CXCYWH", "CXCYWH"), ("XYWH", "XYWH"), ("XYXY", "CXCYWH")])
@pytest.mark.parametrize("name", ["rotation", "affine", "perspective"])
def test_the_same_boxes_survive_a_warp(name, format, judged_as):
    steps = [*WARPS[name](), v2.ConvertBoundingBoxFormat(judged_as), v2.SanitizeBoundingBoxes()]
    scenes = [scene(seed, format, count=60) for seed in range(20)]
    for ours, theirs in both(steps, [{name: each[name] for name in ("image", "boxes", "labels")} for each in scenes]):
        assert_same(ours, theirs, pixel=0)


@devices
@pytest.mark.parametrize("format", ["XYXY", "XYWH", "CXCYWH"])
def test_the_ssd_recipe(format, device):
    steps = [v2.RandomZoomOut(FILL, (1, 2)), v2.RandomIoUCrop(), v2.RandomHorizontalFlip(), v2.Resize((40, 40))]
    steps += [v2.ConvertBoundingBoxFormat("XYXY"), v2.SanitizeBoundingBoxes(), v2.ToDtype(torch.float32, scale=True)]
    samples = [scene(seed, format, count=seed % 7) for seed in range(60 if device == "cpu" else 6)]
    pairs = both(steps, samples, device=device)
    for ours, theirs in pairs:
        assert_same(ours, theirs, levels=1.01)
    assert sum(len(ours["labels"]) for ours, _ in pairs) < sum(len(sample["labels"]) for sample in samples)


@pytest.mark.parametrize("format", ["XYWH", "CXCYWHR"])
def test_clamps_and_conversions(format):
    other = "CXCYWH" if format == "XYWH" else "XYXYXYXY"
    steps = [v2.SetClampingMode(None), v2.CenterCrop(25), v2.ConvertBoundingBoxFormat(other), v2.ClampBoundingBoxes()]
    for more in [v2.ClampBoundingBoxes("hard"), v2.ClampKeyPoints()], [v2.SanitizeKeyPoints(lambda s: s["labels"])]:
        for ours, theirs in both([*steps, *more], [scene(seed, format) for seed in range(5)]):
            assert ours["boxes"].clamping_mode is None
            assert_same(ours, theirs, levels=0)


@devices
@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.uint16, torch.int32, torch.int64, torch.float32])
def test_masks_keep_their_dtype_and_ids(dtype, device):
    ids = torch.tensor([0, 1, 30_000, 2**31 - 1, 2**60 + 1, -7]).to(dtype)
    numbers = tv_tensors.Mask(torch.randint(6, (2, 33, 47), dtype=torch.uint8, generator=torch.manual_seed(0)))
    steps = [v2.Resize((50, 29)), v2.RandomRotation(30), v2.Pad(2), v2.RandomHorizontalFlip()]
    sample = (torch.zeros(3, 33, 47), numbers, tv_tensors.Mask(ids[numbers.long()]))
    [(_, small, wide)] = Pipeline(v2.Compose(steps), seed=0, device=device)([sample])
    assert type(wide) is tv_tensors.Mask and wide.dtype == dtype
    assert wide.tolist() == ids[small.long().cpu()].tolist()


def test_the_segmentation_recipe_casts_masks():
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    steps = [v2.RandomResize(20, 90), v2.RandomHorizontalFlip(), v2.RandomCrop(48, pad_if_needed=True, fill=FILL)]
    samples = [(each["image"], each["classes"]) for each in map(scene, range(20))]
    for ours, theirs in both([*steps, v2.ToDtype(dtypes, scale=True)], samples):
        assert_same(ours, theirs, levels=1.01)
    [(image, mask)] = Pipeline(v2.Compose([*steps, v2.ToPureTensor()]))(samples[:1])
    assert type(image) is type(mask) is torch.Tensor


def test_a_fill_that_needs_the_final_dtype():
    sample = scene(0)
    steps = [
        v2.ToDtype({tv_tensors.Mask: torch.int64, "others": None}),
        v2.Pad(2, {tv_tensors.Mask: -100, "others": 0}),
    ]
    for ours, theirs in both(steps, [sample]):
        assert_same(ours, theirs, levels=0)


def test_elastic_moves_boxes_with_their_pixels():
    image = torch.zeros(1, 90, 90, dtype=torch.uint8)
    image[:, 30:60, 20:50] = 255
    boxes = tv_tensors.BoundingBoxes([[20.0, 30, 50, 60]], format="XYXY", canvas_size=(90, 90))
    elastic = v2.ElasticTransform(200.0, 9.0, v2.InterpolationMode.NEAREST)
    [(image, moved, mask)] = Pipeline(elastic, seed=1)([(image, boxes, tv_tensors.Mask(image))])
    rows, columns = mask[0].nonzero().T
    assert torch.equal(image, mask) and not torch.equal(moved, boxes)
    torch.testing.assert_close(
        moved[0], torch.stack([columns.min(), rows.min(), columns.max(), rows.max()]).float(), atol=3, rtol=0
    )


def test_iou_crops_have_torchvisions_distribution():
    sample, step = scene(4, count=2), v2.RandomIoUCrop()
    _, records = Pipeline(step, seed=0)([{key: sample[key] for key in ("image", "boxes")}] * 1500, return_params=True)
    torch.manual_seed(0)
    whole = dict(zip(("top", "left", "height", "width"), (0, 0, *sample["image"].shape[1:]), strict=True))
    theirs = [step.make_params([sample["image"], sample["boxes"]]) or whole for _ in range(600)]
    for name in whole:
        ours = [record["steps"][0]["params"][name] for record in records]
        assert stats.ks_2samp(ours, [params[name] for params in theirs], method="asymp").pvalue > 0.001


def test_an_iou_crop_that_cannot_succeed_leaves_the_image_whole():
    sample = scene(0, count=0)
    [result] = Pipeline(v2.RandomIoUCrop(sampler_options=[0.5]))([sample])
    assert torch.equal(result["image"], sample["image"])


@devices
def test_a_second_image_takes_every_step_with_the_same_draws(device):
    steps = [
        v2.RandomResizedCrop(24),
        v2.ColorJitter(0.4, 0.4),
        v2.RandAugment(),
        v2.ToDtype(torch.float32, scale=True),
    ]
    images = [scene(seed)["image"] for seed in range(8 if device == "cpu" else 2)]
    pipe = Pipeline(v2.Compose(steps), seed=0, device=device)
    for (left, right), alone in zip(
        pipe([(image, image.clone()) for image in images], ids=range(len(images))), pipe(images), strict=True
    ):
        assert torch.equal(left, right) and type(right) is tv_tensors.Image
        assert torch.equal(left, alone)


def test_targets_follow_each_rows_own_branches():
    nearest = v2.InterpolationMode.NEAREST
    choice = v2.RandomChoice(
        [v2.Pad(3), v2.RandomOrder([v2.RandomCrop(20), v2.RandomRotation(50)]), v2.Resize(33, nearest)]
    )
    for extra in [], [v2.ToDtype(torch.int32)], [lambda sample: sample]:  # fused, by reference, around user code
        steps = [v2.RandomApply([choice, *extra], 0.8), v2.RandomVerticalFlip()]
        planes = [scene(seed)["classes"][None] for seed in range(30)]
        for image, mask in Pipeline(v2.Compose(steps), seed=0)(
            [(tv_tensors.Image(p), tv_tensors.Mask(p)) for p in planes]
        ):
            assert np.array_equal(image, mask)
