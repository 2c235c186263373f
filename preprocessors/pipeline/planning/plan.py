"""A transform's steps, arranged into native runs and the user code between them."""

import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.ops.base import Form, Kind
from preprocessors.ops.cleanup import Sanitize
from preprocessors.ops.convert import Become
from preprocessors.ops.dice import digest
from preprocessors.ops.lower import Call, Native, Step
from preprocessors.ops.presets import PRESETS
from preprocessors.pipeline.planning.fuse import Chain, Node, Run, nodes_in
from preprocessors.pipeline.planning.wide import Opening

_FROM_PIL_V1 = (v1.ToTensor, v1.PILToTensor)
_FROM_PIL = (*_FROM_PIL_V1, v2.ToTensor, v2.PILToTensor)
_FROM_ANY = (v2.ToImage, *PRESETS)
TO_PIL = (v1.ToPILImage, v2.ToPILImage)
_CROPS = (v1.FiveCrop, v1.TenCrop, v2.FiveCrop, v2.TenCrop)
_AS_TENSOR = Node(Become(Kind.TENSOR, (Kind.PIL,)), 0, Native("", (), lambda image: image))


class Plan:
    """Three chains, one after another.

    `front` ends with the last user code on single rows, and runs on the CPU. `middle` is the native run that
    follows, if any. `back` starts with the first user code on a whole batch.
    """

    def __init__(self, steps: tuple[Step, ...]) -> None:
        self.steps = steps
        self.views: dict[str, Plan] = {}
        self.conversion = _first_conversion(step.transform for step in steps)
        self.from_pil = isinstance(self.conversion, _FROM_PIL)
        chain = _chain(steps, (), False)
        self.calls, self.nodes = list(_calls(chain)), list(nodes_in(chain))
        self.mixes = next((part.mixes for part in chain if isinstance(part, Node) and part.mixes), None)
        opening, chain = (chain[0].nodes, chain[1:]) if chain and isinstance(chain[0], Run) else ((), chain)
        if self.calls and not isinstance(self.conversion, _FROM_PIL + _FROM_ANY):
            opening += (_AS_TENSOR,)
        self.opening = Opening(opening)
        chain = (self.opening, *chain)
        middle = max((i + 1 for i, part in enumerate(chain) if any(not c.batched for c in _calls([part]))), default=0)
        back = middle + (middle < len(chain) and isinstance(chain[middle], Run))
        self.front, self.middle, self.back = chain[:middle], chain[middle:back], chain[back:]

    @classmethod
    def of_views(cls, steps: dict[str, tuple[Step, ...]]) -> "Plan":
        """A plan that only decodes, for the plans in its `views`. Its `steps`, `calls` and `nodes` are all theirs."""
        if not steps or not all(isinstance(name, str) for name in steps):
            raise ValueError("A dict of transforms needs a name for each view, such as {'global': ..., 'local': ...}.")
        plan = cls(())
        plan.views = {name: cls(own) for name, own in steps.items()}
        plan.steps = tuple(step for own in steps.values() for step in own)
        plan.calls = [call for view in plan.views.values() for call in view.calls]
        plan.nodes = [node for view in plan.views.values() for node in view.nodes]
        plan.conversion = _first_conversion(step.transform for step in plan.steps)
        if any(view.mixes for view in plan.views.values()):
            raise ValueError("MixUp and CutMix would mix the labels once for each view. Use them with one view.")
        return plan

    @functools.cached_property
    def sanitizers(self) -> list[Sanitize]:
        return [node.op for node in self.nodes if isinstance(node.op, Sanitize)]

    @functools.cached_property
    def after_first_step(self) -> "Plan":
        return Plan(self.steps[1:])

    def opening_form(self, form: Form) -> Form:
        """The form in which torchvision would have had this source. The conversion that follows tells."""
        if self.views:
            return form
        expects_pil = self.from_pil if form.kind is Kind.ARRAY else isinstance(self.conversion, _FROM_PIL_V1)
        if form.kind is Kind.FILE:
            form, expects_pil = replace(form, kind=Kind.TENSOR), isinstance(self.conversion, _FROM_PIL + _FROM_ANY)
        if expects_pil and form.dtype == torch.uint8 and form.channels <= 4:
            return replace(form, kind=Kind.PIL)
        return form


def _chain(steps: tuple[Step, ...], path: tuple[int, ...], batched: bool, within: str = "") -> Chain:
    parts: list[Run | Call | Node] = []
    seen: Counter[str] = Counter()  # steps are counted by name, so that adding another kind changes no draw
    for step in steps:
        if isinstance(step, Call):
            parts.append(replace(step, batched=True) if batched else step)
            continue
        for number, op in enumerate(step.ops):
            kind = f"{step.name}.{type(op).__name__}"
            salt = digest(*path, kind, seen[kind])
            place = within + kind.lstrip(".") + (f"#{seen[kind]}" if seen[kind] else "")
            seen[kind] += 1
            branches = getattr(op, "branches", ())
            chains = tuple(
                _chain(branch, (salt, i), batched or step.batched, f"{place}/{i}/") for i, branch in enumerate(branches)
            )
            ends = (step.transform is not None and number == end for end in (0, len(step.ops) - 1))
            node = Node(op, salt, step, chains, place, *ends)
            if node.mixes and not (batched or step.batched):
                raise ValueError(f"{step.name} mixes the rows of a batch. Pass it as batch_transform.")
            if node.mixes or any(_calls([node])):
                parts.append(node)
            elif parts and isinstance(parts[-1], Run):
                parts[-1].nodes += (node,)
            else:
                parts.append(Run((node,)))
    return tuple(parts)


def _calls(parts: Iterable[Run | Call | Node]) -> Iterator[Call]:
    for part in parts:
        if isinstance(part, Call):
            yield part
        elif isinstance(part, Node):
            for chain in part.branches:
                yield from _calls(chain)


def _first_conversion(transforms: Iterable[Any]) -> Any:
    for before, transform in itertools.pairwise([None, *transforms]):
        if isinstance(transform, _FROM_PIL + _FROM_ANY + TO_PIL):
            return transform
        # torchvision's manual follows these with Lambda(lambda crops: stack([PILToTensor()(c) for c in crops])).
        if isinstance(before, _CROPS) and _converts_from_pil(getattr(transform, "lambd", transform)):
            return v2.PILToTensor()
        members = getattr(transform, "transforms", None)
        if isinstance(members, list | tuple | torch.nn.ModuleList) and (found := _first_conversion(members)):
            return found
    return None


def _converts_from_pil(function: Any) -> bool:
    names = names_in(function.__code__) if inspect.isfunction(function) else set()
    converts = not names.isdisjoint({"ToTensor", "PILToTensor", "to_tensor", "pil_to_tensor"})
    return converts and names.isdisjoint({"ToPILImage", "to_pil_image", "numpy"})


def names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
