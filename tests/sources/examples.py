"""A small source of each format."""

import gzip
import json
from pathlib import Path

import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.datasets import CocoDetection, ImageFolder

from tests.sources import json_lines  # noqa: F401  (which registers itself)
from tests.storage.annotated import coco_document, coco_file, coco_images, tagged
from tests.storage.drawn import class_folder, encoded, pack, picture


def coco(folder):
    return coco_file(coco_images(folder / "coco") / "all.json")


def turned_coco(folder):
    """Its first image is annotated as it is stored, and its tag turns it."""
    file, first = coco(folder), coco_document()["images"][0]
    (file.parent / first["file_name"]).write_bytes(tagged(picture(0, first["height"], first["width"]), 6, "JPEG"))
    return file


def beton(folder):
    stored = (Path(__file__).parents[1] / "storage/drawn.beton.gz").read_bytes()
    (folder / "data.beton").write_bytes(gzip.decompress(stored))
    return folder / "data.beton"


def new_format(folder):
    rows = [{"image": str(p.relative_to(folder)), "label": i % 2} for i, p in enumerate(class_folder(folder / "in", 5))]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


def image_folder(folder):
    class_folder(folder / "in", 5)
    return ImageFolder(folder / "in")


def detections(folder=None):
    def target(i):
        boxes = torch.tensor([[1.0, 2, 9, 8]] * (i % 3)).reshape(-1, 4)
        return {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(24, 32)),
            "labels": torch.arange(i % 3),
        }

    return [(Image.fromarray(picture(i)), target(i)) for i in range(5)]


def paired(folder):
    """Photos in two subfolders, with masks, captions and YOLO's labels. Photo i has i % 3 boxes."""
    for i in range(5):
        name = f"{'ab'[i // 3]}/{i}"
        for path, data in {
            f"images/{name}.jpg": encoded(picture(i)),
            f"masks/{name}.png": encoded(picture(i)[..., 0] // 64, "PNG"),
            f"captions/{name}.txt": f"Photo {i}, from 2 m\n".encode(),
            f"labels/{name}.txt": f"{i} 0.25 0.5 0.25 0.5\n".encode() * (i % 3),
        }.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
    return {name: folder / f"{name.removesuffix('s')}s" for name in ("image", "mask", "caption", "labels")}


BY_NUMBER = {
    "paired folders": paired,
    "COCO": coco,
    "turned COCO": turned_coco,
    "CocoDetection": lambda folder: CocoDetection(coco(folder).parent, coco(folder)),
    "beton": beton,
    "a new format": new_format,
    "ImageFolder": image_folder,
    "grey pictures": lambda _: [(Image.fromarray(picture(i)[..., 0]), i) for i in range(5)],
    "detections": detections,
    "packed": lambda folder: pack(coco(folder), folder / "first"),
}
