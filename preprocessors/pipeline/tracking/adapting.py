"""Pass a row's targets through an adapter, and drop the labels of the boxes and points that its library drops."""

from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from preprocessors.frontends.adapters import Parts
from preprocessors.ops.steps import Call
from preprocessors.targets import Sample
from preprocessors.targets.base import Size
from preprocessors.targets.boxes import BoxSet
from preprocessors.targets.cells import as_array
from preprocessors.targets.nesting import image_size
from preprocessors.targets.points import PointSet
from preprocessors.targets.rasters import PairedImage, Planes

_XYXY = tv_tensors.BoundingBoxFormat.XYXY


def call(step: Call, sample: Sample, seed: int, image: Any) -> Any:
    """The whole sample after the step, as user code would return it."""
    adapter, parts, boxes, points = step.transform, Parts(image), {}, {}
    values = {name: target.for_user_code(sample.size) for name, target in sample.targets.items()}
    if not sample.followers:
        return sample.built(adapter(image, seed), values)
    for name, target in sample.followers.items():
        if target.flip_pairs and adapter.mirrors:
            raise TypeError(f"{step.name} would not swap the pairs of {name!r}. Flip with torchvision, before it.")
        if isinstance(target, Planes):
            parts.masks[name] = values[name].as_subclass(torch.Tensor)
        elif isinstance(target, PairedImage):
            parts.images[name] = values[name]
        elif isinstance(target, BoxSet) and target.is_upright:
            boxes[name] = target.corners()
        elif isinstance(target, PointSet):
            points[name] = target.coords[_visible(target)]
        else:
            raise TypeError(f"{step.name} cannot move {name!r}. It takes upright boxes, masks, keypoints and images.")
    parts.boxes, parts.points = _joined(boxes), _joined(points)
    parts = adapter.on_parts(parts, seed)
    size = image_size(parts.image)
    assert size is not None
    values |= {name: tv_tensors.Image(each) for name, each in parts.images.items()}
    values |= {name: tv_tensors.Mask(each) for name, each in parts.masks.items()}
    kept = {}
    for name, (coords, kept[name]) in _parted(boxes, parts.boxes, parts.box_places).items():
        coords = F.convert_bounding_box_format(coords, _XYXY, values[name].format)
        values[name] = tv_tensors.wrap(coords, like=values[name], canvas_size=size)
    for name, (coords, places) in _parted(points, parts.points, parts.point_places).items():
        if _put_points(step, sample, name, values, coords, places, size):
            kept[name] = places
    _drop(step, sample, values, kept)
    return sample.built(tv_tensors.Image(parts.image) if parts.image.ndim == 3 else parts.image, values)


def _visible(points: PointSet) -> np.ndarray:
    """Which are given to the library. The others may lie anywhere, which it would refuse."""
    if points.flags and points.coords.size:
        return as_array(points.flags.content) != 0
    return np.ones(points.coords.shape[:-1], bool)


def _joined(sets: dict[str, np.ndarray]) -> torch.Tensor | None:
    return torch.from_numpy(np.concatenate([*sets.values()], dtype=np.float32)) if sets else None


def _parted(sets: dict[str, np.ndarray], rows: Any, places: Any) -> dict[str, tuple[torch.Tensor, np.ndarray]]:
    """Undo `_joined`: what is left of each set, and the places that those had in it."""
    parted, start = {}, 0
    for name, before in sets.items():
        places = np.arange(len(rows)) if places is None else places
        own = (start <= places) & (places < start + len(before))
        parted[name], start = (rows[own], places[own] - start), start + len(before)
    return parted


def _put_points(
    step: Call, sample: Sample, name: str, values: dict[str, Any], coords: torch.Tensor, places: np.ndarray, size: Size
) -> bool:
    """Returns whether they are a plain list, which may grow or shrink. Others keep their places."""
    target = sample.targets[name]
    assert isinstance(target, PointSet)
    if target.coords.ndim == 2 and not target.flags:
        values[name] = tv_tensors.KeyPoints(coords, canvas_size=size)
        return True
    places = np.flatnonzero(_visible(target))[places]
    whole, shown = np.zeros((target.coords.size // 2, 2), np.float32), np.zeros(target.coords.size // 2, bool)
    if len(np.unique(places)) < len(places):
        raise ValueError(f"{step.name} has repeated points of {name!r}, which have fixed places. Mirror no border.")
    if len(places) < len(whole) and not target.flags:
        raise ValueError(
            f"{step.name} has removed points of {name!r}, which have fixed places. "
            "Set remove_invisible=False, or give the points a visibility."
        )
    whole[places], shown[places] = coords, ((coords.numpy() >= 0) & (coords.numpy() < size[::-1])).all(axis=1)
    values[name] = tv_tensors.KeyPoints(torch.from_numpy(whole).view(target.coords.shape), canvas_size=size)
    if target.flags and len(whole):
        flags = next(other for other, each in sample.targets.items() if each is target.flags)
        values[flags] = torch.from_numpy(as_array(values[flags]) * shown.reshape(target.coords.shape[:-1]))
    return False


def _drop(step: Call, sample: Sample, values: dict[str, Any], kept: dict[str, np.ndarray]) -> None:
    """`kept` has the entries that are left of each set of boxes or points. Keep those of all that is linked to it."""
    counts = {name: sample.targets[name].count() or 0 for name in kept}
    kept = {name: places for name, places in kept.items() if not np.array_equal(places, np.arange(counts[name]))}
    done: set[str] = set()
    for leader, places in kept.items():
        if leader in done:
            continue
        names = sample.linked_names(leader, step.transform.sanitizers)
        done |= names
        for name in names & kept.keys() - {leader}:  # An instance stays only if each of its sets still has it.
            places = places[np.isin(places, kept[name])]
        for name in names:
            if name == leader:  # which the library may have repeated, in a mirrored border
                own = np.flatnonzero(np.isin(kept[leader], places))
            else:
                own = np.array([kept[name].tolist().index(each) for each in places], int) if name in kept else places
            values[name] = _taken(values[name], own)


def _taken(value: Any, places: np.ndarray) -> Any:
    if isinstance(value, list | tuple):
        return [value[place] for place in places]
    return tv_tensors.wrap(value[places], like=value) if isinstance(value, tv_tensors.TVTensor) else value[places]
