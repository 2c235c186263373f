"""The colour transforms."""

import importlib
import itertools
import json
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F
from triton.runtime import interpreter

from preprocessors import BadRowError, Pipeline
from preprocessors.frontends import lower
from preprocessors.frontends.registry import LOWERINGS
from preprocessors.ops import tones
from preprocessors.ops.base import Form, Kind
from preprocessors.ops.pixels import Work
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import AnyOf, Between
from tests.gpu.test_compilation import python
from tests.pictures import chw, distinct, encoded, noise
from tests.transforms.parity import by_reference, devices, levels_off
from tests.transforms.tolerances import allowed

versions = pytest.mark.parametrize("version", [v1, v2])
IMAGE = chw(noise(37, 41) // 2 + 30)
JITTER = v2.ColorJitter(0.8, 0.8, 0.8, 0.5)

# Each with the row of the tolerances that holds for uint8, if it is not exact.
STEPS = {
    "brightness": (v2.ColorJitter(brightness=(0, 3)), None),
    "contrast": (v2.ColorJitter(contrast=(0, 3)), "contrast"),
    "saturation": (v2.ColorJitter(saturation=(0, 3)), "saturation"),
    "hue": (v2.ColorJitter(hue=0.5), None),
    "grey": (v2.Grayscale(1), "grey"),
    "three greys": (v2.Grayscale(3), "grey"),
    "sometimes grey": (v2.RandomGrayscale(0.7), "grey"),
    "invert": (v2.RandomInvert(0.8), None),
    "posterize": (v2.RandomChoice([v2.RandomPosterize(bits, 1) for bits in range(9)]), None),
    "solarize": (v2.RandomChoice([v2.RandomSolarize(threshold, 1) for threshold in (0, 0.3, 1)]), None),
    "autocontrast": (v2.RandomAutocontrast(0.8), None),
    "equalize": (v2.RandomEqualize(0.8), None),
    "permutation": (v2.RandomChannelPermutation(), None),
}
each_step = pytest.mark.parametrize("name", STEPS)


def picture(height, width, channels, spread, seed):
    """A small spread makes ties, neutral pixels and flat channels."""
    rng = np.random.default_rng(seed)
    least = rng.integers(0, 257 - spread)
    return torch.from_numpy(rng.integers(least, least + spread, (channels, height, width), np.uint8))


@st.composite
def batches(draw):
    sides, channels = st.sampled_from([1, 2, 7, 16, 32, 45]), st.just(draw(st.sampled_from([3, 3, 1])))
    pictures = st.builds(picture, sides, sides, channels, st.sampled_from([256, 90, 3, 1]), st.integers(0, 99))
    return draw(st.lists(pictures, min_size=1, max_size=3))


def fuses():
    """Whether torch rounds a multiply and an add once here. Our kernels then do too."""
    x = torch.full((64,), 1 + 2.0**-12)
    return bool(torch.full((64,), -1.0).add(x, alpha=1 + 2.0**-12)[0] != (x * x - 1)[0])


needs_fma = pytest.mark.skipif(not fuses(), reason="torch does not fuse a multiply and an add on this processor")


@pytest.fixture(autouse=True, scope="module")
def fused_as_on_a_gpu():
    """Triton's interpreter rounds `tl.fma` twice."""

    def fma(self, x, y, z):
        return interpreter.TensorHandle(
            (x.data.astype(np.float64) * y.data + z.data).astype(np.float32), z.dtype.scalar
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpreterBuilder, "create_fma", fma)
        yield


def check_step(name, images, device, seed):
    transform, row = STEPS[name]
    assert levels_off(transform, images, device, seed) <= (allowed(row) if row else 0)
    floats = [image / 200 - 0.1 if name != "equalize" else image / 255 for image in images]  # some beyond 0..1
    assert levels_off(transform, floats, device, seed) <= (allowed("colour of floats") if row else 0)


@each_step
@settings(max_examples=25)
@given(batches(), st.integers(0, 99))
def test_each_step_matches_the_reference(name, images, seed):
    check_step(name, images, "cpu", seed)


@pytest.mark.gpu
@each_step
@settings(max_examples=2)
@given(batches(), st.integers(0, 99))
def test_each_step_matches_the_reference_on_the_gpu(name, images, seed):
    check_step(name, [*images, IMAGE[: len(images[0])]], "cuda", seed)


@needs_fma
@pytest.mark.parametrize("transform", [JITTER, v2.RandomPhotometricDistort(p=0.7)], ids=["jitter", "distort"])
@pytest.mark.parametrize("device, rows", [("cpu", 150), ("cuda", 8)])
def test_chains_of_turns_are_exact(transform, device, rows):
    images = [picture(5 + i % 7 * 6, 32, 3 if i % 4 else 1, (256, 60)[i % 2], i) for i in range(rows)]
    assert levels_off(transform, images, device) == 0
    assert levels_off(transform, [image / 255 for image in images], device) <= allowed("colour of floats")


@needs_fma
@pytest.mark.parametrize("name", ["saturation", "hue", "grey"])
def test_a_million_colours_are_exact(name):
    assert levels_off(STEPS[name][0], torch.stack([picture(512, 512, 3, 256, seed) for seed in range(4)])) == 0


@pytest.mark.parametrize("name", ["contrast", "autocontrast", "equalize"])
def test_statistics_of_a_large_image(name):
    check_step(name, [picture(1100, 1001, 3, 90, 0)] * 2, "cpu", 0)


@devices
def test_every_level_meets_thresholds_and_bits(device):
    ramp = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16)
    for threshold in (-5, 0, 0.5, 127, 127.5, 128, 255):
        result = Pipeline(v2.RandomSolarize(threshold, 1), device=device)(ramp)
        assert torch.equal(result.cpu(), F.solarize(ramp, float(threshold)))
    for bits in range(9):
        assert torch.equal(Pipeline(v2.RandomPosterize(bits, 1), device=device)(ramp).cpu(), F.posterize(ramp, bits))


