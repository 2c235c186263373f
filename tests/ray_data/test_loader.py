"""A Loader on a Dataset or a DataIterator."""

import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
from PIL import Image
from ray.data.expressions import col
from torchvision.transforms import v2

from preprocessors import BadRowError, Loader, Pipeline, files, pack, read_image_folder, read_packed
from preprocessors.ray_data import fetching
from preprocessors.ray_data.streams import passes, scattered
from preprocessors.ray_data.streams.making import TableMaker
from preprocessors.sources import open_source
from tests import annotated
from tests.pictures import class_folder, noise, train
from tests.ray_train.support import assert_same_rows, by_row
from tests.storage.conftest import s3, s3_endpoint, store, uri  # noqa: F401
from tests.storage.stores import upload

pytestmark = pytest.mark.usefixtures("ray_cluster")
ROWS = 96


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return class_folder(tmp_path_factory.mktemp("folder"), ROWS)


@pytest.fixture(scope="module")
def packed(folder, tmp_path_factory):
    pack(folder, path := tmp_path_factory.mktemp("packed"), shard_bytes=20000, progress=False)
    return path


def column(batches, name="row_id"):
    return [value for batch in batches for value in np.asarray(batch[name]).tolist()]


def through_code(dataset):
    return dataset.map_batches(lambda rows: rows, batch_format="pyarrow", batch_size=None)


@pytest.mark.parametrize("python_step", [False, True])
def test_it_gives_the_batches_of_the_source_itself(folder, packed, python_step):
    transform = v2.Compose([train(), lambda image: image + 1]) if python_step else train()
    for source, rows in (folder, read_image_folder(folder).iterator()), (packed, through_code(read_packed(packed))):
        direct, streamed = (Loader(each, transform, batch_size=10, seed=3) for each in (source, rows))
        for epoch in range(2):
            assert streamed.epoch == epoch
            found = list(streamed)
            assert column(found) == list(range(ROWS)) and len(found) == 10
            assert_same_rows(by_row(found), by_row(direct))
        assert streamed.classes == direct.classes and streamed.stats()["rows"] == 2 * ROWS


