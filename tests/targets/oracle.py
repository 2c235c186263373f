"""torchvision's own classes, made to use the draws that a pipeline recorded."""

from collections import Counter
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_flatten
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F
from torchvision.transforms.v2._utils import get_bounding_boxes


def by_torchvision(transform, sample, record):
    """`transform` is a flat Compose. Its colour steps draw for themselves, so leave those out to compare images."""
    seen = Counter()
    for step in transform.transforms:
        name = type(step).__name__
        suffix = f"#{seen[name]}" if seen[name] else ""
        seen[name] += 1
        drawn = {}
        for entry in record["steps"]:
            top = entry["step"].split("/")[0]
            if top.startswith(f"{name}.") and top.partition("#")[1] + top.partition("#")[2] == suffix:
                drawn |= entry["params"]
        if name not in _PARAMS:
            sample = step(sample)
        elif (params := _PARAMS[name](drawn, tree_flatten(sample)[0], step)) is not None:
            with (
                mock.patch.object(step, "make_params", return_value=params),
                mock.patch.object(step, "p", 1, create=True),
            ):
                sample = step(sample)
    return sample


def assert_same(ours, theirs, pixel=0.01, levels=None):
    """Images are compared only if `levels` is given."""
    (got, structure), (expected, expected_structure) = tree_flatten(ours), tree_flatten(theirs)
    assert structure == expected_structure
    for a, b in zip(got, expected, strict=True):
        if not isinstance(b, torch.Tensor):
            assert a == b
            continue
        assert (type(a), a.dtype, a.shape) == (type(b), b.dtype, b.shape)
        if isinstance(b, tv_tensors.BoundingBoxes | tv_tensors.KeyPoints):
            assert getattr(a, "format", None) == getattr(b, "format", None)
            assert tuple(a.canvas_size) == tuple(b.canvas_size) or not b.numel()
            torch.testing.assert_close(a.cpu(), b, atol=pixel, rtol=0)
        elif not isinstance(b, tv_tensors.Image):
            assert torch.equal(a.cpu(), b)
        elif levels is not None:
            assert (a.cpu().double() - b.double()).abs().max() <= levels * (1 if b.dtype == torch.uint8 else 1 / 255)


def scene(seed, format="XYXY", dtype=torch.float32, count=5, clamping_mode="soft"):
    """A picture of random size with boxes, their labels and masks, a semantic mask and keypoints."""
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(30, 70, 2).tolist())
    corners = np.sort(rng.uniform(-2, [size[1] + 2, size[0] + 2], (count, 2, 2)), axis=1).reshape(count, 4)
    boxes = torch.tensor(corners, dtype=torch.float32)
    if format in ("XYWHR", "CXCYWHR", "XYXYXYXY"):
        angles = torch.tensor(rng.uniform(-80, 80, (count, 1)), dtype=torch.float32)
        boxes = torch.cat([F.convert_bounding_box_format(boxes, "XYXY", "CXCYWH"), angles], dim=1)
        boxes = F.convert_bounding_box_format(boxes, "CXCYWHR", format)
    else:
        boxes = F.convert_bounding_box_format(boxes, "XYXY", format)
    points = torch.tensor(rng.uniform(0, size[::-1], (count, 3, 2))).to(dtype)
    return {
        "image": tv_tensors.Image(rng.integers(0, 256, (3, *size), np.uint8)),
        "boxes": tv_tensors.BoundingBoxes(
            boxes.to(dtype), format=format, canvas_size=size, clamping_mode=clamping_mode
        ),
        "labels": torch.arange(count) + 1,
        "masks": tv_tensors.Mask(rng.integers(0, 2, (count, *size), np.uint8)),
        "classes": tv_tensors.Mask(rng.integers(0, 21, size, np.uint8)),
        "points": tv_tensors.KeyPoints(points, canvas_size=size),
    }


def _crop(drawn):
    return {name: drawn[name] for name in ("top", "left", "height", "width")}


def _padding(drawn):
    return [drawn.get(f"pad_{side}", 0) for side in ("left", "top", "right", "bottom")]


def _random_crop(drawn, leaves, step):
    padding, (height, width) = _padding(drawn), F.get_size(leaves[0])
    padded = height + padding[1] + padding[3], width + padding[0] + padding[2]
    return _crop(drawn) | {"padding": padding, "needs_pad": any(padding), "needs_crop": padded != tuple(step.size)}


def _iou_crop(drawn, leaves, step):
    if (drawn["height"], drawn["width"]) == tuple(F.get_size(leaves[0])):
        return {}
    boxes = v2.ConvertBoundingBoxFormat("XYXY")(get_bounding_boxes(leaves))
    x, y = (boxes[:, 0] + boxes[:, 2]) / 2, (boxes[:, 1] + boxes[:, 3]) / 2
    left, top = drawn["left"], drawn["top"]
    inside = (left < x) & (x < left + drawn["width"]) & (top < y) & (y < top + drawn["height"])
    return _crop(drawn) | {"is_within_crop_area": inside}


def _affine(drawn, leaves, step):
    shift, shear = (drawn["shift_x"], drawn["shift_y"]), (drawn["shear_x"], drawn["shear_y"])
    return {"angle": drawn["angle"], "translate": shift, "scale": drawn["scale"], "shear": shear}


def _perspective(drawn, leaves, step):
    if "corners" not in drawn:
        return None
    height, width = F.get_size(leaves[0])
    starts = [[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]]
    return {"coefficients": F._geometry._get_perspective_coeffs(starts, np.reshape(drawn["corners"], (4, 2)).tolist())}


def _size(drawn, leaves, step):
    return {"size": [drawn["new_height"], drawn["new_width"]]}


def _flip(drawn, leaves, step):
    return {} if drawn["flipped"] else None


_PARAMS = {
    "RandomHorizontalFlip": _flip,
    "RandomVerticalFlip": _flip,
    "RandomCrop": _random_crop,
    "RandomResizedCrop": lambda drawn, leaves, step: _crop(drawn),
    "RandomIoUCrop": _iou_crop,
    "RandomZoomOut": lambda drawn, leaves, step: {"padding": _padding(drawn)} if any(_padding(drawn)) else None,
    "RandomResize": _size,
    "RandomShortestSize": _size,
    "ScaleJitter": _size,
    "RandomRotation": lambda drawn, leaves, step: {"angle": drawn["angle"]},
    "RandomAffine": _affine,
    "RandomPerspective": _perspective,
}
