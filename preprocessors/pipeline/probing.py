"""Time the steps that run as written, and find what could replace them.

They run in a forked process, so that neither they, nor what they refer to, nor any generator keeps a trace of it.
"""

import copy
import io
import signal
import statistics
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torchvision.transforms import v2

from preprocessors.forking import in_forked_process
from preprocessors.frontends.registry import LOWERINGS, SEQUENCES, adapted, lower
from preprocessors.ops.base import Form
from preprocessors.ops.steps import Call, Native, Step
from preprocessors.pipeline.equivalents import equivalent
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.rows import generators, user_code
from preprocessors.pipeline.rows.references import is_compiled, reachable

_SIZES = (375, 500), (400, 300)  # as of ImageNet's photos; a resize shows its rule only on two shapes
_CALLS, _SECONDS = 40, 1.0  # the most for a step
_PATIENCE = 60  # seconds for all
_BATCH = 8


class Finding(NamedTuple):
    step: str
    milliseconds: float | None  # for one image; None if it could not be run
    equivalent: str | None  # code
    advice: str

    def __str__(self) -> str:
        time = "not timed." if self.milliseconds is None else f"{self.milliseconds:.3g} ms."
        return f"{self.step}: {time} {self.advice}".strip()


def probe(plan: Plan, form: Form, images: Sequence[torch.Tensor] = ()) -> list[Finding]:
    """A finding for each step that runs as written, on CHW `images` of this form, or on drawn ones."""
    if not plan.calls:
        return []

    def work() -> list[Finding]:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PATIENCE)
        sys.stdout = sys.stderr = io.StringIO()
        generators.seed_generators(0)
        findings: list[Finding] = []
        for view in plan.views.values() or [plan]:
            kind = view.opening_form(form).kind
            _walk(view.steps, [user_code.hand_over(image, kind) for image in images or _drawn(form)], findings)
        return findings

    return in_forked_process(work) or [Finding(call.name, None, None, "") for call in plan.calls]


def _walk(steps: Sequence[Step], images: list[Any], findings: list[Finding]) -> list[Any]:
    """The images after the steps, or none after a step that fails."""
    for step in steps:
        if isinstance(step, Call):
            finding, images = _probed(step, images)
            findings.append(finding)
            continue
        for branch in (branch for op in step.ops for branch in getattr(op, "branches", ())):
            if any(_has_calls(branch)):
                _walk(branch, images, findings)
        try:
            images = [adapted(step.transform)(copy.deepcopy(image)) for image in images]
        except Exception:  # such as one that needs labels or boxes, and keeps the image's type
            continue
    return images


def _has_calls(steps: Sequence[Step]) -> Iterator[bool]:
    for step in steps:
        ops = step.ops if isinstance(step, Native) else ()
        yield isinstance(step, Call) or any(any(_has_calls(each)) for op in ops for each in getattr(op, "branches", ()))


def _probed(step: Call, images: list[Any]) -> tuple[Finding, list[Any]]:
    if not images:
        return Finding(step.name, None, None, "A step before it fails on the probe images."), []
    calls: list[tuple[Any, Any]] = []
    seconds: list[float] = []
    try:
        while len(calls) < _CALLS and (len(calls) < 2 * len(images) or sum(seconds) < _SECONDS):
            image = images[len(calls) % len(images)]
            image = v2.functional.to_image(image).as_subclass(torch.Tensor) if step.batched else image
            given = image.repeat(_BATCH, *[1] * image.ndim) if step.batched else copy.deepcopy(image)
            start = time.perf_counter()
            result = step.transform(given)
            seconds.append((time.perf_counter() - start) / (_BATCH if step.batched else 1))
            calls.append((image, result[0] if step.batched else result))
    except Exception as error:
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 100)
        return Finding(step.name, None, None, f"On {user_code.describe(image)} it raises {cause}"), []
    code = equivalent(calls)
    advice = f"On the probe images it acts like {code}, which has a kernel." if code else _by_class(step.transform)
    mean = statistics.mean(seconds[1:])  # the first may import or compile
    return Finding(step.name, 1000 * mean, code, advice), [result for _, result in calls[: len(images)]]


def _by_class(transform: Any) -> str:
    if base := next((base for base in type(transform).__mro__[1:] if base in LOWERINGS), None):
        return f"Its base class {base.__name__} has a kernel. Use that, and make your change a step of its own."
    held = [value for value, _ in reachable([transform]) if value is not transform]
    own = [value for value in held if type(value) in SEQUENCES or type(value) in LOWERINGS]
    if not any(map(is_compiled, own)) and any(isinstance(step, Native) for each in own for step in lower(each)):
        return "It holds transforms that have kernels. Put compile() around those."
    return ""


def _drawn(form: Form) -> list[torch.Tensor]:
    """Colourful, with edges at several scales, and short of black and white so that autocontrast shows."""
    rng, images = np.random.default_rng(0), []
    for height, width in _SIZES:
        planes = np.full((form.channels, height, width), 10.0)
        for plane in planes:
            for cell, share in ((60, 150), (8, 65), (2, 20)):
                coarse = PIL.Image.fromarray(share * rng.random((height // cell, width // cell), np.float32))
                plane += np.asarray(coarse.resize((width, height), PIL.Image.Resampling.NEAREST))
        image = torch.from_numpy(planes.astype(np.uint8))
        images.append(v2.functional.to_dtype(image, form.dtype, scale=form.dtype.is_floating_point))
    return images
