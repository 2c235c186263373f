import io
import itertools
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from preprocessors.codecs import Decoding, build_index, decode, decode_region
from preprocessors.codecs.jpeg import blank_index
from tests.codecs.pictures import boxes, crop, draw, inside, reference, save

RGB = Decoding()
SAMPLINGS = ["4:4:4", "4:2:2", "4:2:0", "grey"]


def jpeg(image, sampling, **options):
    return save(image.convert("L"), **options) if sampling == "grey" else save(image, subsampling=sampling, **options)


def check_boxes(data, mode="RGB", count=12):
    """Every box is Pillow's, and nothing but the box was made: no fallback decoded the whole file."""
    expected, index = reference(data, mode), build_index(data, share=0.2)
    assert index is not None
    for box in boxes(*expected.shape[:2], count):
        for given in (index, None, blank := blank_index(data, 0.2)):
            pixels, top, left, shrink = decode_region(data, Decoding(mode), box, given)
            assert (top, left, shrink) == (*box[:2], 1)
            assert_array_equal(pixels, crop(expected, box), strict=True)
        assert blank.written() == index


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_tiny_files_whose_tables_take_turns(sampling):
    for height, width in itertools.product([1, 2, 3, 7, 8, 9, 16, 17, 32], [5, 6, 8, 15, 16, 17, 32]):
        data, box = jpeg(draw(height, width), sampling, optimize=width % 2 == 1), (0, 1, height, width - 1)
        pixels, top, left, _ = decode_region(data, RGB, box)
        assert (top, left) == box[:2]
        assert_array_equal(pixels, crop(reference(data), box), strict=True)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("size", [(64, 64), (65, 81), (98, 66), (127, 143), (900, 5), (1, 4100), (2, 2100)])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_sizes_and_modes(sampling, size, mode):
    check_boxes(jpeg(draw(*size), sampling, quality=90), mode)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("quality", [5, 50, 100])
@pytest.mark.parametrize("optimize", [False, True])
def test_tables(sampling, quality, optimize):
    check_boxes(jpeg(draw(120, 150), sampling, quality=quality, optimize=optimize))


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("interval", [1, 3, 10, 19, 1000])
def test_restart_markers(sampling, interval):
    check_boxes(jpeg(draw(120, 150), sampling, restart_marker_blocks=interval))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(orientation):
    check_boxes(save(draw(75, 110), orientation=orientation))


def test_every_edge_of_a_subsampled_box():
    data = save(draw(70, 70))
    expected, index = reference(data), build_index(data)
    for start in range(36):
        for length in range(1, 35):
            box = start, start, length, length
            assert_array_equal(inside(decode_region(data, RGB, box, index), box), crop(expected, box))


@pytest.mark.parametrize(
    "data",
    [save(draw(90, 90), progressive=True), save(draw(90, 90), "PNG"), save(draw(20, 20)), save(draw(2000, 4))],
    ids=["progressive", "png", "tiny", "sliver"],
)
def test_files_without_an_index(data):
    assert build_index(data) is None
    expected = reference(data)
    for box in boxes(*expected.shape[:2], 3):
        assert_array_equal(inside(decode_region(data, RGB, box), box), crop(expected, box))


