"""Indexable datasets, as people write them."""

import io
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Subset
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder, VOCDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

from preprocessors import Boxes, Loader, Mask, storage
from preprocessors.errors import BadRowError
from tests.storage.annotated import tagged
from tests.storage.drawn import class_folder, encoded, open_source, pack, picture, read_all


@dataclass
class Made:
    count: int
    make: object

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return self.make(i)


def files_of(path):
    return [bytes(file) for file in read_all(path).images["image"].files]


def within_a_block(path):
    with open(path, "rb") as file:
        return Image.open(file).convert("RGB")


def from_an_archive(path):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writing:
        writing.write(path, "a.jpg")
    return Image.open(zipfile.ZipFile(archive).open("a.jpg"))


def painted(path):
    image = Image.open(path)
    image.putpixel((3, 3), (255, 0, 255))
    return image


def drafted(path):
    image = Image.open(path)
    image.draft("RGB", (8, 8))
    return image


UNCHANGED = {
    "opened": Image.open,
    "converted": lambda path: Image.open(path).convert("RGB"),
    "within a block": within_a_block,
    "from bytes": lambda path: Image.open(io.BytesIO(path.read_bytes())).convert("RGB"),
    "from an archive": from_an_archive,
    "an array": lambda path: np.array(Image.open(path)),
    "a tensor": lambda path: v2.functional.to_image(Image.open(path)),
}
CHANGED = {
    "painted": painted,
    "drafted": drafted,
    "mirrored": lambda path: ImageOps.mirror(Image.open(path)),
    "made grey": lambda path: Image.open(path).convert("L"),
}


@pytest.mark.parametrize("how", UNCHANGED)
def test_images_that_are_only_decoded_keep_their_files(tmp_path, how, caplog):
    paths = class_folder(tmp_path / "in", 3)
    dataset = Made(3, lambda i: (UNCHANGED[how](paths[i]), i))
    assert files_of(pack(dataset, tmp_path / "out")) == [path.read_bytes() for path in paths]
    assert "PNG" not in caplog.text


@pytest.mark.parametrize("how", CHANGED)
def test_changed_images_keep_their_pixels_at_a_stated_cost(tmp_path, how, caplog):
    paths = class_folder(tmp_path / "in", 3)
    packed = pack(Made(3, lambda i: CHANGED[how](paths[i])), tmp_path / "out")
    for path, batch in zip(paths, Loader(packed, batch_size=1), strict=True):
        assert torch.equal(batch["image"][0], v2.functional.pil_to_tensor(CHANGED[how](path)))
    (told,) = (record.message for record in caplog.records if "PNG" in record.message)
    assert f"{len(files_of(packed)[0]):,} bytes" in told and "quality=90" in told


def test_a_tagged_file_is_kept_only_if_the_dataset_turns_it(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(tagged(picture(0), 6, "JPEG"))
    for name, load in {"stored": Image.open, "upright": lambda path: ImageOps.exif_transpose(Image.open(path))}.items():
        packed = pack(Made(1, lambda _, load=load: load(path)), tmp_path / name)
        (batch,) = Loader(packed, batch_size=1)
        assert torch.equal(batch["image"][0], v2.functional.pil_to_tensor(load(path)))
        assert (files_of(packed) == [path.read_bytes()]) == (name == "upright")


def test_wrapped_voc_keeps_its_files_and_class_names(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    box = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>9</xmax><ymax>8</ymax></bndbox>"
    for name, data in {
        "JPEGImages/a.jpg": encoded(picture(0)),
        "Annotations/a.xml": f"<annotation><object><name>dog</name>{box}</object></annotation>".encode(),
        "ImageSets/Main/train.txt": b"a\n",
    }.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_bytes(data)
    dataset = wrap_dataset_for_transforms_v2(VOCDetection(tmp_path))
    loader = Loader(pack(dataset, tmp_path / "out"), v2.RandomHorizontalFlip(1), batch_size=1)
    (batch,) = loader
    assert files_of(tmp_path / "out") == [encoded(picture(0))]
    assert loader.classes[batch["labels"][0].item()] == "dog" and batch["boxes"][0].tolist() == [[23, 2, 31, 8]]
    with pytest.raises(TypeError, match="can renumber only a 'label'"):
        pack(dataset, tmp_path / "other", classes=loader.classes[::-1])


def test_a_hugging_face_dataset_keeps_its_files_and_class_names(tmp_path):
    datasets = pytest.importorskip("datasets")
    files = [encoded(picture(0)), encoded(picture(1)), tagged(picture(2), 6, "JPEG"), encoded(picture(3), "PNG")]
    (tmp_path / "1.jpg").write_bytes(files[1])
    cells = [{"bytes": file, "path": None} for file in files]
    cells[1] = {"bytes": None, "path": str(tmp_path / "1.jpg")}
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["dog", "cat"])})
    dataset = datasets.Dataset.from_dict({"image": cells, "label": [0, 1, 1, -1]}, features).select([3, 2, 1, 0])
    packed = pack(dataset, tmp_path / "out")
    assert files_of(packed) == files[::-1] and storage.describe(packed)["classes"] == ["dog", "cat"]
    renumbered = pack(dataset.with_format("torch"), tmp_path / "other", classes=["cat", "dog"])
    assert files_of(renumbered) == files[::-1] and read_all(renumbered).columns["label"].tolist() == [-1, 0, 0, 1]
    for given in (dataset, dataset.with_format("torch"), dataset.with_format("pandas")):
        loader = Loader(given, v2.Compose([v2.ToImage(), v2.Resize((8, 8))]), batch_size=4, classes=["cat", "dog"])
        (batch,), (wanted,) = loader, Loader(renumbered, loader.transform, batch_size=4)
        assert torch.equal(batch["image"], wanted["image"]) and torch.equal(batch["label"], wanted["label"])
    grey = pack(dataset.cast_column("image", datasets.Image(mode="L")), tmp_path / "grey")
    assert next(iter(Loader(grey, batch_size=1)))["image"].shape == (1, 1, 24, 32)


