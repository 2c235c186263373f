"""Fused kernels against torchvision itself."""

import os
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
import torch
import torchvision
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

from preprocessors import BadRowError, Pipeline
from tests.pictures import MEAN, STD, chw, decoded, encoded, evaluation, finish, noise, train
from tests.transforms.parity import devices
from tests.transforms.tolerances import allowed, allowed_for_resize

# Where torch resizes uint8 natively, the kernel repeats its arithmetic. Elsewhere torch goes through floats.
NATIVE_UINT8 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
sides = st.integers(1, 70)
filters = st.sampled_from([Mode.NEAREST, Mode.NEAREST_EXACT, Mode.BILINEAR, Mode.BICUBIC])
borders = st.sampled_from(["constant", "edge", "reflect", "symmetric"])
copies = st.one_of(
    st.builds(v2.CenterCrop, st.tuples(sides, sides)),
    st.builds(v2.RandomHorizontalFlip, st.sampled_from([0.0, 1.0])),
    st.builds(v2.RandomVerticalFlip, st.sampled_from([0.0, 1.0])),
    st.builds(v2.Pad, st.lists(st.integers(0, 9), min_size=4, max_size=4), st.integers(0, 255), borders),
    st.builds(v2.Pad, st.lists(st.integers(-4, 4), min_size=4, max_size=4), st.integers(0, 255)),
)
resizes = st.one_of(
    st.builds(v2.Resize, st.one_of(st.integers(1, 30), st.tuples(sides, sides)), filters, antialias=st.booleans()),
    st.builds(v2.Resize, st.one_of(st.none(), st.integers(1, 20)), filters, max_size=st.integers(21, 50)),
)


@st.composite
def images(draw, channels=(1, 2, 3, 3, 3, 4, 5)):
    image = chw(noise(draw(sides), draw(sides), draw(st.sampled_from(channels)), draw(st.integers(0, 9))))
    return image.permute(1, 2, 0).contiguous().permute(2, 0, 1) if draw(st.booleans()) else image


def stark(height, width):
    """Black and white noise, on which bicubic overshoots the most."""
    return noise(height, width) // 128 * 255


def levels_apart(a, b):
    assert a.shape == b.shape and a.dtype == b.dtype
    return (a.double() - b.double()).abs().max().item()


def by_torchvision(steps, image):
    try:
        for step in steps:
            before, image = image, step(image)
            if isinstance(step, v2.Resize) and image.shape[2] == 1:
                # torch repeats the first row when it resizes a single column, so that pass gets two equal ones.
                sizes = (before.shape[1], 1), (image.shape[1], 2)
                across, down = (v2.Resize(size, step.interpolation, antialias=step.antialias) for size in sizes)
                image = down(across(before).repeat(1, 1, 2))[..., :1]
            assume(image.numel())
    except (RuntimeError, IndexError):
        assume(False)
    return image


def layouts():
    return st.sampled_from([torch.contiguous_format, torch.channels_last])


@settings(max_examples=300)
@given(images(), st.lists(copies, min_size=1, max_size=5), layouts())
def test_copies_are_exact(image, steps, memory_format):
    expected = by_torchvision(steps, image)
    try:
        result = Pipeline(v2.Compose(steps), memory_format=memory_format)([image])
    except BadRowError as error:  # torchvision keeps padding that was added while trimming everything
        assume("leaves no pixels" not in str(error))
        raise
    assert torch.equal(result[0], expected)
    assert result.is_contiguous(memory_format=memory_format)


@settings(max_examples=600)
@given(images(), st.lists(copies, max_size=2), resizes, st.lists(copies, max_size=2), layouts())
def test_one_resize_among_copies(image, before, resize, after, memory_format):
    steps = [*before, resize, *after]
    expected = by_torchvision(steps, image)
    try:
        result = Pipeline(v2.Compose(steps), memory_format=memory_format)([image])[0]
    except BadRowError as error:
        assume("leaves no pixels" not in str(error))
        raise
    assert levels_apart(result, expected) <= allowed_for_resize(resize.interpolation)