def test_a_box_may_overhang():
    data = save(draw(80, 90))
    pixels, top, left, _ = decode_region(data, RGB, (-5, 70, 30, 500))
    assert (top, left) == (0, 70)
    assert_array_equal(pixels, reference(data)[:25, 70:])


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("shrink", [2, 4, 8])
@pytest.mark.parametrize("progressive", [False, True])
def test_shrinking_is_libjpegs(sampling, shrink, progressive):
    # Mid-tones, and full-width chroma or none: libjpeg clips after averaging, and smooths 4:2:2 chroma when reduced.
    image = draw(131, 157).point(lambda value: 64 + value // 2)
    data = jpeg(image.convert("L").convert("RGB") if sampling == "4:2:2" else image, sampling, progressive=progressive)
    drafted = Image.open(io.BytesIO(data))
    drafted.draft(None, (157 // shrink, 131 // shrink))
    whole = decode_region(data, RGB, (0, 0, 131, 157), None, shrink)[0].copy()
    error = whole.astype(int) - np.asarray(drafted.convert("RGB"))
    assert np.abs(error).max() <= 3  # a level of luma, and one of chroma times 1.772
    assert abs(error.mean()) < 0.25
    for box in boxes(131, 157, 12):
        region = decode_region(data, RGB, box, build_index(data), shrink)
        assert region[3] == shrink
        assert_array_equal(inside(region, box), crop(whole, box, shrink))


@pytest.mark.parametrize(("orientation", "used"), [(1, 8), (2, 2), (3, 2), (4, 4), (5, 8), (6, 4), (7, 2), (8, 2)])
def test_the_reduced_grid_starts_at_the_upright_origin(orientation, used):
    data = save(draw(100, 130).convert("L").point(lambda value: 64 + value // 2), orientation=orientation)
    upright = Image.fromarray(decode(data, RGB))
    box = 13, 21, 60, 70
    region = decode_region(data, RGB, box, None, 8)
    assert region[3] == used
    assert np.abs(inside(region, box).astype(int) - crop(np.asarray(upright.reduce(used)), box, used)).max() <= 1


def test_other_formats_do_not_shrink():
    assert decode_region(save(draw(90, 90), "PNG"), RGB, (0, 0, 40, 40), None, 4)[3] == 1


def test_threads_share_no_buffers():
    files = [save(draw(200, 200, seed), optimize=True) for seed in range(4)]
    box = 30, 40, 150, 140

    def agrees(data):
        expected, index = crop(reference(data), box), build_index(data)
        return all(np.array_equal(decode_region(data, RGB, box, index)[0], expected) for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, files))


def test_the_index_skips_the_data_above_the_box():
    data = save(draw(160, 160), quality=90)
    start = data.index(b"\xff\xda") + 20
    blanked = data[:start] + bytes(byte if byte in (0, 255) else 0xFE for byte in data[start : start + 300])
    blanked += data[len(blanked) :]
    box = 120, 40, 30, 30
    assert_array_equal(decode_region(blanked, RGB, box, build_index(data))[0], crop(reference(data), box))


def test_an_index_that_does_not_fit_is_ignored():
    data = save(draw(120, 120))
    index, box = build_index(data), (60, 50, 30, 30)
    for other in (b"", index[:-8], index + bytes(8), b"J\x02" + index[2:], build_index(save(draw(120, 120, seed=1)))):
        assert_array_equal(inside(decode_region(data, RGB, box, other), box), crop(reference(data), box))


def test_the_index_format_is_fixed():
    """A grey file of 80 blocks, each 3 bits: "0" and "1" add 1 to the DC value, and "0" ends the block."""

    def segment(marker, body):
        return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body

    one_code = b"\x01" + bytes(15)
    data = b"".join(
        [
            b"\xff\xd8",
            segment(0xDB, b"\0" + b"\x08" * 64),
            segment(0xC0, struct.pack(">BHHB", 8, 64, 80, 1) + b"\x01\x11\0"),
            segment(0xC4, b"\x00" + one_code + b"\x01" + b"\x10" + one_code + b"\x00"),
            segment(0xDA, b"\x01\x01\0\0\x3f\0"),
            int("010" * 80, 2).to_bytes(30),
            b"\xff\xd9",
        ]
    )
    entries = [3 * mcu << 33 | 1024 << 22 | 1024 << 11 | 1024 + mcu for mcu in (20, 40, 60)]
    index = struct.pack("<cBHI3Q", b"J", 1, 20, len(data), *entries)
    assert build_index(data, share=0.2) == index
    assert_array_equal(decode_region(data, RGB, (56, 72, 8, 8), index)[0], reference(data)[56:, 72:])
