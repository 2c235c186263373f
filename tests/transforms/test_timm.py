"""What `timm.data.create_transform` returns."""

import io
import random

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from preprocessors import ExtraImage, Pipeline
from preprocessors.frontends.timm.operations import operation
from preprocessors.ops.rng import RowRng
from tests.pictures import STD, chw, encoded, noise
from tests.transforms.parity import devices
from tests.transforms.tolerances import allowed

data = pytest.importorskip("timm.data")
auto_augment = data.auto_augment
IMAGE = PIL.Image.fromarray(noise(12, 17)).resize((85, 60))


@pytest.mark.parametrize("size", [32, (3, 24, 40)])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_evaluation(crop_mode, size):
    transform = data.create_transform(size, crop_mode=crop_mode, interpolation="bicubic")
    pipe = Pipeline(transform)
    assert "as written" not in pipe.explain()
    assert (pipe([IMAGE])[0] - transform(IMAGE)).abs().max() <= (allowed("bicubic resize") + 0.001) / 255 / min(STD)


@pytest.mark.parametrize(
    "options",
    [
        {"interpolation": "random", "color_jitter": 0.4, "grayscale_prob": 0.2},
        {"re_prob": 0.8, "re_mode": "pixel", "re_count": 2, "color_jitter": None},
        {"re_prob": 0.8, "re_mode": "rand", "color_jitter": None},
    ],
)
def test_training(options):
    transform = data.create_transform(24, is_training=True, **options)
    pipe = Pipeline(transform, seed=0)
    assert "as written" not in pipe.explain()
    random.seed(0)
    torch.manual_seed(0)
    ours, theirs = pipe([IMAGE] * 600), torch.stack([transform(IMAGE) for _ in range(600)])
    for measure in (np.mean, np.std):
        assert stats.ks_2samp(*(measure(each.numpy(), (1, 2, 3)) for each in (ours, theirs))).pvalue > 1e-3


