"""Secrets in URIs, callers' file systems, HTTP, and whose fault an unreadable file is."""

import base64
import json
import logging
import pickle
import shutil
import socket
import threading
import traceback
import uuid

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs
from torchvision.transforms import v2
from werkzeug.serving import make_server
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

from preprocessors import BadRowError, Loader, Mask, Pipeline, files, storage
from preprocessors.errors import BadImage, Unreachable
from preprocessors.files import retries, stores, web
from tests.loader.support import ids, pixels
from tests.pictures import class_folder, encoded, noise, on_tensor
from tests.storage.drawn import contents, pack
from tests.storage.stores import upload

NODE = socket.gethostname()


@pytest.fixture
def folder(tmp_path):
    return class_folder(tmp_path / "photos", 6)


@pytest.mark.parametrize(
    ("uri", "public"),
    [
        ("s3://key:secret@bucket/a.jpg?region=x", "s3://bucket/a.jpg?region=x"),
        ("s3://key:12/sec+ret@bucket/a@2x.jpg", "s3://bucket/a@2x.jpg"),
        ("s3://key:s@ecret@bucket", "s3://bucket"),
        ("s3://key:se?cret@bucket", "s3://bucket"),
        ("abfs://box@account.dfs.core.windows.net/a?sig=secret", "abfs://box@account.dfs.core.windows.net/a"),
        ("https://secret@host:8080/a@2x.jpg?Signature=secret", "https://host:8080/a@2x.jpg"),
        ("http://[::1]:80/a:b@c.jpg", "http://[::1]:80/a:b@c.jpg"),
        ("/a:b@c?.jpg", "/a:b@c?.jpg"),
    ],
)
def test_what_others_may_see_of_a_path(uri, public):
    assert files.public(uri) == files.public(files.mount(uri)) == public
    assert "ret" not in files.mount(uri) + files.shown(uri)


@pytest.mark.parametrize("secret", ["hunter2", "hun/ter2+"])
def test_a_secret_opens_the_store_and_shows_nowhere(store, uri, folder, tmp_path, caplog, secret):
    uri = upload(folder, uri).replace(":secret@", f":{secret}@")
    files.locate(uri)[0].open_output_stream(f"{files.locate(uri)[1]}/class0/empty.jpg").close()
    manifest = tmp_path / "list.csv"
    manifest.write_text(f"path\n{files.join_uri(uri, 'class0/0000.jpg')}\n")
    caplog.set_level(logging.DEBUG, "tvprep")
    seen = []
    for number, source in enumerate((uri, manifest)):
        loader = Loader(source, on_tensor(torch.clone) if number else None, batch_size=8, on_error="skip")
        (batch,) = loader
        assert batch["path"][0] == files.join_uri(uri, "class0/0000.jpg").replace(f"dummy:{secret}@", "")
        seen += [batch, loader.state_dict(), contents(pack(source, tmp_path / str(number), on_error="skip"))]
    with pytest.raises(BadRowError, match=r"empty\.jpg") as caught:
        list(Loader(uri, batch_size=8))
    assert "ter2" not in repr([seen, caplog.text, traceback.format_exception(caught.value)])


@pytest.mark.parametrize("uri", ["nope://key:hunter2@host/a.jpg", "nope://host/a b.jpg?sig=hunter2"])
def test_an_unsupported_scheme_is_no_bad_row(uri):
    for attempt in (lambda: Pipeline(None, on_error="skip")([uri]), lambda: Loader(uri, batch_size=1)):
        with pytest.raises(Unreachable, match=NODE) as caught:
            attempt()
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.fixture(params=["subtree", "fsspec", "s3", "s3 by URI"])
def place(request, folder):
    """A file system, and the path of the photos in it."""
    if request.param == "subtree":
        return fs.SubTreeFileSystem(str(folder.parent), fs.LocalFileSystem()), "photos"
    if request.param == "fsspec":
        memory, path = fsspec.filesystem("memory"), f"{uuid.uuid4().hex}/photos"
        memory.put(str(folder), path, recursive=True)
        return memory, f"memory://{path}"
    system, path = files.locate(upload(folder, request.getfixturevalue("uri")))
    return system, path if request.param == "s3" else f"s3://{path}"


