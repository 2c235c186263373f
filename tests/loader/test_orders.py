import functools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from preprocessors import Loader, storage
from preprocessors.loader.orders import BlockShuffled, sequential
from preprocessors.loader.permutation import permuted
from preprocessors.loader.pool import Budget
from preprocessors.loader.ranks import Ranks, default_threads
from preprocessors.loader.schedule import Epoch, Pace
from preprocessors.loader.selection import Members
from preprocessors.storage.machine import memory_bytes, usable_cores
from tests.loader.support import cut_in_half, ids, packed, pixels
from tests.pictures import class_folder, noise, on_tensor, train
from tests.storage.conftest import s3, s3_endpoint  # noqa: F401


@given(st.integers(0, 3000), st.integers(-(2**63), 2**63 - 1))
def test_a_permutation_holds_everything_once(size, key):
    assert sorted(permuted(np.arange(size), size, key)) == list(range(size))


def test_permutations_are_uniform_and_pinned():
    counts = Counter(tuple(permuted(np.arange(4), 4, key)) for key in range(12_000))
    assert len(counts) == 24 and min(counts.values()) > 420 and max(counts.values()) < 580
    order = permuted(np.arange(100_000), 100_000, 1)
    assert abs(np.corrcoef([order[1:], order[:-1], np.arange(99_999)])[0, 1:]).max() < 0.01
    assert permuted(np.arange(3), 10**12, 0).tolist() == [365078708355, 713928997102, 904218071822]


@given(st.lists(st.integers(0, 9), max_size=12), st.integers(1, 4), st.integers(1, 5))
def test_a_block_order_holds_everything_once(lengths, window, lanes):
    size, starts = sum(lengths), np.cumsum([0, *lengths])[:-1]
    assert sorted(BlockShuffled(starts, size, 7, window, lanes)(np.arange(size))) == list(range(size))


