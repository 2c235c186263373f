import base64
import ctypes
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import xxhash

from preprocessors import Boxes, codecs, storage
from preprocessors.storage import DatasetError
from preprocessors.storage.format import native, shards
from preprocessors.storage.format.columns import IMAGE, CellType, Column
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.manifest import Manifest
from tests.storage import drawn
from tests.storage.annotated import TARGETS, assert_target_rows
from tests.storage.drawn import assert_mixed, decoded, mixed_rows, open_source, pack, raw_images, read_all

# Each was written by the first release that could. Never regenerate these: every later release must read them.
VERSION_1 = Path(__file__).parent / "version_1"


def test_version_1_files_and_columns():
    source = open_source(VERSION_1 / "files")
    rows = source.read(np.arange(7))
    assert (source.fingerprint, source.classes) == ("d33c606c22a3f2d1", ["ant", "bee", "café"])
    assert_mixed(rows.columns, mixed_rows())
    images = rows.images["image"]
    assert [int(decoded(file).sum()) for file in images.files[1:]] == [33599, 32806, 29848, 41197, 38701, 47095]
    # The first is a JPEG with a seek index.
    region, top, left, _ = codecs.decode_region(
        images.files[0], codecs.Decoding(), (150, 170, 20, 20), images.indexes[0]
    )
    assert images.indexes[0] is not None and top > 0
    expected = codecs.decode(images.files[0], codecs.Decoding())[150:170, 170:190]
    np.testing.assert_array_equal(region[150 - top : 170 - top, 170 - left : 190 - left], expected)


def test_version_1_raw():
    images = raw_images(read_all(VERSION_1 / "raw").images["image"])
    for i, image in enumerate(images):
        np.testing.assert_array_equal(image, np.arange(5 * (6 + i) * 3).reshape(5, -1, 3))
    assert len(images) == 2


def test_version_1_targets():
    assert open_source(VERSION_1 / "targets").targets == TARGETS
    assert_target_rows(VERSION_1 / "targets")


def test_a_dataset_without_targets_has_the_manifest_of_the_first_release(tmp_path):
    written = json.loads((pack(mixed_rows(), tmp_path / "out") / "tvprep.json").read_text())
    first = json.loads((VERSION_1 / "files/tvprep.json").read_text())
    assert all(written[key] == first[key] for key in ("version", "columns", "schema", "packing"))


