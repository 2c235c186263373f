import io
import re
import resource
import struct
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageFile, features

from preprocessors import Pipeline
from preprocessors.codecs import Decoding, build_index, decode, decode_region, encode_jpeg, read_header, upright_sizes
from preprocessors.errors import BadImage
from preprocessors.images import Encoded
from tests.codecs.pictures import draw, reference, save

RGB = Decoding()
MODES = ["RGB", "L", "RGBA"]
FILES = {
    "jpeg": lambda image: save(image),
    "progressive": lambda image: save(image, progressive=True),
    "grey jpeg": lambda image: save(image.convert("L")),
    "cmyk jpeg": lambda image: save(image.convert("CMYK")),
    "rgb jpeg": lambda image: save(image, keep_rgb=True),
    "png": lambda image: save(image, "PNG"),
    "1-bit png": lambda image: save(image.convert("1"), "PNG"),
    "palette png": lambda image: save(image.convert("P"), "PNG", transparency=0),
    "gif": lambda image: save(image, "GIF"),
    "bmp": lambda image: save(image, "BMP"),
    "tiff": lambda image: save(image, "TIFF"),
    "webp": lambda image: save(image, "WEBP"),
    "ppm": lambda image: save(image, "PPM"),
    "jpeg 2000": lambda image: save(image, "JPEG2000"),
}
if "avif" in features.get_supported_modules():
    FILES["avif"] = lambda image: save(image, "AVIF", speed=10)


