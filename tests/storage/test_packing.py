import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms.v2 import functional as F

from preprocessors import codecs, packing, storage
from preprocessors.errors import BadRowError
from preprocessors.sources.folder.source import list_images
from tests.storage.drawn import (
    assert_mixed,
    class_folder,
    contents,
    decoded,
    encoded,
    mixed_rows,
    open_source,
    pack,
    picture,
    raw_images,
    read_all,
    shards,
)


def files_of(path, column="image"):
    return [bytes(file) for file in read_all(path, columns=[column]).images[column].files]


def test_a_folder_keeps_its_bytes_and_gains_an_index(tmp_path):
    paths = class_folder(tmp_path / "in", 8, 300, 400)
    originals = [path.read_bytes() for path in paths]
    facts = packing.pack(tmp_path / "in", tmp_path / "out")
    rows = read_all(tmp_path / "out")
    assert files_of(tmp_path / "out") == originals
    assert [bytes(index) for index in rows.images["image"].indexes] == [codecs.build_index(f) for f in originals]
    assert rows.images["image"].headers.tolist() == [[300, 400 + i, 1] for i in range(8)]
    assert rows.columns["label"].tolist() == [0] * 4 + [1] * 4
    assert rows.columns["path"][5] == "bee/005.jpg"
    assert (facts["rows"], facts["classes"], facts["columns"]["label"]["type"]) == (8, ["ant", "bee"], "int64")
    assert sum(map(len, contents(tmp_path / "out").values())) <= 1.06 * sum(map(len, originals))


@pytest.mark.parametrize("options", [{}, {"raw": True}, {"quality": 80, "max_side": 20}])
def test_the_same_data_gives_the_same_bytes(tmp_path, options):
    for name, threads in (("a", 1), ("b", 4)):
        class_folder(tmp_path / f"in-{name}", 30)
        pack(tmp_path / f"in-{name}", tmp_path / name, threads=threads, shard_bytes=5000, **options)
    assert len(shards(tmp_path / "a")) > 2
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize("shard_bytes", [1, 1500, 1 << 20])
def test_other_columns_come_along(tmp_path, shard_bytes):
    rows, order = mixed_rows(), [6, 0, 3, 3, 5, 1]
    source = open_source(pack(rows, tmp_path, shard_bytes=shard_bytes))
    assert_mixed(source.read(np.array(order)).columns, [rows[i] for i in order])
    assert storage.verify(tmp_path, progress=False) == []


@pytest.mark.parametrize("raw", [False, True])
def test_decoded_images_lose_nothing(tmp_path, raw):
    pixels = picture(0)
    forms = [
        Image.fromarray(pixels),
        pixels,
        torch.from_numpy(pixels).permute(2, 0, 1),
        {"bytes": encoded(pixels, "PNG")},
    ]
    grey, palette = pixels[..., 0], Image.fromarray(pixels).quantize(16)
    rows = read_all(pack([(form, torch.tensor(7)) for form in [*forms, grey, palette]], tmp_path, raw=raw))
    images = raw_images(rows.images["image"]) if raw else map(decoded, rows.images["image"].files)
    expected = [pixels] * 4 + [np.dstack([grey] * 3), np.asarray(palette.convert("RGB"))]
    np.testing.assert_array_equal(list(images), expected)
    assert rows.columns["label"].tolist() == [7] * 6


