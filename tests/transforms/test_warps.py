"""Rotation, affine, perspective and elastic warps."""

import ctypes
import json
import math
import mmap
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.functional import _get_perspective_coeffs
from torchvision.transforms.v2 import functional as F

from preprocessors import BadRowError, Pipeline
from preprocessors.cpu import elastic, warp
from preprocessors.frontends import lower
from preprocessors.ops.base import ByType, Form, Kind
from preprocessors.ops.elastic import Elastic
from preprocessors.ops.geometry import Filter
from preprocessors.ops.pixels import Work
from preprocessors.ops.policies import Augment
from preprocessors.ops.rng import RowRng
from preprocessors.ops.values import AnyOf
from preprocessors.ops.warp import Rotate, Translate, Warp
from preprocessors.pipeline.backends.buffers import dense_views
from tests.gpu.support import examples
from tests.gpu.test_compilation import python
from tests.pictures import chw, distinct, encoded, noise
from tests.transforms.parity import by_reference, devices, levels_off
from tests.transforms.tolerances import allowed

NEAREST, BILINEAR = InterpolationMode.NEAREST, InterpolationMode.BILINEAR
FAMILIES = ["rotation", "affine", "perspective", "elastic"]
IMAGES = [chw(noise(21 + 9 * i, 45 - 7 * i, seed=i)) for i in range(3)]

modes = pytest.mark.parametrize("mode", [NEAREST, BILINEAR])
families = pytest.mark.parametrize("family", FAMILIES)


def typical(family, version=v2, mode=BILINEAR, fill=(9, 99, 199)):
    options = {"interpolation": mode, "fill": fill}
    return {
        "rotation": lambda: version.RandomRotation((-50, 170), expand=True, center=(4, 11), **options),
        "affine": lambda: version.RandomAffine(40, (0.1, 0.3), (0.6, 1.5), (-20, 5, 0, 30), center=(15, 3), **options),
        "perspective": lambda: version.RandomPerspective(0.6, 1, **options),
        "elastic": lambda: version.ElasticTransform((40.0, 90.0), (1.0, 2.2), **options),
    }[family]()


@st.composite
def cases(draw, family):
    """A transform, and images of several sizes for it."""
    channels, floats = draw(st.sampled_from([1, 2, 3, 3, 4, 5, 9])), draw(st.booleans())
    colour = st.lists(st.floats(0, 1 if floats else 255), min_size=channels, max_size=channels)
    options = {
        "interpolation": draw(st.sampled_from([NEAREST, BILINEAR])),
        "fill": draw(st.sampled_from([None, 0, 1]) | colour),
    }
    center = st.none() | st.tuples(st.integers(-5, 40), st.floats(0, 40))
    degrees = st.just(360) | st.sampled_from([0, 45, 90, 180, -90, 450]).map(lambda angle: (angle, angle))
    if family == "rotation":
        transform = v2.RandomRotation(draw(degrees), expand=draw(st.booleans()), center=draw(center), **options)
    elif family == "affine":
        shifts, scales = st.sampled_from([None, (0.3, 0.1), (1, 1)]), st.sampled_from([None, (0.5, 0.5), (0.05, 4)])
        shears = st.sampled_from([None, 80, (-10, 30, -40, 20)])
        transform = v2.RandomAffine(*map(draw, (degrees, shifts, scales, shears)), center=draw(center), **options)
    elif family == "perspective":
        transform = v2.RandomPerspective(draw(st.floats(0, 0.8)), 1, **options)
    else:
        alpha, sigma = st.sampled_from([0, 9, (200, -30)]), st.sampled_from([0, 0.1, 1.3, (0.4, 1.2), (1, 0.1)])
        transform = v2.ElasticTransform(draw(alpha), draw(sigma), **options)
    sides = st.integers({"perspective": 2, "elastic": 6}.get(family, 1), 70)
    sizes = draw(st.lists(st.tuples(sides, sides), min_size=1, max_size=3))
    images = [chw(noise(*size, channels)) for size in sizes]
    return transform, [image / 255 for image in images] if floats else images


def on_pil(transform):
    return v2.Compose([transform, v2.PILToTensor()])


