"""Take predictions on a transformed image back to the coordinates of its source."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from preprocessors.errors import BadImage
from preprocessors.ops import undo
from preprocessors.ops.base import Motion, Op
from preprocessors.ops.cleanup import ConvertBoxes
from preprocessors.ops.geometry import Border, Crop
from preprocessors.ops.pixels import Fan
from preprocessors.ops.rng import RowRng
from preprocessors.pipeline.execution import Execution
from preprocessors.pipeline.planning.fuse import Node
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.tracking import hooks, records
from preprocessors.pipeline.tracking.rendering import render
from preprocessors.targets import AppliedStep, Boxes, ExtraImage, KeyPoints, Mask, Sample, Schema, nesting
from preprocessors.targets.base import Move, Size, Target
from preprocessors.targets.coordinates import UNIT, Coordinates, floats
from preprocessors.targets.rasters import PairedImage, PendingRaster, Planes
from preprocessors.targets.sample import in_column
from preprocessors.targets.schema import implied

_HEAT_MAP, _MASK = ExtraImage(interpolation="bilinear"), Mask(instances=False, fill=0)
_PLACED = {"boxes", "masks", "keypoints"}  # what torchvision's models call their plain results
_SEEN, _ALONE = "/seen", "prediction"  # the names of a mask of the pixels that were seen, and of a bare prediction


def restore(
    execution: Execution,
    predictions: Sequence[Any],
    params: Sequence[Any],
    targets: Mapping[str, Any] | None,
    fill: float | None,
) -> list[Any]:
    nodes = {node.place: node for node in execution.plan.nodes}
    samples = []
    for row, (prediction, record) in enumerate(zip(predictions, params, strict=True)):
        try:
            moves = _moves(nodes, record)
            size = tuple(moves[-1][1].new_sizes[0].tolist() if moves else records.loaded(record)["size"])
            padded = tuple(records.loaded(record).get("padded", size))  # by a Loader, after the last step
            samples.append(_read(prediction, targets, size, padded, execution))
            for node, move in reversed(moves):
                _undo(samples[-1], node, move, functools.partial(_settle, execution, row, samples[-1]))
        except BadImage as error:
            raise ValueError(f"{execution.name(row)} cannot be restored: {error}") from None
    _make(execution, [raster for row, sample in enumerate(samples) for raster in sample.rasters(row)])
    return [_result(*pair, fill) for pair in zip(samples, predictions, strict=True)]


def as_results(targets: Mapping[str, Any] | None, plan: Plan) -> dict[str, Any]:
    """The declarations for what a plan makes of these targets."""
    formats = [node.op.format for node in plan.nodes if isinstance(node.op, ConvertBoxes)]
    return {
        name: replace(declared, format=formats[-1].name) if formats and isinstance(declared, Boxes) else declared
        for name, declared in (targets or {}).items()
    }


def in_pixels(targets: Mapping[str, Any]) -> dict[str, Any]:
    """The declarations for what `restore` makes of these targets."""
    return {
        name: replace(declared, normalized=False) if isinstance(declared, Boxes | KeyPoints) else declared
        for name, declared in targets.items()
    }


def _moves(nodes: dict[str, Node], record: Any) -> list[tuple[Node, Move]]:
    """The steps that moved a row's pixels."""
    moves: list[tuple[Node, Move]] = []
    for step in records.steps_of(record):
        place, node = step["step"], nodes.get(step["step"])
        if step.get("as_written"):
            raise BadImage(f"the step {place} ran as written, and may have moved pixels. Register it as an operation.")
        if node and isinstance(node.op, Fan):
            raise BadImage(f"{node.step.name} makes or blends several pictures. Leave it out.")
        if "size" not in step:
            continue
        if node is None:
            raise BadImage(f"this transform has no step {place}. Use the one that the parameters came from.")
        sizes = np.array([step["size"]], np.int64)
        drawn = node.op.draw(sizes, RowRng(np.zeros(1, np.int64), 0))[0]
        move = Move.of(node.op, sizes, records.restored(step, place, node.op, sizes[0], drawn)[None])
        if moves and (moves[-1][1].new_sizes != sizes).any():
            raise BadImage(f"the size before {place} is not the one that the step before it left. Use unedited ones.")
        moves.append((node, move))
    return moves