@devices
@pytest.mark.parametrize("channels", [2, 4])
def test_any_number_of_channels(device, channels):
    for name in ("invert", "posterize", "solarize", "equalize", "permutation"):
        check_step(name, [picture(20, 21, channels, 90, 0)], device, 0)


@devices
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_floats_that_are_no_colours_stay_in_their_image(device):
    images = (IMAGE / 255).repeat(2, 1, 1, 1)
    images[0, :, 0, :5] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -7])
    for transform in (JITTER, v2.RandomEqualize(1), v2.RandomAutocontrast(1)):
        result = Pipeline(transform, seed=0, device=device)(images)
        torch.testing.assert_close(result[1].cpu(), by_reference(transform, images)[1])


@versions
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "name, arguments",
    [
        ("ColorJitter", {"brightness": (1.3, 1.3)}),
        ("ColorJitter", {"contrast": (0.6, 0.6)}),
        ("ColorJitter", {"saturation": (1.7, 1.7)}),
        ("ColorJitter", {"hue": (-0.2, -0.2)}),
        ("ColorJitter", {}),
        ("Grayscale", {}),
        ("Grayscale", {"num_output_channels": 3}),
        ("RandomGrayscale", {"p": 1}),
        ("RandomInvert", {"p": 1}),
        ("RandomInvert", {"p": 0}),
        ("RandomPosterize", {"bits": 3, "p": 1}),
        ("RandomSolarize", {"threshold": 99, "p": 1}),
        ("RandomAutocontrast", {"p": 1}),
        ("RandomEqualize", {"p": 1}),
    ],
)
def test_classes_mean_what_they_do_in_torchvision(version, channels, name, arguments):
    transform, image = getattr(version, name)(**arguments), IMAGE[:channels]
    assert "as written" not in Pipeline(transform).explain()
    expected = transform(image)
    if arguments == {"num_output_channels": 3}:  # v1 repeats the grey of a PIL image, but not of a tensor
        expected = expected.expand(3, -1, -1)
    for result in (Pipeline(transform)([image]), by_reference(transform, [image])):
        torch.testing.assert_close(result[0], expected, rtol=0, atol=1 if version is v1 or not fuses() else 0)


def drawn(op, rows, channels=3):
    op, _ = op.on(Form(Kind.TENSOR, torch.uint8, channels))
    return op, op.draw(np.ones((rows, 2), np.int64), RowRng(np.arange(rows), 7))


def turns_of(params):
    """torchvision's parameters as our turns, without those that do nothing."""
    order = params.get("fn_idx", [0, 1, 2, 3] if params.get("contrast_before") else [0, 2, 3, 1])
    factors = [params[f"{name}_factor"] for name in ("brightness", "contrast", "saturation", "hue")]
    return [(int(i), factors[i]) for i in order if factors[i] is not None]