def traced(transform, samples, **options):
    """The results, the op as it was specialised, and the parameters of each row."""
    calls, draw = [], Warp.draw

    def spy(op, sizes, rng):
        calls.append((op, draw(op, sizes, rng)))
        return calls[-1][1]

    with mock.patch.object(Warp, "draw", spy):
        results = Pipeline(transform, **{"seed": 0, **options})(samples)
    [(op, params)] = calls
    return [result.cpu() for result in results], op, params.tolist()


def ties(op, size, params, shape):
    """Where the position in the source, by `matrices` in float64, is all but on the edge between two pixels."""
    y, x = np.indices(shape) + 0.5
    points = np.stack([x, y, np.ones(shape)], axis=-1) @ op.matrices(np.array([size]), np.array([params]))[0].T
    with np.errstate(all="ignore"):
        points = points[..., :2] / points[..., 2:]
        if isinstance(op, Elastic):
            points += op.displacement(*size, params)[0].numpy() * size[::-1] / 2
        return torch.from_numpy(~(np.abs(points - points.round()) > 1e-3).all(axis=-1))


def assert_close(result, expected, op, image, params):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    error = (result.double() - expected.double()).abs() * (1 if result.dtype == torch.uint8 else 255)
    if op.filter is Filter.NEAREST:
        error[:, ties(op, tuple(image.shape[-2:]), params, result.shape[-2:])] = 0
    of_floats = " of floats" if op.filter is Filter.BILINEAR and result.dtype != torch.uint8 else ""
    assert error.max() <= allowed(f"{op.filter.name.lower()} warp{of_floats}")


def check(case, seed, device):
    transform, images = case
    results, op, rows = traced(transform, images, seed=seed, device=device, layout="CHW")
    for result, image, params in zip(results, images, rows, strict=True):
        assert_close(result, op.reference(image, params), op, image, params)


@families
@settings(max_examples=100)
@given(st.data(), st.integers(0, 99))
def test_the_cpu_matches_the_reference(family, data, seed):
    check(data.draw(cases(family)), seed, "cpu")


@pytest.mark.gpu
@families
@settings(max_examples=examples(8))
@given(st.data(), st.integers(0, 99))
def test_the_gpu_matches_the_reference(family, data, seed):
    check(data.draw(cases(family)), seed, "cuda")


@devices
@families
def test_images_of_several_tiles(device, family):
    check((typical(family), [chw(noise(140, 131))]), 0, device)


@families
@modes
def test_a_large_image_keeps_its_precision(family, mode):
    check((typical(family, mode=mode), [chw(noise(300, 1100))]), 0, "cpu")


def by_class(transform, image, op, params):
    """torchvision's own class, made to draw `params`."""
    height, width = F.get_size(image)
    if isinstance(op, Elastic):
        old = op.displacement(height, width, params)
        new = {"displacement": old}
    elif op.projective:
        old = [[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]], np.reshape(params, (4, 2)).tolist()
        new = {"coefficients": _get_perspective_coeffs(*old)}
    elif isinstance(op, Rotate):
        old, new = params[0], {"angle": params[0]}
    else:
        old = params[0], params[1:3], params[3], params[4:]
        new = dict(zip(("angle", "translate", "scale", "shear"), old, strict=True))
    name, drawn = ("make_params", new) if isinstance(transform, v2.Transform) else ("get_params", old)
    with mock.patch.object(type(transform), name, return_value=drawn):
        return transform(image)


@families
@modes
@pytest.mark.parametrize("version", [v1, v2])
def test_results_are_those_of_the_class(family, mode, version):
    transform = typical(family, version, mode)
    results, op, rows = traced(transform, IMAGES)
    for result, image, params in zip(results, IMAGES, rows, strict=True):
        assert_close(result, by_class(transform, image, op, params), op, image, params)


