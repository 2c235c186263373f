import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from torch.utils.data import Subset
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

from preprocessors import Boxes, KeyPoints, Loader, Mask, codecs, storage
from preprocessors.cli import main
from preprocessors.codecs.masks import decode_mask
from preprocessors.errors import BadRowError
from preprocessors.sources.coco.masks import InstanceMasks
from tests.storage.annotated import coco_document, coco_file, coco_images, tagged
from tests.storage.drawn import contents, open_source, pack, picture, read_all

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # in pycocotools

REAL = Path(__file__).parents[3] / "shared/data/coco"
needs_real_files = pytest.mark.skipif(not REAL.exists(), reason="the real files are not here")


@pytest.fixture
def folder(tmp_path):
    return coco_images(tmp_path / "coco")


def packed(folder, document=None, **options):
    return pack(coco_file(folder / "all.json", document), folder.parent / "out", overwrite=True, **options)


def edited(*changes):
    """Each change is a section, an entry's number, and its new values. None removes a key."""
    document = coco_document()
    for section, number, values in changes:
        entry = document[section][number] | values
        document[section][number] = {key: value for key, value in entry.items() if value is not None}
    return document


def assert_as_torchvision(file, images, out):
    keys = ["image_id", "boxes", "labels", "masks", "area", "iscrowd"]
    reference = wrap_dataset_for_transforms_v2(CocoDetection(images, file), target_keys=keys)
    rows = read_all(pack(file, out / "all", targets=["boxes", "masks", "mask"]))
    columns, ids = rows.columns, rows.columns["image_id"].tolist()
    assert sorted(ids) == reference.ids
    for image, target in reference:
        i = ids.index(target["image_id"])
        assert bytes(rows.images["image"].files[i]) == (images / columns["path"][i]).read_bytes()
        masks = target.get("masks", torch.zeros(0, image.height, image.width, dtype=torch.uint8)).numpy()
        labels = target.get("labels", torch.zeros(0, dtype=torch.int64))
        np.testing.assert_array_equal(decode_mask(columns["masks"][i]), masks, strict=True)
        exact = {"rtol": 0, "atol": 0}
        torch.testing.assert_close(columns["boxes"][i], target.get("boxes", torch.zeros(0, 4)).float(), **exact)
        torch.testing.assert_close(columns["labels"][i], labels, **exact)
        torch.testing.assert_close(columns["area"][i], torch.tensor(target.get("area", [])), **exact)
        assert columns["iscrowd"][i].tolist() == target.get("iscrowd", [])
        semantic = np.where(masks.sum(0) > 1, 255, (masks * labels.numpy()[:, None, None]).max(0, initial=0))
        np.testing.assert_array_equal(decode_mask(columns["mask"][i]), semantic.astype(np.uint8), strict=True)


def test_the_same_as_torchvision(folder, tmp_path):
    assert_as_torchvision(coco_file(folder / "all.json"), folder, tmp_path)
    assert 255 in decode_mask(read_all(tmp_path / "all").columns["mask"][0])


@needs_real_files
def test_real_annotations(tmp_path):
    assert_as_torchvision(REAL / "instances.json", REAL / "images", tmp_path)
    path = pack(REAL / "keypoints.json", tmp_path / "people", targets=["boxes", "keypoints"])
    assert open_source(path).targets["keypoints"].flip_pairs == tuple((i, i + 1) for i in range(1, 17, 2))
    columns, annotations = read_all(path).columns, json.loads((REAL / "keypoints.json").read_text())["annotations"]
    for image, points in zip(columns["image_id"].tolist(), columns["keypoints"], strict=True):
        assert points.shape[1:] == (17, 3)
        assert points.flatten(1).tolist() == [each["keypoints"] for each in annotations if each["image_id"] == image]


@settings(max_examples=50)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0, 0.002, 0.1, 0.5, 1]), st.integers(0, 99))
def test_compressed_run_lengths_are_read_as_pycocotools_writes_them(height, width, density, seed):
    mask = np.asfortranarray(np.random.default_rng(seed).random((height, width)) < density, np.uint8)
    np.testing.assert_array_equal(InstanceMasks([coco_mask.encode(mask)]).draw(mask.shape, codecs.Decoding())[0], mask)


