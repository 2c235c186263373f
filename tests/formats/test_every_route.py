"""The files that people really have give one answer, whichever way they are read."""

import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, features
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors import BadRowError, Loader, pack
from preprocessors.codecs import encode_16_bit_png
from tests.codecs.pictures import draw, reference, save
from tests.codecs.test_real_files import expected_pixels, files
from tests.formats.routes import class_each, loose, on_routes
from tests.pictures import chw
from tests.transforms.tolerances import allowed

WHOLE = v2.Identity()
TO_BYTES = v2.ToDtype(torch.uint8, scale=True)
LEVELS = np.array([[0, 255, 256, 40000, 65535]], np.uint16)


def assert_same(images, expected, transform=WHOLE):
    for row, (image, pixels) in enumerate(zip(images, expected, strict=True)):
        torch.testing.assert_close(image, transform(chw(pixels)), atol=0, rtol=0, msg=f"row {row}: {{}}".format)


def odd_files():
    """Their names say nothing true about them."""
    picture = draw(67, 75)
    named = {
        "cmyk.jpg": save(picture.convert("CMYK")),
        "grey.jpg": save(draw(70, 64).convert("L")),
        "colour.JPG": save(picture),
        "progressive.jpeg": save(picture, progressive=True),
        "one-bit.png": save(draw(9, 13).convert("1"), "PNG"),
        "palette.png": save(picture.convert("P"), "PNG"),
        "png.JPEG": save(picture, "PNG"),
        "gif.jpg": save(picture, "GIF"),
        "_lossy.WEBP": save(picture, "WEBP"),
        "_lossless.webp": save(picture, "WEBP", lossless=True),
        "a.bmp": save(picture, "BMP"),
        "plain.tif": save(picture, "TIFF"),
        "lzw.TIFF": save(picture, "TIFF", compression="tiff_lzw"),
        "no-extension": save(picture),
    }
    return named | ({"a.avif": save(picture, "AVIF", speed=10)} if "avif" in features.get_supported_modules() else {})


@on_routes()
def test_every_format_and_orientation_gives_pillows_upright_pixels(route, tmp_path):
    named = odd_files() | {f"turned-{i}.jpg": save(draw(66, 80), orientation=i) for i in range(1, 9)}
    named |= {f"turned.{format}": save(draw(20, 30), format, 6) for format in ("png", "webp", "tiff")}
    folder, expected = class_each(tmp_path, named), [reference(data) for data in named.values()]
    for transform in (WHOLE, v2.CenterCrop((5, 7))):
        images, labels, skipped = route(folder, transform)
        assert labels == list(range(len(named))) and not skipped
        assert_same(images, expected, transform)


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@on_routes(but=("halves", "loose cuda", "ray packed"))
def test_the_public_suites(route, tmp_path, request):
    suites = [data for suite in ("pngsuite", "jpegsuite") for _, data in files(suite)]
    if request.node.callspec.id == "cuda":  # it shares its decoder with the CPU, and the interpreter is slow
        suites, transforms = suites[::7], [v2.CenterCrop((5, 7))]
    else:
        transforms = [WHOLE, v2.CenterCrop((5, 7))]
    suites += [data for _, data in files("exif")]
    expected = {row: pixels for row, data in enumerate(suites) if (pixels := expected_pixels(data, "RGB")) is not None}
    folder = class_each(tmp_path, suites)
    for transform in transforms:
        images, labels, skipped = route(folder, v2.Compose([v2.ToImage(), TO_BYTES, transform]), on_error="skip")
        assert labels == list(expected) and skipped == len(suites) - len(expected)
        assert_same(images, expected.values(), transform)


