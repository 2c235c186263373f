import gc
import multiprocessing
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import Pipeline, codecs, storage
from preprocessors.codecs.jpeg import blank_index
from preprocessors.storage import DatasetError
from preprocessors.storage.reading import mapping
from tests.storage.drawn import (
    class_folder,
    encoded,
    flip_byte_of,
    open_source,
    pack,
    picture,
    raw_images,
    read_all,
    shards,
)

PICTURES = [picture(i, 5 + i % 3, 6) for i in range(40)]


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    return pack([(p, i) for i, p in enumerate(PICTURES)], tmp_path_factory.mktemp("raw"), raw=True, shard_bytes=200)


@pytest.fixture(params=["folder", "packed"])
def either(request, tmp_path):
    class_folder(tmp_path / "in")
    return tmp_path / "in" if request.param == "folder" else pack(tmp_path / "in", tmp_path / "out", shard_bytes=4000)


def check(source, order):
    rows = source.read(np.array(order))
    assert rows.columns["label"].tolist() == list(order)
    for image, i in zip(raw_images(rows.images["image"]), order, strict=True):
        np.testing.assert_array_equal(image, PICTURES[i])


def test_folders_and_packs_read_alike(either, tmp_path):
    source = open_source(either, classes=["bee", "cat", "ant"])
    rows = source.read(np.array([11, 0, 11]))
    assert bytes(rows.images["image"].files[1]) == (tmp_path / "in/ant/000.jpg").read_bytes()
    assert rows.images["image"].headers.tolist() == [[24, 43, 1], [24, 32, 1], [24, 43, 1]]
    labels = dict(zip(rows.columns["path"], rows.columns["label"].tolist(), strict=True))
    assert {path[-11:-8]: label for path, label in labels.items()} == {"bee": 0, "ant": 2}
    assert sorted(source.column("label")) == [0] * 6 + [2] * 6
    assert (len(source), source.classes, source.remote, source.shard_starts[0]) == (12, ["bee", "cat", "ant"], False, 0)
    assert source.name(0).startswith("Row 0 (") and ".jpg" in source.name(0)
    assert 0.9 < source.nbytes / sum(path.stat().st_size for path in either.rglob("*.*")) <= 1


def test_the_fingerprint_follows_the_data_and_not_its_place(either, tmp_path):
    source = open_source(either)
    assert open_source(shutil.copytree(either, tmp_path / "moved")).fingerprint == source.fingerprint
    assert pickle.loads(pickle.dumps(source)).fingerprint == source.fingerprint
    class_folder(tmp_path / "other", 10)
    others = tmp_path / "other", pack(tmp_path / "other", tmp_path / "other-packed")
    assert source.fingerprint not in [open_source(path).fingerprint for path in others]


def test_images_over_the_limit_are_bad_rows(either):
    rows = read_all(either, max_pixels=24 * 41)
    assert [row.position for row in rows.bad] == [10, 11] and "max_pixels=" in rows.bad[0].cause
    assert rows.kept.tolist() == list(range(10)) and len(rows.columns["path"]) == len(rows.images["image"]) == 10


def test_no_rows_and_rows_out_of_range(either):
    source = open_source(either)
    assert source.read(np.zeros(0, np.int64)).columns["path"] == []
    for row in (-1, 12):
        with pytest.raises(IndexError):
            source.read(np.array([0, row]))
    with pytest.raises(ValueError, match="columns="):
        open_source(either, columns=["label"])


def test_threads_share_a_source_that_maps_few_shards(raw, monkeypatch):
    monkeypatch.setattr(mapping, "_MOST_MAPS", 3)
    source, rng = open_source(raw), np.random.default_rng(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda order: check(source, order), rng.integers(0, 40, (100, 5))))


def test_maps_need_no_descriptors_and_go_with_the_last_reference(raw):
    def maps():
        with open("/proc/self/maps") as file:
            return file.read().count(str(raw))

    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    images = read_all(raw).images["image"]
    assert maps() == 20 and len(os.listdir("/proc/self/fd")) <= descriptors
    np.testing.assert_array_equal(raw_images(images)[39], PICTURES[39])
    del images
    assert maps() == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_source_survives_fork_and_pickling(raw):
    source = open_source(raw)
    check(source, [3])
    child = multiprocessing.get_context("fork").Process(target=check, args=(source, [3, 39]))
    child.start()
    child.join()
    assert child.exitcode == 0
    check(pickle.loads(pickle.dumps(source)), [39, 3])


def test_a_replaced_dataset_is_not_reopened_silently(tmp_path):
    pickled = pickle.dumps(open_source(pack(PICTURES[:2], tmp_path)))
    pack(PICTURES[2:4], tmp_path, overwrite=True)
    with pytest.raises(DatasetError, match="replaced"):
        pickle.loads(pickled)


