"""Past a limit comes a quick refusal, whatever the file claims."""

import gc
import json
import os
import struct
import subprocess
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from torchvision.transforms import v2

from preprocessors import BadRowError, Loader, Pipeline
from preprocessors.codecs import Decoding, decode
from preprocessors.codecs.jpeg.segments import MAX_SCANS
from preprocessors.errors import BadImage
from preprocessors.files import MAX_FILE_BYTES
from tests.codecs.pictures import draw, reference, save
from tests.formats.routes import class_each

SIDE = 60_000


def edited(data, after, offset, layout, *values):
    data = bytearray(data)
    struct.pack_into(layout, data, data.index(after) + offset, *values)
    return bytes(data)


def claiming_png(bits):
    data = edited(save(draw(8, 8), "PNG"), b"IHDR", 4, ">IIB", SIDE, SIDE, bits)
    return edited(data, b"IHDR", 17, ">I", zlib.crc32(data[12:29]))


def disposing_gif(side):
    """Its reader fills a whole frame as it opens the file."""
    data = save(Image.new("P", (side, side)), "GIF", disposal=2, duration=10)
    assert b"\x21\xf9\x04\x08" in data
    return data


def with_scans(count, size):
    """A progressive JPEG with its last scan over and over."""
    data = save(Image.new("L", size, 90), progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * (count - data.count(b"\xff\xda")) + data[-2:]


def claims():
    picture = draw(70, 70)
    tiff = edited(save(picture, "TIFF"), b"\x00\x01\x04\x00", 8, "<I", SIDE)
    return {
        "a.jpg": edited(save(picture), b"\xff\xc0", 5, ">HH", SIDE, SIDE),
        "progressive.jpg": edited(save(picture, progressive=True), b"\xff\xc2", 5, ">HH", SIDE, SIDE),
        "a.png": claiming_png(8),
        "wide.png": claiming_png(16),
        "a.gif": edited(disposing_gif(8), b"\x2c\0\0\0\0", 5, "<HH", SIDE, SIDE),
        "a.webp": edited(save(picture, "WEBP"), b"\x9d\x01\x2a", 3, "<HH", 16_000, 16_000),
        "a.bmp": edited(save(picture, "BMP"), b"BM", 18, "<II", SIDE, SIDE),
        "a.tif": edited(tiff, b"\x01\x01\x04\x00", 8, "<I", SIDE),
        "a.ppm": b"P6 %d %d 255\n" % (SIDE, SIDE),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and macOS caps no memory")
def test_refusals_need_little_memory_and_time(tmp_path):
    named = claims() | {"scans.jpg": with_scans(20_000, (4000, 4000)), "long.jpg": save(draw(8, 8))}
    folders = {name: class_each(tmp_path / name, {name: data}) for name, data in named.items()}
    os.truncate(folders["long.jpg"] / "0000/long.jpg", MAX_FILE_BYTES + 1)  # sparse
    result = subprocess.run(
        [sys.executable, "-m", "tests.formats.capped", str(tmp_path)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"MALLOC_ARENA_MAX": "1"},  # each arena reserves 64 MiB
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    said = json.loads(result.stdout)
    for name in named:
        cause = {"scans.jpg": "over 500 scans", "long.jpg": "4,294,967,297 bytes"}.get(name, "pass max_pixels=")
        assert all(name in message and cause in message for message in said[name]), said[name]


def test_as_many_scans_as_the_limit_are_decoded():
    data = with_scans(MAX_SCANS, (70, 70)) + b"\xff\xda\0\2" * 600  # what follows the end, as in a motion photo
    assert_array_equal(decode(data, Decoding()), reference(data))
    for spoil in (lambda data: data, lambda data: data.replace(b"\xff\xdb", b"junk\xff\xdb", 1)):
        with pytest.raises(BadImage, match="over 500 scans"):
            decode(spoil(with_scans(MAX_SCANS + 1, (70, 70))), Decoding())


def test_a_device_is_not_read(tmp_path):
    (tmp_path / "a.jpg").symlink_to("/dev/zero")
    with pytest.raises(BadRowError, match="it is a device"):
        Pipeline(None)([tmp_path / "a.jpg"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("data", [disposing_gif(40), save(draw(40, 40), "WEBP")], ids=["gif", "webp"])
def test_pillows_limit_holds_for_other_code_and_not_for_ours(data, monkeypatch, tmp_path):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    (tmp_path / "file").write_bytes(data)
    with ThreadPoolExecutor(2) as pool:
        decoded = [pool.submit(decode, data, Decoding(max_pixels=1600)) for _ in range(50)]
        for _ in range(50):
            with pytest.raises(Image.DecompressionBombError):
                Image.open(tmp_path / "file")
    assert {each.result().shape for each in decoded} == {(40, 40, 3)}


@pytest.mark.parametrize("way", ["pipeline", "loader"])
def test_a_bad_file_met_1000_times_leaves_nothing_behind(way, tmp_path, caplog):
    caplog.set_level("ERROR", "tvprep")  # or pytest would keep each warning
    whole = save(draw(256, 256))
    folder, crop = class_each(tmp_path, [whole, whole[: len(whole) // 2]]), v2.CenterCrop(8)
    if way == "loader":
        reader = Loader(folder, crop, batch_size=25, indices=[0] + [1] * 250, on_error="skip")
    else:
        reader = Pipeline(crop, on_error="skip")

    def held_after(rounds):
        for _ in range(rounds):
            list(reader) if way == "loader" else reader([folder / "0001/1.jpg"] * 250)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = held_after(2), held_after(4)
    finally:
        skipped, reader = reader.skipped, None  # which ends its threads: Python can crash if they allocate during stop
        tracemalloc.stop()
    assert skipped == 1500 and after - before < 1 << 20  # the files alone would be 7 MB
