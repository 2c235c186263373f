"""Draw the boxes, masks and keypoints of a COCO file on augmented photos, as one picture.

pip install ".[coco]"
python examples/draw_targets.py COCO_JSON PICTURE.jpg [--images FOLDER] [--seed N]

Use a file of person keypoints to see all three. Left joints are blue and right ones red, also in a mirror.
"""

import argparse
import tempfile

import torch
from torchvision.transforms import v2
from torchvision.utils import draw_bounding_boxes, draw_keypoints, draw_segmentation_masks, make_grid

from preprocessors import Loader, pack

TRANSFORM = v2.Compose(
    [
        v2.ToImage(),
        v2.RandomPhotometricDistort(p=0.3),
        v2.RandomApply([v2.RandomRotation(15, v2.InterpolationMode.BILINEAR)]),
        v2.RandomIoUCrop(min_scale=0.6),
        v2.RandomHorizontalFlip(),
        v2.Resize(None, max_size=400),
        v2.SanitizeBoundingBoxes(min_size=8),
    ]
)
LIMBS = [(5, 6), (5, 7), (7, 9), (6, 8), (8, 10), (5, 11), (6, 12), (11, 12), (11, 13), (13, 15), (12, 14), (14, 16)]


def drawn(row: dict[str, torch.Tensor], classes: list[str]) -> torch.Tensor:
    image = row["image"]
    if "masks" in row:
        image = draw_segmentation_masks(image, row["masks"].bool(), alpha=0.4, colors=colours(len(row["masks"])))
    if "keypoints" in row:
        points, visible = row["keypoints"][..., :2], row["keypoints"][..., 2] > 0
        limbs = LIMBS if points.shape[1] == 17 else None
        image = draw_keypoints(image, points, limbs, colors="white", radius=1, width=1, visibility=visible)
        for first, colour in ((1, "blue"), (2, "red")):
            image = draw_keypoints(image, points[:, first::2], colors=colour, radius=3, visibility=visible[:, first::2])
    return draw_bounding_boxes(image, row["boxes"], [classes[label] for label in row["labels"]], "yellow", width=2)


def colours(count: int) -> list[str | tuple[int, int, int]]:
    return [("lime", "magenta", "cyan", "orange")[number % 4] for number in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", help="such as person_keypoints_val2017.json")
    parser.add_argument("picture", help="the file to write")
    parser.add_argument("--images", help="their folder, if it is not in a usual place")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    pictures = []
    with tempfile.TemporaryDirectory() as packed:
        pack(arguments.annotations, packed, image_folder=arguments.images)
        loader = Loader(packed, TRANSFORM, batch_size=12, shuffle=True, seed=arguments.seed, pad_to=(400, 400))
        for batch in loader:
            rows = [{name: values[i] for name, values in batch.items()} for i in range(len(batch["image"]))]
            pictures += [drawn(row, loader.classes or []) for row in rows if len(row["boxes"])]
            if len(pictures) >= 12:
                break
    v2.functional.to_pil_image(make_grid(pictures[:12], nrow=4)).save(arguments.picture)
    print(f"Wrote {arguments.picture}.")


if __name__ == "__main__":
    main()