def test_max_side_shrinks_the_upright_picture(tmp_path):
    named = odd_files() | {f"turned-{i}.jpg": save(draw(66, 80), orientation=i) for i in range(1, 9)}
    pack(class_each(tmp_path, named), tmp_path / "packed", max_side=40, progress=False)
    upright = [Image.fromarray(reference(data)) for data in named.values()]
    fitted = [ImageOps.contain(each, (40, 40), Image.BILINEAR) if max(each.size) > 40 else each for each in upright]
    assert_same(loose(tmp_path / "packed", WHOLE).images, map(np.asarray, fitted))


@on_routes(but=("raw",))
def test_16_bits_survive_into_floats_beside_8_bit_files(route, tmp_path):
    colour = np.random.default_rng(0).integers(65536, size=(3, 5, 3), dtype=np.uint16)
    grey, narrow = LEVELS.repeat(3, axis=0), draw(3, 5)
    datas = [save(Image.fromarray(grey), "PNG"), save(narrow, "PNG"), encode_16_bit_png(colour), save(narrow, "BMP")]
    words = [np.dstack([grey] * 3), np.asarray(narrow) * np.uint16(257), colour, np.asarray(narrow) * np.uint16(257)]
    folder = class_each(tmp_path, datas)
    for transform in (
        v2.Compose([v2.ToImage(), v2.CenterCrop((1, 5)), v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, True)]),
        v1.Compose([v1.CenterCrop((1, 5)), v1.RandomHorizontalFlip(1), v1.ToTensor()]),
    ):
        images = route(folder, transform).images
        assert {image.dtype for image in images} == {torch.float32}
        assert_same([(image * 65535).round() for image in images], [np.float32(w[1:2, ::-1]) for w in words])


@on_routes(but=("ray packed",))
def test_16_bits_are_scaled_into_uint8(route, tmp_path):
    folder = class_each(tmp_path, [save(Image.fromarray(LEVELS), "PNG")])
    (image,) = route(folder, v2.Compose([v2.ToImage(), TO_BYTES])).images
    assert image.dtype == torch.uint8 and image.tolist() == [[[0, 1, 1, 156, 255]]] * 3


@on_routes(but=("raw",))
def test_16_bit_grey_keeps_its_numbers_where_no_step_scales_them(route, tmp_path):
    folder = class_each(tmp_path, [save(Image.fromarray(LEVELS), "PNG")])
    for dtype, cast in (torch.uint16, []), (torch.float32, [v2.ToDtype(torch.float32)]):
        (image,) = route(folder, v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1), *cast])).images
        assert image.dtype == dtype and image.tolist() == [LEVELS[:, ::-1].tolist()] * 3


