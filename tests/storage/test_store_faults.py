"""An object store that fails or stalls, and two writers on one of its paths."""

import itertools
import resource
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from pyarrow import fs

from preprocessors import Loader, files, storage
from preprocessors.files import retries
from preprocessors.storage.format.directory import Directory
from tests.loader.support import ids
from tests.storage.drawn import contents, encoded, open_source, pack, picture
from tests.storage.kills import what_opens
from tests.storage.stores import busy, denied

ROWS = [(encoded(picture(i)), i) for i in range(9)]
SMALL = {"shard_bytes": 2500, "threads": 1}
ONE_ATTEMPT = fs.AwsStandardS3RetryStrategy(max_attempts=1)


def remote_contents(uri):
    directory = Directory(uri)
    return {name: directory.read(name) for name in directory.sizes()}


@pytest.mark.parametrize("name", ["000001-", "tvprep.json"])
def test_a_failed_upload_keeps_the_older_dataset_and_resumes(store, uri, tmp_path, name):
    older = storage.describe(pack(ROWS[:1], uri))["fingerprint"]
    store.spoil(("PUT", "POST"), f"/{name}", denied)
    with pytest.raises(OSError, match=f"Cannot write {name}.*restore access") as caught:
        pack(ROWS, uri, overwrite=True, **SMALL)
    assert "secret" not in str(caught.value) and what_opens(uri, {older: "older"}) == "older"
    store.spoil(("PUT", "POST"), "/000000-", denied)  # It is there already.
    assert remote_contents(pack(ROWS, uri, overwrite=True, **SMALL)) == contents(pack(ROWS, tmp_path, **SMALL))


def test_passing_failures_are_retried(store, uri, tmp_path):
    store.spoil(("PUT", "POST"), ".arrow", busy, times=2)
    pack(ROWS, uri, **SMALL)
    store.spoil(("GET",), ".arrow", busy, times=2)
    assert ids(Loader(uri, batch_size=4, cache_dir=tmp_path)) == list(range(9))


@pytest.fixture
def outage(store, monkeypatch):
    """Answers requests for a file in one way, until tvprep itself has paused three times."""
    pauses = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append))

    def begin(methods, name, how=busy, lasts=3):
        pauses.clear()
        store.spoil(methods, name, lambda respond: how(respond) if len(pauses) < lasts else None)
        return pauses

    return begin


def test_a_store_that_is_busy_for_long_is_waited_for(outage, uri, tmp_path):
    system = fs.S3FileSystem(**fs.FileSystem.from_uri(uri)[0].__reduce__()[1][0] | {"retry_strategy": ONE_ATTEMPT})
    path = files.mount(files.locate(uri)[1], system)
    pauses = outage(("PUT", "POST"), "/000001-")
    pack(ROWS, path, **SMALL)
    assert len(pauses) == 3
    shard = files.join_uri(path, min(name for name in Directory(path).sizes() if name.endswith(".arrow")))
    for read in (
        lambda: ids(Loader(path, batch_size=4, cache_dir=tmp_path)),
        lambda: files.read_file(shard),
        lambda: files.RangeReader(shard).read(0, 6),
        lambda: not storage.verify(path),
    ):
        outage(("GET",), "/000000-")
        assert read() and len(pauses) == 3
    outage(("HEAD",), "/000000-", lasts=1000)
    with pytest.raises(OSError, match="cannot be read now"):
        files.read_file(shard)
    assert retries.PATIENCE <= sum(pauses) < 1.2 * retries.PATIENCE


def test_rays_list_of_passing_errors_counts_too(ray_cluster, outage, uri, monkeypatch):
    manifest = files.join_uri(pack(ROWS[:1], uri), "tvprep.json")
    monkeypatch.setattr(ray_cluster.data.DataContext.get_current(), "retried_io_errors", ["(", "ACCESS_DENIED"])
    pauses = outage(("GET",), "tvprep.json", denied)
    assert files.read_file(manifest) and len(pauses) == 3


@pytest.mark.parametrize(("method", "name"), [("PUT", ".arrow"), ("DELETE", ".resume-")])
def test_requests_for_several_shards_are_under_way_together(store, uri, method, name):
    second, count, met = threading.Event(), itertools.count(), []

    def hold_the_first(respond):
        met.append(second.set() if next(count) else second.wait(2))

    store.spoil((method,), name, hold_the_first)
    assert storage.describe(pack(ROWS, uri, **SMALL))["shards"] > 2 and True in met


