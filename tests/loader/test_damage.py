"""Datasets and states that are damaged or forged, before or while they are read."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import BadRowError, Loader, codecs, storage
from preprocessors.storage import DatasetError
from preprocessors.storage.format.columns import IMAGE, IMAGE_FILE, Column
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.manifest import Manifest
from preprocessors.storage.format.shards import ShardReader, write_shard
from preprocessors.storage.reading.changes import ChangeWatch
from tests.loader.support import ids, packed, pixels, saved, take
from tests.pictures import encoded, noise, on_tensor, train
from tests.storage.drawn import flip_byte_of, open_source, shards

PHOTOS = [encoded(noise(120, 160, seed=i), "JPEG") for i in range(12)]


def write_over(shard, data):
    with open(shard, "r+b") as file:
        file.write(data)


def flip_keeping_the_time(shard, other):
    before = shard.stat()
    write_over(shard, shard.read_bytes().replace(np.int64(LABEL).tobytes(), bytes(8)))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


LABEL = 0x0123456789
CHANGES = {
    "copied over": lambda shard, other: shutil.copyfile(other, shard),
    "written over": lambda shard, other: write_over(shard, other.read_bytes()),
    "renamed over": lambda shard, other: os.replace(shutil.copy(other, f"{other}.copy"), shard),
    "one label": flip_keeping_the_time,
    "cut by a byte": lambda shard, _: os.truncate(shard, shard.stat().st_size - 1),
    "emptied": lambda shard, _: os.truncate(shard, 0),
}


@pytest.fixture
def twins(tmp_path):
    """Two shards of one size."""
    return shards(packed([(noise(40, 40, seed=i), LABEL + i) for i in range(8)], tmp_path, raw=True, shard_bytes=19000))


@pytest.fixture
def no_looks(monkeypatch):
    """As in a loop too fast to look at every batch's shards."""
    monkeypatch.setattr(ChangeWatch, "has_looks_left", lambda _: False)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("last", [None, on_tensor(torch.neg)])
def test_a_shard_that_changes_between_passes_is_refused_by_name(tmp_path, twins, no_looks, change, last):
    loader, whole = Loader(tmp_path, last, batch_size=2, on_error="skip"), twins[0].read_bytes()
    expected = pixels(loader)
    CHANGES[change](*twins)
    with pytest.raises(DatasetError, match=f"{twins[0].name} was cut off or written over"):
        next(iter(loader))
    twins[0].unlink()
    twins[0].write_bytes(whole)
    assert pixels(loader) == expected


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_reads_is_noticed(tmp_path, twins, change):
    source = open_source(tmp_path)
    source.read(np.arange(8))
    CHANGES[change](*twins)
    with pytest.raises(DatasetError, match="written over"):
        source.read(np.arange(8))


def test_another_shards_rows_are_never_given(tmp_path, twins, no_looks):
    source = open_source(tmp_path)
    source.read(np.arange(8))
    CHANGES["written over"](*twins)
    with pytest.raises(DatasetError, match="written over"):
        source.read(np.arange(8))


def test_a_shard_that_is_only_touched_linked_or_removed_goes_on_serving(tmp_path, twins):
    loader = Loader(tmp_path, batch_size=2)
    expected = pixels(loader)
    for harmless in (os.utime, lambda shard: os.link(shard, tmp_path / "backup"), os.remove):
        harmless(twins[0])
        assert pixels(loader) == expected


def test_a_cut_while_verifying_is_reported(tmp_path, monkeypatch):
    (shard,), damaged = shards(packed(PHOTOS, tmp_path)), ShardReader.damaged
    monkeypatch.setattr(ShardReader, "damaged", lambda *arguments: os.truncate(shard, 0) or damaged(*arguments))
    (problem,) = storage.verify(tmp_path, progress=False)
    assert f"{shard.name} was cut off" in problem


def test_bus_errors_are_left_to_the_program(tmp_path, twins):
    (tmp_path / "other").write_bytes(bytes(9000))
    script = f"""
import faulthandler, os, numpy, preprocessors
loader = preprocessors.Loader({str(tmp_path)!r}, batch_size=1)
list(loader)
faulthandler.enable()
os.truncate({str(twins[0])!r}, 0)
try:
    list(loader)
except preprocessors.storage.DatasetError:
    print("refused", flush=True)
other = numpy.memmap("other")
os.truncate("other", 0)
other.sum()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100, cwd=tmp_path)
    assert run.returncode == -signal.SIGBUS and "Fatal Python error: Bus error" in run.stderr
    assert run.stdout == "refused\n"


def test_a_damaged_seek_index_is_a_bad_row(tmp_path):
    flip_byte_of(packed(PHOTOS, tmp_path), codecs.build_index(PHOTOS[3]))
    with pytest.raises(BadRowError, match=r"Row 3 .*damaged"):
        list(Loader(tmp_path, train(), batch_size=4))
    assert ids(Loader(tmp_path, train(), batch_size=4, on_error="skip")) == [0, 1, 2, *range(4, 12)]


@pytest.mark.parametrize("file", [PHOTOS[0], encoded(noise(120, 160))], ids=["JPEG", "PNG"])
def test_a_forged_size_leads_no_kernel_out_of_the_picture(tmp_path, file):
    columns = [Column("image", IMAGE, IMAGE_FILE)]
    cell = {"data": file, "index": codecs.build_index(file) or b"", "header": (4000, 4000, 1)}
    shard = write_shard(Directory(tmp_path), "0", columns, [pa.array([cell], IMAGE_FILE.type)])
    (tmp_path / "tvprep.json").write_bytes(Manifest(columns, [shard], None, {}).to_json())
    with pytest.raises(BadRowError, match="smaller than the size that was stored"):
        list(Loader(tmp_path, v2.CenterCrop(4), batch_size=1))


def test_opening_a_dataset_or_a_state_runs_none_of_its_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    class Unpickling(pa.ExtensionType):  # as some libraries' types do
        def __init__(self):
            super().__init__(pa.binary(), "tests.unpickling")

        def __arrow_ext_serialize__(self):
            return pickle.dumps(Trap())

        @classmethod
        def __arrow_ext_deserialize__(cls, storage_type, serialized):
            return pickle.loads(serialized) or cls()

    path = packed([{"image": PHOTOS[0], "blob": pickle.dumps(Trap())}], tmp_path / "data")
    loader = Loader(path, batch_size=1)
    loader.load_state_dict(saved(loader) | {"extra": pickle.dumps(Trap())})
    assert take(loader, 1)[0]["blob"] == [pickle.dumps(Trap())]

    (shard,), table = shards(path), pa.table({"image": Unpickling().wrap_array(pa.array([b""]))})
    shard.unlink()
    with pa.ipc.new_file(shard, table.schema) as writer:
        writer.write(table)
    manifest = json.loads((path / "tvprep.json").read_text())
    manifest["shards"][0]["bytes"] = shard.stat().st_size
    (path / "tvprep.json").write_text(json.dumps(manifest))
    pa.register_extension_type(Unpickling())
    try:
        with pytest.raises(DatasetError, match="extension type"):
            list(Loader(path, batch_size=1))
        assert not (tmp_path / "sprung").exists()
        pa.ipc.open_file(shard).read_all()
        assert (tmp_path / "sprung").exists()
    finally:
        pa.unregister_extension_type("tests.unpickling")