@pytest.mark.skipif(not NATIVE_UINT8, reason="torch resizes uint8 through floats on this CPU")
@settings(max_examples=200)
@given(images(), st.lists(st.tuples(st.integers(20, 70), st.integers(20, 70)), min_size=1, max_size=3), filters)
def test_moderate_resizes_equal_torchvision_to_the_bit(image, sizes, mode):
    transform = v2.Compose([v2.Resize(size, mode) for size in sizes])
    assert torch.equal(Pipeline(transform)([image])[0], transform(image))


@settings(max_examples=200)
@given(images(channels=(1, 3)), st.lists(st.one_of(copies, resizes), max_size=4), st.integers(0, 4), st.booleans())
def test_geometry_on_floats(image, steps, place, float_source):
    steps = [v2.ToDtype(torch.float32, scale=True), *steps[:place], v2.Normalize(MEAN, STD), *steps[place:]]
    image = image / 255 if float_source else image
    expected = by_torchvision(steps, image)
    try:
        result = Pipeline(v2.Compose(steps))([image])[0]
    except BadRowError as error:
        assume("leaves no pixels" not in str(error))
        raise
    # float32 sample positions, times the steepest step: a fill of 255 beside a pixel, over the deviation
    assert levels_apart(result, expected) <= 2e-5 * max(expected.abs().max().item(), 5)


@settings(max_examples=300)
@given(sides, sides, st.tuples(sides, sides), filters, st.booleans(), st.lists(copies, max_size=2), st.booleans())
def test_resizing_a_pil_image_follows_pil(height, width, size, mode, antialias, after, grey):
    image = PIL.Image.fromarray(stark(height, width)).convert("L" if grey else "RGB")
    resize = v1.Resize(size, mode, antialias=antialias or None)  # PIL filters whatever `antialias` says
    expected = by_torchvision(after, v2.functional.pil_to_tensor(resize(v2.functional.vertical_flip(image))))
    try:
        result = Pipeline(v1.Compose([v2.RandomVerticalFlip(1), resize, v1.PILToTensor(), *after]))([image])[0]
    except BadRowError as error:
        assume("leaves no pixels" not in str(error))
        raise
    assert levels_apart(result, expected) <= allowed_for_resize(mode)


@devices
@pytest.mark.parametrize(
    ("size", "new_size", "mode", "levels"),
    [
        ((480, 640), (224, 224), Mode.NEAREST, 0),
        ((8, 2), (100, 7), Mode.NEAREST_EXACT, 0),
        ((90, 30), (24, 24), Mode.BICUBIC, 2),
        ((330, 3), (20, 9), Mode.BICUBIC, 2),
    ],
)
def test_resizing_a_file_follows_pil(size, new_size, mode, levels, device):
    arrays, transform = [stark(*size), stark(9, 30)], v2.Compose([v2.Resize(new_size, mode), v2.PILToTensor()])
    expected = torch.stack([transform(PIL.Image.fromarray(array)) for array in arrays])
    pipe, files = Pipeline(transform, device=device), list(map(encoded, arrays))
    assert levels_apart(pipe(files).cpu(), expected) <= levels
    assert torch.equal(pipe.as_reference()(list(map(PIL.Image.fromarray, arrays))).cpu(), expected)


@pytest.mark.skipif(not NATIVE_UINT8, reason="torch's ties depend on whether it fuses a multiply and an add")
def test_nearest_exact_decides_ties_as_torch_does():
    images = [chw(noise(2, width, 1)) for width in range(2, 30, 2)]
    for size in [(height, width) for width in range(1, 128, 2) for height in (128 - width, 129 - width)]:
        resize = v2.Resize(size, Mode.NEAREST_EXACT)
        assert torch.equal(Pipeline(resize)(images), torch.stack([resize(image) for image in images])), size