def pieces(array, first, end):
    """The bytes of items `first` to `end`, as docs/format.md defines them."""

    def piece(buffer, bits, first, end):
        return buffer.to_pybytes()[first * bits // 8 : -(-end * bits // 8)] if end > first else b""

    kind, buffers = array.type, array.buffers()
    if kind == pa.null():
        return
    if array.null_count:
        yield piece(buffers[0], 1, first, end)
    if pa.types.is_struct(kind):
        for i in range(kind.num_fields):
            yield from pieces(array.field(i), first, end)
    elif pa.types.is_fixed_size_list(kind):
        yield from pieces(array.values, first * kind.list_size, end * kind.list_size)
    elif pa.types.is_primitive(kind):
        yield piece(buffers[1], kind.bit_width, first, end)
    else:
        offsets = np.frombuffer(buffers[1], "<i8" if str(kind).startswith("large") else "<i4")[first : end + 1]
        yield offsets.tobytes()
        first, end = int(offsets[0]), int(offsets[-1])
        yield from pieces(array.values, first, end) if kind.num_fields else [piece(buffers[2], 8, first, end)]


@pytest.mark.parametrize(
    "hasher", [native.HASH, ctypes.cast(native._hash_through_python, ctypes.c_void_p).value], ids=["native", "python"]
)
def test_plain_pyarrow_reads_a_shard_and_the_specification_gives_its_checksums(tmp_path, monkeypatch, hasher):
    monkeypatch.setattr(shards, "HASH", hasher)
    rows, images = mixed_rows(), []
    for shard in drawn.shards(pack(rows, tmp_path, shard_bytes=1500)):
        batch = pa.ipc.open_file(shard).get_batch(0)
        images += batch["image"].field("data").to_pylist()
        for row, stored in enumerate(batch["tvprep.checksum"].to_pylist()):
            checksum = 0
            for array in batch.columns[:-1]:
                for piece in filter(None, pieces(array, row, row + 1)):
                    checksum = xxhash.xxh3_64_intdigest(piece, checksum)
            assert checksum == stored
    assert images == [row["image"] for row in rows]


EXTENSION = pa.schema([("image", pa.fixed_shape_tensor(pa.uint8(), [1]))]).serialize()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(version=2), "version 2.*Upgrade"),
        (lambda m: m["columns"][0].update(role="hologram"), "role 'hologram'.*Upgrade"),
        (lambda m: m["shards"][0].update(file="../" + m["shards"][0]["file"]), "not the name of a shard"),
        (lambda m: m["shards"][0].update(rows=10**12), "cannot have"),
        (lambda m: m["columns"][0].update(shape=[5, None]), "invalid image"),
        (lambda m: m.update(schema=base64.b64encode(EXTENSION).decode()), "extension type"),
        (lambda m: m.update(rows=3), "number of rows"),
        (lambda m: m.pop("shards"), "damaged"),
    ],
)
def test_a_manifest_is_not_trusted(tmp_path, edit, message):
    path = shutil.copytree(VERSION_1 / "raw", tmp_path / "copy") / "tvprep.json"
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(DatasetError, match=message):
        open_source(path.parent)


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m["classes"].reverse(),
        lambda m: m["columns"][1]["declaration"].update(format="XYWH"),
        lambda m: m["packing"].update(exif=False),
        lambda m: m["shards"].reverse(),
    ],
)
def test_a_manifest_that_was_changed_is_noticed(tmp_path, edit):
    rows = [{"image": drawn.picture(i), "boxes": [[1, 2, 3, 4]], "label": i} for i in range(2)]
    path = pack(rows, tmp_path, targets={"boxes": Boxes("XYXY")}, classes=["é", "b"], shard_bytes=1) / "tvprep.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"note": "other keys and spacing are free"}, sort_keys=True))
    assert storage.verify(tmp_path, progress=False) == []
    edit(manifest)
    path.write_text(json.dumps(manifest))
    assert "checksum is wrong" in storage.verify(tmp_path, progress=False)[0]
    with pytest.raises(DatasetError, match="checksum is wrong"):
        open_source(tmp_path)


def test_a_shard_in_the_place_of_another_is_refused(tmp_path):
    first, second = drawn.shards(pack([drawn.picture(0), drawn.picture(1)], tmp_path, raw=True, shard_bytes=1))
    shutil.copy(first, second)
    with pytest.raises(DatasetError, match=f"{second.name} .*not the shard"):
        read_all(tmp_path)


@pytest.mark.parametrize("shape", [(100, 100, 3), (-2, -2, 3), (2, 6, 1), (1 << 62, 4, 3)])
def test_a_false_size_with_a_true_checksum_is_a_bad_row(tmp_path, shape):
    columns = [Column("image", IMAGE, CellType("array", pa.uint8(), (None, None, 3)))]
    array = pa.array([{"data": [0] * 12, "shape": s} for s in (shape, (2, 2, 3))], columns[0].kind.stored_type)
    shard = shards.write_shard(Directory(tmp_path), "0", columns, [array])
    (tmp_path / "tvprep.json").write_bytes(Manifest(columns, [shard], None, {}).to_json())
    assert read_all(tmp_path).kept.tolist() == [1]


def test_damage_anywhere_gives_an_error_or_the_right_values(tmp_path):
    rows, rng = mixed_rows(), np.random.default_rng(0)
    (shard,) = drawn.shards(pack(rows, tmp_path))
    whole, outcomes = shard.read_bytes(), set()
    for at in rng.integers(0, len(whole), 600):
        data = bytearray(whole)
        data[at] ^= rng.choice([1, 8, 128, 255])
        shard.unlink()
        shard.write_bytes(data)
        try:
            result = read_all(tmp_path)
        except DatasetError:
            outcomes.add("refused")
            continue
        outcomes.add("bad rows" if result.bad else "harmless")
        kept = [rows[i] for i in result.kept]
        assert [bytes(file) for file in result.images["image"].files] == [row["image"] for row in kept]
        if kept:
            assert_mixed(result.columns, kept)
    assert outcomes == {"refused", "bad rows", "harmless"}
