import json

import numpy as np
import pytest

from preprocessors import storage
from tests.pictures import class_folder
from tests.storage.drawn import open_source


@pytest.fixture
def photos(tmp_path):
    return class_folder(tmp_path / "photos")


@pytest.fixture
def packed(tmp_path):
    return tmp_path / "packed"


def fields(text):
    return dict(line.strip().split(maxsplit=1) for line in text.splitlines() if not line.startswith(" "))


def test_pack_keeps_the_files_and_says_what_info_says(tvprep, photos, packed):
    result = tvprep("pack", photos, packed)
    assert (result.status, result.err) == (0, "")
    assert result.out == tvprep("info", packed).out
    assert fields(result.out)["rows"] == "12"
    assert fields(result.out)["classes"] == "3: class0, class1, class2"
    stored = open_source(packed).read(np.arange(12)).images["image"].files
    assert [bytes(file) for file in stored] == [path.read_bytes() for path in sorted(photos.glob("*/*"))]


@pytest.mark.parametrize(
    ("flags", "packing"),
    [(["--max-side", 16, "--quality", 80], {"max_side": 16, "quality": 80}), (["--raw"], {"raw": True})],
)
def test_options_reach_the_dataset(tvprep, photos, packed, flags, packing):
    tvprep("pack", photos, packed, *flags, "--class", "class2", "--class", "class1", "--class", "class0")
    facts = json.loads(tvprep("info", packed, "--json").out)
    assert facts["packing"].items() >= packing.items()
    assert facts["classes"] == ["class2", "class1", "class0"]


def test_a_dataset_is_replaced_only_on_request(tvprep, photos, packed):
    tvprep("pack", photos, packed)
    refused = tvprep("pack", photos, packed, "--raw")
    assert refused.status == 1
    assert refused.err == f"tvprep: {packed} already holds a dataset. Pass --overwrite to replace it.\n"
    assert tvprep("pack", photos, packed, "--raw", "--overwrite").status == 0
    assert storage.describe(packed)["packing"]["raw"]


def test_a_bad_file_is_named_or_skipped(tvprep, photos, packed):
    (photos / "class0/broken.jpg").write_bytes(b"no picture")
    refused = tvprep("pack", photos, packed)
    assert refused.status == 1 and "broken.jpg" in refused.err and "--skip-bad" in refused.err
    skipped = tvprep("pack", photos, packed, "--skip-bad")
    assert skipped.status == 0 and "broken.jpg" in skipped.err
    assert fields(skipped.out)["rows"] == "12" and "skipped=1" in skipped.out


def test_verify_names_the_damaged_row(tvprep, photos, packed):
    tvprep("pack", photos, packed)
    assert vars(tvprep("verify", packed)) == {"status": 0, "out": "All 12 rows are intact.\n", "err": ""}
    (shard,) = packed.glob("*.arrow")
    data, file = bytearray(shard.read_bytes()), (photos / "class1/0005.jpg").read_bytes()
    data[data.index(file) + len(file) - 10] ^= 1
    shard.write_bytes(data)
    result = tvprep("verify", packed)
    assert result.status == 1
    assert [line.partition(":")[0] for line in result.out.splitlines()] == ["Row 5"]


def test_names_stay_text(tvprep, photos, packed):
    (photos / "class0").rename(photos / "[red]:cat:")
    (photos / "class1").rename(photos / "\x1b[2J\nx")
    (photos / "class2/[blink]\x1b.unknown").write_bytes(b"?")
    result = tvprep("pack", photos, packed)
    assert fields(result.out)["classes"] == r"3: \x1b[2J\nx, [red]:cat:, class2"
    assert result.err.startswith("tvprep: These files") and r"[blink]\x1b.unknown" in result.err
    (line,) = tvprep("info", packed / "[/bold]\n").err.splitlines()
    assert r"[/bold]\n" in line


def test_splits_are_not_packed_as_classes_unasked(tvprep, tmp_path, packed):
    for split in ("train", "val"):
        class_folder(tmp_path / "all" / split)
    refused = tvprep("pack", tmp_path / "all", packed)
    assert refused.status == 1 and "as splits do" in refused.err and "--class" in refused.err
    confirmed = ["--class", "train", "--class", "val"]
    assert fields(tvprep("pack", tmp_path / "all", packed, *confirmed).out)["classes"] == "2: train, val"
    preview = ["preview", "preprocessors.cli.demo:TRAIN", tmp_path / "all", "--sheet", tmp_path / "sheet.png"]
    assert [tvprep(*preview, *flags).status for flags in ([], confirmed)] == [1, 0]
