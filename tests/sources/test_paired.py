"""A dict of folders: images with their masks, depth maps, captions or YOLO labels."""

import shutil

import fsspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

from preprocessors import BadRowError, Boxes, ExtraImage, Folder, Loader, Mask
from preprocessors.cli import main
from tests.sources.examples import paired
from tests.storage.annotated import tagged
from tests.storage.drawn import encoded, open_source, pack, picture

FLIP = v2.RandomHorizontalFlip(1)
PATHS = ["a/0.jpg", "a/1.jpg", "a/2.jpg", "b/3.jpg", "b/4.jpg"]


@pytest.fixture
def folders(tmp_path):
    return paired(tmp_path)


def load(folders, transform=FLIP, **options):
    (batch,) = Loader(folders, transform, batch_size=9, **options)
    return batch


def assert_as_drawn(batch):
    assert batch["path"] == PATHS and batch["caption"] == [f"Photo {i}, from 2 m" for i in range(5)]
    np.testing.assert_array_equal(batch["mask"], [picture(i)[:, ::-1, 0] // 64 for i in range(5)])
    assert [boxes.tolist() for boxes in batch["boxes"]] == [[[20, 6, 28, 18]] * (i % 3) for i in range(5)]
    assert [labels.tolist() for labels in batch["labels"]] == [[i] * (i % 3) for i in range(5)]


def test_each_image_gets_its_own_files(folders, tmp_path):
    for junk in ("images/Thumbs.db", "masks/README.txt", "masks/a/._0.png", "labels/a.cache"):
        (tmp_path / junk).write_text("junk")
    assert_as_drawn(load(folders))
    assert open_source(folders).image_sizes.tolist() == [[24, 32]] * 5


def test_folders_in_a_store(folders, tmp_path):
    store = fsspec.filesystem("memory")
    store.put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    assert_as_drawn(load({name: f"/{tmp_path.name}/{path.name}" for name, path in folders.items()}, filesystem=store))


def test_the_command_line_pairs_them(folders, tmp_path):
    (tmp_path / "labels/a/0.txt").unlink()
    pairs = [f"--pair={name}={path}" for name, path in folders.items() if name != "image"]
    assert main(["pack", str(folders["image"]), str(tmp_path / "out"), *pairs, "--optional", "labels"]) == 0
    assert_as_drawn(load(tmp_path / "out"))


def test_columns_may_share_a_folder(folders, tmp_path):
    for path in [*folders["mask"].glob("*/*"), *folders["caption"].glob("*/*")]:
        path.rename(folders["image"] / path.parent.name / path.name.replace(".png", "_seg.PNG"))
    shutil.move(folders["labels"], folders["image"])
    root = folders["image"]
    assert_as_drawn(
        load({"image": root, "mask": Folder(root, suffix="_seg"), "caption": root, "boxes": root / "labels"})
    )


def test_an_image_without_its_mask_and_a_mask_without_its_image(folders, tmp_path):
    (tmp_path / "masks/a/1.png").rename(tmp_path / "masks/b/1.png")
    with pytest.raises(FileNotFoundError, match=r"1 of the 5 images have no file in .*masks.*'a/1.jpg'"):
        load(folders)
    with pytest.warns(UserWarning, match="'b/1.png'"):
        loader = Loader(folders, batch_size=9, on_error="skip")
    assert next(iter(loader))["row_id"].tolist() == [0, 2, 3, 4] and loader.skipped == 1
    folders["mask"] = Folder(folders["mask"], optional=True)
    with pytest.raises(FileNotFoundError, match=r"1 files in .*masks.* have no image: 'b/1.png'"):
        load(folders)
    (tmp_path / "masks/b/1.png").unlink()
    assert load(folders)["mask"].flatten(1).any(1).tolist() == [True, False, True, True, True]


def test_a_missing_label_file_means_no_objects_only_on_request(folders, tmp_path):
    (tmp_path / "labels/b/3.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"'b/3.jpg'.* no objects.* optional=True"):
        load(folders)
    assert_as_drawn(load(folders | {"labels": Folder(folders["labels"], optional=True)}))


@pytest.mark.parametrize(
    ("file", "data", "message"),
    [
        ("images/a/1.png", b"", "both 'a/1.jpg' and 'a/1.png'"),
        ("masks/a/1.bmp", b"", "both 'a/1.bmp' and 'a/1.png'"),
        ("masks/a/1.txt", b"", "holds both .* suffix"),
        ("masks/a/0.png", encoded(picture(0), "PNG"), r"0.png is no plain mask.* targets="),
        ("masks/a/0.png", encoded(picture(0, 12, 16)[..., 0], "PNG"), "0.png is 12×16, and its image is 24×32"),
        (
            "masks/b/4.png",
            encoded(picture(0, 12, 16)[..., 0], "PNG"),
            r"masks/b/4.png.*'mask' is for an image of 12×16",
        ),
        ("masks/b/4.png", b"<html>", r"masks/b/4.png.*'mask' cannot be used"),
        ("captions/b/4.txt", "café".encode("cp1252"), "4.txt is not UTF-8"),
        ("labels/a/1.txt", b"1 .5 .5 .1 .1\n\n1 .5 .5 .1\n", r"Line 3 of .*a/1.txt .* has 4 values"),
        ("labels/a/1.txt", b"1 .1 .1 .5 .1 .5 .5", "has 7 values.* COCO"),
        ("labels/a/1.txt", b"1 0,5 0,5 0,1 0,1", "Line 1 .* not numbers"),
        ("labels/a/1.txt", b"dog .5 .5 .1 .1", "not numbers"),
        ("labels/a/1.txt", b"1.5 .5 .5 .1 .1", "no whole number"),
        ("labels/a/1.txt", b"1 16 12 4 4", "not in fractions"),
        ("labels/a/1.txt", b"1 nan .5 .1 .1", "not in fractions"),
        ("labels/classes.txt", b"cat\ndog\n", r"a/2.txt .* from 0 to 1\."),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(folders, tmp_path, file, data, message):
    (tmp_path / file).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        load(folders)


def test_what_is_no_dict_of_folders(folders, tmp_path):
    for source, message in [
        ({"train": [picture(0)], "test": []}, r"DatasetDict.* source\['train'\]"),
        ({"photo": folders["image"]}, "no 'image'.* columns="),
        (folders | {"mask": tmp_path / "none"}, r"none \('mask'\) does not exist"),
        (folders | {"mask": folders["mask"] / "a"}, r"5 of the 5 images.* It holds '0.png'.* suffix="),
        ({"image": folders["image"], "path": folders["caption"]}, "another key"),
    ]:
        with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
            Loader(source, batch_size=1)


def test_yolos_classes_and_the_format_of_its_boxes(folders, tmp_path):
    (tmp_path / "labels/classes.txt").write_bytes("\ufeffa\r\nb\r\nc\r\nd\r\nfire truck\r\n\r\n".encode())
    assert Loader(folders, batch_size=1).classes == ["a", "b", "c", "d", "fire truck"]
    for name in ("boxes", "labels"):
        targets = {name: Boxes("CXCYWH", normalized=True)}
        batch = load(folders, targets=targets, classes=["fire truck", "d", "c", "b", "a"])
        assert batch["boxes"][4].tolist() == [[0.75, 0.5, 0.25, 0.5]] and batch["labels"][4].tolist() == [0]
    assert load(folders, targets={"labels": None})["labels"][1] == "1 0.25 0.5 0.25 0.5"


@settings(max_examples=20)
@given(
    boxes=st.lists(st.tuples(st.integers(0, 90), *[st.floats(0, 1)] * 4), min_size=1, max_size=4),
    number=st.sampled_from(["{!r}", "{:.18e}", "{:+.9f}"]),
    gap=st.sampled_from([" ", "\t", "  "]),
    end=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
)
def test_label_files_as_tools_write_them(tmp_path_factory, boxes, number, gap, end):
    folder = tmp_path_factory.mktemp("yolo")
    (folder / "a.jpg").write_bytes(encoded(picture(0)))
    (folder / "a.txt").write_bytes(end.join(gap.join(map(number.format, box)) for box in boxes).encode("utf-8-sig"))
    row = open_source({"image": folder, "labels": folder}, targets={"boxes": Boxes("CXCYWH")}).row(0)
    assert row["labels"].tolist() == [box[0] for box in boxes]
    np.testing.assert_allclose(row["boxes"], np.array(boxes)[:, 1:] * (32, 24, 32, 24), atol=1e-5)


def test_a_turned_photo_needs_to_be_told_its_frame(folders, tmp_path):
    (tmp_path / "images/a/1.jpg").write_bytes(tagged(picture(1), 6, "JPEG"))
    source = {name: folders[name] for name in ("image", "labels")}
    with pytest.raises(BadRowError, match=r"a/1.jpg.* exif=True"):
        load(source)
    assert load(source, None, exif=True)["boxes"][1].tolist() == [[3, 8, 9, 24]]
    assert load(source, None, exif=False)["boxes"][1].tolist() == [[4, 6, 12, 18]]


def test_depth_keeps_its_values(folders, tmp_path):
    depth = np.random.default_rng(0).random((24, 32), np.float32) * 9000
    for path in PATHS:
        np.save(tmp_path / "captions" / path.replace("jpg", "npy"), depth)
        Image.fromarray(depth.astype(np.uint16)).save(tmp_path / "masks" / path.replace("jpg", "png"))
    source = {"image": folders["image"], "metres": Folder(folders["caption"], suffix=".npy"), "mm": folders["mask"]}
    with pytest.raises(ValueError, match=r"targets=\{'metres'"):
        load(source)
    targets = {"metres": ExtraImage(), "mm": Mask()}
    for batch in (load(source, targets=targets), load(pack(source, tmp_path / "out", targets=targets))):
        np.testing.assert_array_equal(batch["metres"][4].squeeze(), depth[:, ::-1])
        np.testing.assert_array_equal(batch["mm"][4], depth[:, ::-1].astype(np.uint16))


@pytest.mark.parametrize("first", ["low", "high"])
def test_super_resolution_from_two_folders(tmp_path, first):
    for i in range(4):
        low = picture(i, 9 + i, 12)
        for path, pixels in {f"low/{i}x3.png": low, f"high/{i}.png": low.repeat(3, 0).repeat(3, 1)}.items():
            (tmp_path / path).parent.mkdir(exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / path)
    source = {"low": Folder(tmp_path / "low", suffix="x3"), "high": tmp_path / "high"}
    options = {"columns": [first], "targets": {name: ExtraImage(colour=True) for name in source if name != first}}
    transform = v2.Compose([v2.RandomCrop(4 if first == "low" else 12), v2.RandomVerticalFlip(), v2.ToImage()])
    for each in (source, pack(source, tmp_path / "out", **options)):
        batch = load(each, transform, seed=0, **options)
        assert batch["high"].shape == (4, 3, 12, 12)
        assert torch.equal(batch["low"].repeat_interleave(3, 2).repeat_interleave(3, 3), batch["high"])
    with pytest.raises(BadRowError, match="Leave max_side out"):
        pack(source, tmp_path / "small", max_side=20, **options)


def test_depth_is_not_padded_with_a_class_number(folders, tmp_path):
    for path in PATHS:
        Image.fromarray(np.full((24, 32), 4000, np.uint16)).save(tmp_path / "masks" / path.replace("jpg", "png"))
    source = {"image": folders["image"], "depth": folders["mask"]}
    assert load(source, v2.Resize(9))["depth"].int().unique().tolist() == [4000]
    with pytest.raises(ValueError, match=r"'depth' has 16 bits.*Mask\(fill=0\)"):
        load(source, pad_to=(32, 32))
    assert load(source, pad_to=(32, 32), targets={"depth": Mask(fill=0)})["depth"].int().unique().tolist() == [0, 4000]
