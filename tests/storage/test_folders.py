import os
import unicodedata

import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from preprocessors.errors import BadImage
from preprocessors.files import read_file, shown
from preprocessors.storage import list_folder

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
    listing, reference = list_folder(tmp_path), ImageFolder(str(tmp_path))
    assert list(zip(listing.paths.to_pylist(), listing.labels.tolist(), strict=True)) == reference.samples
    assert listing.classes == reference.classes
    assert listing.labels.dtype == "int64"


def test_junk_is_ignored_and_takes_no_number(tmp_path):
    junk = ["a/.DS_Store", "a/._1.jpg", "a/Thumbs.db", "a/.ipynb_checkpoints/1.jpg", ".git/1.jpg", "__MACOSX/a/1.jpg"]
    make(tmp_path, "a/1.jpg", "b/1.avif", "labels.csv", *junk)
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    (tmp_path / "a" / "out").symlink_to(tmp_path.parent)
    (tmp_path / "a" / "self").symlink_to(tmp_path / "a" / "self")
    os.mkfifo(tmp_path / "a" / "pipe.jpg")
    listing = list_folder(tmp_path)
    assert (listing.relative_paths(), listing.classes) == (["a/1.jpg", "b/1.avif"], ["a", "b"])


def test_a_flat_folder_has_no_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, "b.jpg", "a.jpg", "notes/a.txt"))
    listing = list_folder(".")
    assert listing.paths.to_pylist() == [str(tmp_path / "a.jpg"), str(tmp_path / "b.jpg")]
    assert listing.labels is None and listing.classes is None


def test_images_are_found_by_content_when_the_name_does_not_tell(tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "download", "JPEG")
    Image.new("RGB", (2, 2)).save(tmp_path / "photo.php", "PNG")
    assert list_folder(tmp_path).relative_paths() == ["download", "photo.php"]


@pytest.mark.parametrize(
    ("extra", "message"), [("loose.jpg", "no class"), ("a/2.heic", "no known image format"), ("a/.2.jpg", "hidden")]
)
def test_nothing_is_left_out_without_a_word(tmp_path, extra, message):
    with pytest.warns(UserWarning, match=f"{message}.*{extra}"):
        assert list_folder(make(tmp_path, "a/1.jpg", extra)).relative_paths() == ["a/1.jpg"]


def test_an_empty_class_keeps_its_number(tmp_path):
    (make(tmp_path, "a/1.jpg", "c/1.jpg") / "b").mkdir()
    with pytest.warns(UserWarning, match="hold no images.*'b'"):
        assert list_folder(tmp_path).labels.tolist() == [0, 2]


def test_classes_fix_the_numbers(tmp_path):
    make(tmp_path, unicodedata.normalize("NFD", "café/1.jpg"), "ant/1.jpg")
    listing = list_folder(tmp_path, ["café", "bee", "ant"])
    assert (listing.labels.tolist(), listing.classes) == ([2, 0], ["café", "bee", "ant"])
    with pytest.raises(ValueError, match="not in classes=: 'ant'"):
        list_folder(tmp_path, ["café"])
    with pytest.raises(ValueError, match="twice"):
        list_folder(tmp_path, ["café", "ant", "ant"])


def test_names_that_are_not_utf8_can_be_read(tmp_path):
    listing = list_folder(make(tmp_path, os.fsdecode(b"caf\xe9/50% #1?.jpg"), data=b"bytes"))
    assert read_file(listing.paths[0].as_py()) == b"bytes"
    assert listing.relative_paths() == ["caf\\xe9/50% #1?.jpg"]


def test_missing_and_empty_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        list_folder(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="holds no images"):
        list_folder(make(tmp_path, "a/notes.txt"))
    with pytest.raises(NotADirectoryError, match="is a file"):
        list_folder(tmp_path / "a/notes.txt")


def test_read_file(tmp_path):
    path = make(tmp_path, "a b.jpg", data=b"content") / "a b.jpg"
    assert read_file(path) == read_file(path.as_uri()) == b"content"
    with pytest.raises(BadImage, match=r"gone\.jpg does not exist"):
        read_file(tmp_path / "gone.jpg")
    with pytest.raises(BadImage, match="Is a directory"):
        read_file(tmp_path)
    assert shown("s3://key:secret@bucket/a.jpg?region=x") == "s3://bucket/a.jpg"
