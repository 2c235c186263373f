"""Tell, without running it, whether a preprocessor augments."""

import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from ray.data import Preprocessor
from ray.data.preprocessors import TorchVisionPreprocessor as RaysPreprocessor
from torchvision.transforms import v2

from preprocessors.loader.generators import GENERATORS
from preprocessors.ops.lower import LOWERINGS, Call, Step, lower
from preprocessors.pipeline.planning.plan import names_in
from preprocessors.ray_data.chains import members_of
from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor

_DRAWS = re.compile(r"^rand|^Random|_random|Augment|^(uniform_?|normal_?|bernoulli_?|multinomial|shuffle|default_rng)$")
_METHODS = ("__call__", "forward", "transform", "make_params")
_DEPTH = 5


def random_step(preprocessor: Preprocessor) -> str | None:
    """The name of the first step that draws, if one does."""
    return next((name for member in members_of(preprocessor) for name in _random_steps(member)), None)


def _random_steps(member: Preprocessor) -> Iterator[str]:
    if isinstance(member, TorchVisionPreprocessor):
        pipeline = member.stages.views.pipeline
        yield from (step.name for step in pipeline.plan().steps if _is_random(step, _DEPTH))
        if _seems_to_draw(pipeline.hook, _DEPTH):
            yield "hook"
    elif isinstance(member, RaysPreprocessor):
        yield from (step.name for step in lower(member.torchvision_transform) if _is_random(step, _DEPTH))


def _is_random(step: Step, depth: int) -> bool:
    if isinstance(step, Call):
        return _seems_to_draw(step.transform, depth)
    inner = (step for op in step.ops for branch in getattr(op, "branches", ()) for step in branch)
    return any(op.random for op in step.ops) or any(_is_random(step, depth) for step in inner)


def _seems_to_draw(value: Any, depth: int) -> bool:
    """User code is judged by the names in it, and by the functions and objects that it holds."""
    if isinstance(value, GENERATORS):
        return True
    if not depth or inspect.ismodule(value) or isinstance(value, type):
        return False
    if type(value) in LOWERINGS and not any(isinstance(step, Call) for step in lower(value)):
        return any(_is_random(step, depth - 1) for step in lower(value))
    names, held = _contents(value)
    return any(map(_DRAWS.search, names)) or any(_seems_to_draw(inner, depth - 1) for inner in held)


def _contents(value: Any) -> tuple[Iterable[str], Iterable[Any]]:
    if isinstance(value, list | tuple | dict):
        return (), value.values() if isinstance(value, dict) else value
    if isinstance(value, functools.partial):
        return (), [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return (), [value.__func__, value.__self__]
    if inspect.isfunction(value):
        if (value.__module__ or "").startswith(("torch.", "torchvision.transforms.functional", "numpy.")):
            return [value.__name__], ()
        names, closure = sorted(names_in(value.__code__)), inspect.getclosurevars(value).nonlocals
        return names, [*closure.values(), *(value.__globals__.get(name) for name in names)]
    if not callable(value):
        return (), ()
    classes = [cls for cls in type(value).__mro__ if cls not in (torch.nn.Module, v2.Transform)]
    methods = [vars(cls).get(name) for cls in classes for name in _METHODS]
    names = [getattr(value, "__name__", ""), *(cls.__name__ for cls in classes)]
    return names, [*methods, *getattr(value, "__dict__", {}).values()]