def test_raw_pixels_are_upright_and_in_the_mode(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = encoded(picture(0), "PNG", exif=exif)
    (image,) = raw_images(read_all(pack([file], tmp_path / "raw", raw=True, mode="L")).images["image"])
    np.testing.assert_array_equal(image[..., 0], np.rot90(Image.fromarray(picture(0)).convert("L"), -1))
    assert read_all(pack([file], tmp_path / "files")).images["image"].headers.tolist() == [[24, 32, 6]]


def test_max_side_shrinks_and_never_enlarges(tmp_path):
    large, small, thin = picture(0, 60, 90), encoded(picture(1, 10, 20)), picture(2, 200, 1)
    files = files_of(pack([large, small, thin], tmp_path, max_side=30, layout="HWC"))
    expected = F.resize(torch.from_numpy(large).permute(2, 0, 1), [20, 30]).permute(1, 2, 0).numpy()
    assert np.abs(decoded(files[0]).astype(int) - expected).max() <= 1
    assert files[1] == small
    assert decoded(files[2]).shape == (30, 1, 3)


def test_quality_re_encodes_every_image(tmp_path):
    files = files_of(pack([encoded(picture(0), "PNG"), picture(0)], tmp_path, quality=90, max_side=500))
    assert files == [codecs.encode_jpeg(picture(0), 90)] * 2


def test_image_folder_keeps_its_files_unless_it_changes_them(tmp_path):
    paths = class_folder(tmp_path / "in", 4)
    plain = pack(Subset(ImageFolder(tmp_path / "in"), [3, 0]), tmp_path / "plain", classes=["bee", "ant"])
    assert files_of(plain) == [paths[3].read_bytes(), paths[0].read_bytes()]
    assert read_all(plain).columns["label"].tolist() == [0, 1]
    flipped = pack(ImageFolder(tmp_path / "in", transform=F.horizontal_flip), tmp_path / "flipped")
    np.testing.assert_array_equal(decoded(files_of(flipped)[1]), decoded(paths[1].read_bytes())[:, ::-1])
    assert storage.describe(flipped)["classes"] == ["ant", "bee"]


def test_several_images_to_a_row(tmp_path):
    left, right = encoded(picture(0)), encoded(picture(1))
    pack([(left, right, "b"), (right, None, "a")], tmp_path, columns=["left", "right"], classes=["a", "b"])
    both = read_all(tmp_path, columns=["left", "right"])
    assert (both.kept.tolist(), both.bad[0].position, both.columns["label"].tolist()) == ([0], 1, [1])
    assert "'right' is null" in both.bad[0].cause
    assert bytes(both.images["right"].files[0]) == right
    assert read_all(tmp_path, columns=["left"]).columns["right"] == [right, None]


def test_a_dataset_may_reuse_its_buffer(tmp_path):
    class Reusing:
        buffer = np.zeros((5, 5, 3), np.uint8)

        def __len__(self):
            return 20

        def __getitem__(self, i):
            self.buffer[:] = i
            return self.buffer

    images = raw_images(read_all(pack(Reusing(), tmp_path, raw=True)).images["image"])
    assert [image.max() for image in images] == list(range(20))


def test_bad_files_are_named_or_skipped(tmp_path, caplog):
    paths = class_folder(tmp_path / "in", 8, 200, 200)
    paths[2].write_bytes(paths[2].read_bytes()[:3000])
    paths[5].write_bytes(b"")
    paths[7].write_bytes(b"<html>404</html>")
    with pytest.raises(BadRowError, match=r"Row 2 \(.*ant/002.jpg\).*on_error='skip'"):
        pack(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    rows = read_all(pack(tmp_path / "in", tmp_path / "out", on_error="skip"))
    assert rows.columns["path"] == ["ant/000.jpg", "ant/001.jpg", "ant/003.jpg", "bee/004.jpg", "bee/006.jpg"]
    assert rows.columns["label"].tolist() == [0, 0, 0, 1, 1]
    assert storage.describe(tmp_path / "out")["packing"]["skipped"] == 3
    assert "005.jpg" in caplog.text
    with pytest.raises(BadRowError, match="All 1 rows are bad"):
        pack([b"junk"], tmp_path / "none", on_error="skip")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (1, "a", "is string.*it is int64"),
        (1, 0.5, "is float64.*it is int64"),
        (np.zeros(2, "f4"), np.zeros(2), r"is float64 array of shape \(2,\).*float32 array"),
        (np.zeros(4), np.zeros((2, 2)), r"is float64 array of shape \(2, 2\).*\(4,\)"),
        (1, Image.new("L", (1, 1)), "cannot be packed: it is a PIL image"),
        (1, object(), "cannot be packed"),
    ],
)
def test_a_field_of_another_type_is_refused(tmp_path, first, second, message):
    rows = [{"image": picture(0), "x": value} for value in (first, None, second)]
    with pytest.raises(TypeError, match=f"Row 2: field 'x' {message}"):
        pack(rows, tmp_path, on_error="skip", shard_bytes=1)


