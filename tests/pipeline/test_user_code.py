"""Steps that run as written."""

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import Pipeline
from preprocessors.pipeline import execution
from tests.pictures import chw, encoded, finish, noise

ARRAY = noise(20, 30)
SOURCES = {"file": encoded(ARRAY), "pil": PIL.Image.fromarray(ARRAY), "array": ARRAY, "tensor": chw(ARRAY)}


class Spy:
    def __init__(self):
        self.seen = []

    def __call__(self, image):
        self.seen.append(image)
        return image


@pytest.mark.parametrize(
    ("source", "after", "expected"),
    [
        *[(source, v1.ToTensor(), PIL.Image.Image) for source in SOURCES],
        ("array", v2.PILToTensor(), PIL.Image.Image),
        ("file", v2.ToImage(), PIL.Image.Image),
        ("pil", v2.ToImage(), PIL.Image.Image),
        ("array", v2.ToImage(), torch.Tensor),
        *[(source, v2.Identity(), PIL.Image.Image) for source in ("file", "pil")],
        *[(source, v2.Identity(), torch.Tensor) for source in ("array", "tensor")],
        ("array", v1.Compose([v1.ToPILImage(), v1.ToTensor()]), torch.Tensor),
    ],
)
def test_what_user_code_receives(source, after, expected):
    spy = Spy()
    result = Pipeline(v2.Compose([v2.CenterCrop(8), spy, after]))([SOURCES[source]] * 2)
    assert [type(image) for image in spy.seen] == [expected] * 2
    levels = result[0] if result.dtype == torch.uint8 else (result[0] * 255).round().byte()
    assert torch.equal(levels, v2.CenterCrop(8)(chw(ARRAY)))


def test_after_to_image_it_receives_an_image():
    spy = Spy()
    assert type(Pipeline(v2.Compose([v2.ToImage(), spy]))([ARRAY])) is torch.Tensor
    assert type(spy.seen[0]) is tv_tensors.Image


def test_steps_keep_their_place_and_run_once_a_row(monkeypatch):
    monkeypatch.setattr(execution, "_CHUNK_PIXELS", 1000)
    spy, images = Spy(), [chw(noise(20, 30, seed=i)) for i in range(5)]
    transform = v2.Compose([v2.Pad(2), lambda x: 255 - x, v2.Pad(1), spy, *finish()])
    result = Pipeline(transform)(images)
    assert len(spy.seen) == 5
    torch.testing.assert_close(result, torch.stack([transform(image) for image in images]))


