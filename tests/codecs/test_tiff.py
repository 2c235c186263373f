"""A TIFF gives all that it holds, or an error that says what that is."""

import io
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, TiffImagePlugin

from preprocessors import BadRowError, ExtraImage, Pipeline
from preprocessors.codecs import Decoding, decode, read_header
from preprocessors.errors import BadImage
from tests.codecs.pictures import draw, reference, save
from tests.pictures import noise

GREY, COLOUR = 1, 2


def banded(pixels, photometric, extras, planar=False):
    height, width, bands = pixels.shape
    strips = bands if planar else 1
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: width, 257: height, 258: (8,) * bands, 262: photometric, 277: bands, 278: height})
    tags.update({273: tuple(range(0, pixels.size, pixels.size // strips)), 279: (pixels.size // strips,) * strips})
    tags.update({284: 1 + planar} | ({338: extras} if extras else {}))
    body = np.moveaxis(pixels, 2, 0) if planar else pixels
    return b"II" + struct.pack("<HI", 42, 8) + tags.tobytes(8) + body.tobytes()


def paged(*pages):
    """Each page is an image and its NewSubfileType."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for image, kind in pages:
            image.save(writer, "TIFF", tiffinfo={254: kind})
            writer.newFrame()
        return file.getvalue()


@pytest.mark.parametrize(
    ("data", "mode", "holds"),
    [
        (paged(*[(Image.new("L", (9, 6), band), 0) for band in range(13)]), "RGB", "13 pages"),
        (paged((draw(6, 9), 2), (draw(3, 4), 1), (draw(9, 6), 2)), "RGB", "2 pages"),
        (paged(*[(Image.new("I;16", (2, 2)), 0)] * 150), "L", "100 or more pages"),
        (banded(noise(6, 9, 13), GREY, (0,) * 12), "RGB", "13 bands"),
        (banded(noise(6, 9, 13), GREY, (0,) * 12, planar=True), "L", "13 bands"),
        (banded(noise(6, 9, 13), COLOUR, ()), "RGB", "13 bands"),
        (banded(noise(6, 9, 2), GREY, (0,), planar=True), "RGB", "2 bands"),
        (banded(noise(6, 9, 4), COLOUR, (0,)), "RGBA", "4 bands"),
        (banded(noise(6, 9, 5), COLOUR, (2, 0)), "RGBA", "5 bands"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_more_than_one_picture_is_refused(data, mode, holds):
    for call in (read_header, decode):
        with pytest.raises(BadImage, match=f"holds {holds}.*as an array"):
            call(data, Decoding(mode))


def test_a_further_image_loses_no_band():
    sample = {"image": noise(6, 9), "bands": banded(noise(6, 9, 4), COLOUR, (0,))}
    with pytest.raises(BadRowError, match=r"'bands'.*4 bands"):
        Pipeline(None, targets={"bands": ExtraImage()})([sample])


def test_overviews_and_spare_channels_leave_one_picture():
    assert_array_equal(decode(paged((draw(6, 9), 0), (draw(3, 4), 1)), Decoding()), draw(6, 9))
    pixels = noise(6, 9, 4)
    assert_array_equal(decode(banded(pixels, COLOUR, (0,)), Decoding()), pixels[..., :3])
    for extras in (2,), ():
        assert_array_equal(decode(banded(pixels, COLOUR, extras), Decoding("RGBA")), pixels)


@pytest.mark.parametrize("pointer", [8, 1 << 30])
def test_a_stray_pointer_to_the_next_page_is_no_page(pointer):
    data = bytearray(save(draw(6, 9), "TIFF"))
    struct.pack_into("<I", data, 10 + 12 * data[8], pointer)
    assert_array_equal(decode(data, Decoding()), reference(data))