def test_every_local_reader_takes_a_filesystem(place, folder, tmp_path):
    (system, path), expected = place, pixels(Loader(folder, batch_size=4))
    options = {"batch_size": 4, "filesystem": system, "cache_dir": tmp_path / "cache"}
    loader = Loader(path, on_tensor(torch.clone), **options)
    assert pixels(loader) == expected and loader.classes == ["class0", "class1", "class2"]

    paths = next(iter(loader))["path"]
    assert paths[0].lstrip("/") == f"{path.rpartition('://')[2]}/class0/0000.jpg"
    assert [image.numpy().tobytes() for image in Pipeline(None, filesystem=system)(paths)] == [
        data for _, data in expected[:4]
    ]

    for source, target in ((path, f"{path}-a"), (folder.as_uri(), f"{path}-b"), (path, (tmp_path / "c").as_uri())):
        pack(source, target, filesystem=system, shard_bytes=2000)
        assert pixels(Loader(target, **options)) == expected
        assert storage.verify(target, progress=False, filesystem=system) == []


def test_a_loader_refuses_a_filesystem_that_it_would_not_use():
    with pytest.raises(ValueError, match="filesystem= holds a source that is a path"):
        Loader([("a.jpg", 0)], batch_size=1, filesystem=fsspec.filesystem("memory"))


def test_two_filesystems_with_one_path_stay_apart(tmp_path):
    systems = [fs.SubTreeFileSystem(str(class_folder(tmp_path / str(n), n)), fs.LocalFileSystem()) for n in (3, 6)]
    loaders = [Loader("", batch_size=8, filesystem=system) for system in systems]
    assert [pixels(loader) for loader in loaders] == [pixels(Loader(tmp_path / n, batch_size=8)) for n in "36"]


def test_a_filesystem_holds_a_manifests_files_and_masks(folder):
    (folder / "mask.png").write_bytes(encoded(noise(24, 32)[..., 0]))
    (folder / "list.csv").write_text("path,mask\nclass0/0000.jpg,mask.png\n/photos/class0/0000.jpg,mask.png\n")
    system, flip = fs.SubTreeFileSystem(str(folder.parent), fs.LocalFileSystem()), v2.RandomHorizontalFlip(1)
    options = {"filesystem": system, "targets": {"mask": Mask()}}
    (batch,) = Loader("photos/list.csv", flip, batch_size=2, **options)
    (sample,) = Pipeline(flip, **options)([{"image": "photos/class0/0000.jpg", "mask": "photos/mask.png"}])
    for mask in (*batch["mask"], sample["mask"]):
        assert mask.tolist() == noise(24, 32)[:, ::-1, 0].tolist()


def test_pickles_for_other_processes_take_the_mount_along(uri, folder, monkeypatch):
    system, path = files.locate(upload(folder, uri))
    pickled = pickle.dumps((Loader(uri, batch_size=4), Pipeline(None, filesystem=system)))
    monkeypatch.setattr(stores, "_mounts", {})
    loader, pipe = pickle.loads(pickled)
    assert ids(loader) == list(range(6)) and len(pipe([f"{path}/class0/0000.jpg"])) == 1
    with pytest.raises(TypeError, match="filesystem must be"):
        Loader(folder, batch_size=1, filesystem="s3")


@pytest.mark.parametrize("last", [None, on_tensor(torch.clone)])
@pytest.mark.parametrize("leaves_a_mount_point", [False, True])
def test_a_folder_that_goes_away_is_no_bad_row(folder, tmp_path, last, leaves_a_mount_point):
    loader = Loader(folder, last, batch_size=2, on_error="skip")
    shutil.rmtree(folder / "class1")
    assert ids(loader) == [0, 1, 4, 5]
    folder.rename(tmp_path / "elsewhere")
    if leaves_a_mount_point:
        folder.mkdir()
    with pytest.raises(Unreachable, match=f"{folder} is missing, empty or closed on {NODE}"):
        list(loader)


def test_pack_skips_no_row_for_an_outage(folder, tmp_path):
    class Remote(list):
        def __getitem__(self, i):
            return files.read_file(super().__getitem__(i)), i

    paths = [folder / "class0/0000.jpg", "nope://host/a.jpg"]
    for rows in (Remote(paths), [{"image": path} for path in paths]):
        with pytest.raises(Unreachable):
            pack(rows, tmp_path / "out", on_error="skip")