def test_all_that_the_file_has_is_linked_to_the_boxes(folder):
    source = open_source(path := packed(folder))
    assert source.targets == {
        "boxes": Boxes("XYXY", labels=["labels", "iscrowd", "area", "masks", "keypoints"]),
        "masks": Mask(instances=True),
        "keypoints": KeyPoints([(1, 2)]),
    }
    assert len(source.classes) == 8 and [source.classes[i] for i in (0, 1, 7)] == ["__background__", "person", "train"]
    keypoints = read_all(path).columns["keypoints"]
    assert keypoints[0].tolist() == [[[5, 6, 2], [7, 4, 1], [0, 0, 0]], [[0, 0, 0]] * 3]
    assert keypoints[1].shape == (0, 3, 3)
    with pytest.raises(ValueError, match="Pass classes= to pack"):
        open_source(path, classes=["person", "train"])


def test_the_loader_moves_what_was_packed(folder):
    transform = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes(min_size=16)])
    (batch,) = Loader(path := packed(folder), transform, batch_size=3)
    assert batch["boxes"][0].tolist() == [[2, 5, 20, 24]] and batch["area"][0].tolist() == [101]
    np.testing.assert_array_equal(batch["masks"][0], decode_mask(read_all(path).columns["masks"][0])[1:, :, ::-1])
    assert batch["masks"][1].shape == (0, 20, 20) and batch["keypoints"][1].shape == (0, 3, 3)


def test_fewer_targets_and_other_numbers(folder, tmp_path, monkeypatch):
    columns = read_all(packed(folder, targets={"seg": Mask(instances=False)}, classes=["-", "train", "person"])).columns
    assert list(columns) == ["image_id", "path", "seg"] and set(decode_mask(columns["seg"][2]).flat) == {0, 1}
    monkeypatch.setitem(sys.modules, "pycocotools", None)
    with pytest.raises(ImportError, match=r"tvprep\[coco\]"):
        packed(folder)
    columns = read_all(packed(folder, targets={"bbox": Boxes("XYWH")})).columns
    assert list(columns) == ["image_id", "path", "bbox", "labels", "iscrowd", "area"]
    assert columns["bbox"][0][0].tolist() == [2.5, 3, 20, 15]
    assert main(["pack", str(folder / "all.json"), str(tmp_path / "by command"), "--target", "boxes"]) == 0
    assert contents(tmp_path / "by command") == contents(packed(folder, targets=["boxes"]))


def test_shrinking_and_turning(folder):
    before = read_all(packed(folder)).columns
    (folder / "a.jpg").write_bytes(tagged(picture(0, 30, 40), 6, "JPEG"))  # annotated as stored
    (folder / "sub/é.jpg").write_bytes(tagged(picture(0, 32, 24), 8, "JPEG"))  # annotated upright
    after = read_all(packed(folder)).columns
    np.testing.assert_array_equal(decode_mask(after["masks"][0]), np.rot90(decode_mask(before["masks"][0]), -1, (1, 2)))
    assert after["boxes"][0][0].tolist() == [12, 2.5, 27, 22.5]
    assert after["keypoints"][0][0, :2].tolist() == [[23, 5, 2], [25, 7, 1]]  # A rotation swaps no eyes.
    assert after["masks"][2] == before["masks"][2] and after["boxes"][2].tolist() == before["boxes"][2].tolist()
    small = read_all(packed(folder, max_side=20)).columns
    assert small["boxes"][0].tolist() == (after["boxes"][0] / 2).tolist() and small["area"][0].tolist() == [25, 25.25]
    assert small["keypoints"][0][0, 0].tolist() == [11.5, 2.5, 2]
    np.testing.assert_array_equal(decode_mask(small["masks"][0]), decode_mask(after["masks"][0])[:, 1::2, 1::2])