@pytest.mark.parametrize("extra", [range(12), [*range(11), None], [[0] * (n // 6) for n in range(12)]])
def test_small_batches_are_made_together_only_where_they_come_out_the_same(folder, extra, monkeypatch):
    def load():
        rows = ray.data.from_arrow(pa.table({"image": sorted(map(str, folder.glob("*/*")))[:12], "extra": extra}))
        return list(Loader(rows, train(), batch_size=2, seed=0, threads=2))

    joined, made = TableMaker.joined, []
    monkeypatch.setattr(TableMaker, "joined", lambda *given: made.append(own := joined(*given)) or own)
    found = load()
    assert any(made) == isinstance(extra, range)
    monkeypatch.setattr(TableMaker, "can_join", lambda *_: False)
    for ours, alone in zip(found, load(), strict=True):
        assert type(ours["extra"]) is type(alone["extra"])
        assert_same_rows(by_row([ours]), by_row([alone]))


def test_files_come_with_their_seek_indexes(tmp_path, monkeypatch):
    (folder := tmp_path / "folder").mkdir()
    for side in 200, 300:
        Image.fromarray(noise(side, 300)).save(folder / f"{side}.jpg")
    pack(folder, packed := tmp_path / "packed", progress=False)
    begin, seen = Pipeline.begin, []
    monkeypatch.setattr(
        Pipeline, "begin", lambda self, images, *rest: seen.append(images) or begin(self, images, *rest)
    )
    for source in read_image_folder(folder), through_code(read_packed(packed)):
        list(Loader(source, train(), batch_size=2))
    stored = open_source(packed).read(np.arange(2)).images["image"]
    loose, from_pack = (images.indexes for images in seen)
    assert [blank.written() for blank in loose] == list(map(bytes, from_pack)) == list(map(bytes, stored.indexes))


@pytest.mark.parametrize("reader", ["packed", "folder", "files"])
def test_rows_in_class_order_are_shuffled_by_their_reader(folder, packed, reader):
    dataset = {
        "packed": lambda: read_packed(packed, override_num_blocks=4).filter(expr=col("row_id") >= 0),
        "folder": lambda: read_image_folder(folder, override_num_blocks=4).map(lambda row: row),
        "files": lambda: ray.data.read_binary_files(str(folder), include_paths=True, override_num_blocks=4),
    }[reader]()
    options = {"batch_size": 24, "shuffle": True, "seed": 0, "shuffle_buffer": 1}
    loader = Loader(dataset, train(), columns=["bytes" if reader == "files" else "image"], **options)
    first, second = list(loader), list(loader)
    assert all(len({path.split("/")[-2] for path in batch["path"]}) == 3 for batch in first + second)
    assert len(set(column(first, "path"))) == ROWS and set(first[0]["path"]) != set(second[0]["path"])
    loader.set_epoch(0)
    assert column(loader, "path") == column(first, "path")
    own = [[row.split("/")[-2] for row in block["path"]] for block in dataset.iter_batches(batch_size=None)]
    assert all(block == sorted(block) for block in own)  # The caller's Dataset is as it was.


def test_rows_that_are_chosen_by_position_stay_the_same_rows(packed):
    dataset = read_packed(packed, override_num_blocks=4)
    for chosen in dataset.limit(30), dataset.random_sample(0.5, seed=1):
        chosen.context.execution_options.preserve_order = True
        found = column(Loader(chosen, batch_size=8, shuffle=True))
        assert sorted(found) == column(chosen.iter_batches()) != found


def test_a_shuffle_by_blocks_of_more_than_the_buffer_has_to_be_asked_for(packed, monkeypatch):
    monkeypatch.setattr(passes, "_MANY_ROWS", 10)
    chosen = read_packed(packed, override_num_blocks=4).limit(60)
    with pytest.raises(ValueError, match=r"depends on their order.*random_shuffle\(\).*shuffle_buffer="):
        next(iter(Loader(chosen, batch_size=2, shuffle=True)))
    assert sorted(column(Loader(chosen, batch_size=8, shuffle=True, shuffle_buffer=10))) == list(range(60))


def test_a_shuffle_counts_only_if_it_covers_every_row_and_no_sort_follows(packed):
    def refusal(dataset):
        return passes.announce(dataset, passes.Pass(order=1)).refusal

    blocks, rows = ray.data.range(8), read_packed(packed)
    assert not refusal(through_code(blocks.random_shuffle())) and not refusal(rows.repartition(2))
    assert "only blocks" in refusal(blocks.random_shuffle().union(blocks))
    for dataset in rows.random_shuffle().sort("label"), rows.groupby("label").map_groups(lambda group: group):
        assert "it is sorted" in refusal(dataset)


def test_a_materialised_dataset_of_more_than_the_buffer_is_shuffled_whole(packed, monkeypatch):
    monkeypatch.setattr(passes, "_MANY_ROWS", 10)
    monkeypatch.setattr(passes, "_FEW_ROWS", 1)
    stored = read_packed(packed, override_num_blocks=6).materialize()
    loader = Loader(stored, train(), batch_size=16, shuffle=True, seed=0)
    first, second = list(loader), column(loader)
    assert all(len(set(column([batch], "label"))) > 1 for batch in first)
    assert sorted(second) == sorted(column(first)) == list(range(ROWS)) and second != column(first)
    loader.set_epoch(0)
    assert column(loader) == column(first)


def test_blocks_in_memory_come_in_a_new_order(folder):
    paths = sorted(map(str, folder.glob("*/*")))
    blocks = ray.data.from_arrow([pa.table({"image": [path] * 2, "n": [n] * 2}) for n, path in enumerate(paths[:12])])
    for dataset in blocks, through_code(blocks):
        loader = Loader(dataset, train(), batch_size=2, shuffle=True, shuffle_buffer=1, seed=0)
        first, second = list(loader), column(loader, "n")
        assert sorted(second) == sorted([*range(12)] * 2) != second != column(first, "n")
        assert not any(torch.equal(*batch["image"]) for batch in first)


@pytest.mark.skipif(not hasattr(ray.data.Dataset, "mix"), reason="This Ray cannot mix Datasets.")
def test_a_mix_keeps_its_proportions(folder, monkeypatch):
    monkeypatch.setattr(passes, "_FEW_ROWS", 16)
    path = str(next(folder.glob("*/*")))
    a, b = (ray.data.from_arrow([pa.table({"image": [path] * 4, "label": [n] * 4})] * 24) for n in range(2))
    mixed = a.mix(b, weights=[0.75, 0.25], stopping_condition=ray.data.MixStoppingCondition.STOP_ON_LONGEST_DROP)
    labels = column(Loader(mixed, train(), batch_size=16, shuffle=True, seed=0), "label")
    assert len(labels) == 192 and sum(labels[:96]) == pytest.approx(24, abs=2)  # a block of each part


@pytest.mark.skipif(not hasattr(ray.data.Dataset, "mix"), reason="This Ray cannot mix Datasets.")
def test_the_sorted_parts_of_a_mix_are_shuffled_or_refused(folder, packed, tmp_path, monkeypatch):
    def first_labels(part, **options):
        own = read_image_folder(folder, override_num_blocks=12).select_columns(["image", "label"])
        loader = Loader(part.mix(own), train(), batch_size=48, shuffle=True, seed=0, **options)
        return {label for label in next(iter(loader))["label"].tolist() if label >= 10}

    monkeypatch.setattr(passes, "_FEW_ROWS", 16)
    path = str(next(folder.glob("*/*")))
    table = pa.table({"image": pa.array([path] * 256, pa.large_string()), "label": np.arange(256) // 64 + 10})
    assert len(first_labels(ray.data.from_arrow(table))) == 4
    pq.write_table(table, tmp_path / "sorted.parquet")
    monkeypatch.setattr(passes, "_MANY_BYTES", 4000)
    stored = ray.data.read_parquet(str(tmp_path)).repartition(target_num_rows_per_block=8)
    with pytest.raises(ValueError, match=r"A mix is streamed.*random_shuffle\(\).*shuffle_buffer="):
        first_labels(stored)
    assert len(first_labels(stored, shuffle_buffer=16)) == 1
    assert not passes.announce(stored.random_shuffle().mix(read_packed(packed)), passes.Pass(order=1)).refusal


@pytest.mark.parametrize("kind", ["ids", "repeated ids", "no ids"])
def test_a_state_goes_on_with_the_rest(packed, kind):
    def loader(batch_size, **options):
        dataset = read_packed(packed, override_num_blocks=3)
        dataset = {"ids": dataset, "repeated ids": dataset.union(dataset), "no ids": dataset.drop_columns(["row_id"])}
        return Loader(dataset[kind], train(), batch_size=batch_size, shuffle=True, **options)

    unbroken = loader(8)
    passing = iter(unbroken)
    taken = [next(passing) for _ in range(5)]
    (resumed := loader(5)).load_state_dict(json.loads(json.dumps(unbroken.state_dict())))
    rest, expected = list(resumed), list(passing)
    assert sorted(column(rest, "path")) == sorted(column(expected, "path"))
    assert len(column(taken + rest)) == ROWS * (2 if kind == "repeated ids" else 1)
    if kind != "repeated ids":
        assert_same_rows(by_row(rest), by_row(expected))
        assert_same_rows(by_row(resumed), by_row(unbroken))


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("is_random", [False, True])
def test_a_state_goes_on_after_a_map_unless_its_rows_cannot_be_told_apart(packed, copies, is_random):
    def views(row):
        return [row | {"view": view, "luck": random.random() * is_random} for view in range(copies)]

    def loader():
        return Loader(read_packed(packed, override_num_blocks=2).flat_map(views), train(), batch_size=8, shuffle=True)

    taken = [next(passing := iter(unbroken := loader()))]
    (resumed := loader()).load_state_dict(unbroken.state_dict())
    passing.close()
    if is_random and copies > 1:
        with pytest.raises(ValueError, match=r"8 did not come again.*'row_id'"):
            next(iter(resumed))
        return
    taken.append(next(passing := iter(resumed)))
    (again := loader()).load_state_dict(resumed.state_dict())
    passing.close()
    taken += again
    assert sorted(zip(column(taken), column(taken, "view"), strict=True)) == list(np.ndindex(ROWS, copies))


@pytest.mark.parametrize("python_step", [False, True])
def test_remote_files_are_fetched_ahead_of_small_batches_and_once(folder, python_step, monkeypatch):
    def read_file(path):
        asked.append(path)
        if len(asked) <= together.parties:
            together.wait()
        return files.read_file(path)

    paths, asked, together = sorted(folder.glob("*/*"))[:20], [], threading.Barrier(12, timeout=60)
    cells = [
        *(path.as_uri() for path in paths[:16]),
        str(paths[16]),
        str(paths[17]),
        "file:///no/such.jpg",
        paths[18].as_uri(),
    ]
    transform = v2.Compose([train(), lambda image: image]) if python_step else train()
    monkeypatch.setattr(fetching, "read_file", read_file)
    loader = Loader(ray.data.from_arrow(pa.table({"image": cells})), transform, batch_size=2, seed=0, on_error="skip")
    found = torch.cat([batch["image"] for batch in loader])
    assert torch.equal(found, Pipeline(train(), seed=0)(paths[:19], [*range(18), 19])) and loader.skipped == 1
    assert sorted(filter(files.is_uri, asked)) == sorted(filter(files.is_uri, cells))


def test_a_state_at_the_last_batch_and_states_that_do_not_fit(folder, packed):
    loader = Loader(read_packed(packed), train(), batch_size=ROWS)
    next(passing := iter(loader))
    state = loader.state_dict()
    passing.close()
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert not list(loader)
    loader.load_state_dict(state)
    assert len(column(loader)) == ROWS and loader.epoch == 2
    for other, saved, message in [
        (Loader(read_image_folder(folder), batch_size=1), state, "of another dataset"),
        (loader, Loader(packed, batch_size=1).state_dict(), "not a state that was saved from a stream"),
        (Loader(packed, batch_size=1), state, "damaged|not a state"),
        (loader, state | {"seen": "AAAA"}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(saved)


def test_ranks_take_their_shares_of_a_split(packed):
    def one_rank(rank):
        loader = Loader(shares[rank], train(), batch_size=8, shuffle=True, seed=3, rank=rank, world_size=2)
        passing = iter(loader)
        batches, state = [next(passing)], loader.state_dict()
        with pytest.raises(ValueError, match="only one rank's rows"):
            loader.load_state_dict(state)
        return [*batches, *passing]

    shares = read_packed(packed, override_num_blocks=3).streaming_split(2, equal=True)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(one_rank, range(2))
    assert len(first) == len(second) == 6 and len(set(column(first[:2], "label"))) == 3
    assert_same_rows(by_row(first + second), by_row(Loader(packed, train(), batch_size=8, seed=3)))
    with pytest.raises(ValueError, match="unequal numbers of steps"):
        Loader(read_packed(packed).streaming_split(2)[0], batch_size=8, shuffle=True, rank=0, world_size=2)


def test_packed_targets_follow(tmp_path):
    pack([annotated.row(seed) for seed in range(9)], tmp_path, targets=annotated.TARGETS, progress=False)
    options = {"batch_size": 9, "seed": 0, "shuffle": True, "params_column": "params", "pad_to": (99, 99)}
    direct, streamed = (Loader(each, annotated.recipe(), **options) for each in (tmp_path, read_packed(tmp_path)))
    assert_same_rows(by_row(streamed), by_row(direct))
    with pytest.raises(ValueError, match="Declare them as they are now"):
        Loader(through_code(read_packed(tmp_path)), annotated.recipe(), **options)


def test_bad_rows_are_named_or_skipped(folder):
    paths = [*sorted(map(str, folder.glob("*/*")))[:3], *["/no/such.jpg"] * 3]
    dataset = ray.data.from_arrow(pa.table({"image": paths}))
    with pytest.raises(BadRowError, match=r"Row 3.*/no/such\.jpg"):
        list(Loader(dataset, train(), batch_size=2))
    loader = Loader(dataset, train(), batch_size=2, on_error="skip")
    assert [batch["image"].shape for batch in loader] == [(rows, 3, 16, 16) for rows in (2, 1, 0)]
    assert loader.skipped == 3
    with pytest.raises(BadRowError, match="Every row was skipped"):
        list(Loader(ray.data.from_items([{"image": b"junk"}]), train(), batch_size=2, on_error="skip"))


def test_a_shuffled_read_of_a_remote_or_a_damaged_pack(packed, uri, tmp_path):  # noqa: F811
    copy = shutil.copytree(packed, tmp_path / "copy")
    shard = sorted(copy.glob("*.arrow"))[1]
    data = bytearray(shard.read_bytes())
    data[data.index(b"\xff\xda") + 20] ^= 1
    shard.write_bytes(data)
    options = {"batch_size": 8, "shuffle": True, "seed": 0}
    expected = by_row(Loader(copy, train(), on_error="skip", **options))
    assert len(expected) == ROWS - 1
    for place in copy, upload(copy, files.join_uri(uri, "pack")):
        assert_same_rows(by_row(Loader(read_packed(place, on_error="skip"), train(), **options)), expected)
    with pytest.raises(Exception, match=r"Row \d+ .*is damaged"):
        list(Loader(read_packed(copy), train(), **options))


@pytest.mark.parametrize(("run", "count"), [(1, 50), (7, 50), (64, 50)])
def test_tasks_together_read_each_row_once(run, count, monkeypatch):
    monkeypatch.setattr("preprocessors.ray_data.internals.announcement", lambda: passes.Pass(order=5))
    shares = [scattered.rows_in_place_of(range(start, start + 10), count, run) for start in range(0, count, 10)]
    assert sorted(rows := np.concatenate(shares).tolist()) == list(range(count))
    assert (rows != sorted(rows)) == (run < count)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"indices": [0]}, "indices= needs rows by number"),
        ({"class_weights": "balanced"}, "class_weights= needs"),
        ({"sampler": [0]}, "sampler= needs"),
        ({"shuffle": "blocks"}, "shuffle='blocks' needs"),
        ({"classes": ["a"]}, "classes= is for a source that the Loader reads itself"),
        ({"path_header": "a"}, "path_header= is for"),
        ({"columns": ["photo"]}, "no column 'photo'"),
        ({"rank": 0, "world_size": 2}, r"cannot share out a stream.*streaming_split\(equal=True\)"),
    ],
)
def test_what_cannot_apply_is_refused(packed, options, message):
    with pytest.raises(ValueError, match=message):
        Loader(read_packed(packed), train(), batch_size=2, **options)
