import io
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from preprocessors.codecs import Decoding, build_index, decode, decode_region, read_header, upright_sizes
from preprocessors.errors import BadImage
from tests.codecs.pictures import boxes, crop, inside, reference

DATA = Path(__file__).parents[3] / "shared/data"


def files(folder):
    paths = sorted(path for path in (DATA / folder).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not paths:
        pytest.skip(f"the real files of {folder!r} are not on this machine")
    return [(path.name, path.read_bytes()) for path in paths]


def expected_pixels(data, mode):
    """None where Pillow cannot read the file. 16-bit grey is scaled, where Pillow clips."""
    try:
        pixels = reference(data, mode).copy()
    except OSError:
        return None
    image = Image.open(io.BytesIO(data))
    if image.mode == "I;16":
        wide = np.asarray(image)
        pixels[..., :3] = np.round(wide / 257)[..., None]
        pixels[..., 3:] = 255 * (wide != image.info.get("transparency"))[..., None]
    return pixels


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize(
    ("folder", "mode"),
    [("photos", "RGB"), ("exif", "RGB"), *[(f, m) for f in ("jpegsuite", "pngsuite") for m in ("RGB", "L", "RGBA")]],
)
def test_gives_pillows_pixels(folder, mode):
    options = Decoding(mode)
    for seed, (name, data) in enumerate(files(folder)):
        expected = expected_pixels(data, mode)
        if expected is None:
            with pytest.raises(BadImage, match=r"12 bits|DNL"):
                decode(data, options)
            continue
        assert upright_sizes(np.array([read_header(data, options)]), options).tolist() == [list(expected.shape[:2])]
        assert_array_equal(decode(data, options), expected, name)
        for index in {None, build_index(data)}:
            for box in list(boxes(*expected.shape[:2], 2, seed))[-3:]:
                assert_array_equal(inside(decode_region(data, options, box, index), box), crop(expected, box), name)


def test_every_photo_has_a_small_index():
    for name, data in files("photos"):
        assert 0 < len(build_index(data)) <= 0.045 * len(data), name