def test_torchvisions_dataset_keeps_its_files(folder, tmp_path):
    dataset = CocoDetection(folder, coco_file(folder / "all.json"))
    rows = read_all(pack(dataset, tmp_path / "plain"))
    assert rows.columns["image_id"].tolist() == [2, 4, 9] and "keypoints" in rows.columns
    assert bytes(rows.images["image"].files[2]) == (folder / "a.jpg").read_bytes()
    for keys, names in ((None, ["boxes"]), (("boxes", "labels", "masks"), ["boxes", "masks"])):
        wrapped = wrap_dataset_for_transforms_v2(dataset, target_keys=keys)
        path = pack(Subset(Subset(wrapped, [2, 1, 0]), torch.tensor([0, 2])), tmp_path / str(len(names)))
        assert list(open_source(path).targets) == names
        assert [boxes.tolist() for boxes in read_all(path).columns["boxes"]] == [wrapped[2][1]["boxes"].tolist(), []]


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_val2017.json", "images/val2017"),
        ("annotations/instances_default.json", "images"),
        ("labels.json", "data"),
        ("train.json", "train"),
        ("test/_annotations.coco.json", "test"),
    ],
)
def test_the_images_are_found(tmp_path, file, images):
    coco_images(tmp_path / images)
    coco_images(tmp_path / "another split")
    assert storage.describe(pack(coco_file(tmp_path / file), tmp_path / "out"))["rows"] == 3


def test_missing_files_are_reported_together(folder, tmp_path):
    file = coco_file(tmp_path / "far/away/all.json")
    with pytest.raises(FileNotFoundError, match=r"in none of .*away/images.* image_folder="):
        pack(file, tmp_path / "out")
    for name in ("a.jpg", "b.jpg"):
        (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=r"2 of the 3 .*'a\.jpg', 'b\.jpg'"):
        pack(file, tmp_path / "out", image_folder=folder)
    assert storage.describe(pack(file, tmp_path / "out", image_folder=folder, on_error="skip"))["rows"] == 1


def test_as_tools_save_them(folder, tmp_path):
    clean = contents(packed(folder))
    document = edited(
        ("images", 0, {"id": "9", "height": "30", "width": 40.0}),
        ("images", 2, {"file_name": ".\\sub\\é.jpg"}),
        ("annotations", 0, {"category_id": "1", "iscrowd": None, "bbox": ["2.5", "3", "20", "15"]}),
        ("annotations", 2, {"image_id": 4.0, "iscrowd": True, "id": None}),
    )
    outlines, runs = (document["annotations"][i]["segmentation"] for i in (0, 2))
    outlines[:] = [list(map(str, outline)) for outline in [*outlines, [1, 1, 5, 5]]]
    runs.update({key: list(map(str, numbers)) for key, numbers in runs.items()})
    for encoding in ("utf-8-sig", "utf-16"):
        assert contents(pack(coco_file(folder / "ALL.JSON", document, encoding), tmp_path / encoding)) == clean
    document = edited(("images", 1, {"id": "002"}), ("categories", 1, {"id": "t"}))
    for annotation in document["annotations"][1:]:
        annotation["category_id"] = "t"
    with pytest.raises(ValueError, match=r"category id 't'.* classes="):
        packed(folder, document)
    columns = read_all(packed(folder, document, classes=["train", "person"])).columns
    assert columns["image_id"] == ["9", "002", "4"] and columns["labels"][0].tolist() == [1, 0]
    boxes_only = edited(*(("annotations", i, {"segmentation": [[]], "keypoints": []}) for i in range(3)))
    assert list(open_source(packed(folder, boxes_only)).targets) == ["boxes"]
    assert list(read_all(packed(folder, {"images": document["images"]})).columns) == ["image_id", "path"]


@pytest.mark.parametrize(
    ("document", "options", "message"),
    [
        ([{"image_id": 1}], {}, "lists no 'images'"),
        (edited(("images", 1, {"id": 9})), {}, "Two of the 'images' .* id 9"),
        (edited(("images", 1, {"file_name": None})), {}, "Entry 1 of the 'images' .* no 'file_name'"),
        (edited(("annotations", 1, {"category_id": None})), {}, "not captions"),
        (edited(("annotations", 1, {"category_id": 8})), {}, "category ids that it does not list: '8'"),
        (edited(("annotations", 1, {"image_id": 5})), {}, "1 annotations .* images that it does not list: '5'"),
        (edited(("categories", 1, {"keypoints": ["LHip", "RHip"]})), {}, "no flip suits all"),
        (edited(("categories", 0, {"keypoints": ["nose", "left_eye", "right_eyes"]})), {}, "do not pair off"),
        (edited(("categories", 0, {"keypoints": ["1", "2", "3"]})), {}, "no names .*flip_pairs"),
        (edited(("categories", 0, {"keypoints": None})), {}, "no names .*flip_pairs"),
        (None, {"targets": ["mask"], "classes": ["person", "train"]}, "label 0, and a semantic mask"),
        (None, {"targets": ["polygons"]}, "no target 'polygons'"),
        (None, {"classes": ["person"]}, "not in classes=: 'train'"),
    ],
)
def test_a_faulty_file_is_refused_at_once(folder, document, options, message):
    with pytest.raises(ValueError, match=message):
        packed(folder, document, **options)


