"""Shuffling a remote pack that is larger than the cache."""

import multiprocessing
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given
from hypothesis import strategies as st

from preprocessors import BadRowError, Loader, storage
from preprocessors.loader import schedule
from preprocessors.loader.orders import RunShuffled
from preprocessors.sources import Bundles
from preprocessors.storage import DatasetError
from tests.loader.support import ids, packed, pixels, saved, take
from tests.pictures import noise, on_tensor
from tests.storage.conftest import s3, s3_endpoint  # noqa: F401
from tests.storage.drawn import assert_mixed, flip_byte_of, mixed_rows, open_source, shards
from tests.storage.stores import upload

RELEASED = Path(__file__).parents[1] / "released/0.2.0/pack"
FETCHED = multiprocessing.Value("q")
ROWS, CLASSES = 1500, 100


class Counting(LocalFileSystem):
    """Passes for a remote store."""

    def cat_file(self, *arguments, **options):
        data = super().cat_file(*arguments, **options)
        with FETCHED.get_lock():
            FETCHED.value += len(data)
        return data


def settled():
    """The bytes fetched since the last call."""
    for thread in threading.enumerate():
        if thread.name == "tvprep-fetch":
            thread.join()
    fetched, FETCHED.value = FETCHED.value, 0
    return fetched


