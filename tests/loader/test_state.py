import itertools
import json

import pytest
import torch
from torch.utils import data
from torchvision.transforms import v2

from preprocessors import Loader
from tests.loader.support import ids, pixels, saved, take
from tests.pictures import train

ORDERS = {
    "sequential": lambda: {},
    "random": lambda: {"shuffle": True},
    "blocks": lambda: {"shuffle": "blocks", "window": 2},
    "weights": lambda: {"class_weights": [1, 2, 3]},
    "sampler": lambda: {"sampler": data.RandomSampler(range(41)), "seed": 3},
    "own generator": lambda: {"sampler": data.RandomSampler(range(41), generator=torch.Generator().manual_seed(0))},
    "told the epoch": lambda: {"sampler": data.DistributedSampler(range(41), 1, 0)},
}


def restored(state, *arguments, **options):
    loader = Loader(*arguments, **options)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("epoch", [0, 1])
def test_restoring_twice_matches_an_unbroken_run(dataset, order, epoch):
    loader = Loader(dataset, train(), batch_size=4, **ORDERS[order]())
    for _ in range(epoch):
        list(loader)
    batches = iter(loader)
    take(batches, 5)
    state = saved(loader)
    unbroken = pixels(batches) + pixels(loader)
    assert len(json.dumps(state)) < 300 and state["position"] == 20

    second = restored(state, dataset, train(), batch_size=4, **ORDERS[order]())
    assert saved(second) == state
    resumed = pixels(take(second, 2))
    third = restored(saved(second), dataset, train(), batch_size=4, **ORDERS[order]())
    third.set_epoch(epoch)
    assert resumed + pixels(third) + pixels(third) == unbroken


def test_what_user_code_draws_in_workers_is_restored_too(dataset):
    transform = v2.Compose([train(), lambda image: image + torch.rand(())])
    loader = Loader(dataset, transform, batch_size=4, shuffle=True, threads=2)
    batches = iter(loader)
    take(batches, 3)
    assert pixels(restored(saved(loader), dataset, transform, batch_size=4, shuffle=True)) == pixels(batches)


def test_a_state_from_the_last_batch(dataset):
    loader = Loader(dataset, batch_size=21, shuffle=True)
    state = [saved(loader) for _ in loader][-1]
    after, following = saved(loader), ids(loader)
    for either in (state, after):
        assert ids(restored(either, dataset, batch_size=21, shuffle=True)) == following
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert ids(loader) == [] and ids(loader) == following


@pytest.mark.parametrize("order", ["sequential", "random", "blocks", "weights"])
@pytest.mark.parametrize("world, batch_size", [(1, 4), (2, 4), (3, 2)])
def test_one_ranks_state_restores_any_number_of_ranks(dataset, order, world, batch_size):
    before = [Loader(dataset, train(), batch_size=4, seed=5, rank=r, world_size=2, **ORDERS[order]()) for r in (0, 1)]
    passes = [iter(loader) for loader in before]
    for batches in passes:
        take(batches, 2)
    state = saved(before[1])
    assert state == saved(before[0])
    options = {"batch_size": batch_size, "world_size": world, **ORDERS[order]()}
    after = [list(restored(state, dataset, train(), rank=rank, **options)) for rank in range(world)]
    assert sorted(row for batches in after for row in pixels(batches)) == sorted(pixels(passes[0]) + pixels(passes[1]))
    assert order == "sequential" or len(set(map(len, after))) == 1


def test_foreign_states_are_refused(dataset, raw):
    loader = Loader(dataset, batch_size=4, shuffle=True)
    take(loader, 1)
    state = saved(loader)
    with pytest.raises(ValueError, match="another dataset"):
        restored(state, raw, batch_size=4, shuffle=True)
    for options in ({}, {"shuffle": True, "indices": range(9)}):
        with pytest.raises(ValueError, match="same options that choose"):
            restored(state, dataset, batch_size=4, **options)
    for damaged in ({}, None, state | {"position": -1}, state | {"epoch": "1"}):
        with pytest.raises(ValueError, match="state"):
            loader.load_state_dict(damaged)


def test_a_sampler_that_gives_other_rows_is_refused(dataset):
    loader = Loader(dataset, batch_size=2, sampler=[1, 2, 3, 4])
    take(loader, 1)
    with pytest.raises(ValueError, match="other rows"):
        list(restored(saved(loader), dataset, batch_size=2, sampler=[4, 3, 2, 1]))


def test_an_endless_sampler(dataset, monkeypatch):
    class Endless(data.Sampler):
        def __iter__(self):
            return itertools.cycle(range(7))

    monkeypatch.setattr("preprocessors.loader.samplers._LEAST_STRETCH", 0)
    loader = Loader(dataset, train(), batch_size=10, sampler=Endless())
    batches = iter(loader)
    assert ids(take(batches, 12)) == [i % 7 for i in range(120)]
    resumed = restored(saved(loader), dataset, train(), batch_size=10, sampler=Endless())
    assert pixels(take(resumed, 9)) == pixels(take(batches, 9))
