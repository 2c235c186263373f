"""`predict(inverse=)`: record the draws on the way to the model, and take its outputs back through them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from ray.data import Dataset

from preprocessors.pipeline.tracking.inverse import in_pixels
from preprocessors.ray_data import batches, predictions
from preprocessors.ray_data.chains import may_use
from preprocessors.ray_data.feeding import Namer, Transformed
from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor
from preprocessors.ray_data.restoring import InversePlan
from preprocessors.ray_data.target_columns import Targets
from preprocessors.targets import Boxes, Declaration, ExtraImage, KeyPoints, Mask, Schema
from preprocessors.targets.schema import implied

_PARAMS = "tvprep.params.{}"  # for a preprocessor that has no params_column
_MAPS = ("masks", "out", "aux", "prediction")  # of torchvision's models, and of one that returns only a tensor
_HINT = "Say what they are, such as inverse={'boxes': Boxes('XYXY'), 'out': ExtraImage()}."


@dataclass(frozen=True)
class Inversion:
    """Without `ways`, predictions stay on the transformed image, and so do the targets beside them."""

    ways: list[InversePlan] = field(default_factory=list)  # the last preprocessor's first
    declared: Targets | None = None
    points: KeyPoints = KeyPoints()  # noqa: RUF009  (immutable)
    fill: float | None = None

    @property
    def hidden(self) -> list[str]:
        return [name for way in self.ways if (name := way.params_column or "").startswith(_PARAMS.format(""))]

    def with_annotations(self, applied: Transformed, images: set[str], inputs: list[str]) -> Transformed:
        """Of the results, only the images and the model's other arguments are left."""
        recorded = {way.params_column for way in self.ways}
        written = {
            name: values
            for name, values in applied.results.items()
            if name not in images and (name in recorded or not self.ways)
        }
        results = {
            name: values
            for name, values in applied.results.items()
            if name in images or (name in inputs and name not in written)
        }
        rows = batches.with_results(applied.rows, written) if written else applied.rows
        return applied._replace(rows=rows, results=results)

    def restore(self, output: Any, rows: pa.Table, name: Namer) -> Any:
        if not self.ways:
            return output
        outputs = predictions.by_name(output)
        for key, values in outputs.items():
            predictions.check_count(key, values, len(rows))
        declared = self.declared or self._guessed(outputs)
        flags = [each.visibility for each in declared.values() if isinstance(each, KeyPoints) and each.visibility]
        if missing := [key for key in (*declared, *flags) if key not in outputs]:
            raise ValueError(f"inverse= names {missing[0]!r}, and the model returned only {list(outputs)}.")
        found = [{key: _on_host(outputs[key][row]) for key in (*declared, *flags)} for row in range(len(rows))]
        for way in self.ways:
            found = way.restore(found, rows[way.params_column], declared, self.fill, name)
            declared = in_pixels(declared)
        return outputs | {key: [row[key] for row in found] for key in found[0]}

    def _guessed(self, outputs: Mapping[str, Any]) -> Targets:
        """By class, or else by the names that torchvision's models use."""
        declared: dict[str, Declaration] = {}
        for key, values in outputs.items():
            first = values[0]
            own = implied({key: first if isinstance(values, list) else values}).get(key)
            if isinstance(own, KeyPoints) or (own is None and key == "keypoints"):
                declared[key] = self.points
            elif own is not None or key == "boxes":
                declared[key] = own or Boxes("XYXY")
            elif key in _MAPS and getattr(first, "ndim", 0) >= 2 and (first.ndim > 2 or first.shape[1] > 5):
                declared[key] = ExtraImage() if _on_host(first).is_floating_point() else Mask()
        if not declared:
            raise ValueError(f"None of the model's outputs {list(outputs)} is known to lie in the picture. {_HINT}")
        return declared


def adapt(members: list[Any], ours: list[int], dataset: Dataset) -> None:
    """Let the preprocessors among `members` serve data without targets, as well as data that was packed with some."""
    for number in ours:
        member = members[number]
        if number == ours[0]:  # predictions need no targets, but a step may
            member = member.for_dataset(dataset, any(node.op.needs for node in member.processor.pipeline.plan().nodes))
        members[number] = member.with_annotations(replace(member.processor.annotations, optional=True))


def plan(members: list[Any], last: int, inputs: Sequence[str], inverse: Any, fill: float | None) -> Inversion:
    """Replaces each of `members` on the image's way to the model with one that records its draws."""
    if inverse is None or inverse is False:
        return Inversion()
    if inverse is not True and not (isinstance(inverse, Mapping) and Schema(inverse, None).targets):
        raise TypeError(f"inverse must be True, or a dict of the outputs to restore, not {inverse!r}. {_HINT}")
    views = [name for name in members[last].output_columns if name in inputs]
    if len(views) != 1:
        raise ValueError(
            f"inverse= needs a model that takes one of {members[last].output_columns}. Name it in columns=, or "
            "use params_column= and the preprocessor's own inverse(view=)."
        )
    column, unknown = views[0], None
    ways: list[InversePlan] = []
    for number, member in reversed(list(enumerate(members))):
        if not isinstance(member, TorchVisionPreprocessor):
            unknown = member if may_use(member, [column]) else unknown
            continue
        if column not in member.output_columns:
            continue
        if unknown is not None:
            raise ValueError(f"Nothing can be restored: {type(unknown).__name__} may move the pixels of {column!r}.")
        annotations = member.processor.annotations
        if annotations.targets and number < last:
            raise ValueError("With inverse=, targets stay as they are in the source. Declare them in the last only.")
        recorded = annotations.params_column or _PARAMS.format(number)
        if any(way.params_column == recorded for way in ways):
            recorded = _PARAMS.format(number)
        members[number] = member.with_annotations(replace(annotations, params_column=recorded))
        ways.append(members[number].inverse_plan(column))
        column = member.columns[member.output_columns.index(column) if len(member.columns) > 1 else 0]
    points = [each for each in members[last].processor.annotations.targets.values() if isinstance(each, KeyPoints)]
    pairs = points[0].flip_pairs if len(points) == 1 else ()
    return Inversion(ways, None if inverse is True else inverse, KeyPoints(pairs), fill)


def _on_host(value: Any) -> Any:
    """Arrays become tensors, whose layout is not guessed. tv_tensors keep their class."""
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    if isinstance(value, torch.Tensor):
        return value.to("cpu", torch.float32 if value.dtype == torch.bfloat16 else value.dtype)
    return value
