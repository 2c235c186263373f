"""Ranks of the Ray Data route, on threads. test_fit.py has them in Ray Train."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
import ray
import torch
from ray.train import DataConfig

from preprocessors import Pipeline, TorchTrainer, TorchVisionPreprocessor, read_image_folder, read_packed
from preprocessors.loader.ranks import Ranks
from preprocessors.ray_train.ledger import Ledger
from preprocessors.ray_train.streamed import StreamedShard
from tests.pictures import encoded, noise, train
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


class FixedShares(DataConfig):
    def configure(self, datasets, world_size, *rest, **options):
        return [{"train": share.iterator()} for share in datasets["train"].split(world_size, equal=True)]


def ids_in(*shares):
    return sorted(row for share in shares for batch in share for row in batch["row_id"].tolist())


def test_fixed_shares_go_on_each_from_its_own_position(packed):
    def own_shards(position, ranks=2, step=1):
        shares = FixedShares().configure(datasets, ranks)[::step]
        return [StreamedShard(feeds["train"], own["train"], Ranks(i, ranks), position) for i, own in enumerate(shares)]

    rows = read_packed(packed, override_num_blocks=4).filter(lambda row: row["row_id"] < 40)
    feeds, datasets = TorchTrainer(
        print, preprocessor=SEEDED, datasets={"train": rows}, dataset_config=FixedShares()
    )._plan()
    assert (
        datasets["train"].context.execution_options.preserve_order and not rows.context.execution_options.preserve_order
    )
    taken = list(map(some_steps(2, 3), before := own_shards({})))
    taken += map(some_steps(1, 4), between := own_shards(saved(*before)))
    position = saved(*between[::-1])  # Only the second rank has a checkpoint.
    rest = [list(batches(own, 3)) for own in own_shards(position)]
    assert ids_in(*taken, *rest) == list(range(40)) and list(map(len, rest)) == [4, 4]

    for others, message in (
        (own_shards(position, step=-1), "10 are not in its share"),
        (own_shards(position, 4), "4 fixed"),
    ):
        with pytest.raises(ValueError, match=f"{message}.*streaming_split"):
            next(iter(batches(others[0])))
    others[0].set_epoch(1)
    assert len(by_row(batches(others[0]))) == 10
    dealt = together(lambda own: list(batches(own)), shards((feeds, datasets), 2, position))
    assert ids_in(*dealt) == ids_in(*rest)


def test_the_odd_row_is_another_in_each_epoch_and_a_restart_adds_none():
    rows = ray.data.from_arrow(pa.table({"image": [encoded(noise(20, 20))] * 41, "row_id": range(41)}))
    plan, left_out = trainer(SEEDED, train=rows)._plan(), set()
    both = shards(plan, 2, {})
    for _ in range(3):
        found = ids_in(*together(lambda own: list(batches(own)), both))
        assert len(found) == len(set(found)) == 40
        left_out |= set(range(41)) - set(found)
    assert len(left_out) == 3
    taken = together(some_steps(1, 4), both)
    found = ids_in(*taken, *together(lambda own: list(batches(own)), shards(plan, 2, saved(*both))))
    assert len(found) == len(set(found)) == 40


def test_a_checkpoint_at_the_last_step_leaves_an_empty_rest(folder):
    dataset = read_image_folder(folder).limit(8)
    own = shard(SEEDED, dataset)
    next(passing := iter(batches(own)))
    resumed = shard(SEEDED, dataset, position=saved(own))
    passing.close()
    assert not list(batches(resumed)) and len(by_row(batches(resumed))) == 8 and resumed.epoch == 2
    assert saved(own)["epoch"] == 1


@pytest.mark.parametrize("key", ["row_id", None])
def test_rows_that_come_with_other_values_are_known_by_an_id_or_refused(folder, key):
    rows = read_image_folder(folder, override_num_blocks=2).filter(lambda row: row["row_id"] < 40)
    rows = (rows if key == "row_id" else rows.drop_columns(["row_id"])).map(lambda row: row | {"luck": random.random()})
    plan = trainer(SEEDED, train=rows)._plan()
    taken = together(some_steps(1, 4), before := shards(plan, 2, {}))
    after = shards(plan, 2, saved(*before))
    if key is None:
        with pytest.raises(ValueError, match=r"8 did not come again.*'row_id'.*id_column="):
            together(some_steps(1, 4), after)
        by_path = TorchVisionPreprocessor(["image"], train(), id_column="path")
        with pytest.raises(ValueError, match="rows known by their values"):
            next(iter(batches(shard(by_path, rows, position=saved(*before)))))
        some_steps(1, 8)(own := shard(by_path, rows))
        assert sum(len(batch["path"]) for batch in batches(shard(by_path, rows, position=saved(own)))) == 32
        return
    rest = together(lambda own: list(batches(own, 4)), after)
    paths = [path for share in taken + rest for batch in share for path in batch["path"]]
    assert len(paths) == len(set(paths)) == 40 and len(rest[0]) == len(rest[1])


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