@pytest.mark.parametrize("needle", [PICTURES[2].tobytes(), b"text 2"])
def test_a_damaged_row_is_left_out_every_time(tmp_path, needle):
    pack([{"image": p, "text": f"text {i}"} for i, p in enumerate(PICTURES[:5])], tmp_path, raw=True)
    shard, source = flip_byte_of(tmp_path, needle), open_source(tmp_path)
    for _ in range(2):
        rows = source.read(np.array([4, 2, 1]))
        assert (rows.kept.tolist(), rows.columns["text"]) == ([0, 2], ["text 4", "text 1"])
        np.testing.assert_array_equal(raw_images(rows.images["image"])[1], PICTURES[1])
        assert rows.bad[0].position == 1 and shard.name in rows.bad[0].cause
    assert [problem[:6] for problem in storage.verify(tmp_path)] == ["Row 2:"]


def test_text_may_hold_zero_bytes(tmp_path):
    texts = ["a\0b", "", "\0"]
    assert read_all(pack([{"image": PICTURES[0], "x": text} for text in texts], tmp_path)).columns["x"] == texts


def test_a_folder_notices_changed_and_missing_files(tmp_path):
    paths = class_folder(tmp_path, 4, 300, 400)
    source = open_source(tmp_path)
    _, first = (source.read(np.arange(4)).images["image"] for _ in range(2))
    paths[1].write_bytes(encoded(picture(9, 320, 330), quality=95))
    paths[2].unlink()
    rows = source.read(np.arange(4))
    images = rows.images["image"]
    assert images.indexes[0] is first.indexes[0] is not None
    assert images.headers[1].tolist() == [320, 330, 1]
    assert source.read(np.arange(2)).images["image"].indexes[1] == codecs.build_index(paths[1].read_bytes())
    assert (rows.kept.tolist(), rows.columns["label"].tolist()) == ([0, 1, 3], [0, 0, 1])
    assert "002.jpg does not exist" in rows.bad[0].cause


def test_the_first_pass_indexes_as_it_decodes(tmp_path, monkeypatch):
    paths = class_folder(tmp_path, 6, 300, 400)
    expected, source = [codecs.build_index(path.read_bytes()) for path in paths], open_source(tmp_path)
    monkeypatch.delattr(codecs, "build_index")
    pipe = Pipeline(v2.RandomResizedCrop(32), seed=0)
    first, second = (pipe.run(source.read(np.arange(6)).images["image"], pipe.keys(range(6), 0), str) for _ in range(2))
    assert source.read(np.arange(6)).images["image"].indexes == expected
    assert torch.equal(first.images, second.images)


def test_a_folder_stops_indexing_at_its_bound(tmp_path):
    paths = class_folder(tmp_path, 6, 300, 400)
    source = open_source(tmp_path, index_bytes=len(blank_index(paths[0].read_bytes())) + 500)
    source.read(np.arange(6))
    assert [index is not None for index in source.read(np.arange(6)).images["image"].indexes] == [True] + [False] * 5


def test_a_column_is_verified_without_its_images(tmp_path):
    labels = [0x0123456789ABCD00 + i for i in range(5)]
    pack(list(zip(PICTURES, labels, strict=False)), tmp_path, raw=True)
    flip_byte_of(tmp_path, PICTURES[1].tobytes())
    assert open_source(tmp_path).column("label").tolist() == labels
    flip_byte_of(tmp_path, np.int64(labels[0]).tobytes())
    with pytest.raises(DatasetError, match=r"Row 0 .*'label'.*damaged"):
        open_source(tmp_path).column("label")


def test_a_column_without_a_checksum_is_verified_by_its_rows(tmp_path):
    path = shutil.copytree(Path(__file__).parent / "version_1/files", tmp_path / "copy")
    weights = read_all(path).columns["weight"].numpy()
    np.testing.assert_array_equal(open_source(path).column("weight"), weights)
    flip_byte_of(path, weights[1:3].tobytes())
    with pytest.raises(DatasetError, match=r"Row 2 .*'weight'.*damaged"):
        open_source(path).column("weight")


def test_a_false_count_of_nulls_is_refused(tmp_path):
    (shard,) = shards(pack([{"image": PICTURES[0], "x": 1.0 if i < 2 else None} for i in range(7)], tmp_path))
    shard.write_bytes(shard.read_bytes().replace(np.int64([7, 5]).tobytes(), np.int64([7, 7]).tobytes()))
    with pytest.raises(DatasetError, match="miscounts its nulls"):
        read_all(tmp_path)


def test_a_shard_may_be_a_link_only_to_where_the_manifest_lies(raw, tmp_path):
    for path in raw.iterdir():  # as in a download cache
        (tmp_path / path.name).symlink_to(path)
    check(open_source(tmp_path), [39, 0])
    (tmp_path / "tvprep.json").unlink()
    shutil.copy(raw / "tvprep.json", tmp_path)
    with pytest.raises(DatasetError, match=f"{shards(raw)[0].name} is a link that leads out"):
        open_source(tmp_path)
    assert ["leads out" in problem for problem in storage.verify(tmp_path, progress=False)] == [True] * 20
    (tmp_path / "folder").symlink_to(raw)
    check(open_source(tmp_path / "folder"), [39, 0])