def test_annotations_of_unlisted_images_can_be_skipped(folder):
    with pytest.warns(UserWarning, match="left out"):
        path = packed(folder, edited(("annotations", 1, {"image_id": 5})), on_error="skip")
    assert [len(boxes) for boxes in read_all(path).columns["boxes"]] == [1, 0, 1]


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        ("images", {"height": 1 << 40}, "annotated as"),
        ("images", {"width": None}, "no 'height' and 'width'"),
        ("annotations", {"bbox": [1, 2, 3]}, "annotation 0, whose 'bbox'"),
        ("annotations", {"bbox": [1, 2, 3, float("nan")]}, "annotation 0, whose 'bbox'"),
        ("annotations", {"attributes": {"rotation": 30.0}}, "turned by 30"),
        ("annotations", {"keypoints": [1, 2, 2, 4]}, "whose 'keypoints'"),
        ("annotations", {"segmentation": [[0, 0, 1e9, 0, 5, 5]]}, "far off the image"),
        ("annotations", {"segmentation": [[0, 0, 9, 0, 5]]}, "not a flat list"),
        ("annotations", {"segmentation": {"size": [30, 40], "counts": [5, 5]}}, "do not add up"),
        ("annotations", {"segmentation": {"size": [30, 40], "counts": [-5, 1205]}}, "do not add up"),
        ("annotations", {"segmentation": {"size": [30, 40], "counts": "55"}}, "do not add up"),
        ("annotations", {"segmentation": {"size": [30, 40], "counts": "5o"}}, "are damaged"),
        ("annotations", {"segmentation": {"size": [40, 30], "counts": [1200]}}, "has the size"),
    ],
)
def test_a_faulty_annotation_is_a_bad_row(folder, section, values, message):
    document = edited((section, 0, values))
    with pytest.raises(BadRowError, match=rf"Row 0.*a\.jpg.*{message}"):
        packed(folder, document)
    assert read_all(packed(folder, document, on_error="skip")).columns["image_id"].tolist() == [2, 4]


@pytest.mark.parametrize("photos", ["images/train", "JPEGImages/train"])
def test_label_maps_are_not_taken_for_the_photos(tmp_path, photos):
    coco_images(tmp_path / photos)
    for name in ("a.jpg", "b.jpg"):
        (tmp_path / "annotations/train").mkdir(parents=True, exist_ok=True)
        (tmp_path / "annotations/train" / name).write_bytes(b"a label map")
    file = coco_file(tmp_path / "annotations/train.json")
    with pytest.raises(ValueError, match=f"annotations/train or .*{photos}, .* image_folder="):
        pack(file, tmp_path / "out")
    assert len(open_source(pack(file, tmp_path / "out", image_folder=tmp_path / photos))) == 3


def test_a_neighbouring_dataset_or_a_link_is_no_rival(tmp_path):
    for name in ("cats", "dogs"):
        coco_images(tmp_path / name / "train")
        coco_file(tmp_path / name / "train.json")
    (tmp_path / "birds/train").mkdir(parents=True)
    (tmp_path / "birds/train/a.jpg").write_bytes(b"one name in common")
    (tmp_path / "cats/images").symlink_to(tmp_path / "cats/train")
    assert len(open_source(pack(tmp_path / "cats/train.json", tmp_path / "out"))) == 3


def test_files_named_loosely(folder):
    clean = read_all(packed(folder)).images["image"].files
    uploaded = [("images", i, {"file_name": f"/data/upload/{name}"}) for i, name in enumerate(["a.jpg", "b.jpg"])]
    for document in (edited(*uploaded, ("images", 2, {"file_name": "é"})), edited(("images", 1, {"file_name": "b"}))):
        assert list(map(bytes, read_all(packed(folder, document)).images["image"].files)) == list(map(bytes, clean))


