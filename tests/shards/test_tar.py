"""Tar shards as people make them."""

import io
import json
import pickle
import shutil
import subprocess
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import v2

from preprocessors import BadRowError, Loader, Mask, files
from preprocessors.storage import DatasetError
from tests.loader.support import packed
from tests.pictures import decoded, encoded, noise
from tests.shards.support import checked_labels, column, photo, samples, shards, table, write_tar


def link(name, target, kind):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


def test_rows_are_webdatasets(tmp_path):
    wds = pytest.importorskip("webdataset")
    with wds.ShardWriter(str(tmp_path / "part-%02d.tar"), maxcount=4, verbose=0) as writer:
        for row in range(10):
            suffix = ("jpg", "png", "webp")[row % 3]
            more = {"txt": f"é {row}", "json": {"size": [row, 2]}, "npy": np.arange(3) * row, "depth.bin": b"\0\1"}
            image = {suffix: photo(row, suffix.replace("jpg", "jpeg"))}
            writer.write({"__key__": f"{'long/' * 30}{row}", "cls": row, **image, **more})
    pattern = str(tmp_path / "part-{00..02}.tar")
    theirs = list(wds.WebDataset(pattern, shardshuffle=False).decode("rgb8"))
    for source in (pattern, packed(pattern, tmp_path / "out")):
        (batch,) = Loader(source, batch_size=10)
        assert set(batch) == {"image", "label", "key", "txt", "json", "npy", "depth.bin", "row_id"}
        for ours, name in [("key", "__key__"), ("label", "cls"), *((n, n) for n in ("txt", "json", "depth.bin"))]:
            assert column([batch], ours) == [row[name] for row in theirs]
        assert np.array_equal(batch["npy"], [row["npy"] for row in theirs])
        images = np.stack([row[("jpg", "png", "webp")[i % 3]] for i, row in enumerate(theirs)])
        assert np.abs(batch["image"].permute(0, 2, 3, 1).numpy().astype(int) - images).max() <= 1


def test_every_way_to_name_them(tmp_path, server, uri):
    folder = shards("tar", tmp_path / "in [1]", [2] * 20)
    plain = shutil.copytree(folder, tmp_path / "plain")
    inner = files.locate(uri(plain))[1]
    for source, options in [
        (folder, {}),
        (sorted(folder.iterdir()), {}),
        (f"{tmp_path}/pl*/0??.tar", {}),
        (f"{plain}/**/*.tar", {}),
        ([f"{plain}/00{{0..9}}.tar", f"{plain}/{{010,01[1-9]}}.tar"], {}),
        (uri(plain / "{000..019}.tar"), {}),
        (uri(plain / "*.tar"), {}),
        (inner, {"filesystem": server.filesystem}),
        ([f"{inner}/00*.tar", f"s3://{inner}/01{{0..9}}.tar"], {"filesystem": server.filesystem}),
    ]:
        assert column(Loader(source, batch_size=64, **options)) == list(range(40)), source
    for source, message in [("{018..020}.tar", "020.tar does not exist"), ("a*.tar", "No file matches")]:
        for path in (plain / source, uri(plain / source)):
            with pytest.raises(FileNotFoundError, match=message):
                Loader(path, batch_size=1)


def test_what_lies_beside_them(tmp_path):
    shards("tar", tmp_path, [2, 2])
    for name in ("000", "001"):  # as img2dataset leaves them
        pq.write_table(table([7]).drop_columns("image"), tmp_path / f"{name}.parquet")
        (tmp_path / f"{name}_stats.json").write_text("{}")
    (tmp_path / "._000.tar").write_bytes(b"macOS")
    assert column(Loader(tmp_path, batch_size=3)) == [0, 1, 2, 3]
    pq.write_table(table([7]), tmp_path / "other.parquet")
    with pytest.raises(ValueError, match="both tar and Parquet"):
        Loader(tmp_path, batch_size=3)
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/1.jpg").write_bytes(encoded(noise(99, 99), "JPEG"))
    with pytest.warns(UserWarning, match="000.tar"):
        assert Loader(tmp_path, batch_size=3).classes == ["cat"]