@devices
@pytest.mark.skipif(not NATIVE_UINT8, reason="as above")
def test_nearest_exact_enlarges_a_sliver_and_its_mask_as_torch_does(device):
    image, resize = tv_tensors.Image(chw(noise(15, 2))), v2.Resize(41, Mode.NEAREST_EXACT)
    [results] = Pipeline(resize, device=device)([(image, tv_tensors.Mask(image))])
    assert all(np.array_equal(result.cpu(), resize(image)) for result in results)


@devices
@pytest.mark.parametrize(
    "transform",
    [
        v1.Resize((40, 33), Mode.BICUBIC),
        v1.Compose(
            [v1.Resize((9, 50), Mode.BICUBIC, antialias=False), v1.Pad(2, 7), v1.ConvertImageDtype(torch.float32)]
        ),
        torchvision.models.EfficientNet_B0_Weights.DEFAULT.transforms(resize_size=40, crop_size=32, std=[1.0]),
    ],
    ids=["alone", "before a conversion", "preset"],
)
def test_v1_filters_bicubic_in_floats(transform, device):
    image = chw(stark(21, 17))
    expected = transform(image)
    level = 1 if expected.dtype == torch.uint8 else 1.001 / 255
    assert levels_apart(Pipeline(transform, device=device)([image])[0].cpu(), expected) <= level


@pytest.mark.parametrize("mode", ["reflect", "symmetric"])
def test_a_wide_mirror_works_only_where_it_does_in_torchvision(mode):
    array, pad = noise(3, 4), v2.Pad(11, padding_mode=mode)
    assert torch.equal(Pipeline(pad)([PIL.Image.fromarray(array)])[0], chw(np.asarray(pad(PIL.Image.fromarray(array)))))
    with pytest.raises(BadRowError, match=r"Sample 0.*3×4.*too small to mirror"):
        Pipeline(pad)([chw(array)])


@pytest.mark.parametrize("size", [(941, 700), (2000, 3), (1, 3000)])
@pytest.mark.parametrize("mode", [Mode.BILINEAR, Mode.BICUBIC])
def test_a_steep_shrink(size, mode):
    image, transform = chw(noise(*size)), v2.Resize((10, 10), mode)
    assert levels_apart(Pipeline(transform)([image])[0], transform(image)) <= allowed("bilinear resize")


@pytest.mark.parametrize("mode", [Mode.NEAREST, Mode.BILINEAR, Mode.BICUBIC])
def test_a_sliver_is_resized_only_where_it_is_cropped(mode):
    transform = v2.Compose([v2.Resize(8, mode), v2.CenterCrop((6, 40))])
    image = chw(noise(2, 20_000))
    assert levels_apart(Pipeline(transform)([image])[0], transform(image)) <= allowed("bilinear resize")
    flat = torch.full((1, 1, 2_000_000), 7, dtype=torch.uint8)  # whole, it would be 10¹⁰ pixels long
    assert (Pipeline(v2.Compose([v2.Resize(5000, Mode.BILINEAR), v2.CenterCrop(9)]))([flat]) == 7).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_the_float32_result_rounded_once(dtype):
    batch = torch.stack([chw(noise(40, 50, seed=i)) for i in range(3)])
    full = Pipeline(v2.Compose([v2.Resize(33), *finish()]))(batch)
    assert torch.equal(Pipeline(v2.Compose([v2.Resize(33), *finish(dtype)]))(batch), full.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.int16, torch.int32, torch.uint16])
def test_other_dtypes_take_torchvisions_functions(dtype):
    image = chw(noise(20, 30)).to(dtype)
    transform = v2.Compose([v2.CenterCrop(24), v2.Resize(9), v2.ToDtype(torch.float32, scale=True), v2.Pad(1)])
    assert torch.equal(Pipeline(transform)([image])[0], transform(image))


