import io
import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import tv_tensors

from preprocessors import Boxes, ExtraImage, KeyPoints, Loader, Mask, codecs, storage
from preprocessors.codecs.masks import decode_mask
from preprocessors.errors import BadRowError
from tests.storage.annotated import TARGETS, assert_target_rows, tagged, target_rows
from tests.storage.drawn import contents, encoded, open_source, pack, picture, read_all


@pytest.mark.parametrize("shard_bytes", [1, 1 << 20])
def test_targets_keep_their_declarations_types_and_shapes(tmp_path, shard_bytes):
    path = pack(target_rows(), tmp_path / "out", targets=TARGETS, shard_bytes=shard_bytes)
    assert_target_rows(path)
    source = pickle.loads(pickle.dumps(open_source(path)))
    assert source.targets == TARGETS and source.targets_upright
    roles = [column["role"] for column in storage.describe(path)["columns"].values()]
    assert roles == ["image", "boxes", "linked", "linked", "mask", "keypoints", "extra_image"]
    again = pack(target_rows(), tmp_path / "again", targets=TARGETS, shard_bytes=shard_bytes, threads=1)
    assert contents(again) == contents(path)


@pytest.mark.parametrize("nothing", [[], None, np.array([]), torch.tensor([])])
def test_rows_that_are_alike_or_empty_still_come_in_lists(tmp_path, nothing):
    one = {"image": picture(0), "boxes": np.array([[1, 2, 3, 4]]), "labels": torch.tensor([5], dtype=torch.int16)}
    none = one | {"boxes": nothing, "labels": nothing}
    for name, rows in {"alike": [one, one], "mixed": [none, one], "empty": [none, none]}.items():
        columns = read_all(pack(rows, tmp_path / name, targets={"boxes": Boxes("XYXY")})).columns
        counts = [int(row is one) for row in rows]
        assert [(b.shape, b.dtype) for b in columns["boxes"]] == [((n, 4), torch.float32) for n in counts]
        assert [labels.tolist() for labels in columns["labels"]] == [[5] * n for n in counts]
        assert type(columns["labels"]) is list and columns["labels"][0].dtype == (
            torch.int16 if any(counts) else torch.int64
        )


def scene(height=40, width=60):
    """A white patch on black, and targets that describe it."""
    mask = np.zeros((height, width), np.int32)
    mask[4:16, 8:40] = 70_000
    image = np.repeat((mask > 0)[..., None], 3, 2).astype(np.uint8) * 255
    return image, {"boxes": [[8, 4, 40, 16]], "mask": mask, "points": [[12, 8]], "depth": (mask > 0) * 2.0}


SCENE = {"boxes": Boxes("XYXY"), "mask": Mask(), "points": KeyPoints(), "depth": ExtraImage()}


def assert_on_the_patch(path, size):
    rows = read_all(path)
    white = codecs.decode(rows.images["image"].files[0], codecs.Decoding())[..., 0] > 127
    assert white.shape == size
    ys, xs = white.nonzero()
    assert rows.columns["boxes"][0].tolist() == [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]]
    np.testing.assert_array_equal(decode_mask(rows.columns["mask"][0]), white * np.int32(70_000), strict=True)
    np.testing.assert_array_equal(rows.columns["depth"][0][0].numpy() > 1, white)
    x, y = rows.columns["points"][0][0].int().tolist()
    assert white[y, x]


@pytest.mark.parametrize("max_side", [None, 15])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_targets_in_the_stored_frame_stay_on_their_object(tmp_path, orientation, max_side):
    image, targets = scene()
    rows, size = [{"image": tagged(image, orientation), **targets}], (10, 15) if max_side else (40, 60)
    options = {"targets": SCENE, "max_side": max_side}
    assert_on_the_patch(pack(rows, tmp_path / "as stored", exif=False, **options), size)
    assert not open_source(tmp_path / "as stored").targets_upright
    if orientation in (2, 3, 4):
        with pytest.raises(BadRowError, match=r"Row 0: Its EXIF tag turns .* exif=True"):
            pack(rows, tmp_path / "out", **options)
    else:  # The mask's size says which frame it is.
        assert_on_the_patch(pack(rows, tmp_path / "out", **options), size[:: -1 if orientation > 4 else 1])


@pytest.mark.parametrize(("orientation", "exif"), [(3, True), (6, None)])
def test_upright_targets_keep_the_file(tmp_path, orientation, exif):
    image, targets = scene()
    file = tagged(np.ascontiguousarray(np.rot90(image, 2 if orientation == 3 else 1)), orientation)
    np.testing.assert_array_equal(ImageOps.exif_transpose(Image.open(io.BytesIO(file))), image)
    path = pack([{"image": file, **targets}], tmp_path / "out", targets=SCENE, exif=exif)
    assert_on_the_patch(path, (40, 60))
    assert bytes(read_all(path).images["image"].files[0]) == file
    with pytest.raises(ValueError, match="Leave out exif=False"):
        Loader(path, batch_size=1, exif=False)


def test_masks_keep_their_ids_whatever_happens_to_the_image(tmp_path):
    ids = np.random.default_rng(0).choice(np.array([0, 3, 255], np.uint8), (21, 33))
    palette = Image.fromarray(ids).convert("P")
    palette.putpalette(np.arange(768)[::-1].astype(np.uint8).tobytes())
    palette.save(tmp_path / "palette.png")
    masks = [tmp_path / "palette.png", palette, encoded(ids == 3, "PNG"), encoded(ids * np.uint16(257), "PNG")]
    expected = [ids, ids, (ids == 3).astype(np.uint8), ids * np.uint16(257)]
    rows = [{"image": picture(0, 21, 33), "mask": mask} for mask in masks]
    for max_side, part in ((None, np.s_[:]), (11, np.s_[1::3, 1::3])):
        path = pack(rows, tmp_path / str(max_side), targets={"mask": Mask()}, quality=10, max_side=max_side)
        for stored, wanted in zip(read_all(path).columns["mask"], expected, strict=True):
            np.testing.assert_array_equal(decode_mask(stored), wanted[part], strict=True)


