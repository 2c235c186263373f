"""Recording draws, replaying them, and taking predictions back."""

import copy
import json
import random

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import BadRowError, Boxes, ExtraImage, KeyPoints, Pipeline
from tests.targets.oracle import assert_same, scene
from tests.transforms.parity import devices

IMAGES = [scene(seed)["image"].as_subclass(torch.Tensor) for seed in range(8)]
FLIP = v2.RandomHorizontalFlip(1)


def everything():
    warps = [
        v2.RandomRotation(40, expand=True),
        v2.RandomAffine(9, (0.1, 0.1)),
        v2.RandomPerspective(),
        v2.ElasticTransform(9.0, 1.0),
    ]
    colours = [v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.RandomPhotometricDistort(), v2.GaussianBlur(3), v2.JPEG((20, 90))]
    nested = v2.RandomOrder([v2.RandomChoice(warps), v2.RandomApply([v2.RandomChoice(colours)]), v2.RandomZoomOut()])
    policies = v2.RandomChoice([v2.RandAugment(), v2.AutoAugment(), v2.AugMix(mixture_width=2)])
    crops = [v2.RandomCrop(28, 2, padding_mode="reflect"), v2.RandomHorizontalFlip(), v2.RandomResizedCrop(24)]
    return v2.Compose([nested, *crops, policies, v2.RandomErasing(value="random"), v2.GaussianNoise()])


def test_replay_through_json_gives_the_same_pixels():
    images = IMAGES * 8
    results, records = Pipeline(everything(), seed=1)(images, return_params=True)
    assert torch.equal(results, Pipeline(everything(), seed=1)(images))
    assert json.loads(json.dumps(records, allow_nan=False)) == records
    again, recorded = Pipeline(everything(), seed=2)(
        images[::-1], params=list(map(json.dumps, records[::-1])), return_params=True
    )
    assert torch.equal(again.flip(0), results) and recorded[::-1] == records


def test_the_stored_form_of_parameters():
    steps = [v2.RandomResizedCrop(8), v2.RandomApply([FLIP, v2.ColorJitter(0.5)]), abs]
    record = {
        "size": [4, 6],
        "steps": [
            {
                "step": "RandomResizedCrop.CropArea",
                "size": [4, 6],
                "params": {"top": 1, "left": 2, "height": 1, "width": 2},
            },
            {"step": "RandomResizedCrop.ResizeTo", "size": [1, 2], "params": {"new_height": 1, "new_width": 2}},
            {"step": "RandomApply.Maybe", "params": {"branches": [0]}},
            {"step": "RandomApply.Maybe/0/RandomHorizontalFlip.Flip", "size": [1, 2], "params": {"flipped": 1}},
            {"step": "RandomApply.Maybe/0/ColorJitter.Brightness", "params": {"factor": 2.0}},
            {"step": "abs", "as_written": True},
        ],
    }
    result, again = Pipeline(v2.Compose(steps))(
        [torch.arange(24, dtype=torch.uint8).view(1, 4, 6)], params=[record], return_params=True
    )
    assert result.tolist() == [[[[18, 16]]]] and again == [record]


@devices
def test_replay_moves_other_targets_and_leaves_out_colour(device):
    geometry = [v2.RandomIoUCrop(), v2.RandomHorizontalFlip(), v2.Resize((20, 20))]
    samples = [scene(seed) for seed in range(4)]
    results, records = Pipeline(v2.Compose([v2.ColorJitter(0.5), *geometry]))(samples, return_params=True)
    pipe = Pipeline(v2.Compose(geometry), device=device)
    assert_same(pipe(samples, params=records), results)
    assert pipe([sample["image"] for sample in samples], params=records).shape == (4, 3, 20, 20)