@pytest.fixture(params=[False, True], ids=["strict pillow", "lenient pillow"])
def any_pillow(request, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", request.param)


@pytest.mark.parametrize("kind", FILES)
def test_gives_pillows_pixels(kind, any_pillow):
    for size in [(1, 1), (9, 7), (67, 83)]:
        data = FILES[kind](draw(*size))
        assert read_header(data, RGB) == (*size, 1)
        for mode in MODES:
            pixels = decode(data, Decoding(mode))
            assert pixels.flags.c_contiguous and pixels.flags.writeable
            assert_array_equal(pixels, reference(data, mode), strict=True)


@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_takes_any_kind_of_bytes(kind):
    data = FILES[kind](draw(70, 70))
    array = np.frombuffer(data, np.uint8)
    for source in (memoryview(data), memoryview(bytearray(data)), array, array.copy()):
        assert read_header(source, RGB) == (70, 70, 1)
        assert_array_equal(decode(source, RGB), reference(data))
        assert build_index(source) == build_index(data)


def test_pixels_belong_to_the_caller():
    first, second = save(draw(80, 80, seed=1)), save(draw(80, 80, seed=2))
    pixels = decode(first, RGB)
    decode(second, RGB), decode_region(second, RGB, (0, 0, 80, 80))
    assert_array_equal(pixels, reference(first))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled(format):
    data = save(Image.fromarray(np.array([[0, 255, 256, 40000, 65535]], np.uint16)), format)
    assert decode(data, Decoding("L")).ravel().tolist() == [0, 1, 1, 156, 255]
    assert decode(data, RGB)[0, 3].tolist() == [156] * 3


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_samples_without_a_range_are_refused(dtype):
    with pytest.raises(BadImage, match="pass it as an array"):
        decode(save(Image.fromarray(np.ones((4, 4), dtype)), "TIFF"), RGB)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(format, orientation):
    data = save(draw(67, 300), format, orientation)
    header = read_header(data, RGB)
    assert header == (67, 300, orientation)
    for mode in MODES:
        assert_array_equal(decode(data, Decoding(mode)), reference(data, mode))
    assert_array_equal(decode(data, Decoding(exif=False)), reference(save(draw(67, 300), format)))
    for options in (RGB, Decoding(exif=False)):
        assert upright_sizes(np.array([header]), options).tolist() == [list(decode(data, options).shape[:2])]


def exif(order, kind, value):
    entry = struct.pack(order + "HHI" + ("I" if kind == 4 else "H2x"), 0x0112, kind, 1, value)
    return b"Exif\0\0" + {"<": b"II", ">": b"MM"}[order] + struct.pack(order + "HIH", 42, 8, 1) + entry + bytes(4)


@pytest.mark.parametrize(
    ("metadata", "orientation"),
    [
        *[({"exif": exif(order, kind, 6)}, 6) for order in "<>" for kind in (3, 4)],
        ({"exif": exif("<", 3, 0)}, 1),
        ({"exif": exif("<", 3, 9)}, 1),
        ({"xmp": b'<rdf:Description tiff:Orientation="8"/>'}, 8),
        ({"xmp": b"<tiff:Orientation>3</tiff:Orientation>"}, 3),
        ({"xmp": b'<rdf:Description tiff:Orientation="8"/>', "exif": exif(">", 3, 1)}, 1),
    ],
)
def test_jpeg_orientation_tags(metadata, orientation):
    data = save(draw(20, 30), **metadata)
    assert read_header(data, RGB).orientation == orientation
    assert_array_equal(decode(data, RGB), reference(data))


def with_segments(*bodies):
    data = save(draw(70, 90))
    return data[:2] + b"".join(b"\xff\xe1" + (len(body) + 2).to_bytes(2) + body for body in bodies) + data[2:]


def directory(*entries, tail=b""):
    """Little-endian EXIF. An entry is a tag, a type, a count and four bytes as a number."""
    table = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"Exif\0\0II" + struct.pack("<HIH", 42, 8, len(entries)) + table + bytes(4) + tail


XMP = b"http://ns.adobe.com/xap/1.0/\0"
UNUSUAL_METADATA = {
    "doubled prefix": [b"Exif\0\0" + exif("<", 3, 6)],
    "split": [exif(">", 3, 6)[:18], b"Exif\0\0" + exif(">", 3, 6)[18:]],
    "signed short": [exif("<", 8, 6)],
    "signed big-endian long": [exif(">", 4, 8).replace(b"\x01\x12\0\4", b"\x01\x12\0\x09")],
    "fraction": [directory((0x0112, 5, 1, 26), tail=struct.pack("<II", 12, 2))],
    "two tags": [directory((0x0112, 3, 1, 3), (0x0112, 3, 1, 6))],
    "after a damaged tag": [directory((0x010F, 2, 9, 5000), (0x0112, 3, 1, 6))],
    "second directory": [directory((0x0100, 3, 1, 90)), exif("<", 3, 6)],
    "single quotes": [XMP + b"tiff:Orientation='6'"],
    "second mention": [XMP + b'tiff:OrientationX tiff:Orientation="5"'],
}


@pytest.mark.filterwarnings("ignore:Truncated File Read")
@pytest.mark.parametrize("name", UNUSUAL_METADATA)
def test_unusual_metadata_turns_a_jpeg_as_in_pillow(name):
    data = with_segments(*UNUSUAL_METADATA[name])
    expected = reference(data)
    assert upright_sizes(np.array([read_header(data, RGB)]), RGB).tolist() == [list(expected.shape[:2])]
    assert_array_equal(decode(data, RGB), expected)
    assert_array_equal(Pipeline(None)([data])[0].permute(1, 2, 0), expected)


def test_an_orientation_that_was_stored_with_unusual_metadata_holds():
    data, pipe = with_segments(*UNUSUAL_METADATA["doubled prefix"]), Pipeline(None)
    result = pipe.run(Encoded([data], np.array([[70, 90, 1]]), [None]), pipe.keys([0], 0), str)
    assert_array_equal(result.images[0].permute(1, 2, 0), reference(data, exif=False))


def test_png_orientation_after_the_pixels():
    data = save(draw(20, 30), "PNG", 6)
    start, stop = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
    data = data[:start] + data[stop:-12] + data[start:stop] + data[-12:]
    assert read_header(data, RGB) == (20, 30, 6)
    assert_array_equal(decode(data, RGB), reference(data))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data + b"trailing bytes",
        lambda data: data[:-2] + b"junk before the end marker" + data[-2:],
        lambda data: data.replace(b"\xff\xdb", b"junk\xff\xdb", 1),
        lambda data: data.replace(b"\xff\xda", b"\xff\xff\xff\xda", 1),
        lambda data: data[:-2] + b"\xff\xff\xd9",
    ],
)
def test_untidy_jpegs_that_pillow_reads(spoil):
    data = spoil(save(draw(70, 90), orientation=6))
    assert read_header(data, RGB) == (70, 90, 6)
    assert_array_equal(decode(data, RGB), reference(data))
    assert_array_equal(decode(data, Decoding(exif=False)), reference(data, exif=False))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>404</html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "none of JPEG, PNG"),
        (b"\xff\xd8\xff", "cut off"),
    ],
)
def test_files_that_are_not_images(data, cause):
    for call in (read_header, decode):
        with pytest.raises(BadImage, match=cause):
            call(data, RGB)
    assert build_index(data) is None