def test_further_images_shrink_too(tmp_path):
    depth = encoded(np.full((24, 32), 40_000, np.uint16), "PNG")
    rows = [{"image": picture(0), "right": picture(1), "depth": depth}]
    targets = {"right": ExtraImage(colour=True), "depth": ExtraImage()}
    assert read_all(pack(rows, tmp_path / "kept", targets=targets)).columns["depth"] == [depth]
    columns = read_all(pack(rows, tmp_path / "out", targets=targets, max_side=8)).columns
    np.testing.assert_array_equal(decode_mask(columns["depth"][0]), np.full((6, 8), 40_000, np.uint16), strict=True)
    alone = read_all(pack([picture(1)], tmp_path / "alone", max_side=8)).images["image"].files[0]
    assert columns["right"] == [bytes(alone)]


def test_tv_tensors_declare_themselves(tmp_path):
    boxes = tv_tensors.BoundingBoxes([[4, 2, 9, 6]], format="XYWH", canvas_size=(24, 32), clamping_mode=None)
    rows = [(picture(0), {"boxes": boxes, "labels": torch.tensor([3])})]
    path = pack(rows, tmp_path / "out", max_side=16)
    assert open_source(path).targets == {"boxes": Boxes("XYWH", clamping_mode=None)}
    assert read_all(path).columns["boxes"][0].tolist() == [[2, 1, 4.5, 3]]
    plain = open_source(pack(rows, tmp_path / "plain", targets={}))
    assert not plain.targets and not plain.targets_upright
    with pytest.raises(BadRowError, match="declared as XYXY and says that it is XYWH"):
        pack(rows, tmp_path / "wrong", targets={"boxes": Boxes("XYXY")})


def test_a_manifest_lists_masks_and_boxes(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded(picture(0)))
    (tmp_path / "a.png").write_bytes(encoded(np.full((24, 32), 7, np.uint8), "PNG"))
    (tmp_path / "list.csv").write_text('path,mask,boxes,labels\na.jpg,a.png,"[[2, 4, 6, 8]]",[3]\na.jpg,a.png,,\n')
    targets = {"mask": Mask(), "boxes": Boxes("XYXY")}
    columns = read_all(pack(tmp_path / "list.csv", tmp_path / "out", targets=targets, max_side=16)).columns
    assert [boxes.tolist() for boxes in columns["boxes"]] == [[[1, 2, 3, 4]], []]
    assert [labels.tolist() for labels in columns["labels"]] == [[3], []]
    np.testing.assert_array_equal(decode_mask(columns["mask"][1]), np.full((12, 16), 7))
    (batch,) = Loader(tmp_path / "list.csv", batch_size=2, targets={"mask": Mask()})
    np.testing.assert_array_equal(batch["mask"][1], np.full((24, 32), 7))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [1]}, "'labels' has 1 entries for the 2 in 'boxes'"),
        ({"masks": np.zeros((2, 5, 9))}, "'masks' is for an image of 5×9, and the image is 6×9"),
        ({"boxes": [[0, 0, 1, 1], [0, np.nan, 1, 1]]}, "'boxes' .* box 1 has a NaN"),
        ({"masks": "missing.png"}, "'masks' .* does not exist"),
        ({"image": None}, "no image"),
    ],
)
def test_a_bad_target_names_its_row_and_column(tmp_path, change, message):
    rows = target_rows()
    rows[1] |= change
    with pytest.raises(BadRowError, match=f"Row 1: .*{message}"):
        pack(rows, tmp_path / "out", targets=TARGETS)
    columns = read_all(pack(rows, tmp_path / "out", targets=TARGETS, on_error="skip")).columns
    assert columns["names"] == [[], ["ant"], []]


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["boxes"], "Only a COCO source"), ({"box": Boxes("XYXY")}, "no field 'box'"), ({"image": Mask()}, "in both")],
)
def test_wrong_declarations_are_refused(tmp_path, targets, message):
    with pytest.raises(ValueError, match=message):
        pack(target_rows(), tmp_path / "out", targets=targets)


def test_resuming_notices_a_changed_mask_file(tmp_path):
    (mask := tmp_path / "mask.png").write_bytes(encoded(np.zeros((24, 32), np.uint8), "PNG"))
    rows, options = [{"image": picture(0), "mask": mask}] * 2, {"targets": {"mask": Mask()}, "shard_bytes": 1}
    with pytest.raises(BadRowError):
        pack([*rows, {"image": b"", "mask": mask}], tmp_path / "out", **options)
    mask.write_bytes(encoded(np.eye(24, 32, dtype=np.uint8), "PNG"))
    masks = read_all(pack(rows, tmp_path / "out", **options)).columns["mask"]
    assert [decode_mask(stored).sum() for stored in masks] == [24, 24]


@pytest.mark.parametrize("declaration", [None, {"format": "ABCD"}, {"format": "XYXY", "labels": ["gone"]}, {"x": 1}])
def test_a_damaged_declaration_is_refused(tmp_path, declaration):
    path = pack(target_rows(), tmp_path / "out", targets=TARGETS) / "tvprep.json"
    manifest = json.loads(path.read_text())
    manifest["columns"][1]["declaration"] = declaration
    path.write_text(json.dumps(manifest))
    with pytest.raises(storage.DatasetError, match="damaged"):
        open_source(path.parent)
