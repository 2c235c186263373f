"""Ranks of the Ray Data route, on threads. test_fit.py has them in Ray Train."""

import json
import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import torch

from preprocessors import Pipeline, TorchVisionPreprocessor, read_image_folder, read_packed
from preprocessors.loader.ranks import Ranks
from preprocessors.ray_train.ledger import Ledger
from preprocessors.ray_train.streamed import StreamedShard
from tests.pictures import noise, train
from tests.ray_train.support import assert_same_rows, batches, by_row, shard, trainer

pytestmark = pytest.mark.usefixtures("ray_cluster")
SEEDED = TorchVisionPreprocessor(["image"], train(), seed=3)


def shards(plan, ranks, position):
    feeds, datasets = plan
    shares = datasets["train"].streaming_split(ranks, equal=True)
    ledger = Ledger.start() if "within" in position else None
    return [
        StreamedShard(feeds["train"], rows, Ranks(rank, ranks), position, ledger) for rank, rows in enumerate(shares)
    ]


def together(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


def some_steps(count, size):
    def work(own):
        passing = iter(batches(own, size))
        return [next(passing) for _ in range(count)]

    return work


def saved(first, *others):
    return json.loads(json.dumps(first.position([other.progress() for other in others])))


@pytest.mark.parametrize("in_tasks", [False, True])
def test_an_epoch_goes_on_twice_with_other_ranks(folder, packed, in_tasks):
    dataset = read_packed(packed, override_num_blocks=3).filter(lambda row: row["row_id"] < 40)
    plan = trainer(SEEDED, in_tasks=in_tasks, train=dataset.union(dataset) if in_tasks else dataset)._plan()
    taken = together(some_steps(2, 4), before := shards(plan, 2, {"epoch": 1}))
    taken += together(some_steps(1, 6), between := shards(plan, 1, saved(*before)))
    after = shards(plan, 2, saved(*between))
    rest = together(lambda own: list(batches(own, 5)), after)
    assert len(rest[0]) == len(rest[1]) and after[0].epoch == 2

    found = [batch for share in taken + rest for batch in share]
    ids = torch.cat([batch["row_id"] for batch in found]).tolist()
    assert Counter(ids) == dict.fromkeys(range(40), 1 + in_tasks)
    files = sorted(folder.glob("*/*.jpg"))
    expected = Pipeline(train(), seed=3)([files[i] for i in ids], ids, 1)
    assert torch.equal(torch.cat([batch["image"] for batch in found]), expected)
    following = together(lambda own: list(batches(own, 5)), after)
    assert sum(len(batch["image"]) for share in following for batch in share) == len(ids)


def test_a_dataset_config_may_shuffle_before_it_splits(packed):
    feeds, datasets = trainer(SEEDED, in_tasks=True, train=read_packed(packed, override_num_blocks=2))._plan()
    plan = feeds, {"train": datasets["train"].random_shuffle()}
    (taken,) = together(some_steps(1, 8), before := shards(plan, 1, {"epoch": 1}))
    found = taken + list(batches(*shards(plan, 1, saved(*before))))
    assert sum(len(batch["image"]) for batch in found) == 41
    assert_same_rows(by_row(found), by_row(batches(shard(SEEDED, packed, position={"epoch": 1}))))


def test_fixed_shares_that_differ_after_a_restart_still_take_equal_steps(packed):
    def own_shards(shares, position):
        return [
            StreamedShard(feeds["train"], share.iterator(), Ranks(rank, 2), position)
            for rank, share in enumerate(shares)
        ]

    feeds, datasets = trainer(SEEDED, train=read_packed(packed, override_num_blocks=1).limit(16))._plan()
    a, b, c, d = datasets["train"].split(4, equal=True)
    for own in (before := own_shards([a, b], {})):
        some_steps(1, 2)(own)
    after = own_shards([a.union(b), c.union(d)], saved(*before))
    assert [len(list(batches(own, 2))) for own in after] == [4, 4]


def test_a_checkpoint_at_the_last_step_leaves_an_empty_rest(folder):
    dataset = read_image_folder(folder).limit(8)
    own = shard(SEEDED, dataset)
    next(passing := iter(batches(own)))
    resumed = shard(SEEDED, dataset, position=saved(own))
    passing.close()
    assert not list(batches(resumed)) and len(by_row(batches(resumed))) == 8 and resumed.epoch == 2
    assert saved(own)["epoch"] == 1


def test_rows_that_come_with_other_values_are_reported_or_known_by_id(folder, caplog):
    dataset = read_image_folder(folder, override_num_blocks=2).map(lambda row: row | {"luck": float(torch.rand(1))})
    for id_column, rest in (None, 41), ("path", 33):
        preprocessor = TorchVisionPreprocessor(["image"], train(), id_column=id_column)
        some_steps(1, 8)(own := shard(preprocessor, dataset))
        caplog.clear()
        with caplog.at_level(logging.WARNING, "tvprep"):
            assert len(by_row(batches(shard(preprocessor, dataset, position=saved(own))))) == rest
        assert ("8 rows that this epoch had" in caplog.text) == (id_column is None)


@pytest.mark.parametrize("in_tasks", [False, True])
def test_a_rank_that_leaves_early_changes_nothing_for_the_other(in_tasks):
    def work(own):
        if own is hurried:
            some_steps(1, 1)(own)
            return list(batches(own, 1))
        first = list(batches(own, 1))
        list(batches(own, 1))
        return first

    image = noise(40, 56)
    rows = ray.data.from_items([{"image": image, "row_id": row} for row in range(24)], override_num_blocks=24)
    hurried, _ = both = shards(trainer(SEEDED, in_tasks=in_tasks, train=rows)._plan(), 2, {})
    for epoch, found in zip((1, 0), map(by_row, together(work, both)), strict=True):
        expected = Pipeline(train(), seed=3)([image] * 12, list(found), epoch)
        assert torch.equal(torch.stack([row["image"] for row in found.values()]), expected)
