"""`compile`: the transform's own call, on one sample."""

import collections
import copy
import io
import multiprocessing
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest
import torch
from PIL import ImageFilter
from torch.utils import _pytree as pytree
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import Encode, Loader, Pipeline, codecs, compile
from preprocessors.pipeline.single import ahead, kernels
from preprocessors.pipeline.single.structures import WithTargets
from tests import pictures
from tests.pictures import MEAN, STD, chw, distinct, encoded, finish, noise

ARRAY = noise(40, 52)
INPUTS = {
    "RGB": lambda: PIL.Image.fromarray(ARRAY),
    "L": lambda: PIL.Image.fromarray(ARRAY[..., 0]),
    "RGBA": lambda: PIL.Image.fromarray(noise(40, 52, 4)),
    "P": lambda: PIL.Image.fromarray(ARRAY).quantize(9),
    "opened JPEG": lambda: PIL.Image.open(io.BytesIO(encoded(noise(70, 90), "JPEG"))),
    "opened grey PNG": lambda: PIL.Image.open(io.BytesIO(encoded(ARRAY[..., 0]))),
    "array": lambda: ARRAY[::-1],
    "tensor": lambda: chw(ARRAY),
    "interleaved": lambda: torch.from_numpy(ARRAY.copy()).permute(2, 0, 1),
    "floats": lambda: chw(ARRAY) / 255,
    "Image": lambda: tv_tensors.Image(chw(ARRAY)),
    "Video": lambda: tv_tensors.Video(chw(ARRAY).expand(2, -1, -1, -1)),
}


def fixed_steps(v):
    """Their draws are forced, so that torchvision's result is known."""
    steps = [v.Resize(20), v.CenterCrop(18), v.RandomHorizontalFlip(1), v.Pad(2), v.Grayscale(3), v.RandomInvert(1)]
    steps += [v.ToTensor(), v.PILToTensor(), v.ToPILImage(), v.Normalize([0.5], [1.0]), v.FiveCrop(8)]
    steps += [v.ConvertImageDtype(torch.float32), v.RandomApply([v.RandomVerticalFlip(1)], 1), v.Lambda(lambda x: x)]
    return steps + ([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.ToPureTensor(), v2.RGB()] if v is v2 else [])


def assert_same(ours, theirs, levels=2):
    (leaves, spec), (expected, expected_spec) = pytree.tree_flatten(ours), pytree.tree_flatten(theirs)
    assert spec == expected_spec
    for leaf, other in zip(leaves, expected, strict=True):
        if isinstance(other, PIL.Image.Image):
            assert isinstance(leaf, PIL.Image.Image) and leaf.mode == other.mode
        else:
            assert type(leaf) is type(other)
        if isinstance(other, PIL.Image.Image | torch.Tensor | np.ndarray):
            leaf, other = np.asarray(leaf), np.asarray(other)
            assert (leaf.shape, leaf.dtype) == (other.shape, other.dtype)
            assert np.abs(leaf - other.astype(float)).max(initial=0) <= levels / (255 if other.dtype.kind == "f" else 1)
        else:
            assert leaf == other


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", INPUTS)
def test_any_steps_give_torchvisions_types_and_pixels(kind):
    rng, compared = random.Random(kind), 0
    for _ in range(150):
        version = rng.choice([v1, v2])
        transform = version.Compose(rng.sample(fixed_steps(version), rng.randint(1, 3)))
        try:
            expected = transform(INPUTS[kind]())
        except (TypeError, ValueError, RuntimeError, AttributeError, OSError):
            continue
        try:
            assert_same(compile(transform)(INPUTS[kind]()), expected)
        except AssertionError as error:
            raise AssertionError(str(transform)) from error
        compared += 1
    assert compared > 20


def multi_crop_view():
    jitter = v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
    crop = v1.RandomResizedCrop(16, interpolation=v1.InterpolationMode.BICUBIC)
    last = v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomErasing()
    return v1.Compose([crop, v1.RandomHorizontalFlip(), jitter, v1.RandomGrayscale(0.2), *last])