def test_lvis(tmp_path):
    coco_images(tmp_path / "val2017")
    document = coco_document()
    for image in document["images"]:
        image["coco_url"] = f"http://images.invalid/val2017/{image.pop('file_name')}"
        image |= {"neg_category_ids": [7] * (image["id"] == 2), "not_exhaustive_category_ids": [1]}
    file = coco_file(tmp_path / "annotations/lvis_v1_val.json", document)
    for name, options in {"found": {}, "given": {"image_folder": tmp_path / "val2017"}}.items():
        columns = read_all(pack(file, tmp_path / name, classes=["-", "train", "person"], **options)).columns
        assert columns["path"][0] == "val2017/a.jpg"
        assert [ids.tolist() for ids in columns["neg_category_ids"]] == [[], [1], []]
        assert [ids.tolist() for ids in columns["not_exhaustive_category_ids"]] == [[2]] * 3


@pytest.mark.parametrize("repeated", [0, 3])
def test_a_category_that_repeats_a_name_keeps_trainings_labels(folder, repeated):
    document = coco_document()
    document["categories"].append({"id": repeated, "name": "person"})  # Roboflow's is the parent of the others
    document["annotations"][1]["category_id"] = repeated
    train = open_source(pack(coco_file(folder / "train.json", document), folder.parent / "train"))
    valid = packed(folder, document, classes=train.classes)
    assert [labels.tolist() for labels in read_all(valid).columns["labels"]] == [[1, repeated], [], [7]]
    assert Loader(valid, batch_size=1, classes=train.classes).classes == train.classes
    with pytest.raises(ValueError, match="names 'person' twice"):
        packed(folder, document, classes=["train", "-", "person", "-", "person"])


def test_a_box_dragged_backwards_is_the_same_box(folder):
    clean = contents(packed(folder, edited(("annotations", 0, {"area": None}))))
    for box in ([22.5, 3, -20, 15], [22.5, 18, -20, -15]):
        assert contents(packed(folder, edited(("annotations", 0, {"bbox": box, "area": None})))) == clean


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        ("nose lefteye righteye", [(1, 2)]),
        ("EYELEFT nose EYERIGHT", [(0, 2)]),
        ("lhip rhip neck", [(0, 1)]),
        ("ear.L nose ear.R", [(0, 2)]),
        ("head left_paw tail", []),
    ],
)
def test_keypoints_pair_off_however_their_sides_are_spelled(folder, names, pairs):
    path = packed(folder, edited(("categories", 0, {"keypoints": names.split()})))
    assert open_source(path).targets["keypoints"] == KeyPoints(pairs)


def test_keypoints_without_names_can_be_declared(folder):
    path = packed(folder, edited(("categories", 0, {"keypoints": None})), targets={"points": KeyPoints()})
    assert read_all(path).columns["points"][0].shape == (2, 3, 3)


def test_annotations_that_hold_only_a_category(folder):
    document = coco_document()
    document["annotations"] = [{"image_id": 9, "category_id": 7}, {"image_id": 2, "category_id": 1}]
    assert [labels.tolist() for labels in read_all(packed(folder, document)).columns["labels"]] == [[7], [1], []]
    assert open_source(folder.parent / "out").classes[7] == "train"
    document["annotations"].append({"image_id": 4, "category_id": 7})
    assert read_all(packed(folder, document)).columns["label"].tolist() == [7, 1, 7]


def test_an_annotations_other_keys_stay_with_its_box(folder):
    document = edited(("annotations", 1, {"ignore": 1, "attributes": {"occluded": True, "rotation": 0.0}}))
    (batch,) = Loader(packed(folder, document), v2.SanitizeBoundingBoxes(min_size=16), batch_size=3)
    assert [flags.tolist() for flags in batch["ignore"]] == [[1], [], []]
    assert list(map(json.loads, batch["extras"][0])) == [{"attributes": {"occluded": True, "rotation": 0.0}}]


def test_an_object_without_an_outline_is_not_background(folder):
    with pytest.raises(BadRowError, match="annotation 1 with no 'segmentation'"):
        packed(folder, edited(("annotations", 1, {"segmentation": []})), targets=["mask"])
