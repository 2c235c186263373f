"""Branches, chosen for each row."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import BadRowError, Pipeline
from tests.pictures import chw, decoded, distinct, encoded, finish, noise, on_tensor, train
from tests.transforms.parity import by_reference, devices, levels_off

DOT = torch.zeros(3000, 1, 1, 1, dtype=torch.uint8)
leaves = st.sampled_from(
    [
        v2.RandomHorizontalFlip(),
        v2.RandomVerticalFlip(),
        v2.Pad((1, 2, 0, 3), 9),
        v2.CenterCrop((11, 18)),
        v2.RandomCrop(9, pad_if_needed=True),
        v2.Resize((13, 7), "nearest"),
        v2.Identity(),
        v2.Lambda(lambda image: 255 - image),
    ]
)


def containers(members):
    several = st.lists(members, min_size=1, max_size=3)
    return st.one_of(
        [st.builds(kind, several) for kind in (v2.Compose, v2.RandomApply, v2.RandomChoice, v2.RandomOrder)]
    )


nests = st.recursive(leaves, containers, max_leaves=6)
IMAGES = [chw(noise(12 + i, 20 - i, seed=i)) for i in range(6)]


@settings(max_examples=150)
@given(nests, st.integers(0, 99), st.sampled_from([torch.contiguous_format, torch.channels_last]))
def test_any_nesting_matches_the_reference(transform, seed, memory_format):
    assert levels_off(transform, IMAGES, seed=seed, memory_format=memory_format) == 0
    files = [encoded(image.permute(1, 2, 0).numpy()) for image in IMAGES]
    assert all(
        map(torch.equal, Pipeline(on_tensor(transform), seed=seed)(files), by_reference(transform, IMAGES, seed))
    )


@pytest.mark.gpu
@settings(max_examples=12)
@given(nests, st.integers(0, 99))
def test_the_gpu_takes_the_same_branches(transform, seed):
    assert levels_off(transform, IMAGES[:3], "cuda", seed) == 0


@settings(max_examples=40)
@given(nests, st.integers(0, 99))
def test_two_halves_take_the_same_branches(transform, seed):
    pipe = Pipeline(v2.Compose([transform, *finish()]), seed=seed)
    keys = pipe.keys(range(6), 0)
    crops, table, *_ = pipe.prepare(IMAGES, keys, str)
    assert all(map(torch.equal, pipe.finish(crops, table, str).images, pipe.run(IMAGES, keys, str).images))


def shares(results):
    counts = Counter(tuple(result.flatten().tolist()) for result in results)
    return {key: count / len(results) for key, count in counts.items()}


@pytest.mark.parametrize("version", [v1, v2])
def test_probabilities(version):
    a, b, c = (version.Pad((1, 0, 0, 0), fill) for fill in (1, 2, 3))
    close = {"abs": 0.03}
    assert shares(Pipeline(version.RandomApply([a, b], 0.3), seed=0)(DOT)) == pytest.approx(
        {(0,): 0.7, (2, 1, 0): 0.3}, **close
    )
    choice = version.RandomChoice([a, b, c], [1, 0, 3])
    assert shares(Pipeline(choice, seed=0)(DOT)) == pytest.approx({(1, 0): 0.25, (3, 0): 0.75}, **close)
    orders = shares(Pipeline(version.RandomOrder([a, b, c]), seed=0)(DOT))
    assert list(orders.values()) == pytest.approx([1 / 6] * 6, **close)


def test_user_code_in_a_branch_sees_only_its_rows():
    seen = []

    def mark(image):
        seen.append(image.shape)
        return image + 1

    marked = Pipeline(v2.RandomApply([mark]), seed=0)(DOT[:100]).sum()
    assert 30 < marked < 70 and seen == [(1, 1, 1)] * marked
    seen.clear()
    assert Pipeline(None, batch_transform=v2.RandomApply([mark]), seed=0)(DOT[:100]).sum() == marked
    assert seen == [(marked, 1, 1, 1)]


def test_branches_may_leave_different_forms():
    transform = v2.Compose([v2.RandomChoice([v2.ToDtype(torch.float64, True), v2.Identity()]), *finish()])
    result = Pipeline(transform, seed=0)([IMAGES[0]] * 8)
    torch.testing.assert_close(result, v2.Compose(finish())(IMAGES[0]).expand(8, -1, -1, -1))


def test_only_rows_that_take_a_branch_can_fail_in_it():
    transform = v2.RandomApply([v2.RandomCrop(5)])
    with pytest.raises(BadRowError, match="smaller than the 5×5 crop"):
        Pipeline(transform, seed=0)(DOT[:20])
    taken = Pipeline(transform, seed=0)(torch.zeros(20, 1, 6, 6, dtype=torch.uint8))
    pipe = Pipeline(transform, seed=0, on_error="skip")
    assert pipe.run(DOT[:20], pipe.keys(range(20), 0), str).kept.tolist() == [
        i for i in range(20) if taken[i].shape[1] == 6
    ]


def test_many_large_rows_on_threads():
    files = [encoded(noise(200, 300, seed=i), "JPEG") for i in range(12)]
    transform = v2.Compose(
        [v2.RandomOrder([v2.Resize((250, 260)), v2.Pad(3), v2.RandomApply([v2.Pad(1)])]), train(128)]
    )
    expected = Pipeline(transform, seed=0, threads=1)([decoded(data) for data in files])
    for samples in (files, [decoded(data) for data in files]):
        assert torch.equal(Pipeline(transform, seed=0, threads=3)(samples), expected)


@devices
def test_a_clip_has_one_draw_for_all_its_frames(device):
    clips = [tv_tensors.Video(IMAGES[0].expand(frames, -1, -1, -1)) for frames in (2, 3, 2)]
    transform = v2.Compose([v2.RandomApply([v2.Pad(2)]), train(8)])
    results = Pipeline(transform, seed=0, device=device)(clips)
    assert [distinct(clip.cpu()) for clip in results] == [1] * 3 and [len(clip) for clip in results] == [2, 3, 2]
    torch.testing.assert_close(
        torch.stack([clip[0].cpu() for clip in results]), Pipeline(transform, seed=0)([IMAGES[0]] * 3)
    )
    batch = (
        torch.from_numpy(np.stack([noise(9, 8, 6, seed=i) for i in range(2)])).permute(0, 3, 1, 2).unflatten(1, (2, 3))
    )
    assert levels_off(v2.RandomCrop(5), batch, device) == 0


def test_explain_shows_branches():
    text = Pipeline(v2.Compose([v2.RandomApply([v2.Pad(1)]), v2.RandomChoice([v2.Pad(2), abs])])).explain()
    assert "a branch for each row, with numba kernels: resample" in text
    assert "branch 1: as written: abs" in text
