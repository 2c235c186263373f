"""Small annotated datasets, drawn here."""

import json

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from preprocessors import Boxes, ExtraImage, KeyPoints, Mask
from preprocessors.codecs.masks import decode_mask
from tests.storage.drawn import encoded, picture, read_all

TARGETS = {
    "boxes": Boxes("XYWH", labels=["labels", "names"], clamping_mode="hard"),
    "masks": Mask(instances=True),
    "joints": KeyPoints([(0, 1)], labels=[]),
    "depth": ExtraImage(fill=-1.0),
}


def target_rows():
    """The first and last have no instance."""
    rows = []
    for i, count in enumerate([0, 2, 1, 0]):
        masks = np.zeros((count, 6, 8 + i), np.uint8)
        masks[:, 1:4, i:] = 1
        rows.append(
            {
                "image": encoded(picture(i, 6, 8 + i), "PNG"),
                "boxes": [[i, 1, 2.5, 3 + k] for k in range(count)],
                "labels": list(range(count)),
                "names": ["ant", "bee"][:count],
                "masks": masks,
                "joints": [[[1, 2, 2], [k, 4, 0]] for k in range(count)],
                "depth": np.arange(6 * (8 + i), dtype=np.float32).reshape(1, 6, -1),
            }
        )
    return rows


def assert_target_rows(path):
    columns = read_all(path).columns
    for i, row in enumerate(target_rows()):
        expected = {
            "boxes": np.array(row["boxes"], np.float32).reshape(-1, 4),
            "labels": np.array(row["labels"], np.int64),
            "joints": np.array(row["joints"], np.float32).reshape(-1, 2, 3),
            "depth": row["depth"],
        }
        for name, value in expected.items():
            np.testing.assert_array_equal(columns[name][i].numpy(), value, strict=True)
        np.testing.assert_array_equal(decode_mask(columns["masks"][i]), row["masks"], strict=True)
        assert columns["names"][i] == row["names"]


def tagged(pixels, orientation, format="PNG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(pixels, format, exif=exif)


def coco_document():
    """Polygons in parts, both forms of run lengths, an overlap, and an image with no annotation."""
    blob = np.zeros((30, 40), np.uint8, order="F")
    blob[5:25:2, 20:38] = 1
    compressed = {"size": [30, 40], "counts": coco_mask.encode(blob)["counts"].decode()}
    crowd = {"size": [24, 32], "counts": [50, 7, 0, 3, 100, 40, 568]}
    points = ["nose", "left_eye", "right_eye"]
    shapes = [
        (9, 1, [2.5, 3, 20, 15], [[2.5, 3, 22.5, 3, 22.5, 18], [1, 20, 9, 20, 9, 28, 1, 28]]),
        (9, 7, [20, 5, 18, 19], compressed),
        (4, 7, [2, 0, 7, 24], crowd),
    ]
    return {
        "images": [
            {"id": 9, "file_name": "a.jpg", "height": 30, "width": 40},
            {"id": 2, "file_name": "b.jpg", "height": 20, "width": 20},
            {"id": 4, "file_name": "sub/é.jpg", "height": 24, "width": 32},
        ],
        "annotations": [
            {"id": i, "image_id": image, "category_id": category, "bbox": box, "segmentation": segmentation}
            | {"area": 100.0 + i, "iscrowd": int(segmentation is crowd)}
            | ({"keypoints": [5, 6, 2, 7, 4, 1, 0, 0, 0]} if category == 1 else {})
            for i, (image, category, box, segmentation) in enumerate(shapes)
        ],
        "categories": [{"id": 1, "name": "person", "keypoints": points}, {"id": 7, "name": "train"}],
    }


def coco_images(folder):
    for i, image in enumerate(coco_document()["images"]):
        (path := folder / image["file_name"]).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(picture(i, image["height"], image["width"])))
    return folder


def coco_file(path, document=None, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document or coco_document(), ensure_ascii=False), encoding)
    return path
