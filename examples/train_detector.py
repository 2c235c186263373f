"""Train torchvision's SSDlite from scratch for a few steps, with its reference recipe, on a COCO file.

pip install ".[coco]"
python examples/train_detector.py COCO_JSON [--images FOLDER] [--steps N] [--device cuda]
"""

import argparse
import itertools
import tempfile

import torch
from torchvision import tv_tensors
from torchvision.models.detection import ssdlite320_mobilenet_v3_large
from torchvision.transforms import v2

from preprocessors import Loader, pack

TRANSFORM = v2.Compose(
    [
        v2.ToImage(),
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(fill={tv_tensors.Image: (123, 117, 104), "others": 0}),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
        v2.ToDtype(torch.float32, scale=True),
    ]
)


def train(loader: Loader, steps: int, device: str) -> None:
    model = ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None, num_classes=len(loader.classes or []))
    model.to(device).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))  # each pass is the next epoch
    for step, batch in enumerate(itertools.islice(batches, steps)):
        targets = [
            {"boxes": boxes[crowd == 0], "labels": labels[crowd == 0]}
            for boxes, labels, crowd in zip(batch["boxes"], batch["labels"], batch["iscrowd"], strict=True)
        ]
        loss = sum(model(list(batch["image"]), targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: {sum(len(each['boxes']) for each in targets)} boxes, loss {loss.item():.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", help="such as instances_train2017.json")
    parser.add_argument("--images", help="their folder, if it is not in a usual place")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as packed:  # for real training, pack once and keep it
        pack(arguments.annotations, packed, targets=["boxes"], image_folder=arguments.images)
        loader = Loader(
            packed, TRANSFORM, batch_size=arguments.batch_size, shuffle=True, drop_last=True, device=arguments.device
        )
        if not len(loader):
            parser.error("There are fewer photos than one batch takes. Lower --batch-size.")
        train(loader, arguments.steps, arguments.device)


if __name__ == "__main__":
    main()
