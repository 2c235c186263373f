"""Hooks, users' own operations, rules and kinds of target."""

import pickle
from dataclasses import dataclass
from unittest import mock

import cloudpickle
import numba
import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import BadRowError, Boxes, Mask, Pipeline, operation, rule
from preprocessors.pipeline.backends.on_cpu import OnCpu
from tests.targets.oracle import assert_same, scene
from tests.transforms.parity import devices

FLIP = v2.RandomHorizontalFlip(1)
IMAGES = [scene(seed)["image"] for seed in range(6)]


def brighter(image, factor):
    return np.minimum(image * factor, 255).astype(np.uint8)


def transposing():
    @operation(layout="HWC", moves_pixels=True, size=lambda height, width: (width, height))
    def transpose(image):
        return image.swapaxes(0, 1)

    return transpose


def jobs_of(pipe, samples):
    with mock.patch.object(OnCpu, "run", autospec=True, side_effect=OnCpu.run) as run:
        pipe(samples)
    return [len(call.args[2].launches) for call in run.call_args_list]


def test_a_hook_sees_each_step_that_a_row_takes():
    seen = []
    steps = [v2.RandomResizedCrop(16), v2.RandomApply([FLIP], 1), v2.RandomApply([v2.Pad(1)], 0), abs_image]
    sample = scene(0)
    pipe = Pipeline(v2.Compose(steps), hook=lambda step, targets: seen.append((step, dict(targets))))
    [result] = pipe([sample])
    assert [step.name for step, _ in seen] == [
        "RandomResizedCrop",
        "RandomHorizontalFlip",
        "RandomApply",
        "RandomApply",
        "abs_image",
    ]
    (crop, targets), box = seen[0], [seen[0][0].params[name] for name in ("top", "left", "height", "width")]
    assert (crop.transform, crop.size, crop.new_size) == (steps[0], tuple(sample["image"].shape[1:]), (16, 16))
    for name in ("boxes", "masks", "points"):
        assert_same(targets[name], v2.functional.resized_crop(sample[name], *box, [16, 16]))
        assert_same(result[name], FLIP(targets[name]))
    torch.testing.assert_close(crop.map(sample["points"]), targets["points"].as_subclass(torch.Tensor))


def abs_image(sample):
    return sample | {"image": sample["image"].abs()}


def test_a_hook_changes_targets_and_the_image_stays_fused():
    def hook(step, targets):
        if step.name == "RandomCrop":
            return {"boxes": targets["boxes"][:2], "labels": targets["labels"][:2]}
        targets["labels"] += 10

    steps = [v2.RandomCrop(24), v2.Resize(12), FLIP, v2.ToDtype(torch.float32, scale=True)]
    pipe, samples = Pipeline(v2.Compose(steps), seed=0, hook=hook), [scene(seed) for seed in range(3)]
    samples = [{name: sample[name] for name in ("image", "boxes", "labels")} for sample in samples]
    assert jobs_of(pipe, samples) == [1]
    for ours, plain in zip(pipe(samples, range(3)), Pipeline(v2.Compose(steps), seed=0)(samples), strict=True):
        assert ours["labels"].tolist() == [31, 32] and torch.equal(ours["boxes"], plain["boxes"][:2])
        assert torch.equal(ours["image"], plain["image"])


def test_mistakes_in_a_hook():
    with pytest.raises(TypeError, match=r"must take \(step, targets\)"):
        Pipeline(FLIP, hook=lambda targets: None)
    with pytest.raises(BadRowError, match=r"After the hook.*'labels' has 5 entries for the 1"):
        Pipeline(FLIP, targets={"boxes": Boxes("XYXY")}, hook=lambda _, targets: {"boxes": targets["boxes"][:1]})(
            [scene(0)]
        )
    with pytest.raises(ZeroDivisionError, match="Row 9"):
        Pipeline(FLIP, hook=lambda step, targets: 1 / 0)(IMAGES[:1], ids=[9])


@devices
@pytest.mark.parametrize("compile", [lambda function: function, numba.njit(nogil=True)])
def test_an_operation_joins_the_kernels(compile, device):
    draw = lambda rng, height, width: {"factor": rng.uniform(0.5, 1.5)}  # noqa: E731
    brighten = operation(layout="HWC", moves_pixels=False, draw=draw)(compile(brighter))
    transform = v2.Compose([v2.CenterCrop(20), brighten, FLIP])
    pipe = Pipeline(transform, seed=0, device=device, threads=2)
    results, records = pipe(IMAGES, range(6), return_params=True)
    factors = [record["steps"][2]["params"]["factor"] for record in records]
    assert len(set(factors)) == 6 and len(jobs_of(pipe, IMAGES)) == 1
    for result, image, factor in zip(results, IMAGES, factors, strict=True):
        assert np.array_equal(result.cpu(), brighter(FLIP(v2.CenterCrop(20)(image)).numpy(), factor))
    assert torch.equal(cloudpickle.loads(cloudpickle.dumps(pipe))(IMAGES[3:], range(3, 6)), results[3:])
    assert torch.equal(Pipeline(transform)(IMAGES, params=records), results.cpu())
    assert pipe.inverse([torch.ones(1, 20, 20)], records[:1], fill=0)[0].shape == (1, *IMAGES[0].shape[1:])
    assert transform(IMAGES[0]).shape == (3, 20, 20)  # it is a plain transform too


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.int16])
def test_an_operation_gets_its_own_array_in_its_layout(layout, dtype):
    @operation(layout=layout, moves_pixels=False, draw=lambda rng, height, width: {"channel": rng.integers(3)})
    def drop(image, channel):
        np.moveaxis(image, layout.index("C"), 0)[channel] = 0
        return image

    image = torch.ones(3, 4, 5, dtype=dtype)
    results = Pipeline(drop, seed=0)([image] * 20)
    assert (results.sum(dim=1) == 2).all() and len(results.unique(dim=0)) == 3 and image.all()