@pytest.mark.parametrize(
    "transform",
    [
        multi_crop_view(),
        v2.Compose([v2.RandomCrop(24, padding=4), v2.RandomInvert(), v2.RandomResize(9, 20)]),
        v2.Compose([v2.RandomResize(20, 22), v2.RandomSolarize(128)]),
        v2.RandomChoice([v2.Pad(2), v2.RandomCrop(9)]),
    ],
)
def test_drawing_ahead_gives_what_a_pipeline_makes_of_the_same_keys(transform, monkeypatch):
    jobs, wired = [], kernels.Kernels._wired
    monkeypatch.setattr(kernels.Kernels, "_wired", lambda *given: jobs.append(1) or wired(*given))
    fast, image, keys, results = compile(transform), INPUTS["RGB"](), [], []
    torch.manual_seed(0)
    for call in range(150):
        torch.rand(call % 3)  # as other code would
        keys.append(ahead.upcoming(1)[0])
        result = fast(image)
        results.append(result if isinstance(result, torch.Tensor) else v2.functional.pil_to_tensor(result))
    expected = Pipeline(transform).run([image] * len(keys), np.array(keys), str).images
    assert all(torch.equal(*pair) for pair in zip(results, expected, strict=True))
    assert 0 < len(jobs) < (150 if "RandomSolarize" in str(transform) else 10)


def test_torchs_seed_repeats_it_and_a_fixed_transform_draws_nothing():
    fast, image = compile(multi_crop_view()), INPUTS["RGB"]()
    runs = []
    for each in (fast, fast, pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
        torch.manual_seed(3)
        runs.append(torch.stack([each(image) for _ in range(30)]))
    assert all(torch.equal(run, runs[0]) for run in runs) and distinct(runs[0]) == 30
    state = torch.get_rng_state()
    compile(pictures.evaluation())(image)
    assert torch.equal(torch.get_rng_state(), state)


def test_threads_share_it():
    transform = v2.Compose([v2.Resize((16, 16)), v2.RandomInvert(), v2.ToImage(), *finish()])
    fast, images = compile(transform), [PIL.Image.fromarray(noise(30 + i % 3, 40, seed=i)) for i in range(400)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fast, images))
    choices = []
    for p in (0, 1):
        transform.transforms[1].p = p
        choices.append([torch.equal(fast(image), result) for image, result in zip(images, results, strict=True)])
    assert all(plain != inverted for plain, inverted in zip(*choices, strict=True)) and 150 < sum(choices[0]) < 250


class Crops(torch.utils.data.Dataset):
    def __init__(self):
        self.fast = compile(multi_crop_view())

    def __len__(self):
        return 8

    def __getitem__(self, row):
        return self.fast(INPUTS["RGB"]()), 0


@pytest.mark.parametrize("host", ["DataLoader", "Loader"])
def test_workers_and_epochs_draw_apart_and_repeat(host):
    def two_epochs():
        torch.manual_seed(0)
        if host == "Loader":
            loader = Loader(Crops(), batch_size=2, threads=2, as_tuple=True)
        else:
            loader = torch.utils.data.DataLoader(Crops(), 2, num_workers=2)
        return torch.cat([images.clone() for _ in range(2) for images, _ in loader])

    Crops()[0]  # the workers inherit its kernels
    first = two_epochs()
    assert distinct(first) == 16 and torch.equal(first, two_epochs())


def test_forked_processes_draw_apart():
    dataset, context = Crops(), multiprocessing.get_context("fork")
    dataset[0]
    results = context.SimpleQueue()
    for _ in range(2):
        process = context.Process(target=lambda: results.put(pickle.loads(pickle.dumps(dataset))[0][0].numpy()))
        process.start()
        process.join()
    assert distinct([results.get(), results.get()]) == 2


def test_edits_take_effect():
    mean, image = torch.zeros(3), INPUTS["RGB"]()
    transform = v1.Compose([v1.CenterCrop(8), v1.ToTensor(), v1.Normalize(mean, [1.0] * 3)])
    fast = compile(transform)
    edits = [
        lambda: setattr(transform.transforms[0], "size", (9, 7)),
        lambda: mean.add_(1),
        lambda: transform.transforms[2].std.__setitem__(1, 0.5),
        lambda: fast.transforms.insert(0, v1.RandomApply([v1.RandomVerticalFlip(1)], 1)),
        lambda: setattr(transform.transforms[0].transforms[0], "p", 0),
        lambda: transform.transforms[-1].register_forward_hook(lambda *given: -given[-1]),
        lambda: setattr(fast, "transforms", [v1.Resize(5)]),
    ]
    for edit in edits:
        fast(image)
        edit()
        assert_same(fast(image), transform(image))
    assert compile(fast) is fast