@pytest.mark.parametrize("kind", FILES)
def test_cut_off_files_are_refused_whatever_the_region(kind, any_pillow):
    whole = FILES[kind](draw(120, 120))
    half = whole[: len(whole) // 2]
    for index in (None, build_index(whole)):
        with pytest.raises(BadImage, match="cut off"):
            decode_region(half, RGB, (0, 0, 8, 8), index)
    with pytest.raises(BadImage, match="cut off"):
        decode(half, RGB)
    assert build_index(half) is None


@pytest.mark.parametrize("kind", ["jpeg", "progressive", "grey jpeg", "cmyk jpeg"])
def test_an_end_marker_does_not_mend_a_cut_off_jpeg(kind):
    whole = FILES[kind](draw(120, 120))
    with pytest.raises(BadImage, match="cut off"):
        decode_region(whole[: len(whole) * 3 // 4] + b"\xff\xd9", RGB, (0, 0, 8, 8))


UNTIDY = {
    "tidy": lambda data: data,
    "junk between segments": lambda data: data.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1),
    "unknown JFIF version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\7", 1),
    "fill before markers": lambda data: re.sub(rb"\xff[\xd0-\xd7\xd9]", b"\xff\xff\\g<0>", data),
    "junk before restarts": lambda data: re.sub(rb"\xff[\xd0-\xd7]", b"a lot of junk\\g<0>", data),
}


@pytest.mark.parametrize("untidy", UNTIDY)
@pytest.mark.parametrize(("mode", "progressive"), [("RGB", False), ("RGB", True), ("L", False), ("CMYK", False)])
def test_a_jpeg_is_refused_wherever_its_data_is_cut(mode, progressive, untidy, any_pillow):
    whole = UNTIDY[untidy](save(draw(80, 90).convert(mode), progressive=progressive, restart_marker_rows=1))
    assert_array_equal(decode(whole, RGB), reference(whole))
    first, second, third = [found.start() for found in re.finditer(rb"\xff[\xd0-\xd7]", whole)][:3]
    cuts = [whole[:end] + b"\xff\xd9" for end in (first, first + 2, second, (first + second) // 2 - 7)]
    for data in [*cuts, whole[:first] + whole[second:], whole[: second + 4] + whole[third:]]:
        with pytest.raises(BadImage, match="cut off"):
            decode_region(data, RGB, (0, 0, 8, 8))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_progressive_jpeg_that_is_cut_between_scans_is_refused(mode):
    whole = save(draw(40, 50).convert(mode), progressive=True)
    scans = [found.start() for found in re.finditer(rb"\xff[\xc4\xda]", whole)]
    assert len(scans) > 6
    for end in scans:
        with pytest.raises(BadImage, match="cut off"):
            decode(whole[:end] + b"\xff\xd9", RGB)


def test_a_jpeg_that_lacks_the_scan_of_a_component_is_refused():
    grey = save(draw(24, 24).convert("L"))
    frame = grey.index(b"\xff\xc0")
    colour = b"\xff\xc0\0\x11\x08\0\x18\0\x18\3" + b"\1\x11\0\2\x11\0\3\x11\0"
    with pytest.raises(BadImage, match="cut off"):
        decode(grey[:frame] + colour + grey[frame + 13 :], RGB)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_bad_files_leak_nothing():
    whole = save(draw(256, 256))

    def resident_after(calls):
        for _ in range(calls):
            with pytest.raises(BadImage):
                decode(whole[: len(whole) // 2], RGB)
        with open("/proc/self/statm") as status:
            return int(status.read().split()[1]) * resource.getpagesize()

    before = resident_after(50)
    assert resident_after(1000) - before < 2 << 20


def test_a_large_photo_takes_bounded_memory_and_gives_it_back():
    large, small = save(Image.new("RGB", (6400, 4400), (200, 30, 90))), save(draw(80, 80))
    decode_region(small, RGB, (0, 0, 80, 80))
    tracemalloc.start()
    try:
        assert decode_region(large, RGB, (0, 0, 4400, 6400))[0].shape == (4400, 6400, 3)
        for _ in range(100):
            decode_region(small, RGB, (0, 0, 80, 80))
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 6400 * 4400
    assert held < 8 << 20


def test_a_huge_header_is_refused_under_a_limit_that_can_be_raised():
    data = bytearray(save(draw(16, 16)))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 11_000, 20_000)
    for call in (read_header, decode, lambda *arguments: decode_region(*arguments, (0, 0, 8, 8))):
        with pytest.raises(BadImage, match="max_pixels=220000000"):
            call(bytes(data), RGB)
    assert read_header(bytes(data), Decoding(max_pixels=220_000_000)) == (11_000, 20_000, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", FILES)
def test_only_our_pixel_limit_counts(kind, monkeypatch):
    data = FILES[kind](draw(40, 50))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert decode(data, Decoding(max_pixels=2000)).shape == (40, 50, 3)
    assert Image.MAX_IMAGE_PIXELS == 10
    with pytest.raises(BadImage, match="max_pixels=2000"):
        read_header(data, Decoding(max_pixels=1999))


@pytest.mark.parametrize("options", [{"mode": "CMYK"}, {"max_pixels": 0}, {"max_pixels": None}, {"exif": "yes"}])
def test_options_are_checked(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Decoding(**options)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_encode_jpeg(mode):
    image = draw(90, 130).convert(mode)
    data = encode_jpeg(np.atleast_3d(np.asarray(image)), 90)
    assert Image.open(io.BytesIO(data)).mode == mode
    pillows = save(image, quality=90, subsampling="4:2:0")
    assert Image.open(io.BytesIO(data)).layer == Image.open(io.BytesIO(pillows)).layer or mode == "L"
    assert Image.open(io.BytesIO(data)).quantization == Image.open(io.BytesIO(pillows)).quantization
    assert build_index(data) is not None
