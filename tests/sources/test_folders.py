import os
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageFile
from torchvision.datasets import ImageFolder

from preprocessors import Loader
from preprocessors.errors import BadImage
from preprocessors.files import read_file, shown
from tests.storage.drawn import open_source

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def make(root, *names, data=b"x"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def test_order_and_labels_are_image_folders(tmp_path):
    names = ["b/2.jpg", "b/10.JPEG", "b/_x.png", "b/z/1.webp", "b/z-1/1.jpg", "b/z/a/1.jpg", "b-1/a.jpg", "B/a.bmp"]
    make(tmp_path, *names, "é/ü.jpg", "_c/a.tif")
    (tmp_path / "linked").symlink_to(tmp_path / "b" / "z")
    listing, reference = open_source(tmp_path), ImageFolder(str(tmp_path))
    assert list(zip(listing.paths.to_pylist(), listing.column("label").tolist(), strict=True)) == reference.samples
    assert listing.classes == reference.classes
    assert listing.column("label").dtype == "int64"


def test_junk_is_ignored_and_takes_no_number(tmp_path):
    junk = ["a/.DS_Store", "a/._1.jpg", "a/Thumbs.db", "a/.ipynb_checkpoints/1.jpg", ".git/1.jpg", "__MACOSX/a/1.jpg"]
    make(tmp_path, "a/1.jpg", "b/1.avif", "labels.csv", *junk)
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    (tmp_path / "a" / "out").symlink_to(tmp_path.parent)
    (tmp_path / "a" / "self").symlink_to(tmp_path / "a" / "self")
    os.mkfifo(tmp_path / "a" / "pipe.jpg")
    listing = open_source(tmp_path)
    assert (listing.names.to_pylist(), listing.classes) == (["a/1.jpg", "b/1.avif"], ["a", "b"])


def test_a_flat_folder_has_no_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, "b.jpg", "a.jpg", "notes/a.txt"))
    listing = open_source(".")
    assert listing.paths.to_pylist() == [str(tmp_path / "a.jpg"), str(tmp_path / "b.jpg")]
    assert not listing.values and listing.classes is None


def test_images_are_found_by_content_when_the_name_does_not_tell(tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "download", "JPEG")
    Image.new("RGB", (2, 2)).save(tmp_path / "photo.php", "PNG")
    assert open_source(tmp_path).names.to_pylist() == ["download", "photo.php"]


@pytest.mark.parametrize("format", ["TIFF", "PPM", "JPEG2000", "QOI", "BMP", "DIB"])
def test_whatever_is_decoded_is_listed_and_the_reverse(tmp_path, format):
    suffixes = [suffix for suffix, name in Image.registered_extensions().items() if name == format and suffix != ".pfm"]
    for name in ["bare", *(f"a{suffix}" for suffix in suffixes)]:
        Image.new("RGB", (4, 4), "red").save(tmp_path / name, format)
    (batch,) = Loader(tmp_path, batch_size=16)
    assert len(batch["image"]) == 1 + len(suffixes) and (batch["image"][:, 0] == 255).all()


def test_files_that_only_begin_like_images_are_not_rows(tmp_path):
    make(make(tmp_path, "cars", data=b"BMW and other makes, in a list"), "a.jpg", "a.jxl")
    Image.new("RGB", (2, 2)).save(tmp_path / "b.nef", "TIFF")
    with pytest.warns(UserWarning, match="no known image format.*'a.jxl', 'b.nef', 'cars'"):
        assert open_source(tmp_path).names.to_pylist() == ["a.jpg"]


def test_a_plugins_files_are_images_once_it_is_registered(tmp_path, monkeypatch):
    class Flat(ImageFile.ImageFile):
        format = "FLAT"

        def _open(self):
            self._size, self._mode = (2, 1), "L"
            self.tile = [ImageFile._Tile("raw", (0, 0, 2, 1), 4, "L")]

    make(tmp_path, "a.jxl", "b", data=b"FLAT\x07\x09")
    with pytest.raises(ValueError, match=r"cannot be decoded here: 'a\.jxl'"):
        open_source(tmp_path)
    monkeypatch.setitem(Image.OPEN, "FLAT", (Flat, lambda start: start.startswith(b"FLAT")))
    monkeypatch.setitem(Image.EXTENSION, ".jxl", "FLAT")
    (batch,) = Loader(tmp_path, batch_size=2, mode="L")
    assert batch["image"].tolist() == [[[[7, 9]]]] * 2


def test_heic_needs_no_registering(tmp_path):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.new("RGB", (16, 8), "red")).save(tmp_path / "IMG_1.HEIC")
    (batch,) = Loader(tmp_path, batch_size=1)
    np.testing.assert_array_equal(batch["image"][0].permute(1, 2, 0), Image.open(tmp_path / "IMG_1.HEIC"))


def test_a_picture_that_cannot_be_decoded_stops_the_listing(tmp_path):
    Image.new("RGB", (2, 2)).save(make(tmp_path, "a/1.jpg") / "a/2.tga")
    with pytest.raises(ValueError, match=r"cannot be decoded here: 'a/2\.tga'"):
        open_source(tmp_path)


