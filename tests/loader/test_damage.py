"""Datasets and states that are damaged or forged, before or while they are read."""

import json
import os
import pickle
import random
import signal
import subprocess
import sys
import threading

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
from preprocessors.storage.format.shards import Shard, write_shard
from preprocessors.storage.reading import mapping
from tests.loader.support import ids, packed, pixels, saved, take
from tests.pictures import encoded, noise, train
from tests.storage.drawn import flip_byte_of, raw_images, shards

PHOTOS = [encoded(noise(120, 160, seed=i), "JPEG") for i in range(12)]
linux = pytest.mark.skipif(sys.platform != "linux", reason="bus errors are caught only on Linux")


@linux
@pytest.mark.parametrize("lost", [1, 5000, 1 << 30])
@pytest.mark.parametrize(
    "last, options", [(v2.Identity(), {}), (torch.neg, {}), (v2.Identity(), {"device": "cuda", "on_error": "skip"})]
)
def test_a_shard_that_is_cut_while_mapped_is_refused_by_name(tmp_path, lost, last, options):
    (shard,) = shards(packed(PHOTOS, tmp_path))
    loader = Loader(tmp_path, v2.Compose([v2.CenterCrop(4), last]), batch_size=1, threads=1, **options)
    batches = iter(loader)
    take(batches, 2)
    os.truncate(shard, max(0, shard.stat().st_size - lost))
    with pytest.raises(DatasetError, match=f"{shard.name} was cut off"):
        list(batches)


@linux
@pytest.mark.parametrize("lost", [1, 1 << 30])
def test_a_cut_between_reading_rows_and_using_them_is_noticed(tmp_path, lost):
    (shard,) = shards(packed(PHOTOS, tmp_path, raw=True))
    with pytest.raises(DatasetError, match="was cut off"), mapping.confirming_reads():
        rows = storage.open_source(tmp_path).read(np.arange(12))
        os.truncate(shard, max(0, shard.stat().st_size - lost))
        raw_images(rows.images["image"])


@linux
def test_a_cut_while_verifying_is_reported(tmp_path, monkeypatch):
    (shard,), damaged = shards(packed(PHOTOS, tmp_path)), Shard.damaged
    monkeypatch.setattr(Shard, "damaged", lambda *arguments: os.truncate(shard, 0) or damaged(*arguments))
    (problem,) = storage.verify(tmp_path, progress=False)
    assert f"{shard.name} was cut off" in problem


@linux
@pytest.mark.parametrize("raw", [False, True])
def test_copying_over_a_dataset_in_use_never_gives_wrong_pixels(tmp_path, raw):
    (shard,), rng = shards(packed(PHOTOS, tmp_path, raw=raw)), random.Random(0)
    options, whole = {"batch_size": 6, "seed": 0, "threads": 3, "on_error": "skip"}, shard.read_bytes()
    crop = v2.CenterCrop(100)
    expected = pixels(Loader(tmp_path, crop, **options))
    for _ in range(15):
        loader = Loader(tmp_path, crop, **options)
        copier = threading.Timer(rng.uniform(0, 0.004), shard.write_bytes, [whole])
        copier.start()
        try:
            while copier.is_alive():
                assert pixels(loader) == expected
            assert pixels(loader) == expected
        except DatasetError as error:
            assert shard.name in str(error)
        finally:
            copier.join()


@linux
def test_any_other_bus_error_still_ends_the_program(dataset, tmp_path):
    (tmp_path / "other").write_bytes(bytes(9000))
    script = f"""
import faulthandler, os, numpy, preprocessors
batches = iter(preprocessors.Loader({str(dataset)!r}, batch_size=1))
next(batches)
faulthandler.enable()
list(batches)
other = numpy.memmap("{tmp_path}/other")
os.truncate("{tmp_path}/other", 0)
other.sum()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100, cwd=tmp_path)
    assert run.returncode == -signal.SIGBUS and "Fatal Python error: Bus error" in run.stderr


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
