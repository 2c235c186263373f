"""Files of over 8 bits: what is decoded, and what the steps before the conversion make of it."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import ExtraImage, Loader, Mask, Pipeline, pack
from preprocessors.codecs import Decoding, decode, decode_wide, encode_16_bit_png, is_wide
from preprocessors.codecs.masks import decode_mask
from tests.codecs.pictures import draw, reference, save
from tests.codecs.test_real_files import files
from tests.pictures import chw, noise
from tests.transforms.parity import devices

RGB = Decoding()
TO_FLOAT = v2.ToDtype(torch.float32, scale=True)


def words(height=6, width=9, channels=3, top=65536):
    return np.random.default_rng(channels).integers(top, size=(height, width, channels), dtype=np.uint16)


def tiff(pixels, order, deflate=False, orientation=1, bits=16):
    """Pillow writes neither 16-bit colour nor 12-bit grey."""
    height, width, channels = pixels.shape
    body = pixels.astype(f"{order}u2").tobytes()
    if bits == 12:
        body = np.packbits(np.unpackbits(pixels.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:]).tobytes()
    body = zlib.compress(body) if deflate else body
    tags = {256: width, 257: height, 258: bits, 259: 8 if deflate else 1, 262: 2 if channels > 1 else 1, 273: 8}
    tags |= {274: orientation, 277: channels, 278: height, 279: len(body)} | ({338: 2} if channels == 4 else {})
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


WRITERS = {
    "png": encode_16_bit_png,
    "little-endian tiff": lambda pixels: tiff(pixels, "<"),
    "big-endian tiff": lambda pixels: tiff(pixels, ">"),
    "deflated little-endian tiff": lambda pixels: tiff(pixels, "<", True),
    "deflated big-endian tiff": lambda pixels: tiff(pixels, ">", True),
    "ppm": lambda pixels: b"P%d 9 6 65535\n" % (5 + pixels.shape[2] // 3) + pixels.astype(">u2").tobytes(),
    "jpeg 2000": lambda pixels: save(Image.fromarray(pixels[..., 0]), "JPEG2000"),
}
CHANNELS = {"png": (1, 2, 3, 4), "ppm": (1, 3), "jpeg 2000": (1,)}


@pytest.mark.parametrize(("kind", "channels"), [(k, c) for k in WRITERS for c in CHANNELS.get(k, (1, 3, 4))])
def test_every_bit_is_decoded_in_every_mode(kind, channels):
    pixels = words(channels=channels)
    data = WRITERS[kind](pixels)
    colours = pixels[..., :3] if channels > 2 else pixels[..., [0, 0, 0]]
    alpha = pixels[..., -1] if channels in (2, 4) else np.full((6, 9), 65535)
    assert is_wide(data, RGB) and is_wide(memoryview(data), RGB) and is_wide(np.frombuffer(data, np.uint8), RGB)
    assert_array_equal(np.broadcast_to(decode_wide(data, RGB), colours.shape), colours, strict=True)
    assert_array_equal(decode_wide(data, Decoding("RGBA")), np.dstack([colours, alpha]))
    assert np.abs(decode_wide(data, Decoding("L"))[..., 0] - colours @ [0.299, 0.587, 0.114]).max() <= 0.501
    assert np.abs(decode(data, RGB) - colours / 257).max() < 1


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM", "JPEG2000", "JPEG", "BMP", "WEBP"])
def test_8_bit_files_are_not_high_bit_depth(format):
    data = save(draw(9, 9), format)
    assert not any(is_wide(data[:length], RGB) for length in (0, 3, 20, len(data)))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_files_are_turned_upright(orientation):
    narrow = noise(6, 9)
    expected = reference(save(Image.fromarray(narrow), "PNG", orientation)) * np.uint16(256) + 7
    wide = narrow * np.uint16(256) + 7
    assert_array_equal(decode_wide(tiff(wide, "<", orientation=orientation), RGB), expected)
    assert_array_equal(decode_wide(tiff(wide, "<", orientation=orientation), Decoding(exif=False)), wide)
    assert_array_equal(decode_wide(save(Image.fromarray(wide[..., 0]), "PNG", orientation), RGB), expected[..., :1])


def test_12_bits_reach_white():
    pixels = np.array([[[0], [1], [2048], [4095]]], np.uint16)
    for data in (tiff(pixels, "<", bits=12), b"P5 4 1 4095\n" + pixels.astype(">u2").tobytes()):
        assert decode_wide(data, RGB).ravel().tolist() == [0, 16, 32776, 65535]
        assert decode(data, Decoding("L")).ravel().tolist() == [0, 0, 128, 255]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_pngsuite_against_libpng():
    from torchvision.io import decode_png

    wide = [(name, data) for name, data in files("pngsuite") if is_wide(data, RGB)]
    assert len(wide) > 20 and all(name.endswith("16.png") for name, _ in wide)
    for name, data in wide:
        expected = decode_png(torch.frombuffer(bytearray(data), dtype=torch.uint8), "RGB").float()
        (image,) = Pipeline(v1.ToTensor())([data])
        assert torch.equal((image * 65535).round(), expected), name


@devices
@pytest.mark.parametrize(
    ("step", "levels"),
    [
        (v2.RandomResizedCrop(12), 1),
        (v2.Resize(31, "bicubic"), 2),
        (v2.RandomCrop(24, padding=4, fill=(255, 128, 0)), 0),
        (v2.RandomRotation(40, fill=200), 0),
        (v2.RandomZoomOut(fill=77, p=1), 0),
        (v2.RandomApply([v2.Pad(2, fill=9), v2.RandomVerticalFlip()]), 0),
        (v2.RandomSolarize(100, p=1), 0),
        (v2.RandomErasing(1, value=50), 0),
        (v2.ColorJitter(brightness=0.4), 1),
        (v2.Grayscale(), 1),
        (v2.GaussianBlur(3), 1),
        (v2.JPEG(50), 0),
        (lambda image: 255 - image, 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_steps_before_the_conversion_draw_and_mean_the_same_as_for_8_bits(step, levels, device):
    narrow = noise(20, 24) // 2 + 64  # away from the ends, where uint8 clamps between a filter's two passes
    pipe = Pipeline(v2.Compose([v2.ToImage(), step, TO_FLOAT]), seed=0, device=device)
    datas = save(Image.fromarray(narrow), "PNG"), encode_16_bit_png(narrow * np.uint16(257))
    for expected, image in zip(*(pipe([data] * 3, ids=range(3)) for data in datas), strict=True):
        torch.testing.assert_close(image * 255, expected * 255, atol=levels + 1e-3, rtol=0)


@devices
def test_a_resize_filters_all_16_bits(device):
    pixels, resize = words(40, 50), v2.Resize(17)
    (image,) = Pipeline(v1.Compose([resize, v1.ToTensor()]), device=device)([encode_16_bit_png(pixels)])
    torch.testing.assert_close(image.cpu() * 65535, resize(chw(pixels).float()), atol=0.5, rtol=0)


def test_a_bicubic_resize_stays_within_black_and_white():
    edges = encode_16_bit_png(words(top=2) * np.uint16(65535))
    image = Pipeline(v1.Compose([v2.Resize(40, "bicubic"), v1.ToTensor()]))([edges])
    assert (image.min(), image.max()) == (0, 1)


@pytest.mark.parametrize(
    ("options", "white"),
    [
        ({"transform": v2.Compose([v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), TO_FLOAT])}, 1),
        ({"transform": v2.ToDtype(torch.float64, scale=True)}, 1),
        ({"transform": v2.ToDtype(torch.float32)}, 255),
        ({"transform": v2.ToImage(), "batch_transform": TO_FLOAT}, 1),
        ({"transform": v1.Compose([v1.ToTensor(), lambda image: image * 3])}, 3),
    ],
)
def test_any_conversion_keeps_the_bits_at_the_scale_of_8_bit_files(options, white):
    datas = [encode_16_bit_png(words()), save(Image.new("RGB", (9, 6), "white"), "PNG")]
    wide, narrow = Pipeline(**options, threads=2)(datas).double()
    assert torch.equal((wide / white * 65535).round(), chw(words()).double())
    torch.testing.assert_close(narrow, torch.full_like(narrow, white))


DEPTH = words(20, 24, 1, top=7651)


@pytest.mark.parametrize("data", [encode_16_bit_png(DEPTH), tiff(DEPTH // 2, "<", bits=12)], ids=["png", "12-bit tiff"])
@pytest.mark.parametrize(
    ("steps", "levels"),
    [
        ([v2.ToImage()], 0),
        ([v2.ToImage(), v2.ToDtype(torch.float32)], 0),
        ([v2.ToImage(), lambda image: image / 10000], 0),
        ([v2.PILToTensor(), v2.ToDtype(torch.float32), v2.Pad(2, fill=9), v2.Normalize([3000], [1000])], 1e-6),
        ([v2.Resize((9, 31)), v2.Pad(2, fill=9), v2.ToImage(), v2.ToDtype(torch.int32)], 1),
        ([v2.Resize((35, 7), "nearest"), v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float64})], 0),
        ([v2.CenterCrop(8), lambda image: image.transpose(Image.Transpose.TRANSPOSE), v2.ToImage()], 0),
        ([v2.ToImage(), v2.RandomApply([lambda image: image], 1), TO_FLOAT], 0),
    ],
)
def test_unscaled_grey_is_what_torchvision_makes_of_the_opened_file(data, steps, levels):
    transform = v2.Compose(steps)
    expected = transform(Image.open(io.BytesIO(data))).as_subclass(torch.Tensor)
    for mode in ("L", "RGB"):
        (image,) = Pipeline(transform, mode=mode)([data])
        assert image.dtype == expected.dtype
        assert (image.double() - expected.double()).abs().max() <= levels


def test_targets_follow_unscaled_grey():
    sample = {"image": encode_16_bit_png(DEPTH), "mask": tv_tensors.Mask(chw(DEPTH)[0].int())}
    steps = [v2.ToImage(), v2.RandomResizedCrop(9, interpolation="nearest"), v2.RandomHorizontalFlip(1)]
    (result,) = Pipeline(v2.Compose(steps), seed=0, mode="L")([sample])
    assert result["image"][0].tolist() == result["mask"].tolist()


def test_a_step_that_takes_only_8_bits_gets_them_scaled():
    transform, narrow = v2.Compose([v2.ToImage(), v2.JPEG(50)]), noise(20, 24, 1)
    results = Pipeline(transform)(
        [encode_16_bit_png(narrow * np.uint16(257)), save(Image.fromarray(narrow[..., 0]), "PNG")]
    )
    assert torch.equal(*results)


def test_a_conversion_to_uint16_gives_the_files_own_numbers():
    (image,) = Pipeline(v2.ToDtype(torch.uint16, scale=True))([encode_16_bit_png(words())])
    assert torch.equal(image, chw(words()))


def test_each_view_keeps_as_many_bits_as_its_result_holds():
    datas = [save(draw(6, 9), "PNG"), encode_16_bit_png(words())]
    views = Pipeline({"floats": TO_FLOAT, "bytes": v2.ToImage()})(datas)
    assert torch.equal((views["floats"][1] * 65535).round(), chw(words()).float())
    assert torch.equal(views["bytes"], torch.stack([chw(reference(data)) for data in datas]))


@devices
@pytest.mark.parametrize("opening", [[], [v2.ToImage()]], ids=["no conversion", "ToImage"])
def test_targets_and_records_are_those_of_an_8_bit_file(opening, device):
    narrow = noise(20, 24) // 2 + 64
    steps = [
        v2.Pad(3, fill={tv_tensors.Mask: 9, "others": 200}),
        v2.RandomApply([v2.Resize(31, "bicubic")], 0.7),
        v2.RandomCrop(20),
        v2.SanitizeBoundingBoxes(labels_getter=None),
        v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}, scale=True),
    ]
    pipe = Pipeline(v2.Compose(opening + steps), seed=0, device=device)
    targets = {
        "boxes": tv_tensors.BoundingBoxes([[0, 0, 1, 1], [5, 5, 15, 15]], format="XYXY", canvas_size=(20, 24)),
        "mask": tv_tensors.Mask(chw(noise(20, 24, 1))[0]),
    }
    datas = save(Image.fromarray(narrow), "PNG"), encode_16_bit_png(narrow * np.uint16(257) + 50)
    (expected, records), (results, wide_records) = (
        pipe([{"image": data, **targets}] * 4, ids=range(4), return_params=True) for data in datas
    )
    assert wide_records == records
    for result, wanted in zip(results, expected, strict=True):
        image = result.pop("image")
        torch.testing.assert_close(image * 255, wanted.pop("image") * 255, atol=2, rtol=0)
        assert ((image * 65535).round() % 257).any()
        torch.testing.assert_close(result, wanted, atol=0, rtol=0)


def test_a_further_image_keeps_its_bits():
    sample = {"image": save(draw(6, 9), "PNG"), "second": encode_16_bit_png(words())}
    steps = [v2.RandomHorizontalFlip(1), v2.Resize((6, 9), "bicubic"), TO_FLOAT]
    (result,) = Pipeline(v2.Compose(steps), targets={"second": ExtraImage(colour=True)})([sample])
    assert torch.equal((result["second"] * 65535).round(), chw(words()[:, ::-1]).float())


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_max_side_keeps_the_bits(tmp_path, channels):
    data, mode = encode_16_bit_png(words(40, 50, channels)), "RGBA" if channels == 4 else "RGB"
    pack([{"image": data}], tmp_path, max_side=20, mode=mode, progress=False)
    (batch,) = Loader(tmp_path, TO_FLOAT, batch_size=1, mode=mode)
    expected = Pipeline(v1.Compose([v1.Resize((16, 20)), v1.ToTensor()]), mode=mode)([data])
    torch.testing.assert_close(batch["image"] * 65535, expected * 65535, atol=1, rtol=0)


@pytest.mark.parametrize("kind", ["png", "big-endian tiff", "ppm"])
def test_colour_files_among_the_targets_keep_all_their_bits(kind):
    flow, ids = words(), words(channels=1, top=200).repeat(3, axis=2)
    pipe = Pipeline(v2.RandomHorizontalFlip(1), targets={"flow": ExtraImage(), "ids": Mask()})
    (result,) = pipe([{"image": chw(noise(6, 9)), "flow": WRITERS[kind](flow), "ids": WRITERS[kind](ids)}])
    assert_array_equal(result["flow"], flow[:, ::-1].transpose(2, 0, 1))
    assert_array_equal(result["ids"], ids[:, ::-1, 0])


def test_turned_tiffs_among_the_targets_give_their_stored_values():
    depth, pairs = words(channels=1), noise(300, 300)[..., :2]
    assert_array_equal(decode_mask(tiff(depth, ">", orientation=6)), depth[..., 0])
    assert_array_equal(decode_mask(save(Image.fromarray(pairs), "TIFF", 3)), pairs.transpose(2, 0, 1))
