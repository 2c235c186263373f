"""`drawn.beton.gz` was written by FFCV 1.0.2 from `written_row`, with 2 MiB pages, and then gzipped."""

import gzip
import struct
import warnings
from pathlib import Path

import numpy as np
import pytest

from preprocessors import storage
from preprocessors.errors import BadImage, BadRowError
from preprocessors.files import locate
from tests.storage.drawn import decoded, open_source, pack, picture, raw_images, read_all

WHOLE = gzip.decompress((Path(__file__).parents[1] / "storage/drawn.beton.gz").read_bytes())
SAMPLE = Path(__file__).parents[3] / "shared/data/ffcv/sample.beton.gz"
RECORDS, RECORD = 24 + 8 * 1041, 96  # where the rows' records start, and the size of one
PAGE, TABLE = 1 << 21, 1 << 22


def written_row(i):
    return {
        "note": b"ab" * (i % 3),
        "image": picture(i, 16, 24 + i),  # as JPEG
        "label": i - 1,
        "thumb": picture(i, 3, 4),  # as pixels
        "weight": i / 4,
        "grid": np.arange(6, dtype=np.int16).reshape(2, 3) + i,
        "pair": np.full(2, i, np.float32),
        "meta": {"row": i},
    }


def beton(folder, data=WHOLE, at=0, put=b""):
    (path := folder / "data.beton").write_bytes(data[:at] + put + data[at + len(put) :])
    return path


def test_every_type_of_field_arrives(tmp_path):
    rows = read_all(pack(beton(tmp_path), tmp_path / "out"), columns=["image", "thumb"])
    for i in range(5):
        written = written_row(i)
        jpeg = bytes(rows.images["image"].files[i])
        assert jpeg in WHOLE and jpeg.startswith(b"\xff\xd8") and jpeg.endswith(b"\xff\xd9")
        assert np.abs(decoded(jpeg).astype(int) - written.pop("image")).mean() < 8
        np.testing.assert_array_equal(decoded(rows.images["thumb"].files[i]), written.pop("thumb"))
        for name in ("grid", "pair"):
            np.testing.assert_array_equal(rows.columns[name][i].numpy(), written.pop(name), strict=True)
        assert {name: rows.columns[name][i] for name in written} == written


def test_options_apply(tmp_path, s3):
    system, inner = locate(s3("a.BETON"))
    with system.open_output_stream(inner) as file:
        file.write(WHOLE)
    packed = pack(s3("a.BETON"), tmp_path / "out", raw=True, classes=list("abcd"))
    np.testing.assert_array_equal(raw_images(read_all(packed, columns=["thumb"]).images["thumb"])[2], picture(2, 3, 4))
    assert storage.describe(packed)["classes"] == list("abcd")


@pytest.mark.skipif(not SAMPLE.exists(), reason="the real files are not here")
def test_a_file_of_jpegs_and_pixels_mixed(tmp_path):
    data = gzip.decompress(SAMPLE.read_bytes())
    rows = read_all(pack(beton(tmp_path, data), tmp_path / "out"))
    stored = [bytes(file) for file in rows.images["image"].files]
    assert all(file in data and decoded(file).shape == (72, 96, 3) for file in stored[::2])
    assert [decoded(file).sum() for file in stored[1::2]] == [656361, 696807, 515519]
    assert rows.columns["label"].tolist() == [5 * i for i in range(6)]
    assert rows.columns["box"].tolist() == [[i, i + 1, i + 2, i + 3] for i in range(6)]
    assert rows.columns["note"] == [b"ab" * (i + 1) for i in range(6)]
    assert rows.columns["meta"] == [{"row": i} for i in range(6)]


def test_json_of_several_types_stays_text(tmp_path):
    with pytest.warns(UserWarning, match="'meta'.*from row 2 on"):
        packed = pack(beton(tmp_path, WHOLE.replace(b'{"row": 2}', b'{"wor": 2}')), tmp_path / "out")
    assert read_all(packed).columns["meta"][1:3] == ['{"row": 1}', '{"wor": 2}']


@pytest.mark.parametrize(
    ("data", "at", "put", "cause"),
    [
        (b"", 0, b"", "cut off"),
        (WHOLE[: PAGE + 100], 0, b"", "cut off"),
        (WHOLE[:-5], 0, b"", "cut off"),
        (gzip.compress(WHOLE), 0, b"", "decompress"),
        (WHOLE, 8, struct.pack("<Q", 1 << 60), "cut off"),
        (WHOLE, 16, bytes(8), "did not finish"),
        (WHOLE, 24, b"\xff", "'note' .* custom type"),
        (WHOLE, 25, b"label", "same first 16 letters"),
        (WHOLE, WHOLE.index(b"<i2"), b"|O8", "'grid' .* only arrays of real numbers"),
        (
            WHOLE,
            RECORDS,
            struct.pack("<QQ", 1 << 14, TABLE - (1 << 14)) + bytes(80) + struct.pack("<QQ", PAGE, PAGE),
            "more bytes",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_before_packing(tmp_path, data, at, put, cause):
    with pytest.raises(ValueError, match=cause):
        pack(beton(tmp_path, data, at, put), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_damaged_row_is_named_or_skipped(tmp_path):
    path = beton(tmp_path, at=RECORDS + RECORD, put=struct.pack("<Q", (1 << 64) - 1))
    with pytest.raises(BadRowError, match=r"Row 1 of .*data\.beton: Its field 'note' is damaged"):
        pack(path, tmp_path / "out")
    assert read_all(pack(path, tmp_path / "out", on_error="skip")).columns["label"].tolist() == [-1, 1, 2, 3]


def test_mutations_give_rows_or_clear_errors(tmp_path):
    rng, path, outcomes = np.random.default_rng(0), beton(tmp_path), set()
    descriptions = [24 + 1041 * field + k for field in range(8) for k in (0, 1, 17, 24, 25, 273, 287, 289)]
    places = [*range(24), *descriptions, *range(RECORDS, RECORDS + 2 * RECORD), *range(TABLE, TABLE + 240)]
    with open(path, "r+b", buffering=0) as file, warnings.catch_warnings(action="ignore", category=UserWarning):
        for at in rng.choice(places, 600).tolist():
            file.seek(at)
            file.write(bytes([rng.choice([0, 1, 2, 127, 255, rng.integers(256)])]))
            try:
                opened = open_source(path)
                outcomes.add(type([opened.row(i) for i in range(min(len(opened), 5))]))
            except ValueError as error:
                assert isinstance(error, BadImage) or "data.beton" in str(error)
                outcomes.add(type(error))
            file.seek(at)
            file.write(WHOLE[at : at + 1])
    assert outcomes == {list, BadImage, ValueError}