@pytest.mark.parametrize("methods", [("GET",), ("GET", "HEAD")])
def test_a_failed_download_is_an_error_and_no_skipped_row(store, uri, tmp_path, methods):
    loader = Loader(pack(ROWS, uri, **SMALL), batch_size=2, cache_dir=tmp_path, on_error="skip")
    store.spoil(methods, "/000001-", denied)
    for attempt in (lambda: list(loader), lambda: open_source(uri).column("label")):
        with pytest.raises(OSError, match=r"Cannot fetch the shard .*000001-.*Restore access"):
            attempt()
    store.mend()
    assert ids(loader) == list(range(9)) and not loader.skipped


def test_an_outage_skips_no_loose_file(store, uri):
    system, folder = files.locate(uri)
    for data, number in ROWS[:4]:
        with system.open_output_stream(f"{folder}/{number}.jpg") as file:
            file.write(data)
    loader = Loader(uri, batch_size=4, on_error="skip")
    store.spoil(("GET", "HEAD"), "/2.jpg", denied)
    with pytest.raises(OSError, match=r"2\.jpg cannot be read now"):
        list(loader)
    store.mend()
    system.delete_file(f"{folder}/1.jpg")
    assert ids(loader) == [0, 2, 3] and loader.skipped == 1


def test_a_stalled_download_is_given_up_and_tried_again(store, uri, tmp_path):
    source = open_source(pack(ROWS, uri, **SMALL), cache_dir=tmp_path)
    store.spoil(("GET",), ".arrow", lambda respond: stalls.append(1) or store.stall(respond), times=1)
    stalls = []
    assert bytes(source.read(np.array([0])).images["image"].files[0]) == ROWS[0][0] and stalls


def test_a_full_cache_disk_says_so(s3, tmp_path):
    source = open_source(pack([{"image": ROWS[0][0], "blob": bytes(1 << 22)}], s3("x")), cache_dir=tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cache .* is out of space"):
            source.read(np.array([0]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert source.read(np.array([0])).columns["blob"] == [bytes(1 << 22)]


def test_the_later_of_two_writers_takes_over(s3, tmp_path):
    class Interrupted(list):
        def __getitem__(self, i):
            if i == 36:  # none of the rows that are tried beforehand
                pack(ROWS[::-1], s3("x"), **SMALL)
            return super().__getitem__(i)

    with pytest.raises(FileExistsError, match="Another process"):
        pack(Interrupted(ROWS * 5), s3("x"), **SMALL)
    assert contents(pack(ROWS[::-1], tmp_path, **SMALL)).items() <= remote_contents(s3("x")).items()


def test_a_stalled_manifest_does_not_replace_a_later_writers(store, uri):
    def meanwhile(respond):
        store.mend()
        pack(ROWS[:2], uri)

    store.spoil(("PUT", "POST"), "/tvprep.json", meanwhile)
    with pytest.raises(FileExistsError, match="Another process"):
        pack(ROWS, uri, **SMALL)
    assert storage.describe(uri)["rows"] == 2 and len(remote_contents(uri)) == 2


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_writer_runs_before_each_request_of_the_first(tmp_path, monkeypatch, overwrite):
    """On a folder that passes for an object store, since so many runs would take moto minutes.

    With `overwrite`, the second restores the dataset that the first replaces, and so needs the shards that it removes.
    """
    first, second = ROWS[:4], ROWS[4:8]
    system = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    names = {
        storage.describe(pack(rows, tmp_path / name, **SMALL))["fingerprint"]: name
        for name, rows in (("first", first), ("second", second))
    }

    (tmp_path / "empty").mkdir()

    def write(name, rows):
        try:
            pack(rows, str(moment), filesystem=system, overwrite=overwrite, **SMALL)
            finished.append(name)
        except (FileExistsError, storage.DatasetError):  # the second if it is replaced while it describes its result
            pass

    def counted(request):
        def counting(*arguments, **options):
            if next(requests) == moment:
                write("second", second)
            return request(*arguments, **options)

        return counting

    for request in ("sizes", "has", "_upload", "copy", "delete"):
        monkeypatch.setattr(Directory, request, counted(getattr(Directory, request)))
    for moment in itertools.count():
        shutil.copytree(tmp_path / ("second" if overwrite else "empty"), tmp_path / str(moment))
        requests, finished = itertools.count(), []
        write("first", first)
        if next(requests) <= moment:
            break
        opened = what_opens(tmp_path / str(moment), names)
        assert opened in finished and (opened == "second" or moment < 5 or "second" not in finished)
        assert finished and (overwrite or len(finished) == 1)
    assert moment > 20
