"""A plan as text."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from preprocessors.ops.base import Form, Kind
from preprocessors.ops.cleanup import Cleanup
from preprocessors.ops.encode import ToFile
from preprocessors.ops.pixels import Choose
from preprocessors.ops.steps import Call, Native
from preprocessors.pipeline.planning.fuse import Apply, Chain, Fork, Fused, Node, Pass, Program, Run, needs_host
from preprocessors.pipeline.planning.plan import TO_PIL, Plan
from preprocessors.targets.rules import BUILT_IN, obstacle

_DECODING = "decode the region needed, then "
_RECEIVES = {Kind.PIL: "a PIL image", Kind.IMAGE: "a CHW tv_tensors.Image", Kind.VIDEO: "a TCHW tv_tensors.Video"}


def explain(plan: Plan, form: Form, on_gpu: bool, declared: Sequence[type] = ()) -> str:
    if plan.views:
        views = [
            f"View {name!r}\n{textwrap.indent(explain(view, form, on_gpu, declared), '  ')}"
            for name, view in plan.views.items()
        ]
        return "\n".join(["Each file is decoded once, whole, for all views.", *views]).replace(_DECODING, "")
    encoded = form.kind is Kind.FILE
    source = "encoded images, decoded to" if encoded else "decoded images,"
    walk = _Walk(plan.opening_form(form), encoded)
    stages = [*walk.chain(plan.front, "numba"), *walk.chain(plan.middle + plan.back, "Triton" if on_gpu else "numba")]
    lines = [f"{number}. {text}" for number, text in enumerate(stages, start=1)]
    return "\n".join(
        [f"Input: {source} {form.channels}-channel {_name(form.dtype)}", *lines, *_targets(plan, declared)]
    )


def _targets(plan: Plan, declared: Sequence[type]) -> Iterator[str]:
    """Which kinds of target each step handles. Steps that leave them alone are not listed."""
    kinds, steps = list(dict.fromkeys([*BUILT_IN, *declared])), defaultdict(list)
    for step in plan.steps:
        nodes = Plan((replace(step, batched=True),)).nodes if isinstance(step, Native) else []
        refused = [kind for kind in kinds if any(obstacle(node.op, node.step.transform, kind) for node in nodes)]
        moved = [kind for kind in kinds if kind not in refused and any(node.op.moves for node in nodes)]
        verbs = [
            f"{verb} {', '.join(kind.__name__ for kind in own)}"
            for verb, own in (("moves", moved), ("refuses", refused))
            if own
        ]
        if isinstance(step, Call):
            verbs = ["refuses all" if step.batched else "receives the whole sample, and stops inverse"]
        elif any(isinstance(node.op, Cleanup) for node in nodes):
            verbs.append("tidies boxes or keypoints")
        if verbs:
            steps["; ".join(verbs)].append(step.name)
    yield "Targets:" if steps else "Targets: no step changes any"
    yield from (f"     {', '.join(dict.fromkeys(names))}: {text}" for text, names in steps.items())


class _Walk:
    """User code is taken to keep the form, unless the next steps show that it makes floats."""

    def __init__(self, form: Form, encoded: bool, guessed: bool = False) -> None:
        self.form, self.encoded, self.guessed, self.after_call = form, encoded, guessed, False

    def chain(self, chain: Chain, compiler: str) -> Iterator[str]:
        for part in chain:
            if isinstance(part, Call):
                yield self._call(part)
            elif isinstance(part, Node):
                yield self._node(part, compiler)
            else:
                yield from self._run(part, compiler)
            self.after_call = not isinstance(part, Run)
            self.guessed |= self.after_call

    def _call(self, step: Call) -> str:
        receives = "what the step before returns" if self.after_call else _RECEIVES.get(self.form.kind, "a CHW tensor")
        receives = "an NCHW tensor" if step.batched else receives
        if isinstance(step.transform, TO_PIL):
            self.form = replace(self.form, kind=Kind.PIL, dtype=torch.uint8)
        return f"as written: {step.name}, because {step.reason}. It receives {receives}."

    def _run(self, run: Run | None, compiler: str) -> Iterator[str]:
        while run:
            start, after, rest = self._fused(run)
            steps = list({id(node.step): node.step for node in run.before(rest)}.values())
            if start and isinstance(start, list):
                yield from self._program(start, steps, compiler)
            else:
                idle = steps[:-1] if start else steps
                if any(step.name for step in idle):
                    yield _listed("no pixel changes", idle)
                if isinstance(start, Node):
                    yield self._node(start, compiler)
            self.form, run = after, rest

    def _program(self, program: Program, steps: list[Native], compiler: str) -> Iterator[str]:
        compiler = "numba" if needs_host(program) else compiler
        if len(program) > 1 and isinstance(program[0], Pass) and program[0].is_copy:
            program = program[1:]  # the copy only lays the image out for the kernels, where it runs at all
        listed = {id(step) for stage in program for step in stage.steps}
        opening = [step for step in steps if id(step) not in listed]
        for stage in program:
            title = f"fused: {_DECODING if self.encoded else ''}{_stage(stage, compiler)}"
            yield _listed(title, [*opening, *stage.steps])
            self.encoded, opening = False, []

    def _fused(self, run: Run) -> Fused:
        try:
            return run.fused(self.form)
        except TypeError:
            if not self.guessed:
                raise
            return run.fused(replace(self.form, kind=Kind.TENSOR, dtype=torch.float32))

    def _node(self, node: Node, compiler: str) -> str:
        if not node.branches and node.mixes:
            return _listed("mixes the batch and its labels, with one draw", [node.step])
        if isinstance(node.op, ToFile):
            return _listed("encoded on the CPU's threads", [node.step])
        if not node.branches:
            return _listed("by a library call, with our draw for each row", [node.step])
        how = "each row takes only its own branches" if isinstance(node.op, Choose) else "each row takes every branch"
        lines = [f"{node.step.name}: {'one choice for the whole batch' if node.mixes else how}"]
        for number, chain in enumerate(node.branches):
            text = "\n".join(_Walk(self.form, False, self.guessed).chain(chain, compiler)) or "nothing"
            lines.append(textwrap.indent(f"branch {number}: {text}", "     "))
        return "\n".join(lines)


def _stage(stage: Pass | Apply | Fork, compiler: str) -> str:
    if isinstance(stage, Pass):
        return f"one {compiler} pass from {_name(stage.source)} to {_name(stage.dtype)}"
    kernels = ", ".join(dict.fromkeys(_kernels([stage])))
    return f"{'a branch for each row, with ' if isinstance(stage, Fork) else ''}{compiler} kernels: {kernels or 'none'}"


def _kernels(program: Program) -> Iterator[str]:
    for stage in program:
        if not isinstance(stage, Pass):
            yield from _kernels(list(itertools.chain(*stage.branches)))
        if not isinstance(stage, Fork):
            yield "resample" if isinstance(stage, Pass) else stage.op.kernel


def _listed(title: str, steps: list[Native]) -> str:
    texts = [step.name if step.transform is None else repr(step.transform) for step in steps if step.name]
    shown = [textwrap.shorten(text, 110, placeholder=" ...") for text in texts]
    return "\n     ".join([title, *shown])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
