"""Take predictions on a transformed image back to the coordinates of its source."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from preprocessors.errors import BadImage
from preprocessors.ops.base import Motion
from preprocessors.ops.cleanup import ConvertBoxes
from preprocessors.ops.pixels import Fan
from preprocessors.ops.rng import RowRng
from preprocessors.pipeline.execution import Execution
from preprocessors.pipeline.planning.fuse import Node
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.tracking import hooks, records
from preprocessors.pipeline.tracking.rendering import render
from preprocessors.targets import AppliedStep, Mask, Sample, Targets, nesting, specs_of
from preprocessors.targets.base import Move, Size
from preprocessors.targets.batches import rewrapped
from preprocessors.targets.predictions import ALONE, read_prediction
from preprocessors.targets.rasters import PendingRaster, Planes

_SEEN = "/seen"  # the name of a mask that goes back with the predictions, and shows which pixels the model saw


def restore(
    execution: Execution,
    predictions: Sequence[Any],
    params: Sequence[Any],
    targets: Targets,
    fill: float | None,
) -> list[Any]:
    nodes = {node.place: node for node in execution.plan.nodes}
    predictions = [rewrapped(row, predictions) for row in predictions]  # a batch's rows lose its tv_tensor class
    samples = []
    for row, (prediction, record) in enumerate(zip(predictions, params, strict=True)):
        try:
            moves = _moves(nodes, record)
            size = moves[-1][1].new_size if moves else tuple(records.loaded(record)["size"])
            padded = tuple(records.loaded(record).get("padded", size))  # by a Loader, after the last step
            sample = read_prediction(prediction, targets, size, padded, execution.decoding)
            if sample.rasters(row):
                seen = Planes(torch.ones(size, dtype=torch.bool), Mask(), execution.decoding)
                sample.followers[_SEEN] = sample.targets[_SEEN] = seen
            for node, move in reversed(moves):
                _undo(sample, node, move, functools.partial(_render_one, execution, row, sample))
            samples.append(sample)
        except BadImage as error:
            raise ValueError(f"{execution.name(row)} cannot be restored: {error}") from None
    _render(execution, [raster for row, sample in enumerate(samples) for raster in sample.rasters(row)])
    return [_result(*pair, fill) for pair in zip(samples, predictions, strict=True)]


def as_results(targets: Targets | None, plan: Plan) -> Targets:
    """The declarations for what a plan makes of these targets."""
    specs = specs_of(targets or {})
    formats = [node.op.format for node in plan.nodes if isinstance(node.op, ConvertBoxes)]
    always = [node for run in (*plan.front, *plan.middle, *plan.back) for node in getattr(run, "nodes", ())]
    if specs and len(formats) > sum(isinstance(node.op, ConvertBoxes) for node in always):
        raise ValueError("Only some rows' boxes are converted to another format. Say what these are, with targets=.")
    return {name: spec.with_options(format=formats[-1]) for name, spec in specs.items()} if formats else specs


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
        move = Move.of(node.op, step["size"], records.restored(step, place, node.op, sizes[0], drawn))
        if moves and moves[-1][1].new_size != move.size:
            raise BadImage(f"the size before {place} is not the one that the step before it left. Use unedited ones.")
        moves.append((node, move))
    return moves


def _undo(sample: Sample, node: Node, move: Move, settle: hooks.Settle) -> None:
    op, size = move.op, move.size
    if isinstance(op, Motion):
        if move.matrix is None:
            raise BadImage(f"{node.step.name} has no inverse. Leave it out.")
        for target in sample.followers.values():
            target.undo(move)
    seen = None if isinstance(op, Motion) else sample.followers.pop(_SEEN, None)
    matrix = None if move.matrix is None else np.linalg.inv(move.matrix)
    step = AppliedStep(node.step.name, node.step.transform, op.named(move.params), sample.size, size, matrix)
    sample.size = size
    hooks.apply_rules(sample, step, settle, inverse=True)
    if seen:  # only the user's rules know what their step left out
        seen.assign(torch.ones(size, dtype=torch.bool))
        sample.followers[_SEEN] = seen


def _render_one(execution: Execution, row: int, sample: Sample, name: str, size: Size) -> None:
    _render(execution, [PendingRaster(row, name, sample.targets[name], size)])


def _result(sample: Sample, prediction: Any, fill: float | None) -> Any:
    results = sample.results()
    if _SEEN in results and not (seen := results.pop(_SEEN).as_subclass(torch.Tensor)).all():
        rasters = [raster.name for raster in sample.rasters(0) if raster.name in results]
        results |= {name: _filled(name, results[name], seen, fill) for name in rasters}
    if not nesting.is_nested(prediction):
        result = results[ALONE]
        plain = type(prediction) in (torch.Tensor, np.ndarray)
        return (
            result.as_subclass(torch.Tensor).view(*prediction.shape[:-2], *sample.size)
            if plain
            else _on_device_of(result, prediction)
        )
    given = prediction if sample.structure is None else nesting.leaves(prediction)
    return sample.built(None, {name: _on_device_of(value, given.get(name)) for name, value in results.items()})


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


def _on_device_of(value: Any, given: Any) -> Any:
    return value.to(given.device) if isinstance(value, torch.Tensor) and isinstance(given, torch.Tensor) else value


def _render(execution: Execution, rasters: list[PendingRaster]) -> None:
    if bad := render(execution, rasters, False):
        raise ValueError(f"{execution.name(bad[0].position)} cannot be restored: {bad[0].cause}")
