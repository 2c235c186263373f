"""tvprep and its peers on the recipes for detection and segmentation, which read a COCO file."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors
from torchvision.io import decode_image

from benchmarks.job import Job, Pass, Rows, peer
from benchmarks.peers import in_workers
from benchmarks.target_recipes import TARGETS, for_albumentations
from preprocessors import Boxes, Loader, Mask, pack


def read_rows(job: Job) -> list[dict]:
    """The peers get their best case: polygons already turned into run lengths, and class masks already saved."""
    from pycocotools.coco import COCO

    annotations, images = job.coco
    coco, rows = COCO(annotations), []
    for number, picture in itertools.islice(coco.imgs.items(), job.rows):
        found = coco.imgToAnns[number]
        boxes = np.array([each["bbox"] for each in found], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        row = {
            "image": str(images / picture["file_name"]),
            "size": (picture["height"], picture["width"]),
            "boxes": boxes,
            "labels": np.array([each["category_id"] for each in found], np.int64),
            "masks": [coco.annToRLE(each) for each in found],
            "classes": str(job.work / f"{number}.png"),
        }
        classes = (masks_of(row) * row["labels"][:, None, None]).max(axis=0, initial=0)
        PIL.Image.fromarray(classes.astype(np.uint8)).save(row["classes"])
        rows.append(row)
    return list(itertools.islice(itertools.cycle(rows), job.rows))


def masks_of(row: dict) -> np.ndarray:
    from pycocotools import mask as rle

    return rle.decode(row["masks"]).transpose(2, 0, 1) if row["masks"] else np.zeros((0, *row["size"]), np.uint8)


def cells_of(row: dict, recipe: str) -> dict:
    read = {"masks": masks_of, "classes": lambda row: np.array(PIL.Image.open(row["classes"]))}
    return {name: read[name](row) if name in read else row[name] for name in TARGETS[recipe]}


def tvprep(job: Job) -> Pass:
    declared = {"boxes": Boxes("XYXY"), "masks": Mask(), "classes": Mask()}
    targets = {name: declared[name] for name in TARGETS[job.recipe] if name in declared}
    rows = Rows(read_rows(job), lambda row: {"image": Path(row["image"]).read_bytes(), **cells_of(row, job.recipe)})
    packed = job.stored(job.recipe, lambda path: pack(rows, path, targets=targets))
    loader = Loader(packed, job.transform, batch_size=job.batch, shuffle=True, targets=targets)
    return lambda: (batch["image"] for batch in loader)


@peer("DataLoader")
def v2(job: Job) -> Pass:
    recipe = job.recipe

    def load(row):
        wrap = {
            "boxes": lambda boxes: tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=row["size"]),
            "labels": torch.from_numpy,
        }
        cells = {name: wrap.get(name, tv_tensors.Mask)(cell) for name, cell in cells_of(row, recipe).items()}
        return job.transform({"image": decode_image(row["image"], "RGB"), **cells})

    return _in_dataloader(job, load)


@peer("Albumentations", "albumentations")
def albumentations(job: Job) -> Pass:
    import cv2

    cv2.setNumThreads(0)
    recipe, augment = job.recipe, for_albumentations(job.recipe)

    def load(row):
        image, cells = cv2.imread(row["image"], cv2.IMREAD_COLOR_RGB), cells_of(row, recipe)
        if recipe == "segmentation":
            result = augment(image=image, mask=cells["classes"])
            return {"image": result["image"], "classes": result["mask"].long()}
        masks = {"masks": np.ascontiguousarray(cells["masks"])} if len(cells.get("masks", ())) else {}
        result = augment(image=image, bboxes=cells["boxes"], numbers=np.arange(len(cells["boxes"])), **masks)
        kept = np.array(result["numbers"], np.int64)
        sample = {
            "image": result["image"],
            "boxes": torch.as_tensor(result["bboxes"]),
            "labels": torch.from_numpy(cells["labels"][kept]),
        }
        return sample | ({"masks": result["masks"][kept]} if masks else {})

    return _in_dataloader(job, load)


def _in_dataloader(job: Job, load: Callable[[dict], Any]) -> Pass:
    def as_lists(samples: list[dict]) -> dict[str, list]:
        return {name: [sample.get(name) for sample in samples] for name in ("image", *TARGETS[job.recipe])}

    loader = in_workers(job, Rows(read_rows(job), load), collate_fn=None if job.recipe == "segmentation" else as_lists)
    return lambda: (batch["image"] for batch in loader)