def _read(prediction: Any, targets: Mapping[str, Any] | None, size: Size, padded: Size, execution: Execution) -> Sample:
    """As a sample of this size. Each of its targets may have been predicted at another, or on the `padded` one."""
    decoding = execution.decoding
    if targets and isinstance(prediction, Mapping) and targets.keys() & prediction.keys():
        sample: Sample = _schema(targets, prediction).read(prediction, None, padded, decoding)
    else:
        structure = prediction if nesting.is_nested(prediction) else {_ALONE: _typed(prediction)}
        sample = Sample.of(structure, nesting.leaves(structure), None, decoding)
    for name in _PLACED.intersection(sample.targets).difference(sample.followers):
        raise BadImage(
            f"{name!r} is plain, and would stay as it is. Wrap it in a tv_tensor, or declare it in targets=."
        )
    if not sample.followers:
        raise BadImage(
            "it holds nothing that has a place in the picture. Wrap boxes, points and masks in tv_tensors, "
            "and heat maps in tv_tensors.Image."
        )
    for name, target in sample.followers.items():
        if isinstance(target, PairedImage):
            target = Planes(target.content, _HEAT_MAP, decoding, padded)
        elif isinstance(target, Planes) and isinstance(role := target.role, ExtraImage):
            target.role = replace(role, interpolation=role.interpolation or "bilinear")
        elif isinstance(target, Coordinates):
            target.coords = floats(target.coords)
        sample.followers[name] = sample.targets[name] = target
        with in_column(name):
            _put_on_image(target, size, padded)
    if _rasters(sample):
        sample.followers[_SEEN] = sample.targets[_SEEN] = Planes(torch.ones(size, dtype=torch.bool), _MASK, decoding)
    sample.size = size
    return sample


def _put_on_image(target: Target, size: Size, padded: Size) -> None:
    """From the canvas that it was predicted on to the pixels of the image without its padding."""
    target.fit(size)
    if isinstance(target, Coordinates) and target.normalized:
        target.normalized = False
        return
    canvas = target.stated_size or padded
    if isinstance(target, Coordinates) and canvas == UNIT and padded != size:
        raise BadImage(
            "its canvas of (1, 1) may mean the image, as DETR's does, or the padded batch. Declare it in targets= "
            f"with normalized=True for the image, or scale it to a canvas of {padded} for the batch."
        )
    stride = padded[0] // size[0]
    if canvas == size and padded != (size[0] * stride, size[1] * stride):  # its padding has been cut off
        return
    if canvas != padded:
        target.follow([target], Move.of(undo.RESIZE, np.array([canvas]), np.array([padded])))
    if padded != size:
        target.follow([target], Move.of(Crop(), np.array([padded]), np.array([[0, 0, *size]])))


def _schema(targets: Mapping[str, Any], prediction: Mapping[str, Any]) -> Schema:
    """Nothing is dropped on the way back, so nothing is linked. Boxes that say their own format keep it."""
    own = implied(prediction)
    declared = own | {
        name: targets[name] for name in prediction if name in targets and type(own.get(name)) is not Boxes
    }
    for name, declaration in declared.items():
        if isinstance(declaration, Boxes | KeyPoints):
            is_unit = tuple(getattr(prediction[name], "canvas_size", UNIT)) == UNIT
            normalized = is_unit and getattr(targets.get(name), "normalized", None)
            declared[name] = declaration = replace(declaration, labels=(), normalized=normalized)
        if isinstance(declaration, KeyPoints) and declaration.visibility not in prediction:
            declared[name] = replace(declaration, visibility=None)
        elif isinstance(declaration, Mask):
            declared[name] = _MASK
    return Schema(declared, list(prediction))