@pytest.fixture(scope="module")
def by_class(tmp_path_factory):
    rows = [(noise(48, 48, seed=i % 7), i * CLASSES // ROWS) for i in range(ROWS)]
    return packed(rows, tmp_path_factory.mktemp("by_class"), raw=True, shard_bytes=700_000)


@pytest.fixture
def remote(by_class, tmp_path, monkeypatch):
    """Makes Loaders with a ninth of the data for a cache. Fewer runs to a window make them longer than a row."""
    monkeypatch.setattr(schedule, "_LEAST_RUNS", 16)
    monkeypatch.setattr(schedule, "_RUNS_TO_A_ROW", 0)
    options = {"filesystem": Counting(), "cache_dir": tmp_path, "cache_bytes": storage.describe(by_class)["bytes"] // 9}
    options |= {"batch_size": 32, "shuffle": True, "seed": 0, "threads": 2}
    return lambda last=None, **more: Loader(by_class, last, **options | more)


@given(st.lists(st.integers(0, 9), max_size=30), st.integers(1, 12), st.integers(1, 5))
def test_a_run_order_holds_everything_once_and_within_its_bundles(lengths, window, lanes):
    size, starts = sum(lengths), np.cumsum([0, *lengths])[:-1]
    order = RunShuffled(starts, size, 7, window, lanes)
    assert sorted(order(np.arange(size))) == list(range(size))
    assert sorted(i for runs in order.bundles_at(np.arange(size)) for a, b in runs for i in range(a, b)) == [
        *range(size)
    ]
    for position in np.arange(size)[::5, None]:
        runs = np.concatenate(order.bundles_at(position))
        assert len(runs) <= window and any(a <= order(position)[0] < b for a, b in runs)


@pytest.mark.parametrize("ranks", [1, 8, 512])
def test_imagenet_in_class_order_is_mixed_nearly_as_by_a_full_shuffle(ranks):
    class ImageNet:
        nbytes, shard_starts = 9 * (16 << 30), np.arange(0, 1_281_167, 1112)

        def __len__(self):
            return 1_281_167

    size = len(source := ImageNet())
    blocks = schedule.Blocks.of_runs(source, ranks, 16 << 30, None, size, 256)
    order = RunShuffled(np.union1d(source.shard_starts, np.arange(0, size, blocks.run)), size, 0, blocks.window, ranks)
    share = np.arange(ranks // 2, size, ranks)
    classes = [
        len(set(order(batch) * 1000 // size)) for batch in share[: len(share) // 256 * 256].reshape(-1, 256)[::9]
    ]
    assert blocks.run > 1 and min(classes) >= 0.8 * 226


@pytest.mark.parametrize("ranks, last", [(1, None), (8, None), (2, on_tensor(torch.clone))])
def test_an_epoch_is_mixed_and_fetched_about_once(remote, by_class, monkeypatch, ranks, last):
    monkeypatch.setattr(schedule, "_LEAST_RUNS", 1024)
    settled()
    batches = [batch for rank in range(ranks) for batch in remote(last, rank=rank, world_size=ranks)]
    assert settled() <= 1.2 * storage.describe(by_class)["bytes"]
    local = list(Loader(by_class, batch_size=32, shuffle=True, seed=0))
    assert sorted(pixels(batches)) == sorted(pixels(local))
    ours, full = (np.mean([len(batch["label"].unique()) for batch in each]) for each in (batches, local))
    assert ours >= 0.9 * full


def test_a_subset_fetches_only_its_part_and_weights_repeat_rows(remote, by_class):
    settled()
    assert sorted(ids(remote(indices=range(1000, 500, -1)))) == list(range(501, 1001))
    assert settled() <= 0.45 * storage.describe(by_class)["bytes"]
    weights = [1, 30] + [0] * (CLASSES - 2)
    for batch in remote(class_weights=weights, indices=range(300), world_size=3, rank=1):
        assert batch["label"].tolist() == (batch["row_id"] * CLASSES // ROWS).tolist() and batch["label"].max() <= 1


def test_a_state_resumes_with_another_cache_and_other_ranks(remote):
    options = {"indices": range(0, ROWS, 3), "world_size": 2, "cache_bytes": 2_000_000}
    loaders = [remote(rank=rank, **options) for rank in range(2)]
    passes = [iter(loader) for loader in loaders]
    for batches in passes:
        take(batches, 5)
    state, resumed = saved(loaders[0]), remote(indices=options["indices"], cache_bytes=3_000_000, seed=None)
    resumed.load_state_dict(state)
    assert state["blocks"][2] > 1 and sorted(pixels(resumed)) == sorted(pixels(passes[0]) + pixels(passes[1]))


def test_the_blocks_order_and_its_states_are_as_released(s3, tmp_path):  # noqa: F811
    loader = Loader(RELEASED, batch_size=3, shuffle="blocks", seed=5, window=2, rank=1, world_size=2)
    assert [ids(loader), ids(loader)] == [[6, 7, 1, 0, 3, 2], [2, 3, 8, 10, 9, 11]]

    options = {"batch_size": 3, "shuffle": True, "cache_bytes": 5000, "cache_dir": tmp_path}
    loader = Loader(upload(RELEASED, s3("packed")), **options)
    state = {"version": 1, "dataset": "bfa00ddb5d1dabb8", "order": "blocks:all", "seed": 5, "epoch": 0}
    loader.load_state_dict(state | {"position": 3, "blocks": [1, 1], "sampled": None})
    assert ids(loader) == [9, 4, 6, 7, 5, 1, 0, 3, 2]
    fresh = Loader(s3("packed"), seed=5, **options)
    fresh.set_epoch(1)
    assert pixels(loader) == pixels(fresh)


def read_runs(path, cache, runs, readers=1):
    source = open_source(path, filesystem=Counting(), cache_dir=cache)
    rows = np.array([row for start, stop in runs for row in range(start, stop)])
    return source.read_bundled(rows, Bundles([np.array(runs)], readers)), rows


@pytest.mark.parametrize("readers", [1, 1000])
def test_every_kind_of_column_is_fetched_by_runs(tmp_path, readers):
    rows = mixed_rows(12)
    path = packed(rows, tmp_path / "packed", shard_bytes=1500)
    edges = np.union1d(open_source(path).shard_starts, [1, 6, 10, 12])
    read, order = read_runs(path, tmp_path / "cache", np.stack([edges[:-1], edges[1:]], 1)[::-1].tolist(), readers)
    assert_mixed(read.columns, [rows[i] for i in order])
    assert list(map(bytes, read.images["image"].files)) == [rows[i]["image"] for i in order]


def test_damage_anywhere_gives_an_error_or_the_right_values(tmp_path):
    rows, rng = mixed_rows(), np.random.default_rng(0)
    (shard,) = shards(packed(rows, tmp_path / "packed"))
    whole, outcomes = shard.read_bytes(), set()
    for at in rng.integers(0, len(whole), 500):
        data = bytearray(whole)
        data[at] ^= rng.choice([1, 8, 128, 255])
        shard.write_bytes(data)
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        try:
            read, order = read_runs(shard.parent, tmp_path / "cache", [[4, 7], [0, 3]])
        except DatasetError:
            outcomes.add("refused")
            continue
        outcomes.add("bad rows" if read.bad else "harmless")
        if kept := [rows[i] for i in order[read.kept]]:
            assert list(map(bytes, read.images["image"].files)) == [row["image"] for row in kept]
            assert_mixed(read.columns, kept)
    assert outcomes == {"refused", "bad rows", "harmless"}


def test_a_damaged_row_is_named_and_its_run_is_kept(tmp_path):
    pictures = [noise(20, 20, seed=i) for i in range(40)]
    path = packed([(picture, 0) for picture in pictures], tmp_path / "packed", raw=True, shard_bytes=12_000)
    shard = flip_byte_of(path, pictures[17].tobytes())
    assert read_runs(path, tmp_path / "cache", [[15, 20]])[0].kept.tolist() == [0, 1, 3, 4]
    options = {"batch_size": 4, "shuffle": True, "filesystem": Counting(), "cache_bytes": 20_000}
    with pytest.raises(BadRowError, match=f"Row 17 .*{shard.name}"):
        list(Loader(path, cache_dir=tmp_path / "cache", **options))
