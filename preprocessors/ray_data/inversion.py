"""`predict(inverse=)`: record the draws on the way to the model, and take its outputs back through them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from ray.data import Dataset

from preprocessors.ray_data import predictions
from preprocessors.ray_data.chains import may_use
from preprocessors.ray_data.feeding import Namer, Transformed
from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor
from preprocessors.ray_data.restoring import InversePlan
from preprocessors.targets import Targets, specs_of
from preprocessors.targets.predictions import HINT, declare_outputs

_PARAMS = "tvprep.params.{}"  # for a preprocessor that has no params_column


@dataclass(frozen=True)
class Inversion:
    """Without `plans`, predictions stay on the transformed image, and so do the targets beside them."""

    plans: list[InversePlan] = field(default_factory=list)  # the last preprocessor's first
    declared: Targets | None = None  # None for `inverse=True`
    trained_on: Targets = field(default_factory=dict)  # the preprocessor's own targets
    fill: float | None = None

    @property
    def hidden(self) -> list[str]:
        """The columns of parameters that the user did not ask for."""
        return [name for plan in self.plans if (name := plan.params_column or "").startswith(_PARAMS.format(""))]

    def with_annotations(self, applied: Transformed, images: set[str], inputs: list[str]) -> Transformed:
        """Move the targets and parameters that are to be kept into the rows. The model's inputs stay results."""
        recorded = {plan.params_column for plan in self.plans}
        written = {
            name: values
            for name, values in applied.results.items()
            if name not in images and (name in recorded or not self.plans)
        }
        results = {
            name: values
            for name, values in applied.results.items()
            if name in images or (name in inputs and name not in written)
        }
        rows = applied._replace(results=written).merged() if written else applied.rows
        return applied._replace(rows=rows, results=results)

    def restore(self, output: Any, rows: pa.Table, name: Namer) -> Any:
        if not self.plans:
            return output
        outputs = predictions.by_name(output)
        for key, values in outputs.items():
            predictions.check_count(key, values, len(rows))
        declared = specs_of(self.declared or declare_outputs(outputs, self.trained_on))
        flags = [spec.visibility for spec in declared.values() if spec.visibility]
        if missing := [key for key in (*declared, *flags) if key not in outputs]:
            raise ValueError(f"inverse= names {missing[0]!r}, and the model returned only {list(outputs)}.")
        found = [{key: _on_host(outputs[key][row]) for key in (*declared, *flags)} for row in range(len(rows))]
        for plan in self.plans:
            found = plan.restore(found, rows[plan.params_column], declared, self.fill, name)
            declared = {key: spec.with_options(normalized=False) for key, spec in declared.items()}
        return outputs | {key: [row[key] for row in found] for key in found[0]}


def adapt(members: list[Any], ours: list[int], dataset: Dataset) -> None:
    """Let the preprocessors among `members` serve data without targets, as well as data that was packed with some."""
    for number in ours:
        member = members[number]
        if number == ours[0]:  # predictions need no targets, but a step may
            needs_targets = any(node.op.needs for node in member.processor.pipeline.plan().nodes)
            member = member.with_stages(member.stages.for_dataset(dataset, needs_targets))
        members[number] = member.with_annotations(replace(member.processor.annotations, optional=True))


def plan(members: list[Any], last: int, inputs: Sequence[str], inverse: Any, fill: float | None) -> Inversion:
    """Replaces each of `members` that the image passes before the model with one that records its draws."""
    if inverse is None or inverse is False:
        return Inversion()
    if inverse is not True and not (isinstance(inverse, Mapping) and specs_of(inverse)):
        raise TypeError(f"inverse must be True, or a dict of the outputs to restore, not {inverse!r}. {HINT}")
    views = [name for name in members[last].output_columns if name in inputs]
    if len(views) != 1:
        raise ValueError(
            f"inverse= needs a model that takes one of {members[last].output_columns}. Name it in columns=, or "
            "use params_column= and the preprocessor's own inverse(view=)."
        )
    column, unknown = views[0], None
    plans: list[InversePlan] = []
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
        if any(plan.params_column == recorded for plan in plans):
            recorded = _PARAMS.format(number)
        members[number] = member.with_annotations(replace(annotations, params_column=recorded))
        plans.append(members[number].inverse_plan(column))
        column = member.columns[member.output_columns.index(column) if len(member.columns) > 1 else 0]
    return Inversion(plans, None if inverse is True else inverse, members[last].processor.annotations.targets, fill)


def _on_host(value: Any) -> Any:
    """Arrays become tensors, whose layout is not guessed. tv_tensors keep their class."""
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    if isinstance(value, torch.Tensor):
        return value.to("cpu", torch.float32 if value.dtype == torch.bfloat16 else value.dtype)
    return value
