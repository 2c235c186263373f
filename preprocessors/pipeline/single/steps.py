"""Take one sample through a transform: by kernels wherever they give what its steps would, and otherwise as written."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, cast

from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.errors import BadImage, RowsRefused
from preprocessors.frontends.registry import adapted, leaves, lower
from preprocessors.ops.base import Form, Kind
from preprocessors.ops.convert import Cast, CastByType, Normalize
from preprocessors.ops.registered import Registered
from preprocessors.ops.steps import Call, Native, Step
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.rows.fast_blur import fast_blur
from preprocessors.pipeline.seeds import RowCounter
from preprocessors.pipeline.single.kernels import Kernels, form_of
from preprocessors.pipeline.single.settings import Settings
from preprocessors.pipeline.single.structures import Structure, WithTargets

_Stretch = tuple[int, Kernels, WithTargets]  # of steps: where it ends, and how to run it
_LEAST_WITH_TARGETS = 200 * 200  # pixels
_TAKE_ARRAYS = v1.ToTensor, v1.ToPILImage, v2.ToImage, v2.ToTensor, v2.ToPILImage


class Steps:
    """A transform as it was when this was made."""

    def __init__(self, transform: Any) -> None:
        self._transforms = list(leaves(transform))
        self._steps = [step for each in self._transforms for step in lower(each)]
        self._stretches: dict[tuple[int, Form, bool, bool], _Stretch | None] = {}
        as_written = [each for each, step in zip(self._transforms, self._steps, strict=True) if isinstance(step, Call)]
        self.are_outdated = Settings(transform, [*as_written, *_nested_calls(self._steps)]).have_changed

    def run(self, sample: Any, several: bool, rows: RowCounter) -> Any:
        """With `several`, the sample is a tuple of arguments."""
        at = 0
        while at < len(self._steps):
            if isinstance(self._steps[at], Native) and (done := self._by_kernels(at, sample, rows)):
                at, sample = done
                continue
            with fast_blur():
                sample = self._transforms[at](*sample) if several else self._transforms[at](sample)
            at += 1
        return sample

    def _by_kernels(self, at: int, sample: Any, rows: RowCounter) -> tuple[int, Any] | None:
        structure = Structure.of(sample) if isinstance(sample, tuple | list | dict) else None
        image = structure.image if structure else sample
        if (form := form_of(image)) is None:
            return None
        key = at, form, structure is not None, structure is not None and structure.has_targets
        if (stretch := self._stretches.get(key, False)) is False:
            stretch = self._stretches[key] = self._longest(*key)
        if not isinstance(stretch, tuple):
            return None
        end, kernels, with_targets = stretch
        if structure and structure.has_targets:
            with contextlib.suppress(TypeError, ValueError):  # such as for a target that cannot follow a step
                return end, with_targets(structure, rows)
            return None
        try:
            result = kernels(image, rows)
        except (BadImage, RowsRefused):  # torchvision then raises the error that its callers know
            return None
        return end, structure.around(result) if structure else result

    def _longest(self, start: int, form: Form, is_nested: bool, has_targets: bool) -> _Stretch | None:
        """The most steps from `start` that one program of kernels can do. None if that would only copy the image."""
        found, before = None, form
        with contextlib.suppress(TypeError, ValueError):
            for end, transform in enumerate(self._transforms[start:], start + 1):
                if adapted(transform) is not transform or (is_nested and not isinstance(transform, v2.Transform)):
                    break
                plan = Plan(tuple(self._steps[start:end]))
                ops = [node.op for node in plan.nodes]
                if plan.calls or plan.unfitted or (not has_targets and any(op.needs for op in ops)):
                    break
                program, after, rest = plan.opening.fused(form)
                if rest or not isinstance(program, list) or any(isinstance(op, Registered) for op in ops):
                    break
                if not _keeps_types(self._steps[end - 1], before, after):
                    break
                kernels, before = Kernels(program, form, after, plan.draws), after
                if not (kernels.only_copies or (has_targets and _is_small(plan))):
                    found = end, kernels, WithTargets(self._transforms[start:end], after.kind)
        return found


def _is_small(plan: Plan) -> bool:
    """Whether the results are so small that a batch of one with its targets takes longer than torchvision does."""
    sizes = [cast(Any, node.op).size for node in plan.opening.nodes if node.op.sets_size]
    return bool(sizes) and math.prod(sizes[-1]) < _LEAST_WITH_TARGETS


def _nested_calls(steps: Iterable[Step]) -> Iterator[Any]:
    for op in (op for step in steps if isinstance(step, Native) for op in step.ops):
        for branch in getattr(op, "branches", ()):
            yield from (step.transform for step in branch if isinstance(step, Call))
            yield from _nested_calls(branch)


def _keeps_types(step: Step, before: Form, after: Form) -> bool:
    """False where a Pipeline, which returns tensors whatever it is given, goes further than the step itself."""
    assert isinstance(step, Native)
    if before.kind is Kind.IMAGE:  # v1 unwraps it, unless its draw is to do nothing
        return isinstance(step.transform, v2.Transform)
    if before.kind is Kind.ARRAY:
        return after.kind is not Kind.ARRAY and isinstance(step.transform, _TAKE_ARRAYS)
    if before.kind is Kind.PIL:  # v2's conversions of dtype pass it on
        return not isinstance(next(iter(step.ops), None), Cast | CastByType | Normalize)
    if isinstance(step.transform, v1.Grayscale):  # which leaves a grey tensor one channel
        return before.channels > 1
    return not isinstance(step.transform, v1.ToTensor | v1.PILToTensor)  # which refuse a tensor
