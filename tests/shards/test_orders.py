"""Tar shards and Parquet files keep the Loader's promises, wherever they lie and whatever is cached."""

import collections
import errno
import functools
import http.server
import io
import os
import pickle
import shutil
import threading
from types import SimpleNamespace

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import fs
from torchvision.transforms import v2
from tqdm.auto import tqdm

from preprocessors import Loader, files, storage
from preprocessors.errors import Unreachable
from preprocessors.files import retries
from preprocessors.sources.shards import parquet
from preprocessors.sources.shards.parquet import ParquetSource
from preprocessors.sources.shards.source import ShardedSource
from preprocessors.sources.shards.tar import TarSource
from preprocessors.storage.reading.cache import FileCache
from tests.loader.support import ids, packed, pixels, saved, take
from tests.pictures import train
from tests.shards.support import checked_labels, column, photo, shards
from tests.storage.conftest import s3, s3_endpoint, store  # noqa: F401  (fixtures)
from tests.storage.stores import busy, denied, upload

KINDS = pytest.mark.parametrize("kind", ["tar", "parquet"])


def watch(monkeypatch, owner, method):
    """The first argument of each call."""
    seen, original = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda self, *args: seen.append(args[0]) or original(self, *args))
    return seen


@KINDS
@pytest.mark.parametrize("is_remote", [False, True])
def test_they_give_what_their_pack_does(kind, is_remote, tmp_path, uri):
    folder = shards(kind, tmp_path / "in", [0, 7, 0, 9, 1])
    source, options = uri(folder) if is_remote else folder, {"batch_size": 5, "shuffle": True, "seed": 1}
    direct, pack = Loader(source, train(), **options), Loader(packed(source, tmp_path / "out"), train(), **options)
    assert pixels(pickle.loads(pickle.dumps(direct))) == pixels(pack)
    assert checked_labels(Loader(source, batch_size=4)) == list(range(17))
    assert column(Loader(source, batch_size=4, indices=[16, 3, 8])) == [16, 3, 8]
    assert set(column(Loader(source, batch_size=4, class_weights=[0] * 16 + [1]))) == {16}
    assert sorted(os.listdir(folder)) == [f"{n:03}.{kind}" for n in range(5)]


@KINDS
@pytest.mark.parametrize("is_counted", [False, True])
def test_any_ranks_resume_any_others(kind, is_counted, tmp_path_factory, request):
    if not is_counted:
        request.getfixturevalue("many")

    @settings(max_examples=12)
    @given(
        st.lists(st.integers(0, 14), min_size=1, max_size=9).filter(any),
        st.tuples(st.integers(1, 4), st.integers(1, 4)),
        st.integers(2, 4),
        st.integers(0, 5),
        st.sampled_from([True, "blocks"]),
    )
    def check(counts, sizes, batch, steps, shuffle):
        folder = shards(kind, tmp_path_factory.mktemp("in"), counts)

        def job(size, **options):
            options |= {"batch_size": batch, "shuffle": shuffle, "world_size": size, "threads": 1}
            cache = folder / f".cache{size}"
            return [Loader(folder, window=size, rank=rank, cache_dir=cache, **options) for rank in range(size)]

        first, second = job(sizes[0], seed=3), job(sizes[1])
        lengths = {len(loader) for loader in job(sizes[0], seed=3)}
        before = [take(loader, min(steps, len(loader) - 1) if len(loader) else 0) for loader in first]
        for loader in second:
            loader.load_state_dict(saved(first[0]))
            loader.set_epoch(0)
        after = [[*iter(loader)] for loader in second]
        assert len(lengths) == len({len(own) for own in after}) == 1
        rows = [row for own in before + after for row in checked_labels(own)]
        assert len(set(rows)) == len(rows)
        assert len(rows) == sum(counts) or 0 < sum(counts) - len(column(sum(before, []))) < sizes[1]  # noqa: RUF017

    check()


@KINDS
@pytest.mark.usefixtures("many")
def test_many_remote_shards_are_counted_as_they_come(kind, tmp_path, uri, monkeypatch):
    source = uri(shards(kind, tmp_path / "in", [6] * 30))
    indexed = watch(monkeypatch, TarSource if kind == "tar" else ParquetSource, "_index")
    copied = watch(monkeypatch, FileCache, "_download")
    options = {"batch_size": 4, "shuffle": True, "seed": 0, "window": 2, "threads": 1}
    loader = Loader(source, train(), **options)
    batches = iter(loader)
    cold = take(batches, 1)
    assert len(indexed) <= 9
    cold += take(batches, 34)
    state = saved(loader)
    cold += batches
    assert sorted(column(cold)) == list(range(180)) != column(cold)
    assert sorted(indexed) == list(range(30)) and len(set(copied)) == len(copied)
    assert pixels(Loader(source, train(), **options)) == pixels(cold) != pixels(loader)
    assert len(loader) == len(cold)

    indexed.clear()
    resumed = Loader(source, train(), **options, cache_dir=tmp_path / "other")
    resumed.load_state_dict(state)
    assert pixels(take(resumed, 1)) == pixels(cold[35:36]) and len(indexed) <= 9

    in_order = [*iter(Loader(source, batch_size=7))]
    assert checked_labels(in_order) == list(range(180))
    assert dict(zip(ids(in_order), column(in_order), strict=True)) == dict(zip(ids(cold), column(cold), strict=True))
    assert column(Loader(source, batch_size=2, sampler=[179, 2, 6])) == [179, 2, 6]
    assert column(Loader(packed(source, tmp_path / "out"), batch_size=64)) == list(range(180))


