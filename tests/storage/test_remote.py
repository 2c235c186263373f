import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from preprocessors import storage
from preprocessors.errors import BadImage
from preprocessors.files import join_uri, locate, read_file
from preprocessors.storage import DatasetError
from preprocessors.storage.reading.cache import ShardCache
from tests.storage.drawn import contents, encoded, open_source, pack, picture, shards

ROWS = [(encoded(picture(i)), i) for i in range(24)]


def put(uri, data):
    system, path = locate(uri)
    with system.open_output_stream(path) as file:
        file.write(data)


def cached(folder):
    return [path.stat().st_size for path in folder.glob("*.shard")]


def check(source, order):
    rows = source.read(np.array(order))
    files = map(bytes, rows.images["image"].files)
    assert list(zip(files, rows.columns["label"].tolist(), strict=True)) == [ROWS[i] for i in order]


@pytest.fixture
def remote(s3):
    return pack(ROWS, s3("packed"), shard_bytes=2500)


@pytest.fixture
def downloads(monkeypatch):
    seen, original = [], ShardCache._download
    monkeypatch.setattr(ShardCache, "_download", lambda *args: seen.append(args[1].file) or original(*args))
    return seen


def test_a_remote_dataset_has_the_same_files_as_a_local_one(remote, tmp_path):
    local = contents(pack(ROWS, tmp_path, shard_bytes=2500))
    assert {name: read_file(join_uri(remote, name)) for name in local} == local
    assert storage.verify(remote, progress=False) == []
    assert "secret" not in storage.describe(remote)["path"]
    with pytest.raises(FileExistsError):
        pack(ROWS, remote)
    assert len(open_source(pack(ROWS[:2], remote, overwrite=True))) == 2


def test_readers_share_each_download(remote, tmp_path, downloads):
    source = open_source(remote, cache_dir=tmp_path)
    assert source.remote and source.column("label").tolist() == list(range(24)) and not downloads
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check(pickle.loads(pickle.dumps(source)), range(24)), range(4)))
    assert len(downloads) == len(set(downloads)) == len(source.shard_starts) > 4


def test_the_cache_stays_within_its_bound(remote, tmp_path):
    source = open_source(remote, cache_dir=tmp_path, cache_bytes=12_000)
    (tmp_path / "ab.download").write_bytes(bytes(10_000))  # as a killed process leaves it
    for row in [*range(24), 0]:
        check(source, [row])
        assert 0 < sum(cached(tmp_path)) <= 12_000
    with open("/proc/self/maps") as maps:
        assert maps.read().count(str(tmp_path)) == len(cached(tmp_path))
    assert not list(tmp_path.glob("*.download"))
    check(source, range(24))  # One batch may need more shards than fit.


def test_will_need_fetches_ahead(remote, tmp_path, downloads):
    source = open_source(remote, cache_dir=tmp_path)
    source.will_need(np.array([23, 0]))
    for thread in threading.enumerate():
        if thread.name == "tvprep-fetch":
            thread.join()
    assert len(cached(tmp_path)) == 2
    check(source, [0, 23])
    assert len(downloads) == 2


def test_a_damaged_copy_is_fetched_again(remote, tmp_path):
    check(open_source(remote, cache_dir=tmp_path), [0])
    (copy,) = tmp_path.glob("*.shard")
    copy.write_bytes(copy.read_bytes().replace(ROWS[0][0], bytes(len(ROWS[0][0]))))
    assert "damaged" in open_source(remote, cache_dir=tmp_path).read(np.array([0])).bad[0].cause
    check(open_source(remote, cache_dir=tmp_path), [0])


@pytest.mark.parametrize("size", [0, 100, None])
def test_a_copy_that_changes_in_the_cache_is_fetched_again(remote, tmp_path, size):
    source = open_source(remote, cache_dir=tmp_path)
    check(source, [0])
    (copy,) = tmp_path.glob("*.shard")
    for reader in (source, open_source(remote, cache_dir=tmp_path)):
        copy.write_bytes(bytes(copy.stat().st_size if size is None else size))
        check(reader, [0])


def test_a_cut_remote_shard_is_refused_by_name(remote, tmp_path):
    source = open_source(remote, cache_dir=tmp_path / "cache")
    shard = shards(pack(ROWS, tmp_path / "local", shard_bytes=2500))[0]
    put(join_uri(remote, shard.name), shard.read_bytes()[:-8])
    for attempt in (lambda: open_source(remote), lambda: source.read(np.array([0]))):
        with pytest.raises(DatasetError, match=f"{shard.name} is cut off"):
            attempt()


def test_a_remote_folder(s3, tmp_path):
    names = ["ant/50% #1?.jpg", "ant/deep/no-extension", "bée/1.jpg"]
    for name, (data, _) in zip([*names, ".hidden/1.jpg"], ROWS, strict=False):
        put(join_uri(s3("images"), name), data)
    assert open_source(s3("images")).names.to_pylist() == names
    for path in (s3("images"), pack(s3("images"), tmp_path)):
        source = open_source(path)
        rows = source.read(np.arange(3))
        assert [bytes(file) for file in rows.images["image"].files] == [data for data, _ in ROWS[:3]]
        assert (source.classes, rows.columns["label"].tolist()) == (["ant", "bée"], [0, 0, 1])
    with pytest.raises(BadImage, match=r"gone\.jpg does not exist"):
        read_file(s3("gone.jpg"))
    with pytest.raises(FileNotFoundError, match="does not exist"):
        open_source(s3("gone"))


def test_shards_go_elsewhere_if_the_cache_is_an_images_and_read_only(remote, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("")  # Modes do not bind root.
    monkeypatch.setenv("TVPREP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    check(open_source(remote), [0])
    assert list(tmp_path.glob("tvprep-*/shards/*.shard"))