def test_a_pass_in_which_every_row_is_skipped_fails(folder):
    with pytest.raises(BadRowError, match=f"Every row was skipped.*{NODE}.*max_pixels"):
        list(Loader(folder, batch_size=4, on_error="skip", max_pixels=10))
    loader = Loader(folder, batch_size=1, on_error="skip", max_pixels=24 * 32, indices=[0, 1])
    states = [json.dumps(loader.state_dict()) for _ in loader]
    loader.load_state_dict(json.loads(states[0]))
    assert ids(loader) == []  # The rest of a pass may well be bad rows alone.


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Serves `tmp_path` at `url`, after giving each of `faults` in turn."""

    @Request.application
    def app(request):
        app.requests.append(request)
        if app.faults:
            return app.faults.pop(0)
        path = tmp_path / request.path[1:]
        return send_file(path, request.environ) if path.is_file() else Response(status=404)

    monkeypatch.setattr(web, "_PAUSES", (0, 0, 0))
    monkeypatch.setattr(retries, "PATIENCE", 0)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app.server = server = make_server("127.0.0.1", 0, app, threaded=True)
    app.url, app.faults, app.requests = f"http://127.0.0.1:{server.port}", [], []
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield app
    server.shutdown()
    server.server_close()


def test_files_manifests_and_packs_are_read_over_http(site, folder, tmp_path):
    expected = pixels(Loader(folder, batch_size=4))
    (folder / "class0/0000.jpg").rename(folder / "class0/0 é.jpg")
    names = [str(path.relative_to(tmp_path)) for path in sorted(folder.glob("*/*"))]
    (tmp_path / "relative.csv").write_text("\n".join(["path", *names]))
    (tmp_path / "urls.csv").write_text("\n".join(["path", *(f"{site.url}/{name}" for name in [*names, "gone.jpg"])]))
    pack(folder, tmp_path / "packed", shard_bytes=2000)
    options = {"batch_size": 4, "on_error": "skip", "cache_dir": tmp_path / "cache"}
    for source in (tmp_path / "urls.csv", f"{site.url}/relative.csv", f"{site.url}/packed"):
        assert pixels(Loader(source, **options)) == expected
    assert sorted(pixels(Loader(f"{site.url}/packed", shuffle=True, cache_bytes=4000, **options))) == expected


def test_passing_http_failures_are_retried_and_lasting_ones_fail(site, folder):
    url, data = f"{site.url}/photos/class0/0000.jpg", (folder / "class0/0000.jpg").read_bytes()
    cut = Response(iter([data[:99]]), headers={"Content-Length": len(data), "Connection": "close"})
    site.faults += [Response(status=503), cut, Response(status=429)]
    assert files.read_file(url) == data
    for status, count, kind in ((404, 1, BadImage), (400, 1, BadImage), (403, 1, Unreachable), (500, 4, Unreachable)):
        site.faults += [Response(status=status)] * count
        with pytest.raises(kind):
            files.read_file(url)
        assert not site.faults
    site.server.shutdown()
    site.server.server_close()
    with pytest.raises(Unreachable, match=NODE):
        Pipeline(None, on_error="skip")([url])


def test_on_the_open_web_a_host_that_fails_is_its_rows_fault(site, folder):
    url, pipe = f"{site.url}/photos/class0/0000.jpg", Pipeline(None, filesystem="web", on_error="skip")
    for status, attempts in (403, 1), (401, 1), (503, 2):
        site.faults += [Response(status=status)] * attempts
        assert len(pipe([url, url, folder / "class0/0000.jpg"])) == 2 and not site.faults
    site.faults += [Response(status=407), Response(status=403)]
    with pytest.raises(Unreachable, match="407"):  # This machine's proxy is no row's fault.
        pipe([url])
    with pytest.raises(Unreachable, match=r"403.*filesystem='web'"):
        Pipeline(None, on_error="skip")([url])
    with pytest.raises(ValueError, match="is for the addresses"):
        Loader(folder, batch_size=1, filesystem="web")


def test_fsspec_reads_over_http_too_and_its_outage_is_no_bad_row(site, folder, tmp_path):
    system = fsspec.filesystem("http")
    pack(folder, tmp_path / "packed")
    served = Loader(f"{site.url}/packed", batch_size=4, filesystem=system, cache_dir=tmp_path / "cache")
    assert pixels(served) == pixels(Loader(folder, batch_size=4))
    for given in system, None:
        with pytest.raises(ValueError, match="cannot be listed over HTTP"):
            Loader(f"{site.url}/photos", batch_size=4, filesystem=given)
    pipe, url = Pipeline(None, filesystem=system, on_error="skip"), f"{site.url}/photos/class0/0000.jpg"
    assert len(pipe([url, f"{site.url}/gone.jpg"])) == 1
    site.faults += [Response(status=503)] * 2
    with pytest.raises(Unreachable, match="HTTP status 503"):
        pipe([url])


def test_a_filesystem_that_a_pickle_left_behind_is_no_bad_row(folder, monkeypatch):
    system = fs.SubTreeFileSystem(str(folder), fs.LocalFileSystem())
    pipe = Pipeline(None, filesystem=str(files.root_of(system)), on_error="skip")
    assert len(pipe(["class0/0000.jpg", "gone.jpg"])) == 1
    monkeypatch.setattr("preprocessors.files.stores._mounts", {})
    assert len(pipe([folder / "class0/0000.jpg"])) == 1
    with pytest.raises(Unreachable, match=r"file system that holds class0/0000\.jpg. Pass it as filesystem="):
        pipe(["class0/0000.jpg"])


def test_a_web_password_goes_to_its_own_server_only(site, folder):
    url = f"{site.url}/old%2Fname?sig=hunter2".replace("//", "//me:hunter2@")
    site.faults.append(Response(status=302, headers={"Location": "/photos/gone.jpg"}))
    with pytest.raises(BadImage) as caught:
        files.read_file(url)
    first, redirected = site.requests
    assert first.headers["Authorization"] == f"Basic {base64.b64encode(b'me:hunter2').decode()}"
    assert first.environ["RAW_URI"] == "/old%2Fname?sig=hunter2" and "Authorization" not in redirected.headers
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_server_that_sends_less_than_a_range_loses_no_bytes(site, tmp_path):
    (tmp_path / "file").write_bytes(data := bytes(range(100)))
    site.faults.append(Response(data[10:14], 206, {"Content-Range": "bytes 10-13/100"}))
    assert files.RangeReader(f"{site.url}/file").read(10, 30) == data[10:30]


def test_a_server_that_ignores_ranges_gives_no_other_bytes(site):
    data, reader = bytes(range(100)), files.RangeReader(f"{site.url}/file")
    site.faults += [Response(iter([data])), Response(iter([data]))]  # of no stated length
    assert reader.read(0, 30) == data[:30]
    with pytest.raises(OSError, match="does not send parts"):
        reader.read(10, 30)


@pytest.mark.parametrize("wrap", [lambda system: system, lambda system: fs.PyFileSystem(fs.FSSpecHandler(system))])
def test_an_outage_of_an_fsspec_store_is_no_bad_row(folder, wrap):
    class Flaky(LocalFileSystem):
        cachable = False

        def info(self, path, **options):
            if is_down and str(path).endswith("0000.jpg"):
                raise ConnectionResetError
            return super().info(path, **options)

        def _open(self, path, *arguments, **options):
            self.info(path)
            return super()._open(path, *arguments, **options)

    is_down = False
    loader = Loader(str(folder), batch_size=8, filesystem=wrap(Flaky()), on_error="skip")
    is_down = True
    with pytest.raises(Unreachable, match=NODE):
        list(loader)
    is_down = False
    (folder / "class0/0000.jpg").unlink()
    assert ids(loader) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("before", [" ", "simplecache::"])
def test_a_uri_that_is_taken_for_a_local_path_keeps_its_secret(before):
    with pytest.raises(BadImage, match=f"{before}s3://bucket/a.jpg does not exist") as caught:
        files.read_file(f"{before}s3://key:hunter2@bucket/a.jpg")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value, limit=0))