@pytest.mark.parametrize(("device", "count"), [("cpu", 40), ("cuda", 2)])
@pytest.mark.parametrize("family", FAMILIES[:3])
@pytest.mark.parametrize("version", [v1, v2])
def test_nearest_picks_the_pixels_that_pil_picks(device, count, family, version):
    arrays = [noise(90 + i, 120 - i, seed=i) for i in range(count)]
    transform = typical(family, version, NEAREST, (-4, 99.7, 300))
    results, op, rows = traced(on_pil(transform), [encoded(array) for array in arrays], device=device)
    for result, array, params in zip(results, arrays, rows, strict=True):
        assert torch.equal(result, F.pil_to_tensor(by_class(transform, F.to_pil_image(array), op, params)))
        assert torch.equal(result, op.reference(chw(array), params))


@families
def test_bilinear_treats_a_pil_image_as_torchvision_does(family):
    results, op, rows = traced(on_pil(typical(family)), list(map(F.to_pil_image, IMAGES)))
    for result, image, params in zip(results, IMAGES, rows, strict=True):
        wanted = F.pil_to_tensor(by_class(typical(family), F.to_pil_image(image), op, params))
        assert (result.int() - wanted).abs().max() <= allowed("smooth warp of a PIL image")


@pytest.mark.parametrize(("mode", "as_pil"), [(NEAREST, False), (NEAREST, True), (BILINEAR, False)])
@pytest.mark.parametrize("name", ["ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"])
@pytest.mark.parametrize("magnitude", [-0.3, 0.2, 0.99, 17.9])
def test_the_warps_of_the_policies(mode, as_pil, name, magnitude):
    image = IMAGES[1]
    sample = F.to_pil_image(image) if as_pil else image
    transform = Augment(name, magnitude, relative=False, interpolation=mode)
    [result], op, [params] = traced(on_pil(transform) if as_pil else transform, [sample])
    expected = v2.RandAugment()._apply_image_or_video_transform(sample, name, magnitude, mode, {"others": None})
    if as_pil:
        assert torch.equal(result, F.pil_to_tensor(expected))
    else:
        assert_close(result, expected, op, image, params)
        assert torch.equal(op.reference(image, params), expected)


@pytest.mark.parametrize(("most", "bins"), [(150 / 331, 10), (150 / 331, 31), (1 / 3, 10)])
def test_translations_truncate_as_in_the_policies(most, bins):
    sizes = np.stack([np.ones(1400, np.int64), np.arange(1, 1401)], axis=1)
    expected = torch.stack([torch.linspace(0, most * width, bins) for width in sizes[:, 1]]).long()
    for i, amount in enumerate(np.linspace(0, most, bins)):
        op = Translate(1, AnyOf((-amount,)), True, filter=Filter.NEAREST, fills=ByType(()))
        assert op.draw(sizes, RowRng(sizes[:, 1].copy(), 0))[:, 0].tolist() == (-expected[:, i]).tolist()