def _typed(prediction: Any) -> Any:
    """A bare array is a heat map if it holds floats, and otherwise a mask."""
    if type(prediction) not in (torch.Tensor, np.ndarray) or prediction.ndim < 2:
        return prediction
    if prediction.shape[-1] <= 5 or (prediction.ndim == 2 and prediction.shape[1] == 8):
        raise BadImage(
            "it is a plain array that looks like coordinates. Wrap it in the tv_tensor that says what it is."
        )
    tensor = prediction if isinstance(prediction, torch.Tensor) else torch.tensor(prediction)
    return tensor.as_subclass(tv_tensors.Image if tensor.is_floating_point() else tv_tensors.Mask)


def _undo(sample: Sample, node: Node, move: Move, settle: Callable[[Size, str], None]) -> None:
    op, size = move.op, tuple(move.sizes[0].tolist())
    matrices = op.forward(move.sizes, move.params) if isinstance(op, Motion) else None
    if isinstance(op, Motion):
        if matrices is None:
            raise BadImage(f"{node.step.name} has no inverse. Leave it out.")
        for target in sample.followers.values():
            back: tuple[Op, np.ndarray] = undo.undo_for_points(op, move.sizes, move.params)
            if isinstance(target, Planes):  # a heat map must not fade into what was cropped away
                border = Border.CONSTANT if isinstance(target.role, Mask) else Border.EDGE
                back = undo.undo_for_pixels(op, move.sizes, move.params, border)
            target.follow([target], Move.of(back[0], move.new_sizes, back[1]))
    seen = None if isinstance(op, Motion) else sample.followers.pop(_SEEN, None)
    matrix = None if matrices is None else np.linalg.inv(matrices[0])
    named = records.entry("", op, [], move.params[0].tolist()) or {}
    step = AppliedStep(node.step.name, node.step.transform, named["params"], sample.size, size, matrix)
    sample.size = size
    hooks.apply_rules(sample, step, functools.partial(settle, step.size), inverse=True)
    if seen:  # only the user's rules know what their step left out
        seen.assign(torch.ones(size, dtype=torch.bool))
        sample.followers[_SEEN] = seen


def _settle(execution: Execution, row: int, sample: Sample, size: Size, name: str) -> None:
    _make(execution, [PendingRaster(row, name, sample.targets[name], size)])


def _result(sample: Sample, prediction: Any, fill: float | None) -> Any:
    results = sample.results()
    if _SEEN in results and not (seen := results.pop(_SEEN).as_subclass(torch.Tensor)).all():
        results |= {name: _filled(name, results[name], seen, fill) for name in results.keys() & _rasters(sample)}
    if not nesting.is_nested(prediction):
        result = results[_ALONE]
        plain = type(prediction) in (torch.Tensor, np.ndarray)
        return (
            result.as_subclass(torch.Tensor).view(*prediction.shape[:-2], *sample.size)
            if plain
            else _beside(result, prediction)
        )
    given = prediction if sample.structure is None else nesting.leaves(prediction)
    return sample.built(None, {name: _beside(value, given.get(name)) for name, value in results.items()})


def _filled(name: str, raster: torch.Tensor, seen: torch.Tensor, fill: float | None) -> torch.Tensor:
    plain = raster.as_subclass(torch.Tensor)
    if fill is None and plain.dtype != torch.bool:
        raise ValueError(
            f"A crop or warp took part of the source away, so {name!r} has no values there. Choose them with fill=, "
            "such as 0, 255 for a class to ignore, or NaN for a heat map."
        )
    fill = 0 if fill is None else fill
    value = torch.tensor(fill, dtype=torch.float64).to(plain)
    if not plain.is_floating_point() and value.item() != fill:
        raise ValueError(f"fill={fill} does not fit {name!r}, which is {plain.dtype}. Convert it, or choose another.")
    return torch.where(seen.to(plain.device), plain, value).as_subclass(type(raster))


def _beside(value: Any, given: Any) -> Any:
    return value.to(given.device) if isinstance(value, torch.Tensor) and isinstance(given, torch.Tensor) else value


def _rasters(sample: Sample) -> list[str]:
    return [name for name, target in sample.followers.items() if isinstance(target, Planes)]


def _make(execution: Execution, rasters: list[PendingRaster]) -> None:
    if bad := render(execution, rasters, False):
        raise ValueError(f"{execution.name(bad[0].position)} cannot be restored: {bad[0].cause}")