def test_an_opened_file_is_decoded_in_part_and_loaded_when_it_comes_again(monkeypatch):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # which Pillow does not apply
    data, boxes, decode = encoded(noise(200, 300), "JPEG", exif=exif), [], codecs.decode_region
    monkeypatch.setattr(
        codecs, "decode_region", lambda *given, **more: boxes.append(given[2]) or decode(*given, **more)
    )
    fast, image = compile(v2.CenterCrop(20)), PIL.Image.open(io.BytesIO(data))
    first = fast(image)
    assert image.tile and boxes == [[90, 140, 20, 20]]
    assert_same(fast(image), first, 0)
    assert not image.tile and len(boxes) == 1
    with pytest.raises(OSError, match="truncated"):
        fast(PIL.Image.open(io.BytesIO(data[: len(data) // 2])))


def test_errors_are_torchvisions():
    with pytest.raises(ValueError, match="Required crop size"):
        compile(v1.RandomCrop(99))(INPUTS["RGB"]())
    with pytest.raises(TypeError, match="positional argument"):
        compile(v1.Compose([v1.Resize(9)]))(INPUTS["RGB"](), 1)
    with pytest.raises(TypeError, match="not callable"):
        compile([v1.Resize(9)])


def test_gradients_keywords_and_files_pass():
    assert compile(v2.Resize(9))(INPUTS["floats"]().requires_grad_()).requires_grad
    assert compile(lambda image, mask: {"mask": mask})(image=ARRAY, mask=3) == {"mask": 3}
    assert compile(v2.Compose([v2.Resize(9), Encode("PNG")]))(INPUTS["RGB"]()).startswith(b"\x89PNG")


@pytest.mark.parametrize("kind", ["RGB", "opened JPEG", "tensor", "Image"])
def test_several_arguments_and_structures(kind, monkeypatch):
    monkeypatch.setattr("preprocessors.pipeline.single.steps._LEAST_WITH_TARGETS", 0)
    done, call = [], WithTargets.__call__
    monkeypatch.setattr(WithTargets, "__call__", lambda *given: done.append(call(*given)) or done[-1])
    size = v2.functional.get_size(INPUTS[kind]())
    boxes = tv_tensors.BoundingBoxes([[0.0, 0, 2, 2], [20, 15, 40, 30]], format="XYXY", canvas_size=size)
    target = collections.OrderedDict(boxes=boxes, labels=torch.tensor([4, 5]), name="a.jpg", ids=[1, 2])
    target["mask"] = tv_tensors.Mask(torch.from_numpy(noise(*size, 1)[..., 0]))
    steps = [v2.CenterCrop(30), v2.RandomHorizontalFlip(1), v2.Lambda(lambda x: x), v2.Pad(1)]
    last = v2.SanitizeBoundingBoxes(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
    for transform in (v2.Compose(steps), v2.Compose([*steps, *last]), v2.Compose([*steps, *last, v2.ToPureTensor()])):
        for arguments in (lambda x: (x, target), lambda x: ({"x": x, **target},), lambda x: ([x, target],)):
            assert_same(compile(transform)(*arguments(INPUTS[kind]())), transform(*arguments(INPUTS[kind]())), 0.01)
    assert len(done) == 18
    for other in (7, torch.tensor([7]), INPUTS[kind]()):
        assert_same(compile(v2.Compose(steps))(INPUTS[kind](), other), v2.Compose(steps)(INPUTS[kind](), other), 0)


def test_an_image_processor_keeps_its_own_call():
    processor = pytest.importorskip("transformers").ViTImageProcessor(size={"height": 8, "width": 8})
    assert compile(processor)(INPUTS["RGB"]()).keys() == {"pixel_values"}


def test_a_pipeline_sees_through_it():
    transform = pictures.train()
    for given in (compile(transform), v2.Compose([compile(transform)])):
        assert Pipeline(given).explain() == Pipeline(transform).explain()
        assert torch.equal(Pipeline(given, seed=0)([ARRAY]), Pipeline(transform, seed=0)([ARRAY]))


def test_pillows_blur_in_user_code_keeps_every_bit():
    rng = np.random.default_rng(0)
    for seed in range(150):
        image = PIL.Image.fromarray(noise(*rng.integers(1, rng.choice([5, 60]), 2), seed=seed))
        blur = ImageFilter.GaussianBlur(rng.choice([rng.uniform(0, 2), rng.uniform(0, 9), rng.integers(4)]).item())
        assert_same(compile(lambda image, blur=blur: image.filter(blur))(image), image.filter(blur), 0)
    assert torch.equal(Pipeline(lambda image: image.filter(blur))([image])[0], chw(np.asarray(image.filter(blur))))
