"""A plan as text."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace

import torch

from preprocessors.ops.base import Form, Kind
from preprocessors.pipeline.fuse import Fused, Pass, Unfused
from preprocessors.pipeline.plan import Plan

_RECEIVES = {Kind.PIL: "a PIL image", Kind.IMAGE: "a CHW tv_tensors.Image"}


def explain(plan: Plan, form: Form, encoded: bool, on_gpu: bool) -> str:
    source = "encoded images, decoded to" if encoded else "decoded images,"
    stages = [f"{number}. {text}" for number, text in enumerate(_stages(plan, form, encoded, on_gpu), start=1)]
    return "\n".join([f"Input: {source} {form.channels}-channel {_name(form.dtype)}", *stages, "Targets: images only"])


def _stages(plan: Plan, form: Form, encoded: bool, on_gpu: bool) -> Iterator[str]:
    each_row = sum(not step.batched for step in plan.calls)
    for run, steps in enumerate(plan.runs):
        if steps or run == 0:
            stages, form = _fused(plan, run, form)
            for stage in stages:
                if isinstance(stage, Unfused):
                    yield _listed("torchvision's own function, as no kernel has this dtype", stage)
                for fused in stage if isinstance(stage, list) else ():
                    yield _pass(fused, "Triton" if on_gpu and run >= each_row else "numba", encoded)
                    encoded = False
        if run < len(plan.calls):
            step = plan.calls[run]
            receives = "an NCHW tensor" if step.batched else _RECEIVES.get(form.kind, "a CHW tensor")
            if run and not steps:
                receives = "what the step before returns"
            yield f"as written: {step.name}, because {step.reason}. It receives {receives}."


def _fused(plan: Plan, run: int, form: Form) -> Fused:
    """User code is taken to keep the form, unless the next steps show that it makes floats."""
    try:
        return plan.fused(run, form, True)
    except TypeError:
        if run == 0:
            raise
        return plan.fused(run, replace(form, kind=Kind.TENSOR, dtype=torch.float32), True)


def _pass(fused: Pass, compiler: str, decodes: bool) -> str:
    decoding = "decode the region needed, then " if decodes else ""
    return _listed(f"fused: {decoding}one {compiler} pass from {_name(fused.source)} to {_name(fused.dtype)}", fused)


def _listed(title: str, stage: Pass | Unfused) -> str:
    shown = [textwrap.shorten(repr(step.transform), 110, placeholder=" ...") for step, _ in stage.steps if step.name]
    return "\n     ".join([title, *shown])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