@pytest.mark.parametrize("names", [range(12), [2, 10, 7]])
def test_class_to_idx_names_the_labels(tmp_path, names):
    class ByNumber(ImageFolder):
        def find_classes(self, directory):
            classes = sorted(map(str, names))
            return classes, {name: int(name) for name in classes}

    for name in names:
        (tmp_path / "in" / str(name)).mkdir(parents=True)
        (tmp_path / "in" / str(name) / "a.jpg").write_bytes(encoded(picture(name)))
    dataset = ByNumber(tmp_path / "in")
    for i, classes in enumerate([None, list(map(str, range(12))), dataset.classes]):
        source = open_source(pack(dataset, tmp_path / str(i), classes=classes))
        assert [source.classes[label] for label in source.column("label")] == dataset.classes
        assert classes is dataset.classes or source.column("label").tolist() == dataset.targets


def test_joined_datasets_with_other_classes_are_numbered_alike(tmp_path):
    class_folder(tmp_path / "a", 2), class_folder(tmp_path / "b", 2)
    (tmp_path / "b/ant").rename(tmp_path / "b/cat")
    joined = ImageFolder(tmp_path / "a") + ImageFolder(tmp_path / "b")
    with pytest.raises(ValueError, match=r"different classes.* classes="):
        pack(joined, tmp_path / "out")
    packed = pack(Subset(joined, [0, 1, 2, 3]), tmp_path / "out", classes=["ant", "bee", "cat"])
    assert read_all(packed).columns["label"].tolist() == [0, 1, 1, 2]


IN_ITS_OWN_MODE = {
    "grey": lambda i: Image.fromarray(picture(i)[..., 0]),
    "grey arrays": lambda i: picture(i)[..., 0],
    "grey JPEGs": lambda i: Image.open(io.BytesIO(encoded(picture(i)[..., 0]))),
    "RGBA": lambda i: Image.fromarray(np.dstack([picture(i), picture(i + 1)[..., 0]])),
}


@pytest.mark.parametrize("options", [{}, {"raw": True}])
@pytest.mark.parametrize("kind", IN_ITS_OWN_MODE)
def test_images_have_the_channels_that_a_dataloader_gives(tmp_path, kind, options):
    make = IN_ITS_OWN_MODE[kind]
    expected = next(iter(DataLoader(Made(20, lambda i: v2.functional.to_image(make(i))), batch_size=20)))
    (batch,) = Loader(pack(Made(20, make), tmp_path, **options), v2.ToImage(), batch_size=20)
    assert torch.equal(batch["image"], expected)


def test_colour_is_not_lost_among_grey_images(tmp_path):
    def channels(path, **options):
        return next(iter(Loader(path, batch_size=1, **options)))["image"].shape[1]

    grey = Made(40, lambda i: picture(i)[..., 0])
    assert channels(pack(grey, tmp_path / "grey", quality=90)) == 1 and channels(tmp_path / "grey", mode="RGB") == 3
    assert channels(pack(Made(40, lambda i: picture(i) if i == 39 else grey[i]), tmp_path / "seen")) == 3
    unseen = Made(40, lambda i: picture(i) if i == 1 else grey[i])
    with pytest.raises(TypeError, match=r"Row 1 .* in colour.* mode='RGB'"):
        pack(unseen, tmp_path / "unseen")
    assert channels(pack(unseen, tmp_path / "unseen", mode="RGB")) == 3


def test_nor_is_it_by_readers_that_decode_in_the_mode_of_the_first_rows():
    def with_one(colour):
        return Made(40, lambda i: colour if i == 1 else Image.fromarray(picture(i)[..., 0]))

    def channels(dataset, **options):
        return [batch["image"].shape[1] for batch in Loader(dataset, batch_size=1, processes=False, **options)][:2]

    assert channels(with_one(picture(1))) == channels(with_one(encoded(picture(1))), mode="RGB") == [1, 3]
    with pytest.raises(TypeError, match=r"Row 1 .* in colour.* mode='RGB'"):
        channels(with_one(encoded(picture(1))))
    source = open_source(with_one(Image.fromarray(picture(1))))  # Ray's tasks make a file of each PIL image.
    with pytest.raises(TypeError, match=r"Row 1 .* in colour"):
        list(source.chunks(source.shards(), 8))