@pytest.mark.skipif(not shutil.which("tar"), reason="needs the tar command")
@pytest.mark.parametrize("format", ["gnu", "pax"])
def test_a_folder_that_the_tar_command_took(format, tmp_path):
    folder = tmp_path / "in" / ("ü" * 80)
    folder.mkdir(parents=True)
    for name, data in [*samples(range(4)), ("._00001.jpg", b"macOS"), (".DS_Store", b""), ("00050.cls", b"50")]:
        (folder / name.replace("3.jpg", "3.JPG")).write_bytes(data)
    (folder / "00050.jpg").hardlink_to(folder / "00000.jpg")
    (folder / "00051.jpg").symlink_to("00001.jpg")
    (folder / "00051.cls").write_text("51\n")
    subprocess.run(["tar", "-cf", tmp_path / "all.tar", f"--format={format}", "-C", folder.parent, "."], check=True)
    batches = list(Loader(tmp_path / "all.tar", batch_size=4))
    assert sorted(checked_labels(batches)) == [0, 1, 2, 3, 50, 51]
    assert column(batches, "key") == [f"{folder.name}/{label:05}" for label in column(batches)]


def test_members_far_apart_and_keys_used_again(tmp_path):
    members = sorted(samples(range(60)), key=lambda member: member[0][-3:])
    again = [("00000.jpg", photo(60)), ("00000.cls", b"60")]
    assert checked_labels(Loader(write_tar(tmp_path / "a.tar", members + again), batch_size=32)) == list(range(61))


@pytest.mark.parametrize("suffix", ["seg.png", "png"])
def test_a_mask_beside_the_image(suffix, tmp_path):
    mask = noise(12, 16)[..., 0]
    shard = write_tar(tmp_path / "a.tar", {"a.jpg": photo(0), f"a.{suffix}": encoded(mask)})
    flip = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1)])
    with pytest.raises(ValueError, match="targets="):
        list(Loader(shard, flip, batch_size=1))
    for source in (shard, packed(shard, tmp_path / "out", targets={suffix: Mask()})):
        (batch,) = Loader(source, flip, batch_size=1, targets={suffix: Mask()})
        assert np.array_equal(batch[suffix][0], mask[:, ::-1])
        assert (batch["image"][0].int() - decoded(photo(0)).flip(-1)).abs().max() <= 1


def test_which_member_is_the_image(tmp_path):
    pairs = write_tar(tmp_path / "a.tar", {"a.left.png": photo(0, "PNG"), "a.right.png": photo(1, "PNG")})
    with pytest.raises(ValueError, match=r"no one image among .*left.png.* columns="):
        Loader(pairs, batch_size=1)
    (batch,) = Loader(pairs, batch_size=1, columns=["left.png", "right.png"])
    assert torch.equal(batch["right.png"][0], decoded(photo(1, "PNG")))
    (batch,) = Loader(write_tar(tmp_path / "b.tar", {"a.rgb.png": photo(0, "PNG")}), batch_size=1)
    assert torch.equal(batch["image"][0], decoded(photo(0, "PNG")))


def test_members_that_some_samples_lack_and_pickles(tmp_path):
    write_tar(tmp_path / "0.tar", [*samples([0]), ("1.jpg", photo(1))])
    write_tar(tmp_path / "1.tar", [*samples([2]), ("00002.pkl", pickle.dumps(print))])
    batches = list(Loader(tmp_path, batch_size=1))
    assert [batch["label"] for batch in batches] == [[0], [None], [2]]
    assert column(batches, "pkl") == [None, None, pickle.dumps(print)]