def test_wrong_signatures_fail_at_registration():
    draw = lambda rng, height, width: {"gain": 1}  # noqa: E731
    for options, function, message in [
        ({"draw": draw}, brighter, r"must take \(image, gain\)"),
        ({"draw": draw}, numba.njit(brighter), r"must take \(image, gain\)"),
        ({}, brighter, r"must take \(image\)"),
        ({"draw": lambda rng: {}}, abs, r"must take \(rng, height, width\)"),
        ({"draw": lambda rng, height, width: 3}, abs, "dict of numbers"),
        ({"size": lambda size: size}, abs, r"must take \(height, width\)"),
    ]:
        with pytest.raises(TypeError, match=message):
            operation(layout="HWC", moves_pixels=True, **options)(function)
    with pytest.raises(TypeError, match=r"must take \(target, step\)"):
        rule(tv_tensors.Mask, transposing())(lambda mask: mask)
    with pytest.raises(ValueError, match="built in"):
        rule(tv_tensors.Mask, v2.Pad)


def test_a_wrong_result_is_refused():
    with pytest.raises(TypeError, match=r"must return a uint8 array.*returned float64"):
        Pipeline(operation(layout="CHW", moves_pixels=False)(lambda image: image / 2))(IMAGES)


def test_an_operation_that_moves_pixels_needs_a_rule_for_each_target():
    transpose = transposing()
    transform = v2.Compose([FLIP, v2.RandomApply([transpose], 0.999), v2.Pad([1, 2])])
    for kind, function in (
        (tv_tensors.BoundingBoxes, lambda boxes, step: boxes[:, [1, 0, 3, 2]]),
        (tv_tensors.Mask, lambda mask, step: mask.mT),
    ):
        with pytest.raises(TypeError, match=rf"{kind.__name__} targets cannot follow transpose.*@rule"):
            Pipeline(transform, targets={"boxes": Boxes("XYXY"), "masks": Mask()})
        rule(kind, transpose)(function)
    with pytest.raises(TypeError, match="KeyPoints targets cannot follow"):
        Pipeline(transform)([scene(0)])
    sample = {name: scene(0, clamping_mode=None)[name] for name in ("image", "boxes", "masks")}
    pipe = Pipeline(transform, seed=0)
    [result], records = pipe([sample], return_params=True)
    expected = v2.Compose([v2.RandomRotation((-90, -90), expand=True), v2.RandomHorizontalFlip(1), v2.Pad([1, 2])])(
        FLIP(sample)
    )
    assert_same(result, expected, levels=0)

    del result["image"], sample["image"]
    with pytest.raises(TypeError, match="inverse=True"):
        pipe.inverse([result], records)
    for (kind, _), function in list(transpose.rules.items()):
        rule(kind, transpose, inverse=True)(function)
    assert_same(pipe.inverse([result], records), [sample])


def test_a_users_own_kind_of_target():
    @dataclass
    class Outline:
        points: np.ndarray

    @dataclass
    class Side:
        name: str

    rule(Outline)(lambda outline, step: Outline(step.map(outline.points)))
    rule(Side, v2.RandomHorizontalFlip)(lambda side, step: Side({"left": "right", "right": "left"}[side.name]))
    image, points = torch.zeros(3, 10, 20), np.array([[2.0, 3], [8, 9]])
    pipe = Pipeline(
        v2.Compose([v2.RandomApply([FLIP], 1), v2.RandomResizedCrop((20, 40), (1, 1), (2, 2)), v2.RandomInvert()])
    )
    [(_, outline)], records = pipe([(image, Outline(points))], return_params=True)
    assert outline.points.tolist() == [[36, 6], [24, 18]]
    assert pipe.inverse([outline], records)[0].points.tolist() == points.tolist()

    declared = cloudpickle.loads(cloudpickle.dumps(Pipeline(v2.RandomHorizontalFlip(), seed=0, targets={"side": Side})))
    results, records = declared([{"image": image, "side": "left"}] * 9, return_params=True)
    assert [each["side"].name for each in results] == [
        ["left", "right"][r["steps"][0]["params"]["flipped"]] for r in records
    ]
    with pytest.raises(TypeError, match="Side targets cannot follow Pad"):
        Pipeline(v2.Pad(1), targets={"side": Side})


def test_an_unknown_tv_tensor_is_never_passed_over():
    class Lanes(tv_tensors.TVTensor):
        pass

    with pytest.raises(TypeError, match="Lanes targets cannot follow"):
        Pipeline(FLIP)([(IMAGES[0], torch.zeros(2, 2).as_subclass(Lanes))])


@operation(layout="CHW", moves_pixels=False)
def halve(image):
    return image // 2


def test_a_decorated_function_survives_plain_pickle():
    assert torch.equal(pickle.loads(pickle.dumps(Pipeline(halve)))(IMAGES[:1])[0], IMAGES[0] // 2)


def test_a_rule_that_writes_in_place_leaves_the_callers_target_alone():
    @dataclass
    class Spot:
        at: list

    rule(Spot)(lambda spot, step: spot.at.reverse() or spot)
    [(_, moved)] = Pipeline(FLIP)([(IMAGES[0], spot := Spot([1, 2]))])
    assert (spot.at, moved.at) == ([1, 2], [2, 1])