def test_subclasses_hooks_and_unknown_filters_run_as_written():
    class Bigger(v2.Resize):
        def transform(self, image, params):
            return super().transform(image, params).repeat(1, 2, 2)

    hooked = v2.CenterCrop(4)
    hooked.register_forward_hook(lambda module, inputs, output: output // 2)
    for step, reason in [(Bigger(4), "subclass"), (hooked, "hooks")]:
        assert torch.equal(Pipeline(step)([chw(ARRAY)])[0], step(chw(ARRAY)))
        assert reason in Pipeline(step).explain()
    boxed = v1.Compose([v1.Resize(7, v1.InterpolationMode.BOX), v1.ToTensor()])
    torch.testing.assert_close(Pipeline(boxed)([SOURCES["file"]])[0], boxed(SOURCES["pil"]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64])
def test_nothing_writes_into_the_input(dtype):
    batch = chw(ARRAY)[None].to(dtype)
    before = batch.clone()
    for pipe in (Pipeline(lambda x: x.zero_()), Pipeline(None, batch_transform=lambda x: x.zero_())):
        assert not pipe(batch).any()
    Pipeline(v2.Identity())(batch).zero_()
    assert torch.equal(batch, before)


def test_results_that_are_not_images():
    five = v1.Compose([v1.FiveCrop(8), lambda crops: torch.stack(crops), v1.ConvertImageDtype(torch.float32)])
    torch.testing.assert_close(Pipeline(five)([chw(ARRAY)])[0], five(chw(ARRAY)))
    crops = Pipeline(v2.Compose([v2.ToImage(), v2.FiveCrop(8), v2.ToDtype(torch.float32)]))([ARRAY] * 2)
    assert [(crop.dtype, len(crop)) for crop in crops] == [(torch.float32, 2)] * 5
    assert Pipeline(torch.flatten)([ARRAY] * 2).shape == (2, 1800)


def test_a_pil_mode_that_user_code_chose_is_kept():
    transform = v1.Compose([lambda image: image.convert("HSV"), v1.CenterCrop(8), v1.PILToTensor()])
    assert torch.equal(Pipeline(transform)([SOURCES["pil"]])[0], transform(SOURCES["pil"]))


def test_rows_are_stacked_only_where_a_step_needs_a_batch():
    spy, images = Spy(), [noise(20, 30), noise(41, 17)]
    result = Pipeline(None, batch_transform=v2.Compose([v2.CenterCrop(8), spy, v2.Pad(1)]))(images)
    assert [batch.shape for batch in spy.seen] == [(2, 3, 8, 8)] and result.shape == (2, 3, 10, 10)
    with pytest.raises(ValueError, match=r"Spy needs one batch.*\(3, 20, 30\).*Resize or crop"):
        Pipeline(None, batch_transform=spy)(images)
    with pytest.raises(ValueError, match="one entry for each row"):
        Pipeline(v2.CenterCrop(8), batch_transform=lambda batch: batch[:1])(images)


def test_a_users_exception_passes_through_with_its_row():
    def fail(image):
        raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine") as raised:
        Pipeline(fail, on_error="skip")([ARRAY], ids=[41])
    assert "Row 41" in raised.value.__notes__[0] and "fail" in raised.value.__notes__[0]


def test_edits_to_the_transform_take_effect():
    transform = v2.Compose([v2.CenterCrop(8)])
    pipe = Pipeline(transform)
    assert pipe([ARRAY]).shape == (1, 3, 8, 8)
    transform.transforms[0].size = (4, 6)
    transform.transforms.append(v2.Pad(1))
    assert pipe([ARRAY]).shape == (1, 3, 6, 8)
    transform.transforms[0].is_active = False
    assert pipe([ARRAY]).shape == (1, 3, 22, 32)


def test_explain():
    transform = v1.Compose([v1.Resize(9), v1.Resize(8), v1.CenterCrop(8), np.flipud, v1.ToTensor()])
    assert Pipeline(transform).explain().split("\nTime as written")[0].splitlines() == [
        "Input: encoded images, decoded to 3-channel uint8",
        "1. fused: decode the region needed, then one numba pass from uint8 to uint8",
        "     Resize(size=9, interpolation=bilinear, max_size=None, antialias=True)",
        "2. fused: one numba pass from uint8 to uint8",
        "     Resize(size=8, interpolation=bilinear, max_size=None, antialias=True)",
        "     CenterCrop(size=(8, 8))",
        "3. as written: flipud, because it is Python code. It receives a PIL image.",
        "4. fused: one numba pass from uint8 to float32",
        "     ToTensor()",
        "Targets:",
        "     Resize, CenterCrop: moves BoundingBoxes, Mask, KeyPoints, Image",
        "     flipud: receives the whole sample, and stops inverse",
    ]


def explained(*steps, sample=None):
    return [line.strip() for line in Pipeline(v2.Compose(steps)).explain(sample).split("Targets:")[0].splitlines()[1:]]


def test_explain_lists_every_step_and_no_idle_pass():
    assert explained(abs, v2.ToImage())[-2:] == ["3. no pixel changes", "ToImage()"]
    assert explained(abs, v2.ToImage(), v2.RandomInvert(1))[-2] == "ToImage()"
    assert explained(v2.ToImage(), v2.Grayscale(), sample=chw(ARRAY))[:2] == [
        "1. fused: numba kernels: blend",
        "ToImage()",
    ]
    lines = explained(v2.ToPILImage(), v2.Resize(4), abs, v1.ToTensor())
    assert lines[-3].endswith("It receives a PIL image.") and lines[-1] == "ToTensor()"


def test_a_forgotten_return_or_call_is_an_error():
    with pytest.raises(TypeError, match="Sample 0: CenterCrop received None"):
        Pipeline(v2.Compose([lambda image: None, v2.CenterCrop(8)]))([ARRAY])
    with pytest.raises(TypeError, match="ToImage is a class"):
        Pipeline(v2.Compose([v2.ToImage]))


@pytest.mark.parametrize("source", ["file", "pil"])
def test_the_ten_crop_recipe_of_torchvisions_manual(source):
    stack = v1.Lambda(lambda crops: torch.stack([v1.PILToTensor()(crop) for crop in crops]))
    transform = v1.Compose([v1.TenCrop(8), stack])
    assert torch.equal(Pipeline(transform)([SOURCES[source]])[0], transform(SOURCES["pil"]))


@pytest.mark.parametrize("source", SOURCES)
def test_steps_after_five_crop_reach_every_crop_with_one_seeded_draw(source):
    steps = [v2.FiveCrop(8), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32), torch.stack]
    first, again = (Pipeline(v2.Compose(steps), seed=0)([SOURCES[source]] * 32) for _ in range(2))
    crops = torch.stack(v2.FiveCrop(8)(chw(ARRAY))).float()
    assert torch.equal(first, again)
    assert {(torch.equal(row, crops), torch.equal(row, crops.flip(-1))) for row in first} == {(1, 0), (0, 1)}


def test_mixing_leaves_a_batch_that_user_code_holds():
    spy, images = Spy(), torch.rand(4, 3, 8, 8)
    mix = v2.Compose([spy, v2.ToImage(), v2.MixUp(num_classes=4)])
    Pipeline(None, batch_transform=mix, seed=0)(images, labels=range(4))
    assert torch.equal(spy.seen[0], images)


def test_tuples_make_no_batch():
    with pytest.raises(ValueError, match=r"a row is a tuple .* torch\.stack after FiveCrop"):
        Pipeline(v2.FiveCrop(4), batch_transform=abs)([ARRAY])


@pytest.mark.parametrize(("name", "value"), [("fill", 9), ("_fill", {"others": 9})])
@pytest.mark.parametrize("version", [v1, v2])
def test_an_edited_fill_counts_where_it_does_in_torchvision(version, name, value):
    pad = version.Pad(2)
    pipe = Pipeline(pad)
    setattr(pad, name, value)
    assert torch.equal(pipe([ARRAY])[0], pad(chw(ARRAY)))


def test_an_option_is_never_assigned_in_vain():
    with pytest.raises(AttributeError, match="Make another with on_error='skip'"):
        Pipeline(None).on_error = "skip"


def test_dicts_are_collated_by_key_whatever_their_order():
    def views(image):
        pairs = [("plain", image), ("more", {"a": image + 1, "b": image + 2})]
        return dict(pairs if image.sum() else [("more", dict(reversed(pairs[1][1].items()))), pairs[0]])

    images = [torch.full((3, 2, 2), value) for value in (1.0, 0.0, 5.0)]
    expected = torch.utils.data.default_collate(list(map(views, images)))
    batch = Pipeline(views)(images)
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    assert list(batch) == list(expected)
