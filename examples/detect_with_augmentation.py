"""Test-time augmentation on Ray Data: run DETR on flipped and rescaled photos, and fuse the boxes in the source.

pip install transformers timm pycocotools
python examples/detect_with_augmentation.py COCO_JSON IMAGE_FOLDER [--device cuda] [--size N] [--limit N]
"""

import argparse
import contextlib
import io
from collections import defaultdict
from pathlib import Path
from typing import Any

import ray.data
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_convert, box_iou
from torchvision.transforms import v2
from transformers import DetrForObjectDetection

from preprocessors import Boxes, TorchVisionPreprocessor, predict

FINISH = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
VIEWS = {"plain": (1.0, False), "flipped": (1.0, True), "smaller": (0.8, False)}  # the scale, and whether to mirror
SAME_OBJECT = 0.65  # the overlap from which two views' boxes are taken for one

Found = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # XYXY boxes, scores and labels


class Detector(torch.nn.Module):
    """Takes a list of images and returns a dict for each, as torchvision's detectors do."""

    def __init__(self) -> None:
        super().__init__()
        self.detr = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")

    def forward(self, images: list[torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        found = []
        for image in images:
            output, (height, width) = self.detr(image[None]), image.shape[1:]
            scores, labels = output.logits[0].softmax(dim=1)[:, :-1].max(dim=1)  # the last class is "nothing"
            boxes = box_convert(output.pred_boxes[0], "cxcywh", "xyxy") * image.new_tensor([width, height] * 2)
            found.append({"boxes": boxes, "scores": scores, "labels": labels})
        return found


def fused(views: list[Found]) -> Found:
    """Each box, best first, is averaged with its match in each other view. A view without one lowers its score."""
    boxes, scores, labels = map(torch.cat, zip(*views, strict=True))
    view = torch.cat([torch.full((len(found[0]),), number) for number, found in enumerate(views)])
    overlaps, free, groups = box_iou(boxes, boxes) * (labels[:, None] == labels), torch.ones(len(boxes)), []
    for best in scores.argsort(descending=True).tolist():
        if free[best]:
            matches = [(overlaps[best] * free * (view == n)).max(dim=0) for n in range(len(views)) if n != view[best]]
            groups.append([best, *(int(match.indices) for match in matches if match.values > SAME_OBJECT)])
            free[groups[-1]] = 0
    return (
        torch.stack([scores[group] @ boxes[group] / scores[group].sum() for group in groups]),
        torch.stack([scores[group].sum() / len(views) for group in groups]),
        labels[[group[0] for group in groups]],
    )


def mean_average_precision(truth: COCO, found: dict[int, Found]) -> float:
    results = [
        {"image_id": image, "bbox": box, "score": score, "category_id": label}
        for image, (boxes, scores, labels) in found.items()
        for box, score, label in zip(
            box_convert(boxes, "xyxy", "xywh").tolist(), scores.tolist(), labels.tolist(), strict=True
        )
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth.dataset.setdefault("info", {})
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.params.imgIds = list(found)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", help="such as instances_val2017.json")
    parser.add_argument("images", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--size", type=int, default=800, help="the shorter side that the model sees")
    parser.add_argument("--limit", type=int, help="use only the first photos")
    arguments = parser.parse_args()

    truth, folder = COCO(arguments.annotations), arguments.images.resolve()
    photos = [{"image": str(folder / each["file_name"]), "id": each["id"]} for each in truth.dataset["images"]]
    dataset, model = ray.data.from_items(photos[: arguments.limit], override_num_blocks=8), Detector()
    by_photo: dict[int, list[Any]] = defaultdict(list)
    for name, (scale, mirror) in VIEWS.items():
        side = round(arguments.size * scale)
        resize, flip = v2.Resize(side, max_size=side * 5 // 3), v2.RandomHorizontalFlip(float(mirror))
        transform = v2.Compose([v2.ToImage(), resize, flip, *FINISH])
        preprocessor = TorchVisionPreprocessor(["image"], transform, device=arguments.device, batch_size=4)
        answers = predict(dataset, model, preprocessor=preprocessor, as_list=True, inverse={"boxes": Boxes("XYXY")})
        for row in answers.iter_rows():
            by_photo[row["id"]].append(tuple(torch.tensor(row[key]) for key in ("boxes", "scores", "labels")))
        alone = {photo: views[-1] for photo, views in by_photo.items()}
        print(f"{name}: mAP {mean_average_precision(truth, alone):.3f}", flush=True)
    together = {photo: fused(views) for photo, views in by_photo.items()}
    print(f"all views, fused: mAP {mean_average_precision(truth, together):.3f} on {len(together)} photos")


if __name__ == "__main__":
    main()
