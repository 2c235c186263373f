"""Read what a model has predicted as the targets of a sample, which can then go back through the transform."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from preprocessors import codecs
from preprocessors.errors import BadImage
from preprocessors.targets import nesting
from preprocessors.targets.base import Size
from preprocessors.targets.coordinates import UNIT
from preprocessors.targets.declarations import Boxes, ExtraImage, KeyPoints, Mask, Targets, implied, specs_of
from preprocessors.targets.sample import Sample, in_column
from preprocessors.targets.schema import Schema
from preprocessors.targets.specs import FORMAT, TargetSpec

ALONE = "prediction"  # the name of one that is in no structure
HINT = "Declare the outputs as for targets=, such as inverse={'boxes': Boxes('XYXY'), 'out': ExtraImage()}."
_PLACED, _SEGMENTED = (
    {"boxes", "masks", "keypoints"},
    {"out", "aux"},
)  # torchvision's detectors and segmenters give these


def read_prediction(prediction: Any, targets: Targets, size: Size, padded: Size, decoding: codecs.Decoding) -> Sample:
    """As a sample of this size. Each of its targets may have been predicted at another, or on the `padded` one."""
    if isinstance(prediction, Mapping) and targets.keys() & prediction.keys():
        sample = read_declared(prediction, targets, padded, decoding)
    else:
        structure = prediction if nesting.is_nested(prediction) else {ALONE: _typed(prediction)}
        named = nesting.leaves(structure)
        specs = {name: _as_predicted(spec, name, named) for name, spec in implied(named).items()}
        sample = Sample.of(structure, None, decoding, specs)
    if plain := _PLACED.intersection(sample.targets).difference(sample.followers):
        raise BadImage(
            f"{min(plain)!r} is plain, and would stay as it is. Wrap it in a tv_tensor, or declare it in targets=."
        )
    if not sample.followers:
        raise BadImage(
            "it holds nothing that has a place in the picture. Wrap boxes, points and masks in tv_tensors, "
            "and heat maps in tv_tensors.Image."
        )
    for name, target in sample.followers.items():
        with in_column(name):
            target.fit(size)
            target.unpad(size, padded)
    sample.size = size
    return sample


def read_declared(row: Mapping[str, Any], targets: Targets, size: Size, decoding: codecs.Decoding) -> Sample:
    """A row of predictions may lack some of `targets`, and hold other tv_tensors."""
    specs = implied(row) | {name: spec for name, spec in specs_of(targets).items() if name in row}
    schema = Schema({name: _as_predicted(spec, name, row) for name, spec in specs.items()}, list(row))
    return schema.read(row, None, size, decoding, predicted=True)


def _as_predicted(spec: TargetSpec, name: str, row: Mapping[str, Any]) -> TargetSpec:
    """No instance is dropped on the way back, and an image is a heat map. What the row says of a value holds."""
    value = row[name]
    format = value.format if isinstance(value, tv_tensors.BoundingBoxes) else row.get(FORMAT.format(name))
    return spec.with_options(
        labels=(),
        instances=False,
        colour=False,
        interpolation=spec.interpolation or "bilinear",
        visibility=spec.visibility if spec.visibility in row else None,
        normalized=tuple(getattr(value, "canvas_size", UNIT)) == UNIT and spec.normalized,
        **({"format": format} if format else {}),
    )


def declare_outputs(outputs: Mapping[str, Sequence[Any]], trained_on: Targets) -> Targets:
    """For `inverse=True`: by their classes, or else by torchvision's names.

    Keypoints get the `flip_pairs` of those in `trained_on`.
    """
    points = [each for each in trained_on.values() if isinstance(each, KeyPoints)]
    paired = KeyPoints(points[0].flip_pairs if len(points) == 1 else ())
    # Indexing would strip a batch's tv_tensor class.
    typed = implied({name: rows[0] if isinstance(rows, list) else rows for name, rows in outputs.items()})
    specs = {name: typed.get(name) or _named(name, rows[0]) for name, rows in outputs.items()}
    declared = {name: paired if isinstance(spec, KeyPoints) else spec for name, spec in specs.items() if spec}
    if not declared:
        raise ValueError(f"None of the model's outputs {list(outputs)} is known to lie in the picture. {HINT}")
    return declared


def _named(name: str, row: Any) -> TargetSpec | None:
    """What a plain output is by its name. `row` is its first entry."""
    if name in ("boxes", "keypoints"):
        return Boxes("XYXY") if name == "boxes" else KeyPoints()
    if name not in ("masks", ALONE, *_SEGMENTED) or getattr(row, "ndim", 0) < 2:
        return None
    if not _is_map(row) and (name == ALONE or row.ndim == 2):
        raise ValueError(
            f"The model's output {name!r}, of shape {tuple(row.shape)}, could be coordinates or a map. {HINT}"
        )
    return ExtraImage() if torch.as_tensor(row).is_floating_point() else Mask()


def _typed(prediction: Any) -> Any:
    """A bare array is a heat map if it holds floats, and otherwise a mask."""
    if type(prediction) not in (torch.Tensor, np.ndarray) or prediction.ndim < 2:
        return prediction
    if not _is_map(prediction):
        raise BadImage(
            "it is a plain array that looks like coordinates. Wrap it in the tv_tensor that says what it is."
        )
    tensor = prediction if isinstance(prediction, torch.Tensor) else torch.tensor(prediction)
    return tensor.as_subclass(tv_tensors.Image if tensor.is_floating_point() else tv_tensors.Mask)


def _is_map(array: Any) -> bool:
    """Whether its shape rules out points and boxes."""
    return getattr(array, "ndim", 0) >= 2 and array.shape[-1] > 5 and array.shape[1:] != (8,)
