import errno
import itertools
import multiprocessing
import os
import resource
import signal
import stat

import pytest

from preprocessors import storage
from preprocessors.storage import DatasetError
from preprocessors.storage.writing import rows as writing
from tests.storage.drawn import class_folder, contents, encoded, open_source, pack, picture, read_all, shards
from tests.storage.kills import kill_writers, what_opens

FILES = [encoded(picture(i)) for i in range(60)]
SMALL = {"shard_bytes": 4000, "threads": 1}


class Failing:
    """`FILES` with labels, calling `fail` on reaching row 50."""

    def __init__(self, fail=lambda: None, files=FILES):
        self.fail, self.files = fail, files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, i):
        if i == 50:
            self.fail()
        return self.files[i], i


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def prepared(monkeypatch):
    """The images that have been prepared, as opposed to found in a finished shard."""
    seen, original = [], writing.to_image_cell
    monkeypatch.setattr(writing, "to_image_cell", lambda image, options: seen.append(image) or original(image, options))
    return seen


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_writer_leaves_no_dataset_and_resumes(tmp_path, prepared):
    whole = contents(pack(Failing(), tmp_path / "whole", **SMALL))
    source = Failing(lambda: os.kill(os.getpid(), signal.SIGKILL))
    writer = multiprocessing.get_context("fork").Process(target=pack, args=(source, tmp_path / "out"), kwargs=SMALL)
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    with pytest.raises(DatasetError, match="did not finish"):
        open_source(tmp_path / "out")
    prepared.clear()
    assert contents(pack(Failing(), tmp_path / "out", **SMALL)) == whole
    assert FILES[0] not in prepared and FILES[-1] in prepared


@pytest.mark.parametrize(
    ("files", "options"), [([*FILES[:7], *FILES[:6:-1]], {}), (FILES[:12], {}), (FILES, {"raw": True})]
)
def test_resuming_notices_other_rows_or_options(tmp_path, files, options):
    with pytest.raises(KeyboardInterrupt):
        pack(Failing(interrupt), tmp_path / "out", **SMALL)
    for name in ("out", "fresh"):
        pack(Failing(files=files), tmp_path / name, **SMALL, **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_resuming_notices_a_changed_file(tmp_path):
    paths = class_folder(tmp_path / "in", 20)
    paths[19].write_bytes(b"")
    with pytest.raises(ValueError, match="Row 19"):
        pack(tmp_path / "in", tmp_path / "out", **SMALL)
    paths[19].write_bytes(FILES[0])
    paths[1].write_bytes(FILES[1])
    files = read_all(pack(tmp_path / "in", tmp_path / "out", **SMALL)).images["image"].files
    assert [bytes(file) for file in files] == [path.read_bytes() for path in paths]


def test_an_older_dataset_survives_until_the_new_one_is_whole(tmp_path):
    old = open_source(pack(FILES[:3], tmp_path / "out"))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pack(Failing(), tmp_path / "out")
    with pytest.raises(KeyboardInterrupt):
        pack(Failing(interrupt), tmp_path / "out", overwrite=True, **SMALL)
    assert open_source(tmp_path / "out").fingerprint == old.fingerprint
    assert storage.verify(tmp_path / "out", progress=False) == []
    pack(Failing(), tmp_path / "out", overwrite=True, **SMALL)
    assert contents(tmp_path / "out") == contents(pack(Failing(), tmp_path / "fresh", **SMALL))


def test_a_full_disk_keeps_the_older_dataset(tmp_path):
    before = contents(pack(FILES[:3], tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Cannot write .*Make room"):
            pack([{"image": FILES[0], "blob": bytes(1 << 23)}], tmp_path, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_a_second_writer_is_turned_away(tmp_path):
    def second_writer():
        with pytest.raises(FileExistsError, match="Another process"):
            pack(FILES, tmp_path)

    assert len(open_source(pack(Failing(second_writer), tmp_path, **SMALL))) == 60


def test_other_files_are_never_touched(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match=r"notes\.txt"):
            pack(FILES, path, overwrite=True)
    assert contents(tmp_path) == {"notes.txt": b"mine"}


def test_a_cut_or_missing_shard_is_refused_by_name(tmp_path):
    first, second, *_ = shards(pack(FILES, tmp_path, **SMALL))
    second.write_bytes(second.read_bytes()[:-1])
    with pytest.raises(DatasetError, match=f"{second.name} is cut off"):
        open_source(tmp_path)
    first.unlink()
    missing, cut = storage.verify(tmp_path, progress=False)
    assert f"{first.name} is missing" in missing and f"{second.name} is cut off" in cut


@pytest.mark.filterwarnings("ignore:.*fork")
def test_kills_at_random_moments(tmp_path):
    assert kill_writers(tmp_path, 6).total() == 6


def test_ctrl_c_stops_a_writer_and_frees_its_folder(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        pack(Failing(lambda: signal.raise_signal(signal.SIGINT)), tmp_path / "out", **SMALL)
    assert what_opens(tmp_path / "out", {}) == "nothing"
    assert contents(pack(Failing(), tmp_path / "out", **SMALL)) == contents(pack(Failing(), tmp_path / "new", **SMALL))


def test_the_disk_fills_at_each_file_in_turn(tmp_path, monkeypatch):
    whole, sync = contents(pack(FILES[:12], tmp_path / "whole", **SMALL)), os.fsync

    def sync_while_there_is_room(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    for files in range(2 * len(whole) - 1):  # each shard has a receipt
        out, room = tmp_path / str(files), iter(range(files))
        older = storage.describe(pack(FILES[20:22], out))["fingerprint"]
        with monkeypatch.context() as patch, pytest.raises(OSError, match="Make room") as caught:
            patch.setattr(os, "fsync", sync_while_there_is_room)
            pack(FILES[:12], out, overwrite=True, **SMALL)
        assert caught.value.errno == errno.ENOSPC and what_opens(out, {older: "older"}) == "older"
        assert contents(pack(FILES[:12], out, overwrite=True, **SMALL)) == whole


@pytest.mark.filterwarnings("ignore:.*fork")
def test_of_writers_that_start_together_one_makes_the_dataset(tmp_path):
    context, parts = multiprocessing.get_context("fork"), [FILES[i : i + 20] for i in range(0, 60, 20)]
    wholes = [contents(pack(part, tmp_path / str(i), **SMALL)) for i, part in enumerate(parts)]
    barrier = context.Barrier(len(parts))

    def write(part):
        barrier.wait()
        try:
            pack(part, tmp_path / "out", **SMALL)
        except FileExistsError:
            os._exit(7)

    writers = [context.Process(target=write, args=(part,)) for part in parts]
    for step, writer in itertools.product((context.Process.start, context.Process.join), writers):
        step(writer)
    codes = [writer.exitcode for writer in writers]
    assert sorted(codes) == [0, 7, 7] and contents(tmp_path / "out") == wholes[codes.index(0)]


def test_a_damaged_receipt_is_ignored(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        pack(Failing(interrupt), tmp_path / "out", **SMALL)
    receipt = tmp_path / "out/.resume-000001"
    receipt.write_text(receipt.read_text().replace('"stop"', '"stoq"'))
    assert contents(pack(Failing(), tmp_path / "out", **SMALL)) == contents(pack(Failing(), tmp_path / "new", **SMALL))