@pytest.mark.parametrize(
    "transform", [JITTER, v2.ColorJitter(0.3, None, (1, 2), 0.1), v2.RandomPhotometricDistort(p=0.7)]
)
def test_draws_and_their_meaning_follow_torchvision(transform):
    torch.manual_seed(0)
    op, params = drawn(lower(transform)[0].ops[0], 4000)
    their_params = [transform.make_params([IMAGE]) for _ in range(4000)]
    for each in their_params[:20]:
        expected = transform.transform(IMAGE, each | {"channel_permutation": None})
        assert torch.equal(
            op.reference(IMAGE, list(itertools.chain(*turns_of(each)))) if turns_of(each) else IMAGE, expected
        )

    ours = [[(int(kind), factor) for kind, factor in row if kind >= 0] for row in op.turns(params).tolist()]
    theirs = list(map(turns_of, their_params))
    orders = [Counter(tuple(kind for kind, _ in row) for row in rows) for rows in (ours, theirs)]
    assert orders[0].keys() == orders[1].keys()
    assert all(abs(orders[0][key] - count) < 5 * count**0.5 + 5 for key, count in orders[1].items())
    for wanted in set(itertools.chain(*orders[1])):
        a, b = ([factor for row in rows for kind, factor in row if kind == wanted] for rows in (ours, theirs))
        assert np.quantile(a, np.linspace(0, 1, 9)) == pytest.approx(
            np.quantile(b, np.linspace(0, 1, 9)), abs=0.05 * np.ptp(b)
        )


def test_v1_jitter_is_v2s():
    assert lower(v1.ColorJitter(0.8, 0.8, 0.8, 0.5)) == lower(JITTER)


@pytest.mark.parametrize(
    "transform, unchanged",
    [
        (v2.RandomChannelPermutation(), 1 / 6),
        (v2.RandomPhotometricDistort((1, 1), (1, 1), (1, 1), (0, 0), p=0.6), 0.5),
    ],
)
def test_permutations_are_equally_likely(transform, unchanged):
    results = Pipeline(transform, seed=0)(
        torch.tensor([0, 99, 200], dtype=torch.uint8).view(3, 1, 1).repeat(4000, 1, 1, 1)
    )
    shares = Counter(map(tuple, results.flatten(1).argsort().tolist()))
    assert shares.pop((0, 1, 2)) / 4000 == pytest.approx(unchanged, abs=0.03)
    assert np.array(list(shares.values())) / 4000 == pytest.approx([(1 - unchanged) / 5] * 5, abs=0.03)


@versions
def test_probabilities(version):
    images = IMAGE[:, :20, :20].expand(1500, -1, -1, -1)
    for name, *arguments in [
        ("RandomGrayscale",),
        ("RandomInvert",),
        ("RandomPosterize", 2),
        ("RandomSolarize", 50),
        ("RandomAutocontrast",),
        ("RandomEqualize",),
    ]:
        results = Pipeline(getattr(version, name)(*arguments, p=0.3), seed=0)(images)
        assert (results != images).flatten(1).any(1).float().mean() == pytest.approx(0.3, abs=0.04)