def test_views_clips_and_mixing_replay():
    clips = [tv_tensors.Video(image.expand(2, -1, -1, -1)) for image in IMAGES]
    crop, noise = v2.RandomResizedCrop(9), v2.GaussianNoise()
    results, records = Pipeline({"a": crop, "b": v2.Compose([crop, noise])}, seed=0)(clips, return_params=True)
    assert_same(Pipeline({"a": crop, "b": v2.Compose([crop, noise])})(clips, params=records), results)
    assert not torch.equal(results["b"][:, 0], results["b"][:, 1])
    mixing = v2.Compose(
        [v2.ToDtype(torch.float32), v2.RandomChoice([v2.MixUp(num_classes=8), v2.CutMix(num_classes=8)])]
    )
    pipe = Pipeline(crop, batch_transform=mixing)
    results, records = pipe(IMAGES, labels=range(8), return_params=True)
    assert_same(pipe(IMAGES, labels=range(8), params=records), results)


def test_parameters_that_do_not_belong_are_refused():
    _, records = Pipeline(v2.RandomCrop(20))(IMAGES[:2], return_params=True)
    with pytest.raises(BadRowError, match=r"Sample 0.*was drawn for an image of"):
        Pipeline(v2.RandomCrop(20))(IMAGES[:2], params=records[::-1])
    with pytest.raises(BadRowError, match="nothing for the step RandomHorizontalFlip"):
        Pipeline(v2.Compose([v2.RandomCrop(20), FLIP]))(IMAGES[:2], params=records)
    with pytest.raises(BadRowError, match="which this transform lacks"):
        Pipeline(None)(IMAGES[:2], params=records)
    with pytest.raises(ValueError, match="1 params dicts for 2 samples"):
        Pipeline(None)(IMAGES[:2], params=records[:1])
    with pytest.raises(TypeError, match="return_params=True"):
        Pipeline(None)(IMAGES[:1], params=[{"top": 3}])


def test_edited_parameters_never_reach_a_kernel_unchecked():
    pipe, rng = Pipeline(everything(), seed=0, on_error="skip"), random.Random(0)
    _, records = pipe(IMAGES * 40, return_params=True)
    records = copy.deepcopy(records)
    for record in records:
        params = rng.choice([step["params"] for step in record["steps"] if step["params"]])
        name, value = (
            rng.choice(list(params)),
            rng.choice([-1, -(2**40), 0, 0.5, 7, 99, 2**31, 1e300, float("nan"), None, "a", [1]]),
        )
        if isinstance(params[name], list):
            params[name][rng.randrange(len(params[name]))] = value
        else:
            params[name] = value
    results = pipe(IMAGES * 40, params=records)
    assert 100 < pipe.skipped < 320 and len(results) == 320 - pipe.skipped


def smooth(height, width):
    return torch.arange(height * 1.0)[:, None] + torch.arange(width * 1.0)


@pytest.mark.parametrize("format", ["XYXY", "CXCYWH", "CXCYWHR"])
def test_coordinates_come_back(format):
    steps = [v2.RandomZoomOut(side_range=(2.0, 3.0)), v2.RandomHorizontalFlip(), v2.Pad([-1, 2]), v2.CenterCrop(301)]
    steps += [v2.RandomApply([v2.RandomRotation((90, 90), expand=True)]), v2.Resize(602), v2.RandomVerticalFlip()]
    pipe = Pipeline(v2.Compose(steps), seed=0)
    samples = [scene(seed, format, clamping_mode=None) for seed in range(8)]
    results, records = pipe(samples, return_params=True)
    restored = pipe.inverse([{name: each[name] for name in ("boxes", "points", "labels")} for each in results], records)
    for ours, sample in zip(restored, samples, strict=True):
        corners = [
            v2.ConvertBoundingBoxFormat("XYXYXYXY" if "R" in format else "XYXY")(each["boxes"])
            for each in (ours, sample)
        ]
        torch.testing.assert_close(corners[0].sort().values, corners[1].sort().values, atol=0.01, rtol=0)
        assert ours["boxes"].canvas_size == sample["boxes"].canvas_size
        assert_same([ours["points"], ours["labels"]], [sample["points"], sample["labels"]])


