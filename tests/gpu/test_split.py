"""`prepare` then `finish` is `run`."""

import pickle

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import BadRowError, Pipeline
from preprocessors.pipeline.rows.collation import unwrapped
from tests import pictures
from tests.gpu.support import assert_same
from tests.pictures import chw, encoded, evaluation, finish, noise, on_tensor, train

JPEG = encoded(noise(150, 170), "JPEG")
SOURCES = {
    "files": [JPEG, JPEG[:900], encoded(noise(30, 41)), b""],
    "mixed": [PIL.Image.fromarray(noise(30, 40)), JPEG, noise(25, 20), None, noise(20, 20, 1)],
    "batch": torch.stack([chw(noise(30, 40, seed=i)) for i in range(3)]),
    "floats": [chw(noise(30, 40)) / 255, chw(noise(30, 40)).double() / 255],
    "clips": [torch.stack([chw(noise(30, 40))] * 2)] * 2,
    "nothing": [b""],
}
CROP = v2.RandomResizedCrop(8)
PLANS = {
    "none": (None, None),
    "train": (train(), None),
    "evaluation": (evaluation(), None),
    "refusing": (v2.RandomCrop(28), None),
    "mirrored": (v2.Compose([v2.RandomCrop(12, 9, padding_mode="reflect"), CROP]), None),
    "code in the middle": (v2.Compose([v2.RandomCrop(12), on_tensor(lambda x: x // 2), CROP, *finish()]), None),
    "code last": (v2.Compose([CROP, on_tensor(lambda x: x // 2)]), None),
    "not an image": (v2.Compose([CROP, v2.FiveCrop(4), v2.RandomHorizontalFlip(1)]), None),
    "code on the batch": (train(), v2.Compose([torch.neg, CROP])),
    "code on both": (v2.Compose([train(), lambda x: x + 1]), torch.neg),
}


def in_halves(first, second, samples, keys):
    prepared = pickle.loads(pickle.dumps(first.prepare(samples, keys, str)))
    return prepared, second.finish(prepared.crops, prepared.table, str)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("draft", [False, True])
def test_the_same_rows_and_pixels(plan, source, draft):
    (transform, batch_transform), samples = PLANS[plan], SOURCES[source]
    if source == "floats" and batch_transform:
        samples = samples[1:]  # one batch has one dtype
    pipe = Pipeline(transform, batch_transform=batch_transform, on_error="skip", draft=draft)
    keys = np.arange(len(samples))
    whole, (prepared, result) = pipe.run(samples, keys, str), in_halves(pipe, pipe, samples, keys)
    assert prepared.kept[result.kept].tolist() == whole.kept.tolist() and prepared.bad == whole.bad
    torch.testing.assert_close(unwrapped(result.images), unwrapped(whole.images), rtol=0, atol=0)


@pytest.mark.parametrize("option", ["transform", "batch_transform"])
def test_a_function_that_expects_the_stored_layout(option):
    options = {"transform": None, option: v2.Compose([lambda x: x.movedim(-1, -3), CROP])}
    pipe = Pipeline(**options, callable_layout=None)
    samples, keys = [noise(20, 30), noise(20, 30, seed=1)], np.arange(2)
    assert torch.equal(in_halves(pipe, pipe, samples, keys)[1].images, pipe.run(samples, keys, str).images)


def test_only_uint8_crops_travel_and_any_of_them_finish_on_the_gpu():
    transform = v2.Compose([v2.RandomCrop(20), v2.Resize(16), *finish()])
    cpu, samples, keys = Pipeline(transform), [JPEG, noise(50, 60), chw(noise(50, 60))], np.arange(3)
    prepared = cpu.prepare(samples, keys, str)
    assert {(crop.shape, crop.dtype.name) for crop in prepared.crops} == {((16, 16, 3), "uint8")}
    result = Pipeline(transform, device="cuda").finish(prepared.crops[::-2], prepared.table[::-2], str)
    assert_same(result.images, cpu.run(samples, keys, str).images[[2, 0]])


def test_errors():
    with pytest.raises(BadRowError, match=r"^1: .*cut off"):
        Pipeline(train()).prepare([JPEG, JPEG[:900]], np.arange(2), str)
    with pytest.raises(ValueError, match="not all prepared with this transform"):
        in_halves(Pipeline(train(), batch_transform=torch.neg), Pipeline(train()), [JPEG], np.arange(1))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("interpolation", [0, 2, 3])
def test_the_cut_is_where_images_are_smallest_and_changes_no_pixel(interpolation, device):
    mode = v2.functional._geometry._check_interpolation(interpolation)
    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4] * 3, [0.2] * 3)]
    files = [pictures.encoded(pictures.noise(70 + i, 90, seed=i), "JPEG") for i in range(3)] + [b"bad"]
    for steps, size in [
        ([v2.RandomResizedCrop(16, (0.5, 1), interpolation=mode), v2.RandomHorizontalFlip(), *floats], (16, 16)),
        ([v2.Resize(20, mode), v2.RandomCrop(17), v2.ColorJitter(0.4), v2.Resize(9)], (17, 17)),
        ([v2.Resize(20, mode), v2.Pad(2), *floats], (20, 25)),
        ([*floats, v2.Resize(20, v2.InterpolationMode.BILINEAR)], (70, 90)),
        ([v2.CenterCrop(8), v2.Resize(20, mode)], (8, 8)),
    ]:
        pipe = Pipeline(v2.Compose([v2.ToImage(), *steps]), seed=0, device=device, on_error="skip")
        half = pipe.prepare(files, pipe.keys(range(4), 0), str)
        assert half.crops[0].shape == (*size, 3) and half.crops[0].dtype == np.uint8
        results = pipe.finish(half.crops, half.table, str).images
        assert all(torch.equal(*pair) for pair in zip(results, pipe(files, range(4)), strict=True))


def test_any_geometry_may_be_cut():
    steps = [
        *(v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), v2.RandomCrop(14, pad_if_needed=True), v2.Pad(3, 9)),
        *(v2.Resize(11), v2.Resize((37, 23), 0), v2.RandomResizedCrop(19, interpolation=3), v2.CenterCrop(25)),
        *(v2.Pad(2, padding_mode="edge"), v2.ToDtype(torch.float32, scale=True), v2.RandomInvert()),
    ]
    rng, samples, keys = np.random.default_rng(0), [JPEG, encoded(noise(21, 33)), noise(30, 18)], np.arange(3)
    for _ in range(150):
        pipe = Pipeline(v2.Compose([steps[i] for i in rng.integers(len(steps), size=4)]))
        halves, whole = in_halves(pipe, pipe, samples, keys)[1].images, pipe.run(samples, keys, str).images
        torch.testing.assert_close(list(halves), list(whole), rtol=0, atol=0, msg=str(pipe.transform))
