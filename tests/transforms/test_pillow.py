"""Where torchvision would have had a PIL image, the kernels give Pillow's pixels."""

import io
import json

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

from preprocessors import Augment, Pipeline
from tests.gpu.test_compilation import python
from tests.pictures import chw, encoded, noise
from tests.transforms.parity import devices
from tests.transforms.tolerances import allowed

SIDES = st.tuples(st.integers(1, 70), st.integers(1, 70))


def picture(height, width, mode="RGB", seed=0):
    return PIL.Image.fromarray(noise(height, width, seed=seed)).convert(mode)


def errors(step, image, device="cpu", wanted=None):
    """Against the step itself, which must not draw."""
    pipe = Pipeline(v2.Compose([step, v2.PILToTensor()]), device=device)
    assert image.has_transparency_data or not ("as written" in (text := pipe.explain(image)) or "library" in text)
    found, wanted = pipe([image])[0].cpu(), F.pil_to_tensor(wanted or step(image))
    assert found.shape == wanted.shape
    return (found.int() - wanted).abs()


@devices
@pytest.mark.parametrize("mode", ["lanczos", "box", "hamming"])
def test_resizes(mode, device):
    @settings(max_examples=120 if device == "cpu" else 6)
    @given(SIDES, SIDES, st.sampled_from(["RGB", "L"]), st.booleans())
    def check(size, new_size, bands, flips):
        steps = [v1.RandomHorizontalFlip(flips), v1.Resize(new_size, InterpolationMode(mode))]
        step = v1.Compose([*steps, v1.CenterCrop([-(-side * 2 // 3) for side in new_size])])
        assert errors(step, picture(*size, bands), device).max() <= allowed(f"{mode} resize")

    check()


def test_a_file_is_decoded_as_far_as_lanczos_reaches():
    file = encoded(noise(300, 420), "JPEG")
    transform = v1.Compose([v1.Resize(24, InterpolationMode.LANCZOS), v1.CenterCrop(8), v1.PILToTensor()])
    wanted = transform(PIL.Image.open(io.BytesIO(file)))
    assert (Pipeline(transform)([file])[0].int() - wanted).abs().max() <= allowed("lanczos resize")


def test_lanczos_filters_floats_and_alpha_as_pillow_does():
    resize, floats = v2.Resize((9, 30), InterpolationMode.LANCZOS), torch.rand(1, 20, 17)
    wanted = np.array(PIL.Image.fromarray(floats[0].numpy()).resize((30, 9), PIL.Image.Resampling.LANCZOS))
    torch.testing.assert_close(Pipeline(resize)([floats])[0, 0], torch.from_numpy(wanted))
    assert errors(resize, PIL.Image.fromarray(noise(20, 17, 4))).max() == 0


@devices
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_warps(mode, device):
    @settings(max_examples=100 if device == "cpu" else 6)
    @given(
        SIDES, st.sampled_from(["RGB", "L", "RGBA"]), st.integers(-1800, 1800), st.integers(0, 255), st.integers(0, 3)
    )
    def check(size, bands, tenths, fill, kind):
        angle, options = [tenths / 10] * 2, {"interpolation": InterpolationMode(mode), "fill": fill}
        affine = {"scale": [0.7 + fill / 300] * 2, "shear": [fill / 9 + 0.1] * 2}
        step = (
            v1.RandomAffine(angle, **affine, **options)
            if kind > 1
            else v2.RandomRotation(angle, expand=kind, **options)
        )
        off = errors(step, picture(*size, bands), device)
        # A centre that lies exactly on the picture's edge, as at 30 or 45 degrees, may fall on either side.
        assert off.max() <= allowed("smooth warp of a PIL image") or tenths % 150 == 0
        assert (off > 0).float().mean() < 0.01 + 3 / min(size)

    check()


@devices
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_perspective_has_no_dark_edge(mode, device):
    image, step = picture(40, 53), v2.RandomPerspective(p=1, interpolation=InterpolationMode(mode))
    pipe = Pipeline(v2.Compose([step, v2.PILToTensor()]), seed=0, device=device)
    found, wanted = pipe([image], [0]).cpu(), pipe.replace(device="cpu").as_reference()([image], [0])
    assert (found.int() - wanted).abs().max() <= allowed("smooth warp of a PIL image")
    assert pipe([PIL.Image.new("RGB", (53, 40), (200,) * 3)]).unique().tolist() == [0, 200]


@devices
@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "sharpness", "hue"])
def test_enhancers(name, device):
    @settings(max_examples=60 if device == "cpu" else 4)
    @given(SIDES, st.sampled_from(["RGB", "L"]), st.integers(0, 200))
    def check(size, bands, hundredths):
        factor, image = hundredths / 200 - 0.5 if name == "hue" else hundredths / 100, picture(*size, bands)
        step = (
            v1.RandomAdjustSharpness(factor, 1) if name == "sharpness" else v1.ColorJitter(**{name: (factor, factor)})
        )
        wanted = getattr(F, f"adjust_{name}")(image, factor) if name != "hue" or factor else image
        off = errors(step, image, device, wanted)
        assert off.max() <= (allowed("hue of a PIL image") if name == "hue" else 0)

    check()


def test_every_eighth_colour_has_pillows_hue_and_grey():
    levels = np.arange(0, 2**24, 8) + np.random.default_rng(0).integers(0, 8, 2**21)
    image = PIL.Image.fromarray(levels.astype("<u4").view(np.uint8).reshape(1024, -1, 4)[..., :3].copy())
    off = errors(v2.ColorJitter(hue=(0.3, 0.3)), image)
    assert off.max() <= allowed("hue of a PIL image") and (off > 0).float().mean() < 1e-3
    assert errors(v1.Grayscale(3), image).max() == 0


@devices
def test_grey_and_autocontrast(device):
    for top in 1, 2, 37, 101, 200:
        image = picture(20, 31).point(lambda level, top=top: 17 + level % top)
        for step in v1.Grayscale(), v2.RandomGrayscale(1), v1.RandomAutocontrast(1):
            assert errors(step, image, device).max() == 0


def test_a_policys_operation_follows_pillow_in_and_out_of_a_pipeline():
    step, image = Augment("ShearX", 0.21, interpolation="bicubic", fill=9), picture(20, 31)
    wanted = image.transform(image.size, 0, (1, 0.21, 0, 0, 1, 0), PIL.Image.Resampling.BICUBIC, fillcolor=(9,) * 3)
    assert errors(step, image, wanted=wanted).max() <= 1 and errors(step, image).max() <= 1


@pytest.mark.parametrize("to_pil", [v1.ToPILImage(), v2.ToPILImage()])
@pytest.mark.parametrize("sample", [chw(noise(20, 31)), torch.rand(3, 20, 31), torch.rand(1, 9, 9), noise(20, 31)])
def test_to_pil_in_the_middle_is_compiled(to_pil, sample):
    transform = v1.Compose([to_pil, v1.ColorJitter(contrast=(1.3, 1.3)), v1.RandomRotation((9, 9)), v1.ToTensor()])
    pipe = Pipeline(transform)
    assert "as written" not in pipe.explain(sample)
    torch.testing.assert_close(pipe([sample])[0], transform(sample))
    seen = []
    Pipeline(v1.Compose([to_pil, lambda image: seen.append(image) or image]))([sample])
    assert seen == [to_pil(sample)]


def test_the_kernels_compile_for_an_h100():
    done = python("-m", "tests.transforms.compile_pillow")
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert {"smooth_warp", "box_blur", "recolour", "sharpen", "weighted_sum"} <= {each["name"] for each in kernels}
    assert [each for each in kernels if each["stack"]] == []