@devices
def test_masks_heat_maps_and_points_come_back_through_warps(device):
    bilinear = v2.InterpolationMode.BILINEAR
    warps = [
        v2.RandomRotation(60, bilinear, expand=True),
        v2.RandomAffine(20, scale=(0.7, 0.8), interpolation=bilinear),
    ]
    pipe = Pipeline(
        v2.Compose([v2.Pad(6), *warps, v2.RandomPerspective(0.2, 1), FLIP, v2.Resize(200)]), seed=0, device=device
    )
    mask = torch.zeros(40, 50, dtype=torch.int64)
    mask[8:30, 5:27] = 1000
    points = tv_tensors.KeyPoints([[3.0, 4], [40, 30]], canvas_size=(40, 50))
    results, records = pipe([(tv_tensors.Image(smooth(40, 50)), tv_tensors.Mask(mask), points)] * 2, return_params=True)
    for heat, ids, back in pipe.inverse(results, records, fill=0):
        assert (heat[0].cpu() - smooth(40, 50))[4:-4, 4:-4].abs().max() < 0.2
        assert ids.dtype == torch.int64 and (ids.cpu() != mask).float().mean() < 0.02
        assert_same(back, points)


def test_predictions_may_have_any_resolution():
    pipe = Pipeline(v2.Compose([v2.Resize((64, 64)), FLIP]))
    _, records = pipe([torch.zeros(3, 32, 48)], return_params=True)
    boxes = tv_tensors.BoundingBoxes([[0.0, 0.25, 0.5, 1.0]], format="XYXY", canvas_size=(1, 1))
    assert pipe.inverse([boxes], records)[0].tolist() == [[24, 8, 48, 32]]
    logits = torch.zeros(1, 5, 16, 16)
    logits[..., :8] = 1
    [heat] = pipe.inverse(logits, records)
    assert type(heat) is torch.Tensor and heat.shape == (5, 32, 48)
    assert (heat[..., :22] == 0).all() and (heat[..., 26:] > 0.999).all()
    [ids] = pipe.inverse(logits[:, 0].long().numpy(), records)
    assert ids.tolist() == [[0] * 24 + [1] * 24] * 32


def test_a_batch_of_predictions_keeps_the_meaning_of_its_class():
    _, records = (pipe := Pipeline(FLIP))([torch.zeros(3, 12, 24)] * 2, return_params=True)
    stripes = (torch.arange(12) % 2 * 200).expand(2, 1, 6, 12)
    for ids in pipe.inverse(tv_tensors.Mask(stripes.float()), records):
        assert ids.unique().tolist() == [0, 200]
    for heat in pipe.inverse(tv_tensors.Image(stripes.byte()), records):
        assert heat.unique().tolist() == [0, 50, 150, 200]


def test_declared_predictions_swap_their_pairs_back():
    targets = {"joints": KeyPoints([(0, 1)]), "heat": ExtraImage(flip_pairs=[(0, 1)]), "boxes": Boxes("XYWH")}
    _, records = Pipeline(FLIP)([torch.zeros(3, 8, 10)], return_params=True)
    heat = torch.rand(2, 8, 10)
    prediction = {
        "joints": np.array([[1, 2, 0.9], [4, 5, 0.1]]),
        "heat": heat,
        "boxes": [[1, 1, 2, 2]],
        "labels": [1, 2],
    }
    [result] = Pipeline(FLIP).inverse([prediction], records, targets=targets)
    assert result["joints"].tolist() == [[5, 5, 0.1], [8, 2, 0.9]] and result["boxes"].tolist() == [[7, 1, 2, 2]]
    assert torch.equal(result["heat"], heat.flip(0, 2)) and result["labels"] == [1, 2]