@devices
@pytest.mark.parametrize("angle", [0, 90, 180, -90])
def test_right_angles_move_whole_pixels(device, angle):
    for expand, image in ((True, torch.rand(3, 10, 13)), (False, torch.rand(3, 19, 19))):
        transform = v2.RandomRotation((angle, angle), BILINEAR, expand, fill=0.5)
        assert torch.equal(Pipeline(transform, device=device)([image])[0].cpu(), image.rot90(angle // 90, (1, 2)))


def test_expanded_sizes_are_torchvisions():
    sizes = np.random.default_rng(0).integers(1, 60, (300, 2))
    for center in (None, (3, 8.5)):
        [op] = lower(v2.RandomRotation(360, expand=True, center=center))[0].ops
        angles = op.draw(sizes, RowRng(np.arange(300), 0))[:, :1]
        angles[::3] = angles[::3] // 30 * 30
        for as_pil in (False, True):
            op = replace(op, as_pil=as_pil)
            rows = zip(sizes.tolist(), angles.tolist(), strict=True)
            made = [op.reference(torch.zeros(1, *size, dtype=torch.uint8), angle) for size, angle in rows]
            assert op.expanded(sizes, angles).tolist() == [list(image.shape[1:]) for image in made]


@devices
@pytest.mark.parametrize(
    ("fill", "wrap", "level"),
    [
        (None, torch.clone, 100),
        (0, torch.clone, 50),
        ({tv_tensors.Image: 40}, torch.clone, 100),
        ({tv_tensors.Image: 40}, tv_tensors.Image, 70),
        ({tv_tensors.Mask: 40, "others": 0}, tv_tensors.Image, 50),
    ],
)
def test_a_fill_blends_the_edge_again_and_none_does_not(device, fill, wrap, level):
    half_a_pixel_right = v2.RandomAffine((180, 180), interpolation=BILINEAR, fill=fill, center=(4.25, 4))
    image = wrap(torch.full((1, 8, 8), 200, dtype=torch.uint8))
    assert Pipeline(half_a_pixel_right, device=device)([image])[0][0, 3, 0] == level


@devices
@modes
def test_a_nan_stays_where_it_lands(device, mode):
    image = torch.rand(1, 20, 20)
    image[0, [0, 0, -1, -1, 9], [0, -1, 0, -1, 0]] = math.nan
    transform = v2.RandomAffine((13, 13), scale=(0.6, 0.6), interpolation=mode)
    result = Pipeline(transform, device=device)([image])[0].cpu()
    torch.testing.assert_close(result, by_reference(transform, [image])[0], equal_nan=True)


def assert_alike(ours, theirs):
    """Kolmogorov and Smirnov's test on each column, at a level of about 1e-5."""
    for a, b in zip(np.sort(ours, axis=0).T, np.sort(theirs, axis=0).T, strict=True):
        gap = np.abs(a.searchsorted(a, "right") / len(a) - b.searchsorted(a, "right") / len(b)).max()
        assert gap < 2.5 * math.sqrt(1 / len(a) + 1 / len(b))


def draws(transform, count, size=(21, 34)):
    [op] = lower(transform)[0].ops
    return op, op.draw(np.full((count, 2), size), RowRng(np.arange(count), 1))


def test_draws_follow_torchvisions():
    torch.manual_seed(0)
    image = [torch.zeros(3, 21, 34)]
    for transform in (typical("rotation"), typical("affine"), v2.RandomAffine(9, shear=20)):
        theirs = [np.hstack(list(transform.make_params(image).values())) for _ in range(2000)]
        assert_alike(draws(transform, 4000)[1][:, : len(theirs[0])], theirs)  # less an expanded size
    ours = draws(typical("perspective"), 4000)[1]
    theirs = np.array([np.ravel(v1.RandomPerspective.get_params(34, 21, 0.6)[1]) for _ in range(2000)])
    assert_alike(ours, theirs)
    assert [set(column) for column in ours.T] == [set(column) for column in theirs.T]
    moved = Pipeline(v2.RandomPerspective(p=0.3), seed=0)(IMAGES[0].expand(1000, -1, -1, -1)) != IMAGES[0]
    assert 250 < moved.flatten(1).any(dim=1).sum() < 350


@pytest.mark.parametrize("sigma", [0, (0.6, 2.2)])
def test_the_elastic_field_is_distributed_as_torchvisions(sigma):
    def measures(field):
        slopes = field[0, 9, 9] - field[0, 9, 10], field[0, 9, 9] - field[0, 10, 9]
        return torch.cat([field[0, 0, 0], field[0, 9, 9], *slopes, field[0, 5, 5].prod()[None]]).numpy()

    torch.manual_seed(0)
    transform = v2.ElasticTransform((40, 90), sigma)
    op, keys = draws(transform, 600)
    theirs = [measures(transform.make_params([torch.zeros(3, 21, 34)])["displacement"]) for _ in keys]
    assert_alike([measures(op.displacement(21, 34, key)) for key in keys.tolist()], theirs)


def test_corners_in_a_line_leave_the_image_alone():
    op, _ = draws(v2.RandomPerspective(1, 1), 1)
    assert np.array_equal(op.matrices(np.array([[5, 5]]), np.array([[2, 2, 4, 0, 4, 4, 0, 4]]))[0], np.eye(3))
    assert Pipeline(v2.RandomPerspective(1, 1), seed=0)(torch.rand(2000, 1, 5, 5)).isfinite().all()


@pytest.mark.parametrize(
    ("transform", "shape", "cause"),
    [
        (v2.RandomRotation(9, fill=(1, 2)), (3, 8, 8), "the fill has 2"),
        (v2.RandomPerspective(p=1), (3, 1, 8), "no four corners"),
        (v2.ElasticTransform(9, 2), (3, 8, 30), "at least 9×9"),
        (v2.ElasticTransform(9, (0, 2)), (3, 30, 30), "both axes or neither"),
        (v2.RandomAffine(0, scale=(2, 1)), (3, 8, 8), "from low to high"),
    ],
)
def test_what_torchvision_refuses_is_refused(transform, shape, cause):
    with pytest.raises((ValueError, RuntimeError)):
        transform(torch.zeros(shape))
    with pytest.raises((BadRowError, ValueError), match=cause):
        Pipeline(transform, layout="CHW")([torch.zeros(shape)])


def test_an_image_that_kernels_cannot_address_is_refused():
    with pytest.raises(BadRowError, match="too large to warp"):
        Pipeline(v2.RandomRotation(9), layout="CHW")([torch.zeros(1, 1, 2**23 + 1, dtype=torch.uint8)])


def test_bicubic_has_a_kernel_only_for_pil_images():
    pipe = Pipeline(v2.RandomRotation(9, InterpolationMode.BICUBIC))
    assert "library call" in pipe.explain(IMAGES[0]) and "smooth_warp" in pipe.explain(F.to_pil_image(IMAGES[0]))


@families
@pytest.mark.parametrize(("dtype", "fill"), [(torch.float64, 7), (torch.int16, 7), (torch.uint8, 300)])
def test_what_no_kernel_takes_is_left_to_torchvision(family, dtype, fill):
    transform, image = typical(family, fill=fill), IMAGES[0].to(dtype)
    [result], op, [params] = traced(transform, [image])
    torch.testing.assert_close(result, by_class(transform, image, op, params))


@devices
@families
def test_the_frames_of_a_clip_move_together(device, family):
    clips = Pipeline(typical(family), seed=0, device=device)([tv_tensors.Video(IMAGES[0].expand(2, -1, -1, -1))] * 2)
    assert [distinct(clip.cpu()) for clip in clips] == [1, 1] and distinct(clip.cpu() for clip in clips) == 2


@families
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_between_other_steps_on_many_rows(family, memory_format):
    batch = torch.stack([chw(noise(40, 50, seed=i)) for i in range(70)]).contiguous(memory_format=memory_format)
    transform = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomApply([typical(family)]), v2.CenterCrop(33)])
    assert levels_off(transform, batch, memory_format=memory_format, threads=2) <= allowed("bilinear warp")