def test_a_block_order_keeps_each_rank_to_a_few_blocks():
    order = BlockShuffled(np.arange(0, 2400, 100), 2400, 7, window=3, lanes=2)(np.arange(2400))
    windows = [order[rank::2][start : start + 300] // 100 for rank in range(2) for start in range(0, 1200, 300)]
    assert all(len(set(window)) == len(set(window[:30])) == 3 for window in windows)


@given(st.integers(0, 70), st.integers(1, 6), st.integers(1, 5), st.booleans(), st.booleans())
def test_ranks_share_an_epoch(size, world, batch_size, drop_last, lockstep):
    shares = []
    for rank in range(world):
        pace = Pace(batch_size, Ranks(rank, world), drop_last, lockstep)
        step, batches = Epoch(0, Members(size), sequential, pace).step_at(0), []
        while step:
            batches.append(step.rows()[0].tolist())
            step = step.next()
        assert len(batches) == pace.steps(size)
        assert all((batch_size if drop_last else 1) <= len(batch) <= batch_size for batch in batches)
        shares.append(batches)
    left_out = size % world if lockstep and (batch_size == 1 or size < world) else 0
    left_out = size % (world * batch_size) if drop_last else left_out
    assert sorted(row for batches in shares for batch in batches for row in batch) == list(range(size - left_out))
    assert len({len(batches) for batches in shares}) == 1 or not (lockstep or drop_last)


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_two_ranks_and_a_bad_row(tmp_path, shuffle):
    cut_in_half(sorted(class_folder(tmp_path, 41).glob("*/*"))[17])
    options = {"batch_size": 4, "shuffle": shuffle, "world_size": 2, "on_error": "skip"}
    loaders = [Loader(tmp_path, train(), rank=rank, **options) for rank in range(2)]
    passes = [list(loader) for loader in loaders]
    assert [len(batches) for batches in passes] == [len(loader) for loader in loaders] == [6, 6 if shuffle else 5]
    assert sorted(ids(passes[0] + passes[1])) == [row for row in range(41) if row != 17]


def test_more_ranks_than_shards(raw):
    shares = [ids(Loader(raw, batch_size=4, shuffle="blocks", seed=0, rank=r, world_size=3)) for r in range(3)]
    assert list(map(len, shares)) == [14, 14, 13] and len(set().union(*shares)) == 41


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_each_pass_is_the_next_epoch(dataset, shuffle):
    loader = Loader(dataset, batch_size=8, shuffle=shuffle, seed=0, window=2)
    epochs = [ids(loader) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3 and all(sorted(rows) == list(range(41)) for rows in epochs)
    loader.set_epoch(1)
    iter(loader)  # frameworks do this to see whether it can be iterated
    assert next(iter(loader))["row_id"].tolist() == epochs[1][:8] and loader.epoch == 1
    assert ids(loader) == epochs[2] and loader.epoch == 3


def test_two_passes_at_once(dataset):
    loader, other = (Loader(dataset, train(), batch_size=8, shuffle=True, seed=0) for _ in range(2))
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert pixels(first) == pixels(other) and pixels(second) == pixels(other)


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_indices(dataset, shuffle):
    indices = [40, 3, 3, 17, 0, 29, 8]
    rows = ids(Loader(dataset, batch_size=3, shuffle=shuffle, seed=0, indices=torch.tensor(indices)))
    assert sorted(rows) == sorted(indices) and (rows == indices) == (not shuffle)


@pytest.mark.parametrize(
    "weights, shares", [("balanced", [1 / 3] * 3), ([1, 0, 18], [0.5, 0, 0.5]), ({"c": 9, "a": 0, 1: 1}, [0, 0.1, 0.9])]
)
def test_class_weights(tmp_path, weights, shares):
    rows = [(noise(5, 5), label) for label in [0] * 900 + [1] * 50 + [2] * 50]
    path = packed(rows, tmp_path, raw=True, classes=["a", "b", "c"])
    loader = Loader(path, batch_size=1000, class_weights=weights, seed=0)
    (first,), (second,) = loader, loader
    assert np.allclose(np.bincount(first["label"], minlength=3) / 1000, shares, atol=0.05)
    assert sorted(ids([first])) != sorted(ids([second])) and len(set(first["label"][:50].tolist())) > 1


def test_a_sampler_gives_its_own_rows_and_is_not_shared_out(dataset):
    def sampler():
        return data.WeightedRandomSampler(torch.arange(41.0), 30, generator=torch.Generator().manual_seed(0))

    loader, twin = Loader(dataset, batch_size=4, sampler=sampler(), rank=1, world_size=2), sampler()
    assert len(loader) == 8 and [ids(loader), ids(loader)] == [list(twin), list(twin)]


def test_a_sampler_is_told_the_epoch_unless_the_caller_tells_it(dataset):
    loader = Loader(dataset, batch_size=4, sampler=data.DistributedSampler(range(41), 2, 1))
    twin = data.DistributedSampler(range(41), 2, 1)
    for epoch in (0, 1, 7):
        twin.set_epoch(epoch)
        if epoch == 7:
            loader.sampler.set_epoch(7)
        assert ids(loader) == list(twin)


@pytest.mark.parametrize("last", [None, on_tensor(torch.clone)])
def test_a_remote_dataset_is_read_by_blocks_that_fit_the_cache(s3, folder, dataset, tmp_path, last):  # noqa: F811
    uri = packed(folder, s3("packed"), shard_bytes=6000)
    room = storage.describe(uri)["bytes"] // 2
    options = {"batch_size": 4, "seed": 0, "threads": 2, "shuffle": "blocks"}
    remote = Loader(uri, last, cache_dir=tmp_path, cache_bytes=room, **options)
    assert pixels(remote) == pixels(Loader(dataset, last, window=1, **options))


def test_threads_follow_the_quota_and_the_local_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    for quota, cores in (("max 100000", 16), ("250000 100000", 3)):
        (tmp_path / "cpu.max").write_text(quota)
        assert usable_cores(tmp_path) == cores
    monkeypatch.setattr("preprocessors.loader.ranks.usable_cores", functools.partial(usable_cores, tmp_path / "none"))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    for machine, threads in ((16, 4), (64, 16)):  # In the second, each rank is bound to cores of its own.
        monkeypatch.setattr("os.cpu_count", lambda machine=machine: machine)
        assert default_threads() == threads


@pytest.mark.parametrize(
    ("member", "files"),
    [
        ("0::/pod/app", {"pod/cpu.max": "600000 100000", "pod/app/cpu.max": "max 100000", "pod/memory.max": "4096"}),
        ("0::/job", {"job/cpuset.cpus.effective": "0-3,8-9", "job/memory.max": "4096", "memory.max": "max"}),
        (
            "2:cpu,cpuacct:/pod\n1:memory:/pod",
            {"cpu/pod/cpu.cfs_quota_us": "6", "cpu/pod/cpu.cfs_period_us": "1", "memory/memory.limit_in_bytes": "4096"},
        ),
    ],
)
def test_limits_on_any_enclosing_control_group_are_obeyed(member, files, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4))
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    for name, text in (files | {"member": member}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert [usable_cores(tmp_path, ranks, tmp_path / "member") for ranks in (1, 2)] == [4, 3]
    assert memory_bytes(tmp_path, tmp_path / "member") == 4096
    monkeypatch.setattr("preprocessors.loader.ranks.memory_bytes", lambda: 4096)
    assert Budget().memory == 1024


def test_a_batch_sampler_is_refused_in_words(dataset):
    with pytest.raises(TypeError, match="single row numbers"):
        list(Loader(dataset, batch_size=4, sampler=[[0, 1], [2]]))


def test_label_column_serves_weights_and_tuples(tmp_path):
    rows = packed([{"image": torch.zeros(3, 8, 8).byte(), "label": 0, "y": i % 2} for i in range(8)], tmp_path)
    [(_, labels)] = Loader(rows, batch_size=8, label_column="y", class_weights=[0, 1], as_tuple=True)
    assert labels.tolist() == [1] * 8
    with pytest.raises(ValueError, match="column 'z'"):
        list(Loader(rows, batch_size=8, label_column="z", as_tuple=True))
