"""Time the detection and segmentation recipes beside a DataLoader with v2 and one with Albumentations.

python release_tests/target_speed.py COCO/instances.json COCO/images
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from contenders import CORES
from pycocotools import mask as rle
from pycocotools.coco import COCO
from target_recipes import RECIPES, TARGETS, for_albumentations
from torchvision import tv_tensors
from torchvision.io import decode_image

from preprocessors import Boxes, Loader, Mask, pack

BATCH, ROWS = 8, 400
NEEDED = {"v2": 3, "albumentations": 2}


def read_rows(annotations: Path, images: Path, work: Path) -> list[dict]:
    """The peers get their best case: polygons already turned into run lengths, and class masks already saved."""
    coco, rows = COCO(annotations), []
    for number, picture in itertools.islice(coco.imgs.items(), ROWS):
        found = coco.imgToAnns[number]
        boxes = np.array([each["bbox"] for each in found], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        row = {
            "image": str(images / picture["file_name"]),
            "size": (picture["height"], picture["width"]),
            "boxes": boxes,
            "labels": np.array([each["category_id"] for each in found], np.int64),
            "masks": [coco.annToRLE(each) for each in found],
            "classes": str(work / f"{number}.png"),
        }
        classes = (masks_of(row) * row["labels"][:, None, None]).max(axis=0, initial=0)
        PIL.Image.fromarray(classes.astype(np.uint8)).save(row["classes"])
        rows.append(row)
    return list(itertools.islice(itertools.cycle(rows), ROWS))


def masks_of(row: dict) -> np.ndarray:
    return rle.decode(row["masks"]).transpose(2, 0, 1) if row["masks"] else np.zeros((0, *row["size"]), np.uint8)


def cells_of(row: dict, recipe: str) -> dict:
    read = {"masks": masks_of, "classes": lambda row: np.array(PIL.Image.open(row["classes"]))}
    return {name: read[name](row) if name in read else row[name] for name in TARGETS[recipe]}


class Mapped(torch.utils.data.Dataset):
    def __init__(self, function, rows):
        self.function, self.rows = function, rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        return self.function(self.rows[number])


def tvprep(rows: list[dict], recipe: str, work: Path):
    declared = {"boxes": Boxes("XYXY"), "masks": Mask(), "classes": Mask()}
    targets = {name: declared[name] for name in TARGETS[recipe] if name in declared}
    if not (work / recipe).exists():
        source = Mapped(lambda row: {"image": Path(row["image"]).read_bytes(), **cells_of(row, recipe)}, rows)
        pack(source, work / recipe, targets=targets)
    return Loader(work / recipe, RECIPES[recipe], batch_size=BATCH, shuffle=True, targets=targets)


def v2(rows: list[dict], recipe: str, work: Path):
    def load(row):
        wrap = {
            "boxes": lambda boxes: tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=row["size"]),
            "labels": torch.from_numpy,
        }
        cells = {name: wrap.get(name, tv_tensors.Mask)(cell) for name, cell in cells_of(row, recipe).items()}
        return RECIPES[recipe]({"image": decode_image(row["image"], "RGB"), **cells})

    return dataloader(load, rows, recipe)


def albumentations(rows: list[dict], recipe: str, work: Path):
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network for a newer version
    import cv2

    cv2.setNumThreads(0)
    augment = for_albumentations(recipe)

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

    return dataloader(load, rows, recipe)


def dataloader(load, rows: list[dict], recipe: str):
    def as_lists(samples):
        return {name: [sample.get(name) for sample in samples] for name in ("image", *TARGETS[recipe])}

    options = {"num_workers": CORES, "persistent_workers": True, "multiprocessing_context": "fork"}
    collate = None if recipe == "segmentation" else as_lists
    return torch.utils.data.DataLoader(Mapped(load, rows), BATCH, shuffle=True, collate_fn=collate, **options)


def time_here(loader, seconds: float) -> tuple[float, float]:
    """Images a second over whole epochs, and the mean megapixels of a result."""
    pixels = [image[0].numel() for batch in loader for image in batch["image"]]
    images, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        images += sum(len(batch["image"]) for batch in loader)
    return images / elapsed, statistics.mean(pixels) / 1e6


def main() -> int:
    contenders = {function.__name__: function for function in (tvprep, v2, albumentations)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:  # each in a process of its own, as these libraries disturb each other's threads
        name, work = args.worker[0], Path(args.worker[1])
        loader = contenders[name](read_rows(args.annotations, args.images, work), args.recipes[0], work)
        print(*time_here(loader, args.seconds))
        return 0

    print("| recipe | contender | megapixels | images/s | tvprep's lead |", "| --- " * 5 + "|", sep="\n")
    holds = True
    with tempfile.TemporaryDirectory(prefix="tvprep-benchmark-") as work:
        for recipe in args.recipes:
            command = [
                sys.executable,
                __file__,
                args.annotations,
                args.images,
                "--recipes",
                recipe,
                "--seconds",
                str(args.seconds),
            ]
            found = {name: [] for name in contenders}
            for _, name in itertools.product(range(args.rounds), contenders):
                output = subprocess.check_output([*command, "--worker", name, work], text=True)
                found[name].append([float(number) for number in output.split()[-2:]])
            medians = {name: np.median(runs, axis=0) for name, runs in found.items()}
            for name, (rate, megapixels) in medians.items():
                lead = medians["tvprep"][0] / rate
                holds &= lead >= NEEDED.get(name, 0)
                print(
                    f"| {recipe} | {name} | {megapixels:.2f} | {rate:,.0f} | {f'{lead:.1f}×' * (name in NEEDED)} |",
                    flush=True,
                )
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
