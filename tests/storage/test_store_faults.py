"""An object store that fails or stalls, and two writers on one of its paths."""

import itertools
import resource
import shutil

import numpy as np
import pytest
from pyarrow import fs

from preprocessors import Loader, files, storage
from preprocessors.storage.format.directory import Directory
from tests.loader.support import ids
from tests.storage.drawn import contents, encoded, open_source, pack, picture
from tests.storage.kills import what_opens
from tests.storage.stores import busy, denied

ROWS = [(encoded(picture(i)), i) for i in range(9)]
SMALL = {"shard_bytes": 2500, "threads": 1}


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
            if i == 35:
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