NOISE = PIL.Image.fromarray(noise(30, 41) // 2 + 40)
CONFIGS = [
    *("rand-m9-mstd0.5-inc1", "rand-m7-n3-p0.8-mstd101", "rand-m14-mmax15-mstd2", "rand-tweights-m8", "rand-t3aw-n3"),
    *("original-mstd0.5", "originalr", "v0", "v0r", "3a", "augmix-m5-w4-d2", "augmix-m3-b1-a0.5"),
]


def policy_of(config, interpolation="random"):
    steps = data.create_transform(32, is_training=True, auto_augment=config, interpolation=interpolation).transforms
    return next(step for step in steps if type(step).__module__.endswith("auto_augment"))


@devices
@pytest.mark.parametrize("name", auto_augment.NAME_TO_OP)
def test_each_operation_gives_timms_pixels_for_the_same_argument(name, device):
    @settings(max_examples=12 if device == "cpu" else 2)
    @given(st.integers(0, 15), st.sampled_from([0, 2, 3]), st.sampled_from(["RGB", "L"]), st.integers(0, 99))
    def check(magnitude, resample, bands, seed):
        fill = {"img_mean": (9, 99, 199) if bands == "RGB" else (77,), "interpolation": resample}
        own = auto_augment.AugmentOp(name, 1, magnitude, {"magnitude_std": 1, "translate_const": 11, **fill})
        pipe, image = Pipeline(own, seed=seed, device=device), NOISE.convert(bands)
        assert "as written" not in pipe.explain(image) and "library" not in pipe.explain(image)
        (found,), (params,) = pipe([image], return_params=True)
        values = [value for step in params["steps"] for value in step["params"].values()]
        if name.startswith("Translate"):
            values = [-values[0] / (image.size["Y" in name] if name.endswith("Rel") else 1)]
        values = [1 - values[0]] if name == "Desaturate" else [int(values[0])] if "ize" in name and values else values
        function = auto_augment.gaussian_blur if "Blur" in name else own.aug_fn
        off = (found.cpu().int() - chw(np.array(function(image, *values, **own.kwargs)))).abs()
        is_smooth = resample and name.startswith(("Rotate", "Shear", "Translate"))
        assert off.max() <= (allowed("smooth warp of a PIL image") if is_smooth else 0)

    check()


@pytest.mark.parametrize("name", [name for name, level in auto_augment.LEVEL_TO_ARG.items() if level])
@pytest.mark.parametrize("std", [0.5, 4, float("inf")])
def test_arguments_are_distributed_as_timms(name, std):
    hparams = {"magnitude_std": std, "magnitude_max": 12, "translate_const": 11, "interpolation": 3}
    own = auto_augment.AugmentOp(name, 1, 9, hparams)
    ours = operation(own).draw(np.ones((2000, 2), np.int64), RowRng(np.arange(2000), 0))[:, 0]
    own.aug_fn = {
        "Desaturate": lambda _, factor, **__: 1 - factor,
        "GaussianBlurRand": lambda _, factor, **__: random.uniform(0.1, 2 * factor),
    }.get(name, lambda _, value, **__: value)
    random.seed(0)
    assert stats.ks_2samp(ours.round(9), np.round([own(None) for _ in ours], 9)).pvalue > 1e-4


@pytest.mark.parametrize("config", CONFIGS)
def test_policies_are_compiled_and_draw_as_timms(config):
    policy = policy_of(config)
    pipe = Pipeline(policy, seed=0)
    assert "as written" not in pipe.explain() and "library" not in pipe.explain()
    random.seed(0)
    np.random.seed(0)
    ours, theirs = pipe([NOISE] * 700), torch.stack([chw(np.array(policy(NOISE))) for _ in range(700)])
    changes = [(each.float() - chw(np.array(NOISE))).flatten(1) for each in (ours, theirs)]
    for measure in torch.mean, torch.std:  # in steps of two levels, so that the tolerance cannot show
        assert stats.ks_2samp(*((measure(each, 1) / 2).round() for each in changes)).pvalue > 1e-3


@devices
@pytest.mark.parametrize("blended", [False, True])
def test_augmix_mixes_as_timm_does(blended, device):
    policy = auto_augment.AugMixAugment([auto_augment.AugmentOp("Invert", 1)], depth=1, blended=blended)
    found, records = Pipeline(policy, seed=0, device=device)([NOISE] * 4, return_params=True)
    for image, record in zip(found.cpu(), records, strict=True):
        weights = np.float32(next(step["params"]["weights"] for step in record["steps"] if "weights" in step["params"]))
        policy._calc_blended_weights = lambda *_, weights=weights: weights[1:]
        mix = policy._apply_blended if blended else policy._apply_basic
        wanted = mix(NOISE, weights[1:] / weights[1:].sum(), 1 - weights[0])
        assert (image.int() - chw(np.array(wanted))).abs().max() <= (0 if blended else allowed("timm's AugMix"))


def test_an_edit_takes_effect_and_a_stranger_runs_as_written():
    policy, state = policy_of("rand-m9-n1-p1", "bicubic"), random.getstate()
    pipe = Pipeline(policy)
    assert random.getstate() == state
    policy.ops = [auto_augment.AugmentOp("Solarize", 1, 10)]
    assert (pipe([encoded(np.array(NOISE))])[0] == chw(np.array(NOISE))).all()
    policy.ops[0].magnitude = 0
    assert (pipe([NOISE])[0] == 255 - chw(np.array(NOISE))).all()
    policy.ops[0].level_fn = lambda level, _: (256,)
    assert "does not do what ours does" in pipe.explain() and (pipe([NOISE])[0] == chw(np.array(NOISE))).all()
    policy.ops = [lambda image: image]
    assert "not timm's own" in Pipeline(policy).explain()


def test_trying_an_operation_leaves_the_draws_of_other_threads_alone():
    own, drawn, draw = auto_augment.AugmentOp("Rotate", 1, 5), [], random.random

    def rotate(*arguments, **options):
        drawn.append(draw())  # as another thread would, in the middle of the trial
        return auto_augment.rotate(*arguments, **options)

    own.aug_fn = rotate
    random.seed(5)
    assert not Pipeline(own).plan().calls and drawn
    drawn.append(draw())
    random.seed(5)
    assert drawn == [draw() for _ in drawn]


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_bicubic_warp_takes_16_bit_files_as_8(mode):
    levels, file = np.array(IMAGE)[..., 0], io.BytesIO()
    PIL.Image.fromarray(levels * np.uint16(257)).save(file, "PNG")
    pipe = Pipeline(v2.Compose([v2.RandomRotation((9, 9), interpolation=3), v2.ToTensor()]), mode=mode)
    assert torch.equal(pipe([file.getvalue()]), pipe([encoded(levels)]))


def test_a_policy_takes_16_bit_files_and_refuses_tensors():
    deep = io.BytesIO()
    PIL.Image.fromarray(np.full((9, 9), 200 * 257, np.uint16)).save(deep, "PNG")
    invert = auto_augment.AugmentOp("Invert", 1)
    assert Pipeline(invert)([deep.getvalue()]).unique().tolist() == [55]
    with pytest.raises(TypeError, match="8-bit PIL image"):
        Pipeline(invert)([chw(noise(9, 9))])


@pytest.mark.parametrize("side", [6, 128])
@pytest.mark.parametrize(
    "options",
    [
        {"mixup_alpha": 0.8, "cutmix_alpha": 1, "prob": 0.7},
        {"mixup_alpha": 0, "cutmix_alpha": 1, "mode": "elem", "correct_lam": False},
        {"mixup_alpha": 0.3, "cutmix_minmax": (0.2, 0.8), "mode": "pair", "switch_prob": 0.8},
    ],
)
def test_mixup_mixes_rows_and_labels_as_timm_does(options, side):
    mixup = data.Mixup(num_classes=4, label_smoothing=0.1, **options)
    images, labels = torch.eye(4)[:, :, None, None].repeat(1, 1, side, side), torch.arange(4)
    pipe = Pipeline(None, batch_transform=mixup, seed=0)
    np.random.seed(0)
    count = 400 if side < 10 else 20
    runs = [pipe(images, labels=labels) for _ in range(count)], [mixup(images.clone(), labels) for _ in range(count)]
    ours, theirs = ([torch.stack(each) for each in zip(*run, strict=True)] for run in runs)
    if options.get("correct_lam", True):
        torch.testing.assert_close(ours[1], ours[0].mean((3, 4)) * 0.9 + 0.025)
    assert not ours[0][:, 0, 1:3].any() and (ours[0].sum(2) - 1).abs().max() < 1e-6
    for measure in (
        lambda images, labels: labels[:, 0, 0],
        lambda images, labels: labels[:, 0, 0] - labels[:, 3, 3],
        lambda images, labels: labels[:, 0, 0] - labels[:, 1, 1],
        lambda images, labels: images[:, 3, 3].std((1, 2)),
        lambda images, labels: images[:, 3, 3, 0].mean(1),
    ):
        assert stats.ks_2samp(*(measure(*each).round(decimals=4) for each in (ours, theirs))).pvalue > 1e-3


@pytest.mark.parametrize("labels", [[0, 1, 2, 0], [0.0, 1.0, 2.0, 0.0], [[0.0], [1.0], [2.0], [0.0]]])
def test_mixup_that_is_turned_off_only_smooths(labels):
    mixup, images = data.Mixup(num_classes=3), torch.rand(4, 3, 5, 5)
    pipe, mixup.mixup_enabled = Pipeline(None, batch_transform=mixup), False
    torch.testing.assert_close(pipe(images, labels=torch.tensor(labels)), mixup(images, torch.tensor(labels)))
    with pytest.raises(ValueError, match="class numbers"):
        pipe(images, labels=torch.tensor(labels) + 0.5)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_depth_follows_a_bicubic_warp_bilinearly(dtype):
    def depth(interpolation):
        own = auto_augment.AugmentOp("Rotate", 1, 5, {"interpolation": interpolation})
        row = {"image": encoded(np.array(IMAGE)), "depth": np.array(IMAGE)[None, ..., 0].astype(dtype)}
        return Pipeline(own, targets={"depth": ExtraImage()}, seed=0)([row])[0]["depth"]

    assert torch.equal(depth(3), depth(2)) and not torch.equal(depth(3), depth(0))


@pytest.mark.parametrize("name", ["Rotate", "ShearX", "TranslateYRel"])
def test_masks_and_boxes_follow_a_policy(name):
    mask = torch.zeros(40, 50, dtype=torch.uint8)
    mask[15:25, 20:30] = 1
    boxes = tv_tensors.BoundingBoxes([[20.0, 15, 30, 25]], format="XYXY", canvas_size=(40, 50))
    sample = {"image": encoded(255 * mask.numpy()), "mask": tv_tensors.Mask(mask), "boxes": boxes}
    own = auto_augment.AugmentOp(name, 1, 5, {"img_mean": (0, 0, 0), "interpolation": 3})
    (found,) = Pipeline(v2.Compose([own, v2.PILToTensor()]), seed=0)([sample])
    assert (found["mask"] != mask).sum() > 0 and ((found["image"][0] > 127) != found["mask"]).sum() <= 4
    torch.testing.assert_close(
        masks_to_boxes(found["mask"][None]) + torch.tensor([0, 0, 1, 1]), found["boxes"], atol=1.1, rtol=0
    )
