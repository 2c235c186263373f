"""Pairs whose sizes differ by a whole factor. The fine one repeats each coarse pixel, so any slip shows."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import InterpolationMode, v2

from preprocessors import BadRowError, ExtraImage, Loader, Mask, Pipeline
from tests.pictures import chw, noise


def finer(image, factor):
    return image.repeat_interleave(factor, -2).repeat_interleave(factor, -1)


def pairs(count, factor, is_fine, size=(14, 17)):
    coarse = [chw(noise(*size, seed=i)) for i in range(count)]
    names = ("other", "image") if is_fine else ("image", "other")
    return [dict(zip(names, (each, finer(each, factor)), strict=True)) for each in coarse]


STEPS = {  # for an image with `unit` pixels to a coarse one
    "crop": lambda unit: v2.RandomCrop(8 * unit, padding=2 * unit, pad_if_needed=True),
    "centre": lambda unit: v2.CenterCrop((3 * unit, 4 * unit)),
    "flip": lambda unit: v2.RandomHorizontalFlip(),
    "zoom out": lambda unit: v2.RandomZoomOut(side_range=(1, 1.7)),
    "turn": lambda unit: v2.RandomApply([v2.RandomRotation((90, 90), expand=True)]),
    "shift": lambda unit: v2.RandomAffine(0, (0.3, 0.3)),
    "erase": lambda unit: v2.RandomErasing(1),
    "invert": lambda unit: v2.RandomInvert(),
    "python": lambda unit: lambda sample: sample,
}


@settings(max_examples=40)
@given(
    names=st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4),
    factor=st.integers(2, 4),
    is_fine=st.booleans(),
    colour=st.booleans(),
)
def test_the_two_stay_aligned(names, factor, is_fine, colour):
    steps = [STEPS[name](factor if is_fine else 1) for name in names if colour or name not in ("erase", "invert")]
    pipeline = Pipeline(v2.Compose([v2.Identity(), *steps]), targets={"other": ExtraImage(colour=colour)}, seed=0)
    rows = pairs(4, factor, is_fine)
    results, params = pipeline(rows, return_params=True)
    for row, again in zip(results, pipeline(rows, params=params), strict=True):
        coarse, fine = (row["other"], row["image"]) if is_fine else (row["image"], row["other"])
        assert torch.equal(finer(coarse, factor), fine) and torch.equal(row["other"], again["other"])


@pytest.mark.parametrize("is_fine", [False, True])
def test_a_resized_crop_covers_the_same_part_of_both(is_fine):
    crop = v2.RandomResizedCrop(12 if is_fine else 4, interpolation=InterpolationMode.BILINEAR)
    rows = pairs(8, 3, is_fine)
    results, params = Pipeline(crop, targets={"other": ExtraImage(colour=True)}, seed=0)(rows, return_params=True)
    for row, result, own in zip(rows, results, params, strict=True):
        box = [side / 3 if is_fine else side * 3 for side in own["steps"][0]["params"].values()]
        assert all(side % 1 == 0 for side in box)
        wanted = v2.functional.resized_crop(row["other"], *map(int, box), [4 if is_fine else 12] * 2)
        assert (result["other"].int() - wanted).abs().max() <= 1


def test_every_place_on_the_coarse_grid_is_as_likely():
    pipeline = Pipeline(v2.RandomCrop(8), targets={"other": ExtraImage()}, seed=0)
    _, params = pipeline(pairs(1, 4, True, (3, 2)) * 400, return_params=True)
    tops = Counter(own["steps"][-1]["params"]["top"] for own in params)
    assert tops.keys() == {0, 4} and min(tops.values()) > 160


def test_padding_keeps_the_factor():
    rows = [*pairs(1, 2, True, (5, 6)), *pairs(1, 2, True, (7, 5))]
    (batch,) = Loader(rows, batch_size=2, targets={"other": ExtraImage()}, pad_multiple=8, processes=False)
    assert torch.equal(finer(batch["other"], 2), batch["image"])


@pytest.mark.parametrize(
    ("step", "declared", "message"),
    [
        (v2.RandomCrop(10), ExtraImage(), "'other' .* length of 10. Make the transform's sizes multiples of 4"),
        (v2.Pad(3), ExtraImage(colour=True), "multiples of 4"),
        (v2.RandomPerspective(p=1), ExtraImage(), "cannot follow Perspective"),
        (v2.RandomCrop(8), Mask(instances=False), "Make them agree"),
    ],
)
def test_what_would_slip_is_refused(step, declared, message):
    with pytest.raises(BadRowError, match=message):
        Pipeline(step, targets={"other": declared})(pairs(1, 4, True))