def test_going_back_to_uint8():
    image = chw(noise(20, 30))
    transform = v2.Compose(
        [v2.ToDtype(torch.float32, True), v2.CenterCrop(9), v2.ToDtype(torch.uint8, True), v2.Pad(2)]
    )
    assert torch.equal(Pipeline(transform)([image])[0], transform(image))


def test_settings_by_type():
    image = chw(noise(5, 6))
    fill, dtype = {tv_tensors.Image: (1, 2, 3), "others": 9}, {tv_tensors.Image: torch.float32, "others": None}
    for first in (v2.ToImage(), v2.Identity()):
        transform = v2.Compose([first, v2.Pad(2, fill), v2.ToDtype(dtype), v2.ToPureTensor()])
        assert levels_apart(Pipeline(transform)([image])[0], transform(image)) == 0


@pytest.mark.parametrize("name", ["resnet18", "efficientnet_b1", "fcn_resnet50", "fasterrcnn_resnet50_fpn"])
def test_presets(name):
    preset, image = torchvision.models.get_model_weights(name).DEFAULT.transforms(), PIL.Image.fromarray(noise(90, 121))
    pipe = Pipeline(preset)
    assert "as written" not in pipe.explain()
    assert levels_apart(pipe([image])[0], preset(image)) <= 1.001 / 255 / min(STD)


@settings(max_examples=60)
@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([0, 1, 2]), st.integers(0, 99))
def test_a_file_gives_the_pixels_of_its_full_decode(height, width, subsampling, seed):
    data = encoded(noise(height, width), "JPEG", subsampling=subsampling)
    mirrored = v2.Compose([v2.RandomVerticalFlip(), v2.Resize((90, 90)), v2.RandomCrop(30, 20, padding_mode="reflect")])
    for transform in (train(), evaluation(), mirrored):
        assert torch.equal(Pipeline(transform, seed=seed)([data]), Pipeline(transform, seed=seed)([decoded(data)]))


def test_draft_stays_close_and_is_not_shifted():
    smooth = np.asarray(PIL.Image.fromarray(noise(30, 40)).resize((1203, 901), PIL.Image.Resampling.BICUBIC))
    files = [encoded(smooth, "JPEG", quality=95)] * 16
    transform = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomResizedCrop(64)])
    error = (Pipeline(transform, seed=0, draft=True)(files).float() - Pipeline(transform, seed=0)(files)).abs()
    assert 0 < error.mean() < 1


def test_a_large_batch_streams_the_same_pixels():
    batch = torch.from_numpy(noise(70 * 60, 50)).reshape(70, 60, 50, 3).permute(0, 3, 1, 2)
    transform = v2.Compose([v2.Resize((112, 112)), *finish()])
    assert levels_apart(Pipeline(transform, threads=3)(batch), transform(batch)) <= 1.001 / 255 / min(STD)


@pytest.mark.parametrize("features", ["", "+f16c,-avx"])
def test_a_processor_without_wide_vectors_or_float16_gives_the_same_pixels(features):
    script = """
import torch
from torchvision.transforms import v2
from preprocessors import Pipeline
from preprocessors.simd import LANES
assert LANES == 8
for height, width in [(1, 1), (7, 90), (61, 83)]:
    image, resize = torch.randint(0, 256, (3, height, width), dtype=torch.uint8), v2.Resize((29, 37))
    assert (Pipeline(resize)([image])[0].int() - resize(image).int()).abs().max() <= 1
halves = torch.arange(-2**15, 2**15).short().view(torch.float16).float()
ties = (halves[1:] + halves[:-1]) / 2
extremes = torch.tensor([65519.99, 65520, 1e5, 3e38, 1e-45])
values = torch.cat([halves, ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), extremes, -extremes])[None, None]
result = Pipeline(v2.ToDtype(torch.float16))([values])[0]
torch.testing.assert_close(result, values.half(), atol=0, rtol=0, equal_nan=True)
"""
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", script], env=os.environ | generic, check=True)