def test_a_hidden_image_is_no_row(tmp_path):
    make(tmp_path, "a/1.jpg", "a/.2.jpg", "a/._1.jpg")
    with pytest.warns(UserWarning, match=r"are hidden.*: 'a/\.2\.jpg'\.$"):
        assert open_source(tmp_path).names.to_pylist() == ["a/1.jpg"]


def test_what_the_first_release_numbered_is_never_just_left_out(tmp_path):
    make(tmp_path, "a.dat", data=b"BM" + bytes(20))
    assert open_source(tmp_path).names.to_pylist() == ["a.dat"]
    with pytest.raises(ValueError, match=r"cannot be decoded here: 'b\.tga'"):
        open_source(make(tmp_path, "b.png", "b.tga"))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("train/cat/1.jpg train/dog/2.jpg val/cat/3.jpg", "each hold a folder 'cat'"),
        ("lernen/hund/1.jpg lernen/katze/2.jpg probe/hund/3.jpg", "each hold a folder 'hund'"),
        ("data/cat/1.jpg data/dog/2.jpg", "the only one, 'data'"),
        ("fotos/a.jpg fotos/b.jpg karten/a.png karten/b.png", "same names in different formats"),
        ("images/a.png masks/a_mask.png", "'images', 'masks' could be"),
        ("images/a.jpg labels/a.txt", "'images', 'labels' could be"),
        ("train/cat/1.jpg train/dog/2.jpg test1/3.jpg", "'test1', 'train' could be"),
    ],
)
def test_folders_that_may_be_no_classes_need_confirming(tmp_path, names, cause):
    with pytest.raises(ValueError, match=f"{cause}.*classes="):
        open_source(make(tmp_path, *names.split()))
    classes = sorted({name.partition("/")[0] for name in names.split()})
    assert open_source(tmp_path, classes=classes).classes == classes


@pytest.mark.parametrize(
    "names",
    [
        "cat/0.jpg cat/1.jpg dog/0.jpg dog/1.jpg",
        "n01/images/a.jpg n02/images/b.jpg",
        "bus/a.jpg train/b.jpg",
        "run/clip1/0.jpg run/clip2/0.jpg walk/clip3/0.jpg",
    ],
)
def test_usual_class_folders_need_none(tmp_path, names):
    assert open_source(make(tmp_path, *names.split())).classes == ImageFolder(str(tmp_path)).classes


def test_images_beside_class_folders_are_left_out_only_on_request(tmp_path):
    with pytest.raises(ValueError, match=r"'thumbs'.* beside them \('1\.jpg'\).*classes="):
        open_source(make(tmp_path, "1.jpg", "thumbs/1.jpg"))
    with pytest.warns(UserWarning, match="no class"):
        assert open_source(tmp_path, classes=["thumbs"]).names.to_pylist() == ["thumbs/1.jpg"]


def test_an_empty_class_keeps_its_number(tmp_path):
    (make(tmp_path, "a/1.jpg", "c/1.jpg") / "b").mkdir()
    with pytest.warns(UserWarning, match="hold no images.*'b'"):
        assert open_source(tmp_path).column("label").tolist() == [0, 2]


def test_classes_fix_the_numbers(tmp_path):
    make(tmp_path, unicodedata.normalize("NFD", "café/1.jpg"), "ant/1.jpg")
    listing = open_source(tmp_path, classes=["café", "bee", "ant"])
    assert (listing.column("label").tolist(), listing.classes) == ([2, 0], ["café", "bee", "ant"])
    with pytest.raises(ValueError, match="not in classes=: 'ant'"):
        open_source(tmp_path, classes=["café"])
    with pytest.raises(ValueError, match="twice"):
        open_source(tmp_path, classes=["café", "ant", "ant"])


def test_names_that_are_not_utf8_can_be_read(tmp_path):
    listing = open_source(make(tmp_path, os.fsdecode(b"caf\xe9/50% #1?.jpg"), data=b"bytes"))
    assert read_file(listing.paths[0].as_py()) == b"bytes"
    assert listing.names.to_pylist() == ["caf\\xe9/50% #1?.jpg"]


def test_missing_and_empty_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        open_source(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="holds no images"):
        open_source(make(tmp_path, "a/notes.md"))
    with pytest.raises(NotADirectoryError, match="is a file"):
        open_source(tmp_path / "a/notes.md")


def test_read_file(tmp_path):
    path = make(tmp_path, "a b.jpg", data=b"content") / "a b.jpg"
    assert read_file(path) == read_file(path.as_uri()) == b"content"
    with pytest.raises(BadImage, match=r"gone\.jpg does not exist"):
        read_file(tmp_path / "gone.jpg")
    with pytest.raises(BadImage, match="Is a directory"):
        read_file(tmp_path)
    assert shown("s3://key:secret@bucket/a.jpg?region=x") == "s3://bucket/a.jpg"
