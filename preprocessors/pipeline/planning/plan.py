"""A transform's steps, arranged into native runs and the user code between them."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.frontends.adapters import Adapter
from preprocessors.frontends.torchvision.presets import PRESETS
from preprocessors.ops.base import Form, Kind
from preprocessors.ops.cleanup import Sanitize
from preprocessors.ops.containers import OneOf
from preprocessors.ops.convert import Become, Cast, CastByType, ExpectPIL, Normalize, ToPIL, ToUnitTensor, Unfitted
from preprocessors.ops.encode import ToFile
from preprocessors.ops.geometry import Crop, Pad, Resample
from preprocessors.ops.registered import Registered
from preprocessors.ops.rng import digest
from preprocessors.ops.steps import Call, Step
from preprocessors.ops.warp import Rotate
from preprocessors.pipeline.planning.fuse import Chain, Node, Run, nodes_in
from preprocessors.pipeline.planning.high_bit_depth import Opening

_FROM_PIL_V1 = (v1.ToTensor, v1.PILToTensor)
_FROM_PIL = (*_FROM_PIL_V1, v2.ToTensor, v2.PILToTensor)
_FROM_ANY = (v2.ToImage, *PRESETS)
TO_PIL = (v1.ToPILImage, v2.ToPILImage)
_CONVERTING = (Become, Cast, CastByType, Normalize, ToPIL, ToUnitTensor)


class Plan:
    """Three chains, one after another.

    `front` ends with the last user code on single rows, and runs on the CPU. `middle` is the native run that
    follows, if any. `back` starts with the first user code on a whole batch.
    `shows_source` says that user code, or a step that needs a PIL image, gets the image before any conversion.
    """

    def __init__(self, steps: tuple[Step, ...]) -> None:
        self.steps = steps
        self.views: dict[str, Plan] = {}
        self._cuts: dict[int, tuple[Run, Chain]] = {}
        self.conversion = _first_conversion(step.transform for step in steps)
        self.from_pil = isinstance(self.conversion, _FROM_PIL)
        chain = _chain(steps, (), False)
        self.calls, self.nodes = list(_calls(chain)), list(nodes_in(chain))
        self.encodes = _ends_in_a_file(steps, self.nodes)
        first = next(_converters_and_user_code(chain), None)
        self.shows_source = isinstance(first, Call) and not first.batched and not isinstance(first.transform, TO_PIL)
        self.shows_source |= isinstance(first, Node) and isinstance(first.op, ExpectPIL)
        self.mixes = next((part.mixes for part in chain if isinstance(part, Node) and part.mixes), None)
        opening, chain = (chain[0].nodes, chain[1:]) if chain and isinstance(chain[0], Run) else ((), chain)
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
        plan.shows_source = any(view.shows_source for view in plan.views.values())
        plan.encodes = any(view.encodes for view in plan.views.values())
        plan.conversion = _first_conversion(step.transform for step in plan.steps)
        if any(view.mixes for view in plan.views.values()):
            raise ValueError("MixUp and CutMix would mix the labels once for each view. Use them with one view.")
        return plan

    @functools.cached_property
    def draws(self) -> bool:
        """Whether any step draws from the rows' keys."""
        return any(node.op.random for node in self.nodes) or any(adapter.draws for adapter in self._adapters)

    @property
    def _adapters(self) -> list[Adapter]:
        return [call.transform for call in self.calls if isinstance(call.transform, Adapter)]

    @functools.cached_property
    def registered(self) -> bool:
        """Whether a function of the user's runs among the kernels."""
        return any(isinstance(node.op, Registered) for node in self.nodes)

    @functools.cached_property
    def unfitted(self) -> bool:
        return any(isinstance(node.op, Unfitted) for node in self.nodes)

    @functools.cached_property
    def moves(self) -> bool:
        """Whether pixels may change places. Nobody can tell what user code does."""
        return any(node.op.moves for node in self.nodes) or any(
            not isinstance(call.transform, TO_PIL) for call in self.calls
        )

    @functools.cached_property
    def sets_size(self) -> bool:
        """Whether all results are sure to have one size, whatever their sources and draws."""
        last = next((node for node in reversed(self.opening.nodes) if _set_size(node) or _draws_size(node)), None)
        return not self.calls and last is not None and _set_size(last) is not None

    @functools.cached_property
    def sanitizers(self) -> list[Sanitize]:
        own = [node.op for node in self.nodes if isinstance(node.op, Sanitize)]
        return own + [op for adapter in self._adapters for op in adapter.sanitizers]

    @functools.cached_property
    def after_first_step(self) -> "Plan":
        return Plan(self.steps[1:])

    @property
    def middle_nodes(self) -> tuple[Node, ...]:
        return next((run.nodes for run in self.middle if isinstance(run, Run)), ())

    def cut(self, done: int) -> tuple[Run, Chain]:
        """The middle in two, for two processes: its first `done` ops, and the rest."""
        if done not in self._cuts:
            nodes = self.middle_nodes
            self._cuts[done] = Opening(nodes[:done]), (Run(nodes[done:], copies=True),) if self.middle else ()
        return self._cuts[done]

    def opening_form(self, form: Form) -> Form:
        """The form in which torchvision would have had this source.

        User code gets a picture as a PIL image. Native steps take the type that the conversion after them expects.
        """
        if self.views:
            return form
        if form.kind in (Kind.FILE, Kind.PACKED) and self.shows_source:
            return replace(form, kind=Kind.PIL)
        if form.kind is Kind.PACKED:
            form = replace(form, kind=Kind.ARRAY)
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


def _set_size(node: Node) -> tuple[int, int] | None:
    """Also of a choice among resizes that differ only in their filters."""
    if not isinstance(node.op, OneOf):
        return cast(Any, node.op).size if node.op.sets_size else None
    branches = [list(nodes_in(chain)) for chain in node.branches]
    sizes = {_set_size(nodes[0]) if len(nodes) == 1 else None for nodes in branches}
    return sizes.pop() if len(sizes) == 1 else None


def _draws_size(node: Node) -> bool:
    ops = (each.op for each in nodes_in([node]))
    resizes = any(isinstance(op, Crop | Pad | Resample) or (isinstance(op, Rotate) and op.expand) for op in ops)
    return resizes and node.op.random


def _ends_in_a_file(steps: tuple[Step, ...], nodes: list[Node]) -> bool:
    encoders = [node.step for node in nodes if isinstance(node.op, ToFile)]
    if any(step is not steps[-1] for step in encoders):
        raise ValueError("Encode gives a file's bytes, which no step can take. Make it the transform's very last step.")
    return bool(encoders)


def _calls(parts: Iterable[Run | Call | Node]) -> Iterator[Call]:
    for part in parts:
        if isinstance(part, Call):
            yield part
        elif isinstance(part, Node):
            for chain in part.branches:
                yield from _calls(chain)


def _converters_and_user_code(chain: Chain) -> Iterator[Node | Call]:
    for part in chain:
        for step in part.nodes if isinstance(part, Run) else [part]:
            if isinstance(step, Call) or isinstance(step.op, _CONVERTING):
                yield step
            else:  # a branch may not be taken, so its conversions do not count
                yield from (node for node in nodes_in([step]) if isinstance(node.op, ExpectPIL))
                yield from _calls([step])


def _first_conversion(transforms: Iterable[Any]) -> Any:
    for transform in transforms:
        if isinstance(transform, _FROM_PIL + _FROM_ANY + TO_PIL):
            return transform
        members = getattr(transform, "transforms", None)
        if isinstance(members, list | tuple | torch.nn.ModuleList) and (found := _first_conversion(members)):
            return found
    return None
