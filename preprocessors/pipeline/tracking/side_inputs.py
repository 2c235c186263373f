"""What goes along with the images of a batch: their targets, and parameters to record or replay."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import codecs
from preprocessors.devices import moved
from preprocessors.errors import BadImage, BadRow
from preprocessors.images import Encoded
from preprocessors.ops.base import Kind
from preprocessors.ops.cleanup import ConvertBoxes
from preprocessors.ops.registered import Registered
from preprocessors.pipeline.execution import Execution
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.results import Result
from preprocessors.pipeline.rows.groups import Group
from preprocessors.pipeline.tracking import records
from preprocessors.pipeline.tracking.hooks import Hook
from preprocessors.pipeline.tracking.rendering import render
from preprocessors.pipeline.tracking.tracker import RowState, TargetTracker
from preprocessors.targets import ExtraImage, Sample, Schema, nesting
from preprocessors.targets.declarations import implied
from preprocessors.targets.rules import is_custom, obstacle
from preprocessors.targets.undeclared import check_none_is_tied
from preprocessors.targets.upright import stand_upright

Read = Callable[[int, tuple[int, int], codecs.Decoding], Sample]  # from a position in the batch and its image's size
_ROWS_TO_CHECK = 2  # for undeclared rasters; these stand for all


class SideInputs(NamedTuple):
    read: Read | None = None
    record: bool = False
    replay: Sequence[Any] | None = None  # a record for each row
    upright: bool = False  # whether the targets are known to be in the upright frame
    whole: bool = False  # whether each image is to come back in the structure of its sample
    undeclared: Mapping[str, Sequence[Any]] = {}  # the first cells of other columns, where they may be rasters

    def in_view(self, name: str) -> "SideInputs":
        return self if self.replay is None else self._replace(replay=records.in_view(self.replay, name))


def reading_samples(
    samples: Sequence[Any], targets: Mapping[str, Any] | None, plan: Plan, staying: Collection[str] | None = None
) -> tuple[list[Any], Read]:
    """The image in each nested sample, and how to read the rest. With `targets`, samples are dicts by column.

    `staying` names the values that are declared not to follow. None stands for all plain ones.
    """
    schema = functools.cache(lambda columns, own: Schema(dict(own) | dict(targets or {}), columns, plan.sanitizers))
    found, stays, reads = [], dict.fromkeys(staying or ()), itertools.count()
    for row, sample in enumerate(samples):
        if not (isinstance(sample, Mapping) if targets else nesting.is_sample(sample)):
            expected = "With targets=, each sample is a dict" if targets else "Where one sample is nested, all must be"
            raise TypeError(f"{expected}, and sample {row} is of type {type(sample).__name__}.")
        named = sample if targets else nesting.leaves(sample)
        declared = {*stays, *(schema(tuple(sample), ()).columns if targets else ())}
        image = nesting.image_name({name: leaf for name, leaf in named.items() if name not in declared})
        if image is None:
            raise TypeError(
                f"Sample {row} holds no image. Put one under the key 'image', or wrap it in tv_tensors.Image."
            )
        found.append((named, image))

    def read(row: int, size: tuple[int, int], decoding: codecs.Decoding) -> Sample:
        named, image = found[row]
        others = {name: leaf for name, leaf in named.items() if name != image and name not in stays}
        if targets:
            sample = schema(tuple(named), tuple(implied(others).items())).read(named, image, size, decoding)
        else:
            # ToImage makes an image of any array. Without it, one that is like the first must not stay behind.
            axes = (2, 3) if isinstance(plan.conversion, v2.ToImage) else (3,) * isinstance(named[image], np.ndarray)
            arrays = {name: leaf for name, leaf in others.items() if isinstance(leaf, np.ndarray) and leaf.ndim in axes}
            paired = {name: ExtraImage(colour=True) for name in arrays if arrays[name].shape[:2] == size}
            sample = Sample.of(samples[row], image, decoding, paired | stays)
        if staying is not None and next(reads) < _ROWS_TO_CHECK and plan.moves:
            check_none_is_tied({name: others[name] for name in others if name not in sample.followers}, size, decoding)
        return sample

    return [named[image] for named, image in found], read


def check_undeclared(inputs: SideInputs, sources: list[Group], decoding: codecs.Decoding) -> None:
    for source in sources:
        if source.form:
            first = source.take(np.arange(min(len(source.rows), _ROWS_TO_CHECK)))
            for row, size in zip(first.rows.tolist(), first.sizes(decoding).tolist(), strict=True):
                cells = {name: own[row] for name, own in inputs.undeclared.items() if row < len(own)}
                check_none_is_tied(cells, size, decoding)


def check_targets(plan: Plan, kinds: Iterable[type]) -> None:
    """Refuse a plan with a step that one of these kinds of target cannot follow."""
    for kind in kinds:
        for node in plan.nodes:
            if why := obstacle(node.op, node.step.transform, kind):
                raise TypeError(f"{kind.__name__} targets cannot follow {node.step.name or node.place}: {why}")
        if call := next((call for call in plan.calls if call.batched), None):
            raise TypeError(
                f"{kind.__name__} targets cannot follow {call.name}, which gets only a batch of images and may move "
                "their pixels. Run it on each row, where it gets the whole sample, or register it as an operation."
            )


def begin(
    inputs: SideInputs, sources: list[Group], decoding: codecs.Decoding, exif: bool | None
) -> tuple[dict[int, RowState], list[BadRow]]:
    """A state for each row of `sources` whose targets can be read."""
    states, bad = {}, []
    for source in sources:
        for row, header in zip(source.rows.tolist(), _headers(source, decoding), strict=True):
            try:
                sample = inputs.read(row, header[:2], decoding) if inputs.read else Sample(None, None, {})
                stand_upright(sample, header, True if inputs.upright and exif is None else exif)
            except BadImage as error:
                bad.append(BadRow(row, str(error)))
                continue
            record = {"size": list(sample.size), "steps": []} if inputs.record else None
            replay = (
                None if inputs.replay is None else {step["step"]: step for step in records.steps_of(inputs.replay[row])}
            )
            states[row] = RowState(sample, record, replay)
    return states, bad


def attach(execution: Execution, states: dict[int, RowState], hook: Hook | None) -> None:
    plan, ops = execution.plan, [node.op for node in execution.plan.nodes]
    followers = [target for state in states.values() for target in state.sample.followers.values()]
    converts = any(isinstance(op, ConvertBoxes) and op.format.name != "XYXY" for op in ops)
    for target in followers:
        target.may_be_converted = converts
    kinds = dict.fromkeys(target.kind for target in followers)
    check_targets(plan, kinds)
    # User code may add targets of any kind.
    has_rules = plan.calls or any(map(is_custom, kinds)) or any(isinstance(op, Registered) and op.moves for op in ops)
    renders = functools.partial(render, replace(execution))  # a copy, or a cycle would hold the batch
    execution.tracker = TargetTracker(
        states, execution.draws, execution.decoding, execution.name, renders, hook, bool(has_rules)
    )


def completed(result: Result, executions: Execution | dict[str, Execution], whole: bool) -> Result:
    """`result`, with the targets and parameters that its execution has gathered, or those of its views."""
    if isinstance(executions, dict):
        views = {
            name: completed(result._replace(images=result.images[name]), each, whole)
            for name, each in executions.items()
        }
        first = next(iter(views.values()))
        rows = first.params and [
            {name: view.params[i] for name, view in views.items() if view.params} for i in range(len(first.params))
        ]
        targets = first.targets and {name: view.targets for name, view in views.items()}
        return result._replace(images={name: view.images for name, view in views.items()}, targets=targets, params=rows)
    if executions.tracker is None:
        return result
    states = [executions.tracker.states[row] for row in result.kept.tolist()]
    if all(state.record for state in states):
        result = result._replace(params=[state.record for state in states])
    if not all(state.sample.image for state in states):
        return result
    targets = [_results(state.sample, executions.backend.device) for state in states]
    if whole:
        return result._replace(images=list(map(_whole, states, result.images, targets)))
    return result._replace(targets=targets)


def _results(sample: Sample, device: torch.device) -> dict[str, Any]:
    results = sample.results()
    if device.type == "cpu":
        return results
    return {name: moved(value, device) if isinstance(value, torch.Tensor) else value for name, value in results.items()}


def _whole(state: RowState, image: Any, targets: dict[str, Any]) -> Any:
    kind = state.sample.kind
    if kind in (Kind.IMAGE, Kind.VIDEO) and isinstance(image, torch.Tensor):
        image = image.as_subclass(tv_tensors.Video if kind is Kind.VIDEO else tv_tensors.Image)
    return state.sample.built(image, targets)


def _headers(source: Group, decoding: codecs.Decoding) -> list[codecs.Header]:
    if isinstance(source.images, Encoded):
        return [codecs.Header(*header[:3]) for header in source.images.headers.tolist()]
    sizes = source.sizes(decoding) if source.form else np.ones((len(source.rows), 2), np.int64)
    return [codecs.Header(height, width, 1) for height, width in sizes.tolist()]