def test_what_was_cropped_away_needs_a_fill():
    pipe = Pipeline(v2.Compose([v2.Resize(20), v2.CenterCrop(10)]))
    _, records = pipe([torch.zeros(3, 40, 40)], return_params=True)
    for unknown in torch.ones(10, 10, dtype=torch.uint8), torch.ones(1, 10, 10):
        with pytest.raises(ValueError, match=r"no values there.*fill="):
            pipe.inverse([unknown], records)
    [mask] = pipe.inverse([tv_tensors.Mask(torch.ones(10, 10, dtype=torch.bool))], records)
    assert mask.sum() == mask[10:30, 10:30].sum() == 400
    [heat] = pipe.inverse([torch.ones(1, 10, 10)], records, fill=float("nan"))
    assert heat.isnan().sum() == 1200 and (heat[:, 10:30, 10:30] - 1).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("transform", "prediction", "message"),
    [
        (lambda image: image, torch.zeros(1, 9, 9), "<lambda> ran as written"),
        (v2.ElasticTransform(1.0, 1.0), torch.zeros(1, 9, 9), "ElasticTransform has no inverse"),
        (v2.FiveCrop(9), torch.zeros(1, 9, 9), "several pictures"),
        (FLIP, {"scores": torch.zeros(4)}, "nothing that has a place"),
        (FLIP, torch.zeros(7, 4), "looks like coordinates"),
        (FLIP, torch.zeros(2, 17, 3), "looks like coordinates"),
        (FLIP, {"boxes": scene(0)["boxes"], "masks": torch.zeros(5, 1, 9, 9)}, "'masks' is plain"),
    ],
)
def test_inverse_says_when_it_cannot(transform, prediction, message):
    pipe = Pipeline(transform)
    _, records = pipe(IMAGES[:1], return_params=True)
    with pytest.raises(ValueError, match=f"Sample 0 cannot be restored.*{message}"):
        pipe.inverse([prediction], records)


def test_a_fill_must_fit():
    pipe = Pipeline(v2.CenterCrop(6))
    _, records = pipe([torch.zeros(3, 8, 8)], return_params=True)
    prediction = tv_tensors.Mask(torch.ones(6, 6, dtype=torch.uint8)), tv_tensors.Image(torch.ones(6, 6))
    [(mask, heat)] = pipe.inverse([prediction], records, fill=255)
    assert mask[0, 0] == heat[0, 0, 0] == 255
    for fill in -1, float("nan"):
        with pytest.raises(ValueError, match="does not fit"):
            pipe.inverse([prediction], records, fill=fill)


def test_the_pipelines_own_plain_results_come_back():
    pipe = Pipeline(
        v2.Compose([FLIP, v2.ConvertBoundingBoxFormat("CXCYWH"), v2.ToPureTensor()]), targets={"b": Boxes("XYXY")}
    )
    [result], records = pipe([{"image": torch.zeros(3, 40, 60), "b": [[4.0, 10, 14, 30]]}], return_params=True)
    assert pipe.inverse([{"b": result["b"]}], records)[0]["b"].tolist() == [[9, 20, 10, 20]]


class OwnJitter(v2.Transform):
    def make_params(self, inputs):
        return {"amount": int(torch.randint(50, ()))}

    def transform(self, image, params):
        return image + params["amount"]


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize("step", [OwnJitter(), lambda image: image + GENERATOR.integers(50)])
def test_replay_refuses_a_step_whose_draws_were_not_recorded(step):
    images = torch.zeros(2, 3, 4, 4)
    _, params = (pipe := Pipeline(v2.RandomApply([step], p=1)))(images, return_params=True)
    with pytest.raises(ValueError, match=r"draws of its own.*Register it"):
        pipe(images, params=params)


def test_inverse_does_not_assume_a_conversion_that_only_some_rows_take():
    convert = v2.RandomApply([v2.ConvertBoundingBoxFormat("XYWH")], 0)
    pipe = Pipeline(v2.Compose([convert, v2.RandomHorizontalFlip(1)]), targets={"boxes": Boxes("XYXY")})
    _, records = pipe([{"image": torch.zeros(3, 10, 10), "boxes": [[1.0, 2, 3, 4]]}], return_params=True)
    found = [{"boxes": torch.tensor([[7.0, 2, 9, 4]])}]
    with pytest.raises(ValueError, match="Only some rows"):
        pipe.inverse(found, records)
    assert pipe.inverse(found, records, targets=pipe.targets)[0]["boxes"].tolist() == [[1, 2, 3, 4]]
