"""The decoder for plain PNGs, which stops below the region."""

import ctypes
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from preprocessors.codecs import BatchDecoder, Decoding, decode, decode_region, png
from preprocessors.errors import BadImage
from tests.codecs.pictures import crop, draw, reference, save
from tests.pictures import encoded, noise

RGB, TOP = Decoding(), (0, 0, 9, 30)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_any_mix_of_filters_gives_pillows_pixels(channels):
    rng = np.random.default_rng(channels)
    for _ in range(60):
        height, width = rng.integers(1, 40), rng.integers(1, rng.choice([4, 70]))
        lines = rng.integers(
            0, rng.choice([4, 256]), (height, 1 + width * channels), np.uint8
        )  # small values make ties
        lines[:, 0] = rng.integers(0, 5, height)
        data, bottom, right = png.assemble(lines, width, 8, channels), rng.integers(height) + 1, rng.integers(width) + 1
        expected = reference(data, "RGBA")[..., {1: [0], 2: [0, 3], 3: [0, 1, 2], 4: [0, 1, 2, 3]}[channels]]
        assert_array_equal(png.decode_corner(memoryview(data), height, width, bottom, right), expected[:bottom, :right])


@pytest.mark.parametrize(("mode", "channels"), [("L", 1), ("RGB", 3), ("RGBA", 4)])
def test_small_files_are_decoded_together_up_to_one_that_is_not_plain(mode, channels):
    rng, files, boxes = np.random.default_rng(channels), [], []
    for height, width in rng.integers(1, 40, (20, 2)):
        lines = rng.integers(0, 256, (height, 1 + width * channels), np.uint8)
        lines[:, 0] = rng.integers(0, 5, height)
        files.append(png.assemble(lines, width, 8, channels))
        top, left = rng.integers((height, width))
        boxes.append((top, left, *rng.integers((height - top, width - left)) + 1))
    good, lines[-1, 0] = files[-1], 5  # no such filter
    others = [png.assemble(lines, width, 8, channels), good[:-13], encoded(noise(height, width)[..., :2].copy(), "PNG")]
    outside = (0, 0, height + 1, 1)
    for last, box in [*((other, boxes[-1]) for other in others), (good, outside)]:
        decoder = BatchDecoder([*files, last, good], [None] * 22, np.array([*boxes, box, boxes[-1]]), Decoding(mode))
        addresses = np.zeros(22, np.int64)
        assert decoder.decode(2, 22, addresses) == 20
        for file, own, address in zip(files[2:], boxes[2:], addresses[2:20].tolist(), strict=True):
            expected = crop(reference(file, mode), own)
            assert ctypes.string_at(address, expected.size) == expected.tobytes()


def test_lines_below_the_region_are_not_inflated():
    lines = np.zeros((50, 91), np.uint8)
    lines[9:, 0] = 200  # no such filter
    data = png.assemble(lines, 30, 8, 3)
    assert decode_region(data, RGB, TOP)[0].shape == (9, 30, 3)
    with pytest.raises(BadImage):
        decode(data, RGB)


def test_a_cut_or_damage_below_the_region_is_an_error():
    data = encoded(noise(200, 300))
    late = len(data) * 3 // 4
    holed = data[:late] + bytes(500) + data[late + 500 :]
    last_chunk = data.rindex(b"IDAT") - 4
    assert last_chunk > data.index(b"IDAT")
    for spoiled in (data[:late], data[:late] + data[-12:], data[:last_chunk] + data[-12:], holed):
        with pytest.raises(BadImage):
            decode_region(spoiled, RGB, TOP)


def test_a_wrong_checksum_alone_spoils_nothing():
    data = save(draw(40, 30), "PNG")
    assert zlib.crc32(data[data.index(b"IDAT") : -16]).to_bytes(4) == data[-16:-12]
    assert_array_equal(decode_region(data[:-16] + bytes(4) + data[-12:], RGB, TOP)[0], reference(data)[:9])