def bad_files():
    whole = save(draw(80, 80))
    claims = bytearray(whole)
    struct.pack_into(">HH", claims, claims.index(b"\xff\xc0") + 5, 11_000, 20_000)
    wide = encode_16_bit_png(np.random.default_rng(0).integers(65536, size=(40, 40, 3), dtype=np.uint16))
    return {
        "cut off": whole[: len(whole) // 2],
        "is empty": b"",
        "HTML": b"<!DOCTYPE html><html>404</html>",
        "max_pixels=220000000": bytes(claims),
        "PNG file is cut off": wide[: len(wide) // 2],
    }


@on_routes()
def test_bad_files_are_skipped_and_counted_and_the_rest_keep_their_labels(route, tmp_path):
    good = [save(draw(70, 70, seed)) for seed in range(7)]
    datas = [*good[:2], *bad_files().values(), *good[2:]]
    transform = v2.Compose([v2.ToImage(), v2.CenterCrop(8), v2.ToDtype(torch.float32)])
    images, labels, skipped = route(class_each(tmp_path, datas), transform, on_error="skip")
    assert labels == [0, 1, 7, 8, 9, 10, 11] and skipped == 5
    assert_same(images, map(reference, good), transform)


@on_routes(but=("ray packed",))
def test_a_bad_file_is_named_with_its_cause(route, tmp_path, request):
    causes = list(bad_files().items())
    for i, (cause, data) in enumerate(causes[:1] if request.node.callspec.id == "ray" else causes):
        folder = class_each(tmp_path / str(i), {"good.jpg": save(draw(70, 70)), "culprit.jpg": data})
        with pytest.raises(Exception, match=rf"(?s)culprit\.jpg.*{cause}") as raised:
            route(folder, v2.Compose([v2.CenterCrop(8), v1.ToTensor()]))
        assert isinstance(raised.value, BadRowError)


@pytest.fixture(scope="module")
def large_among_small(tmp_path_factory):
    large = draw(110, 160).resize((6400, 4400), Image.NEAREST)
    datas = [save(draw(70, 70)), save(large), save(draw(80, 70))]
    return class_each(tmp_path_factory.mktemp("large"), datas), [v2.CenterCrop(64)(chw(reference(d))) for d in datas]


@on_routes(but=("ray packed",))
def test_28_megapixels_among_small_photos(route, large_among_small):
    folder, expected = large_among_small
    assert torch.equal(torch.stack(route(folder, v2.CenterCrop(64)).images), torch.stack(expected))


@on_routes(but=("ray packed",))
def test_the_pixel_limit_can_be_raised(route, tmp_path):
    folder = class_each(tmp_path, [save(draw(10, 10)), save(draw(70, 70))])
    assert route(folder, v2.CenterCrop(8), max_pixels=4899, on_error="skip").labels == [0]
    assert route(folder, v2.CenterCrop(8), max_pixels=4900).labels == [0, 1]


@on_routes(but=("ray packed", "max_side"))
def test_a_lambda_and_a_closure_run_once_a_row_in_their_place(route, tmp_path):
    log = tmp_path / "calls"

    def closure(image):
        with open(log, "a") as file:
            print(tuple(image.shape), file=file)
        return image[:, :, :3]

    steps = [v2.ToImage(), v2.CenterCrop(8), lambda image: image // 2, v2.RandomHorizontalFlip(1), closure, v2.Pad(1)]
    datas = [save(draw(20, 20, seed), "PNG") for seed in range(6)]
    images = route(class_each(tmp_path, datas), v2.Compose(steps)).images
    assert log.read_text().splitlines() == ["(3, 8, 8)"] * 6
    for image, data in zip(images, datas, strict=True):
        assert torch.equal(image, v2.Compose(steps)(chw(reference(data))))


@on_routes(but=("halves", "loose cuda", "ray packed", "max_side"))
def test_a_shrink_from_941_pixels_to_10(route, tmp_path):
    data, resize = save(draw(941, 10)), v2.Resize((10, 10))
    (image,) = route(class_each(tmp_path, [data]), resize).images
    torch.testing.assert_close(image, resize(chw(reference(data))), atol=allowed("bilinear resize"), rtol=0)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("raw", [False, True])
def test_two_array_columns_are_both_transformed_by_a_loader(tmp_path, raw, device):
    rows = [{"left": np.asarray(draw(9, 12, i)), "right": np.asarray(draw(9, 12, i + 5))} for i in range(3)]
    pack(rows, tmp_path, columns=("left", "right"), raw=raw, progress=False)
    flip = v2.RandomHorizontalFlip(1)
    (batch,) = Loader(tmp_path, flip, batch_size=3, columns=("left", "right"), device=device)
    for name in ("left", "right"):
        assert_same(batch[name].cpu(), [row[name] for row in rows], flip)


def test_two_numpy_columns_are_both_transformed_by_ray(ray_cluster):
    from preprocessors import TorchVisionPreprocessor

    rows = [{"i": i, "left": np.asarray(draw(9, 12, i)), "right": np.asarray(draw(9, 12, i + 5))} for i in range(3)]
    flip = v2.RandomHorizontalFlip(1)
    dataset = TorchVisionPreprocessor(["left", "right"], flip).transform(ray_cluster.data.from_items(rows))
    results = sorted(dataset.take_all(), key=lambda row: row["i"])
    for name in ("left", "right"):
        assert_same([torch.tensor(row[name]) for row in results], [row[name] for row in rows], flip)