@families
@modes
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_no_byte_outside_a_view_is_touched(family, mode, dtype):
    """Each image starts or ends at a page that may not be touched."""
    page, protect = mmap.PAGESIZE, ctypes.CDLL(None).mprotect
    memory = np.frombuffer(mmap.mmap(-1, 19 * page), np.uint8)
    fences = [memory.ctypes.data + i * page for i in (0, 9, 18)]
    assert not any(protect(ctypes.c_void_p(fence), ctypes.c_size_t(page), 0) for fence in fences)
    form, sizes = Form(Kind.TENSOR, dtype, 3), np.array([[11, 19]])
    op, params = draws(typical(family, mode=mode), 1, sizes[0])
    for at_end in (False, True):
        views = []
        for i, shape in enumerate((sizes, op.sizes_after(sizes, params))):
            view, length = dense_views(shape, 3, dtype.itemsize, False)
            view[:, 0] = fences[i + 1] - length if at_end else fences[i] + page
            views.append(view)
        (elastic if family == "elastic" else warp).bind(Work(op.on(form)[0], form, *views, params))(0, 0, 1)


def test_every_variant_compiles_once_for_an_h100():
    done = python("-m", "tests.transforms.compile_warps")
    assert done.returncode == 0, done.stderr
    kernels = [kernel for kernel in json.loads(done.stdout) if kernel["name"] in ("warp", "fill_noise")]
    assert sorted(kernel["name"] for kernel in kernels) == ["fill_noise", "warp", "warp", "warp"]
    for kernel in kernels:
        assert kernel["registers"] <= 128 and not kernel["stack"] and not kernel["shared"], kernel