class Step(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op


@devices
def test_ops_take_a_value_for_each_row(device, monkeypatch):
    monkeypatch.setitem(LOWERINGS, Step, lambda step: (step.op,))
    images = IMAGE[:, :9].expand(4, -1, -1, -1)
    for op in (tones.Solarize(Between(0.1, 0.6)), tones.Posterize(Between(1, 8))):
        assert levels_off(Step(op), images, device) == levels_off(Step(op), images / 255, device) == 0
        assert distinct(by_reference(Step(op), images)) > 1
    assert torch.equal(by_reference(Step(tones.Solarize(AnyOf((0.4,)))), images), F.solarize(images, 102))


@pytest.mark.parametrize(
    "transform",
    [JITTER, v1.Grayscale(), v2.RandomGrayscale(1), v2.RandomAutocontrast(1), v1.RandomInvert(1), v1.RandomEqualize(1)],
)
def test_four_channels_are_refused_where_torchvision_refuses_them(transform):
    image = picture(9, 9, 4, 256, 0)
    with pytest.raises((TypeError, ValueError)):
        transform(image)
    with pytest.raises(BadRowError, match=f"{type(transform).__name__} cannot take the image: it has 4 channels"):
        Pipeline(transform)([image])


@pytest.mark.parametrize(
    "transform, message",
    [
        (v1.RandomPosterize(3, 1), "RandomPosterize.*needs uint8"),
        (v1.RandomEqualize(1), "RandomEqualize.*needs uint8"),
        (v2.RandomSolarize(128, 1), "RandomSolarize.*above 1"),
        (v2.RandomPosterize(9, 1), "RandomPosterize.*0 to 8"),
        (v2.RandomPosterize(2.5, 1), "RandomPosterize.*whole number"),
        (v2.Grayscale(2), "Grayscale makes 1 or 3"),
        (v2.RandomPhotometricDistort(hue=(0.6, 0.7), p=1), "RandomPhotometricDistort.*hue factor"),
        (v2.RandomPhotometricDistort(contrast=(-2, -1), p=1), "RandomPhotometricDistort.*contrast factor"),
        (v2.RandomPhotometricDistort(contrast=None, p=1), "RandomPhotometricDistort.*not None"),
    ],
)
def test_bad_settings_are_refused(transform, message):
    with pytest.raises((TypeError, ValueError)):
        transform(IMAGE / 255)
    with pytest.raises((TypeError, ValueError), match=message):
        Pipeline(transform)([IMAGE / 255])


def test_pil_takes_a_threshold_above_white():
    assert torch.equal(
        Pipeline(v1.Compose([v1.RandomSolarize(256, 1), v1.PILToTensor()]))([encoded(IMAGE.permute(1, 2, 0).numpy())])[
            0
        ],
        IMAGE,
    )


@each_step
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.int16])
def test_other_dtypes_go_to_torchvision(name, dtype):
    assert levels_off(STEPS[name][0], [F.to_dtype(IMAGE, dtype, scale=True)] * 2) == 0


@needs_fma
@devices
def test_clips_have_one_draw_and_statistics_for_each_frame(device):
    transform = v2.Compose([JITTER, v2.RandomEqualize(1), v2.RandomChannelPermutation()])
    clips = [tv_tensors.Video(torch.stack([picture(18, 20, 3, 90, i) for i in range(frames)])) for frames in (2, 3)]
    assert levels_off(transform, clips, device) == 0


@needs_fma
@devices
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_between_other_steps_in_either_memory_format(device, memory_format):
    steps = [v2.RandomCrop(21), JITTER, v2.RandomGrayscale(0.5), v2.RandomSolarize(128), v2.RandomAutocontrast()]
    images = IMAGE.repeat(4, 1, 1, 1).contiguous(memory_format=memory_format)
    for transform in (v2.Compose(steps), v2.Compose([JITTER, v2.Grayscale(), v2.RandomEqualize(1), v2.Grayscale(3)])):
        assert levels_off(transform, images, device, memory_format=memory_format) == 0


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("width", [1, 63, 64, 65])
def test_cpu_kernels_write_only_their_target(dtype, width):
    image, form = F.to_dtype(picture(1, width, 3, 256, 0), dtype, scale=True), Form(Kind.TENSOR, dtype, 3)
    for transform in (JITTER, v2.Grayscale(), v2.RandomInvert(1), v2.RandomAutocontrast(1), v2.RandomEqualize(1)):
        op, params = drawn(lower(transform)[0].ops[0], 1)
        memory, end = torch.full((600,), 7, dtype=dtype), 200 + op.on(form)[1].channels * width
        views = (np.array([[tensor.data_ptr(), 1, width, width, 1, width]]) for tensor in (image, memory[200:]))
        importlib.import_module(f"preprocessors.cpu.{op.kernel}").bind(Work(op, form, *views, params))(0, 0, 1)
        assert (memory[:200] == 7).all() and (memory[end:] == 7).all() and (memory[200:end] != 7).any()


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names an x86 processor")
def test_narrower_vectors_without_byte_tables():
    features = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}
    code = "from tests.transforms.test_colour import *\nfor name in STEPS: check_step(name, [IMAGE] * 3, 'cpu', 0)"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | features, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_variant_compiles_once_for_an_h100():
    done = python("-m", "tests.transforms.compile_colour")
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert Counter(kernel["name"] for kernel in kernels) == {"recolour": 4}
    for kernel in kernels:
        assert kernel["registers"] <= 128 and not kernel["stack"] and not kernel["approximates"], kernel