def objects():
    np.save(buffer := io.BytesIO(), np.array([print], object))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("b.cls", b"1")], "has no image, only '.cls'"),
        ([("b.jpg", photo(1))], "has no .cls"),
        ([("b.jpg", b"text"), ("b.cls", b"1")], ""),
        ([("b.jpg", photo(1)), ("b.cls", b"cat")], "b.cls cannot be read"),
        ([*samples([1]), ("00001.npy", objects())], "npy cannot be read"),
        ([*samples([1]), ("00001.json", json.dumps([1])[:-1].encode())], "json cannot be read"),
        ([("b.jpg", photo(1)), ("b.jpg", photo(1)), ("b.cls", b"1")], "b.jpg is there twice"),
        ([link("b.jpg", "../../secret.jpg", tarfile.SYMTYPE), ("b.cls", b"1")], "link to a file outside"),
        ([link("b.jpg", "b.jpg", tarfile.LNKTYPE), ("b.cls", b"1")], "link to a file outside"),
        ([link("b.jpg", "", tarfile.GNUTYPE_SPARSE), ("b.cls", b"1")], "is sparse"),
        ([("b.jpg", bytes(5000)), ("b.cls", b"1")], "over the limit"),
    ],
    ids=range(11),
)
def test_a_bad_sample_is_a_bad_row(members, message, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 4000)
    write_tar(tmp_path / "0.tar", samples([0]))
    write_tar(tmp_path / "1.tar", members, format=tarfile.GNU_FORMAT)
    with pytest.raises(BadRowError, match=rf"Row 1 \('(b|00001)' in .*1.tar\).*{message}"):
        list(Loader(tmp_path, batch_size=2))
    loader = Loader(tmp_path, batch_size=2, on_error="skip")
    assert (column(loader), loader.skipped) == ([0], 1)


def test_a_tar_that_is_cut_or_damaged_anywhere(tmp_path):
    whole = write_tar(tmp_path / "whole.tar", samples(range(3))).read_bytes()
    with tarfile.open(tmp_path / "whole.tar") as tar:
        headers, end = [member.offset for member in tar], tar.offset

    @settings(max_examples=40)
    @given(st.integers(0, end) | st.sampled_from([*headers, end]), st.sampled_from(headers), st.integers(0, 147))
    def check(cut, header, byte):
        flipped = bytearray(whole)
        flipped[header + byte] ^= 1
        for number, data in enumerate([whole[:cut], flipped, whole[:header] + bytes(512) + whole[header + 512 :]]):
            (path := tmp_path / f"bad-{cut}-{header}-{byte}-{number}.tar").write_bytes(data)
            with pytest.raises(DatasetError, match=rf"{path.name} is (cut off|damaged|no plain tar)"):
                Loader(path, batch_size=1, on_error="skip")

    check()


def test_what_is_refused_whole(tmp_path):
    with pytest.raises(ValueError, match=r"a.tar.gz is compressed.*gunzip"):
        Loader(write_tar(tmp_path / "a.tar.gz", samples([0]), mode="w:gz").parent, batch_size=1)
    with pytest.raises(DatasetError, match="decompress it"):
        Loader(write_tar(tmp_path / "b.tar", samples([0, 1]), mode="w:gz"), batch_size=1)
    with pytest.raises(ValueError, match="no rows"):
        Loader(write_tar(tmp_path / "c.tar", []), batch_size=1)


@pytest.mark.usefixtures("many")
def test_a_late_shard_with_other_members_is_an_error(tmp_path):
    write_tar(shards("tar", tmp_path, [2] * 4) / "009.tar", [*samples([9]), ("00009.txt", b"new")])
    with pytest.raises(DatasetError, match=r"009.tar has members that end in 'txt'"):
        column(Loader(tmp_path, batch_size=2))


@pytest.mark.parametrize("picture", ["preview.jpg", "assets/figure.jpg"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_preview_is_not_taken_for_the_dataset(picture, is_remote, tmp_path, uri):
    shards("tar", tmp_path / "data", [20, 20])
    (tmp_path / picture).parent.mkdir(exist_ok=True)
    (tmp_path / picture).write_bytes(photo(0))
    source = uri(tmp_path) if is_remote else tmp_path
    with pytest.raises(ValueError, match=r"both shards.*/data/\*\.tar"):
        Loader(source, batch_size=4)


def test_json_of_several_types_is_packed_as_text(tmp_path):
    notes = [{"score": 1}, {"score": 0.5}, {"tags": ["a"]}]
    members = [(f"{row:05}.json", json.dumps(note).encode()) for row, note in enumerate(notes)]
    members += [(f"{row:05}.size.json", b"[%d, 2]" % row) for row in range(3)]
    source = write_tar(tmp_path / "a.tar", [*samples(range(3)), *members])
    assert column(Loader(source, batch_size=2), "json") == notes
    with pytest.warns(UserWarning, match=r"json of .*a.tar fits no one type from row 1"):
        (batch,) = Loader(packed(source, tmp_path / "out"), batch_size=3)
    assert list(map(json.loads, batch["json"])) == notes and batch["size.json"] == [[0, 2], [1, 2], [2, 2]]