@pytest.mark.usefixtures("many")
def test_a_rank_downloads_about_its_share_once_indexed(tmp_path, uri, cache, monkeypatch):
    source = uri(shards("tar", tmp_path, [8] * 24))
    loader = Loader(source, batch_size=2, shuffle=True, seed=0, window=3, rank=1, world_size=4, threads=1)
    len(loader)
    for path in cache.glob("*.shard"):
        path.unlink()
    copied = watch(monkeypatch, FileCache, "_download")
    assert len(column(take(loader, 18))) == 36 and 5 <= len(copied) <= 7


@pytest.mark.parametrize("ranks", [1, 8])
def test_sorted_parquet_beyond_the_cache_comes_well_mixed(ranks, tmp_path, cache, monkeypatch):
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, str(ranks))
    monkeypatch.setattr(parquet, "_PIECE_BYTES", 1)
    for number, labels in enumerate(np.split(np.arange(4800) // 48, 6)):
        rows = pa.table({"image": [photo(0)] * len(labels), "label": labels})
        pq.write_table(rows, tmp_path / f"{number}.parquet", row_group_size=16, use_dictionary=False, compression=None)
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    copied = watch(monkeypatch, FileCache, "_download")
    loader = Loader(tmp_path, batch_size=32, shuffle=True, seed=0, cache_bytes=size * 3 // 4, rank=0, world_size=ranks)
    batches = take(loader, 140 // ranks)
    assert sum(path.stat().st_size for path in cache.glob("*.shard")) <= size * 3 // 4
    assert len(set(ids(batches))) == len(batches) * 32 and len(copied) <= 1.2 * 300
    classes = np.mean([len(set(batch["label"].tolist())) for batch in batches])
    assert classes >= 0.8 * 100 * (1 - 0.99**32)


@KINDS
@pytest.mark.parametrize("fault", ["damaged", "cut", "no folder", "full"])
def test_a_faulty_cache_stops_no_job(kind, fault, tmp_path, uri, cache, monkeypatch):
    source = uri(shards(kind, tmp_path, [5, 6]))
    column(Loader(source, batch_size=4, indices=[0, 10]))
    for path in [path for path in cache.rglob("*") if path.is_file() and path.suffix != ".lock"]:
        data, _ = path.read_bytes(), path.unlink()
        if fault in ("damaged", "cut"):
            path.write_bytes(data[:-20] + bytes(20) * (fault == "damaged"))
    if fault == "no folder":
        shutil.rmtree(cache)
        cache.write_text("")
    if fault == "full":

        def full(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "replace", full)
        monkeypatch.setattr(os, "truncate", full)
    assert checked_labels(Loader(source, batch_size=4)) == list(range(11))


@KINDS
def test_a_local_shard_that_changes_is_an_error(kind, tmp_path):
    loader = Loader(shards(kind, tmp_path, [5, 5]), batch_size=4, on_error="skip")
    assert column(loader) == list(range(10))
    shutil.copyfile(tmp_path / f"000.{kind}", tmp_path / f"001.{kind}")
    os.utime(tmp_path / f"001.{kind}", (1, 1))
    with pytest.raises(storage.DatasetError, match=f"001.{kind} has changed since it was indexed"):
        column(loader)
    assert column(Loader(tmp_path, batch_size=4)) == [*range(5)] * 2


def test_a_remote_shard_of_the_same_size_and_date_is_told_apart(tmp_path, uri):
    source = uri(shards("tar", tmp_path, [2, 3]))
    assert column(Loader(source, batch_size=4)) == list(range(5))
    assert (tmp_path / "000.tar").stat().st_size == (tmp_path / "001.tar").stat().st_size
    shutil.copyfile(tmp_path / "000.tar", tmp_path / "001.tar")
    with pytest.raises(storage.DatasetError, match=r"001.tar has changed") as caught:
        column(Loader(source, batch_size=4, on_error="skip"))
    assert "made-up" not in str(caught.value)
    assert column(Loader(source, batch_size=4)) == [0, 1, 0, 1]


@KINDS
def test_shards_are_indexed_once_and_no_secret_is_cached(kind, tmp_path, uri, cache, monkeypatch):
    source = uri(shards(kind, tmp_path, [3, 3]))
    indexed = watch(monkeypatch, TarSource if kind == "tar" else ParquetSource, "_index")
    states = [saved(Loader(source, batch_size=2)) for _ in range(2)]
    assert collections.Counter(indexed) == {0: 1, 1: 1} and "made-up" not in str(states)
    assert not any(b"made-up" in path.read_bytes() for path in cache.rglob("*") if path.is_file())


@KINDS
def test_worker_processes_read_them(kind, tmp_path, uri):
    source, steps = uri(shards(kind, tmp_path, [5, 6, 7])), v2.Compose([lambda image: image, v2.ToImage()])
    loader = Loader(source, steps, batch_size=4, shuffle=True, threads=2)
    assert isinstance(loader._maker.source, ShardedSource)
    assert sorted(checked_labels(loader)) == sorted(checked_labels(loader)) == list(range(18))


@KINDS
def test_collate_fn_and_buckets(kind, tmp_path):
    (rows,) = Loader(shards(kind, tmp_path, [2, 1]), batch_size=3, collate_fn=list)
    assert [row["label"] for row in rows] == [0, 1, 2]
    batches = list(Loader(tmp_path, batch_size=2, shuffle=True, buckets=[(6, 8), (8, 6)]))
    assert sorted(column(batches)) == [0, 1, 2] and batches[0]["image"].shape[-2:] == (6, 8)


@KINDS
def test_a_file_system_of_fsspecs(kind, tmp_path):
    system = fsspec.filesystem("memory")
    system.put(str(shards(kind, tmp_path, [2, 3])), root := f"/{tmp_path.name}", recursive=True)
    for source in (root, f"{root}/*.{kind}"):
        assert checked_labels(Loader(source, batch_size=2, filesystem=system)) == list(range(5))


class Ranges(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        with open(self.translate_path(self.path), "rb") as file:
            data = file.read()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}")
        self.send_header("Content-Length", str(len(data[first : last + 1])))
        self.end_headers()
        self.wfile.write(data[first : last + 1])

    def log_message(self, *_):
        pass


@KINDS
def test_shards_on_the_web_have_no_date_and_are_still_told_apart(kind, tmp_path):
    handler = functools.partial(Ranges, directory=shards(kind, tmp_path, [2, 3]))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        source = f"http://127.0.0.1:{server.server_port}/{{000..001}}.{kind}?token=made-up"
        assert checked_labels(Loader(source, batch_size=2)) == list(range(5))
        shutil.copyfile(tmp_path / f"000.{kind}", tmp_path / f"001.{kind}")
        assert column(Loader(source, batch_size=2)) == [0, 1, 0, 1]
        server.shutdown()


@KINDS
def test_a_busy_store_is_waited_for_and_a_closed_one_is_no_bad_row(kind, tmp_path, s3, store, monkeypatch):  # noqa: F811
    folder = files.locate(upload(shards(kind, tmp_path, [2, 3]), s3("in")))[1]
    keys = {"access_key": "dummy", "secret_key": "secret", "region": "us-east-1", "scheme": "http"}
    system = fs.S3FileSystem(**keys, endpoint_override=store.endpoint, retry_strategy=fs.AwsStandardS3RetryStrategy(1))
    pauses = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append))
    store.spoil(("GET",), "/001.", busy, times=4)
    assert checked_labels(Loader(folder, batch_size=2, filesystem=system)) == list(range(5))
    store.spoil(("GET",), "/001.", denied)
    with pytest.raises(Unreachable, match=f"001.{kind} cannot be read now"):
        column(Loader(folder, batch_size=2, filesystem=system, cache_dir=tmp_path / "other", on_error="skip"))


@pytest.mark.usefixtures("many")
@pytest.mark.parametrize("collate_fn", [None, len])
def test_evicted_copies_are_let_go(collate_fn, tmp_path):
    """One that is still mapped takes up its disk space."""
    source = shards("parquet", tmp_path / "in", [200] * 2, group=2)
    options = {"cache_dir": tmp_path / "cache", "cache_bytes": 40_000, "threads": 1}
    loader = Loader(source, batch_size=2, shuffle=True, seed=0, collate_fn=collate_fn, **options)
    assert len(list(loader)) == 200
    with open("/proc/self/maps") as maps:
        assert sum(str(tmp_path / "cache") in line for line in maps) < 80


@KINDS
@pytest.mark.usefixtures("many")
def test_a_progress_bar_waits_for_no_count(kind, tmp_path, uri, monkeypatch):
    source = uri(shards(kind, tmp_path / "in", [6] * 30))
    indexed = watch(monkeypatch, TarSource if kind == "tar" else ParquetSource, "_index")
    bar = tqdm(Loader(source, batch_size=4), file=io.StringIO())
    assert bar.total is None and len(indexed) == 1
    assert column(bar) == list(range(180))
    assert tqdm(Loader(source, batch_size=4), file=io.StringIO()).total == 45