def test_a_cut_file_that_pillow_reads_late_is_a_bad_row_for_rays_tasks():
    files = [encoded(picture(0)), encoded(picture(1))[:-60]]
    source = open_source(Made(2, lambda i: Image.open(io.BytesIO(files[i]))))
    ((_, rows),) = source.chunks(source.shards(), 8)
    assert rows.kept.tolist() == [0] and "truncated" in rows.bad[0].cause


MASK = (np.arange(24 * 32).reshape(24, 32) % 7 * 30).astype(np.uint8)


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ((picture(0), MASK), "label"),
        ((encoded(picture(0)), Image.fromarray(MASK)), "label"),
        ({"image": picture(0), "mask": torch.from_numpy(MASK)[None]}, "mask"),
        ({"image": picture(0), "mask": MASK.tolist()}, "mask"),
        ({"image": picture(0), "mask": [MASK]}, "mask"),
        ({"image": picture(0), "mask": encoded(MASK, "PNG")}, "mask"),
    ],
)
def test_a_mask_is_not_left_behind_by_max_side(tmp_path, row, name):
    with pytest.raises(ValueError, match=f"Row 0: field '{name}' has the size of the image.* targets="):
        pack([row], tmp_path / "out", max_side=16, on_error="skip")
    (batch,) = Loader(pack([row], tmp_path / "out", max_side=16, targets={name: Mask()}), batch_size=1)
    np.testing.assert_array_equal(batch[name][0].reshape(12, 16), MASK[1::2, 1::2])
    for i, targets in enumerate([{}, {name: None}]):
        assert not open_source(pack([row], tmp_path / str(i), max_side=16, targets=targets)).targets


def test_nor_is_anything_else_that_is_tied_to_the_pixels(tmp_path):
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYXY", canvas_size=(24, 32))
    for rows, options, message in [
        ([{"image": tagged(picture(0), 3), "depth": MASK}], {"raw": True}, "'depth' .* turned"),
        ([(picture(0), {"boxes": boxes, "flow": np.zeros((24, 32, 2))})], {"max_side": 16}, "'flow' has the size"),
        ([(picture(0), {"boxes": torch.ones(2, 4)})], {"max_side": 16}, "'boxes' has the shape"),
        ([{"image": picture(0), "boxes": each} for each in (None, boxes)], {}, "Row 1 .* declare it in targets="),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pack(rows, tmp_path / "out", **options)
    row = {"image": picture(0), "boxes": [[2, 4, 6, 8]], "camera": np.eye(3), "embedding": np.zeros(32)}
    columns = read_all(pack([row], tmp_path / "out", max_side=16, targets={"boxes": Boxes("XYXY")})).columns
    assert columns["boxes"][0].tolist() == [[1, 2, 3, 4]]


def test_a_grey_picture_beside_the_image_keeps_its_ids(tmp_path):
    rows = [{"image": Image.fromarray(picture(0)), "mask": Image.fromarray(MASK)}]
    (batch,) = Loader(pack(rows, tmp_path, max_side=16, quality=50), v2.RandomHorizontalFlip(1), batch_size=1)
    np.testing.assert_array_equal(batch["mask"][0], MASK[1::2, 1::2][:, ::-1])


def test_a_row_without_an_image_is_a_bad_row(tmp_path):
    rows = [{"image": encoded(picture(0))}, {"image": None}, {"image": {"bytes": None, "path": None}}]
    with pytest.raises(BadRowError, match="Row 1: It holds no image"):
        pack(rows, tmp_path)
    assert storage.describe(pack(rows, tmp_path, on_error="skip"))["rows"] == 1


def test_a_sources_own_row_id_is_kept(tmp_path):
    (batch,) = Loader(pack([{"image": picture(0), "row_id": "x7", "source_row_id": 3}], tmp_path), batch_size=1)
    assert (batch["source_source_row_id"], batch["source_row_id"].item(), batch["row_id"].item()) == (["x7"], 3, 0)


def test_a_mask_that_max_side_left_at_full_size_is_not_left_behind_by_a_flip(tmp_path):
    packed = pack([{"image": picture(0), "mask": MASK}], tmp_path, max_side=15, targets={})  # as 0.2.0 did by default
    with pytest.raises(ValueError, match=r"'mask' has the proportions of the image.* pack again"):
        list(Loader(packed, v2.RandomHorizontalFlip(1), batch_size=1))
    (batch,) = Loader(packed, v2.RandomHorizontalFlip(1), batch_size=1, targets={"mask": None})
    np.testing.assert_array_equal(batch["mask"][0], MASK)