def test_shapes_can_be_declared(tmp_path):
    rows = [{"image": picture(0), "x": np.zeros((n, 4))} for n in (2, 2, 3)]
    with pytest.raises(TypeError, match=r"Row 2: field 'x' is .*\(3, 4\).*\(2, 4\)"):
        pack(rows, tmp_path / "fixed", shapes={"x": (2, 4)})
    boxes = read_all(pack(rows[:2], tmp_path / "ragged", shapes={"x": (None, 4)})).columns["x"]
    assert isinstance(boxes, list) and boxes[1].shape == (2, 4)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([], {"raw": True, "quality": 90}, "only one"),
        ([], {"quality": 0.9}, "whole number from 1 to 100"),
        ({}, {}, "__len__"),
        ([{"img": b""}], {}, r"no field 'image'; it has \['img'\]"),
        ([(b"",)], {"columns": ["left", "right"]}, "return a dict"),
        ([np.zeros((5, 5, 3), "f4")], {"quality": 90}, "cannot hold torch.float32"),
        ([np.zeros((3, 5, 3), "u1")], {}, "layout="),
        ([{"image": picture(0)}, {"image": picture(0), "x": 1}], {}, "Row 1 has the fields"),
    ],
)
def test_mistakes_say_what_to_do(tmp_path, source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pack(source, tmp_path, **options)


@pytest.mark.parametrize("raw", [False, True])
def test_no_rows(tmp_path, raw):
    rows = read_all(pack([], tmp_path, raw=raw))
    assert len(rows.images["image"]) == len(rows.kept) == 0


def test_a_detection_datasets_targets_become_columns(tmp_path):
    rows = [(picture(i), {"boxes": torch.ones(i, 4), "labels": torch.arange(i), "image_id": i}) for i in range(3)]
    columns = read_all(pack(rows, tmp_path / "out")).columns
    assert list(columns) == ["boxes", "labels", "image_id"]
    for name in ("boxes", "labels"):
        torch.testing.assert_close(columns[name], [target[name] for _, target in rows])
    with pytest.raises(TypeError, match="its target has the key 'image'"):
        pack([(picture(0), {"image": 1})], tmp_path / "clash")


def test_a_segmentation_mask_keeps_its_class_numbers(tmp_path):
    numbers = np.arange(6, dtype=np.uint8).reshape(2, 3)
    mask = Image.fromarray(numbers)
    mask.putpalette(range(200, 218))
    assert np.array_equal(read_all(pack([(picture(0), mask)], tmp_path / "out")).columns["label"][0], numbers)


def test_arrays_within_lists_and_dicts_are_copied_as_lists(tmp_path):
    class Reusing:
        buffer = torch.zeros(1, 2)

        def __len__(self):
            return 3

        def __getitem__(self, i):
            self.buffer.fill_(i)
            return {"image": picture(i), "extra": {"pose": self.buffer, "rows": (self.buffer[0],), "n": np.array(i)}}

    extras = read_all(pack(Reusing(), tmp_path)).columns["extra"]
    assert extras == [{"pose": [[i, i]], "rows": [[i, i]], "n": i} for i in range(3)]


def test_joined_image_folders_keep_their_bytes_and_classes(tmp_path):
    paths = class_folder(tmp_path / "a", 4) + class_folder(tmp_path / "b", 6, 30, 20)
    first = ImageFolder(tmp_path / "a")
    joined = pack(first + Subset(first, []) + ImageFolder(tmp_path / "b"), tmp_path / "out")
    assert files_of(joined) == [path.read_bytes() for path in paths]
    assert storage.describe(joined)["classes"] == ["ant", "bee"]


def test_with_max_side_small_and_large_files_ignore_exif_alike(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    rows = [encoded(picture(0, 10 * scale, 20 * scale), exif=exif) for scale in (1, 4)]
    headers = read_all(pack(rows, tmp_path, max_side=40, exif=False)).images["image"].headers
    assert headers.tolist() == [[10, 20, 1], [20, 40, 1]]


def test_a_dataset_inside_its_source_is_no_class(tmp_path):
    class_folder(tmp_path)
    inside = pack(tmp_path, tmp_path / "all")
    assert open_source(tmp_path).classes == ["ant", "bee"]
    with pytest.raises(FileNotFoundError, match=r"is a packed dataset.*read_packed"):
        list_images(inside)
    (inside / "tvprep.json").unlink()  # as after a kill
    assert open_source(pack(tmp_path, inside)).classes == ["ant", "bee"]


def test_text_labels_are_not_left_unnumbered_in_silence(tmp_path):
    pack([(picture(0), "bee"), (picture(1), "ant")], tmp_path)
    with pytest.raises(ValueError, match="pass classes= to pack"):
        open_source(tmp_path, classes=["ant", "bee"])


def test_a_misspelt_option_is_shown_the_real_ones(tmp_path):
    with pytest.raises(TypeError, match=r"no option 'qualty'.*quality"):
        pack([], tmp_path, qualty=90)


def test_skipped_rows_go_to_the_one_logger(tmp_path, caplog):
    pack([encoded(picture(0)), b"no image"], tmp_path, on_error="skip")
    assert [record.name for record in caplog.records] == ["tvprep"] * 2
