"""What is drawn, and what a draw may depend on."""

import io
import pickle

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors import Pipeline
from preprocessors.frontends import lower
from preprocessors.ops.rng import RowRng, row_keys
from tests.pictures import chw, distinct, noise, train

IMAGE = chw(noise(40, 56))
ROWS = 4000


def drawn(transform, height, width, rows=ROWS):
    """The parameters of the transform's random op."""
    sizes, rng = np.full((rows, 2), (height, width)), RowRng(row_keys(0, 0, "image", np.arange(rows)), 0)
    for op in lower(transform)[0].ops:
        params = op.draw(sizes, rng)
        if op.random:
            return params
        sizes = op.sizes_after(sizes, params)


@pytest.mark.parametrize(
    ("transform", "size"),
    [
        (v2.RandomResizedCrop(8), (375, 500)),
        (v2.RandomResizedCrop(8, (0.5, 1.0), (0.5, 3.0)), (120, 50)),
        (v2.RandomResizedCrop(8), (20, 300)),  # mostly the fallback
        (v2.RandomCrop(32, padding=4), (32, 32)),
        (v2.RandomCrop((20, 30), padding=(1, 2, 3, 4), pad_if_needed=True), (9, 40)),
    ],
)
def test_boxes_are_distributed_as_torchvisions(transform, size):
    torch.manual_seed(0)
    theirs = [transform.make_params([torch.empty(1, *size)]) for _ in range(ROWS)]
    theirs = np.array([[params[key] for key in ("top", "left", "height", "width")] for params in theirs])
    ours = drawn(transform, *size)
    for weights in [*np.eye(4), [1, -1, 0, 0], [0, 0, 1, -1], [2, 0, 1, 0], [0, 2, 0, 1]]:
        assert stats.ks_2samp(ours @ weights, theirs @ weights, method="asymp").pvalue > 1e-3


@pytest.mark.parametrize("p", [0.0, 0.2, 0.5, 1.0])
def test_flips_are_independent_coins(p):
    both = v2.Compose([v2.RandomHorizontalFlip(p), v2.RandomVerticalFlip(p)])
    corners = Pipeline(both, seed=0)(torch.arange(4, dtype=torch.uint8).view(1, 1, 2, 2).expand(ROWS, 1, 2, 2))
    shares = np.bincount(corners[:, 0, 0, 0], minlength=4) / ROWS
    assert shares == pytest.approx([(1 - p) ** 2, p * (1 - p), p * (1 - p), p**2], abs=0.025 * (0 < p < 1))


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric", "edge"])
def test_random_crop_reaches_exactly_torchvisions_results(version, mode):
    transform, image = version.RandomCrop((9, 7), (1, 2, 0, 1), True, 7, mode), chw(noise(5, 5))
    torch.manual_seed(0)
    theirs = {transform(image).numpy().tobytes() for _ in range(100)}
    assert {row.numpy().tobytes() for row in Pipeline(transform, seed=0)([image] * 100)} == theirs


def test_each_copy_in_a_batch_has_its_own_draw():
    for pipe in (Pipeline(train(), seed=1), Pipeline(None, batch_transform=train(), seed=1)):
        assert distinct(pipe(IMAGE.expand(64, -1, -1, -1))) == 64


def test_a_draw_ignores_threads_batches_and_order():
    ids = np.arange(64) * 7
    whole = Pipeline(train(), seed=3, threads=1)([IMAGE] * 64, ids=ids)
    pipe = Pipeline(train(), seed=3, threads=8)
    assert torch.equal(torch.cat([pipe([IMAGE] * 16, ids=part) for part in np.split(ids, 4)]), whole)
    assert torch.equal(pipe([IMAGE] * 64, ids=ids[::-1].tolist()).flip(0), whole)


def test_seed_epoch_and_id_each_change_the_draw():
    calls = [(1, 0, 5), (2, 0, 5), (1, 1, 5), (1, 0, 6), (1, 0, "a.jpg"), (1, 0, b"a"), (1, 0, -(2**70))]
    assert distinct(Pipeline(train(), seed=seed)([IMAGE], [row], epoch) for seed, epoch, row in calls) == len(calls)


def test_without_ids_calls_differ_and_the_program_repeats():
    first, second = (Pipeline(train(), seed=1) for _ in range(2))
    results = [first([IMAGE] * 2) for _ in range(3)]
    assert distinct(results) == 3
    assert torch.equal(torch.cat(results), second([IMAGE] * 6))


def test_without_a_seed_every_call_is_fresh_even_in_a_copy():
    pipe = Pipeline(train())
    assert distinct(p([IMAGE] * 4, ids=range(4)) for p in (pipe, pipe, pickle.loads(pickle.dumps(pipe)))) == 3


def test_two_steps_of_one_kind_draw_apart_and_other_steps_change_no_draw():
    twice = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomHorizontalFlip()])
    assert distinct(Pipeline(twice, seed=0)([IMAGE] * 32)) == 2
    crop = v2.RandomResizedCrop(9)
    plain = Pipeline(crop, seed=0)([IMAGE] * 8)
    assert torch.equal(Pipeline(v2.Compose([v2.ToImage(), lambda x: x, crop]), seed=0)([IMAGE] * 8), plain)
    assert torch.equal(Pipeline(v1.RandomResizedCrop(9), seed=0)([IMAGE] * 8), plain)


def test_seeding_torch_again_repeats_a_call():
    pipe, results = Pipeline(train()), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(pipe([IMAGE] * 4))
    assert torch.equal(*results) and distinct(results[0]) == 4


def test_a_pickled_pipeline_needs_no_module_that_happens_to_import_torch():
    class OnlyTorchsOwnNames(pickle.Unpickler):
        def find_class(self, module, name):
            assert not name.startswith("torch."), f"{name} is looked up in {module}"
            return super().find_class(module, name)

    data = pickle.dumps(Pipeline(None, memory_format=torch.channels_last))
    assert OnlyTorchsOwnNames(io.BytesIO(data)).load().options.channels_last
