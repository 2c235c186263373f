"""Send a model to Ray's workers, and load it once in each."""

import functools
import inspect
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import ray
import torch

from preprocessors.pipeline.rows.references import reachable

_KEPT = 2  # models that a worker holds on to: enough for two `predict` stages that Ray has fused


class Model(NamedTuple):
    call: Callable[..., Any]
    modules: list[torch.nn.Module]  # `call` itself, or those that it holds, as a method or a closure does

    def __call__(self, *inputs: Any) -> Any:
        for module in self.modules:
            module.eval()
        with torch.inference_mode():
            return self.call(*inputs)


_loaded: dict[str, Model] = {}


def publish(model: Callable[..., Any], inputs: list[str]) -> ray.ObjectRef:
    """A snapshot of a model of these columns, or of a function that builds one, in the object store."""
    sent, buffer = (model, _is_builder(model, inputs)), io.BytesIO()
    try:
        torch.save(sent, buffer, pickle_module=cloudpickle)  # so that weights on the driver's GPU load anywhere
    except Exception as error:
        raise TypeError(
            f"The model cannot be pickled, so it cannot be sent to Ray's workers: {error}. "
            "Pass a function that builds it there."
        ) from error
    return ray.put(buffer.getvalue())


def load(published: ray.ObjectRef, device: torch.device) -> Model:
    """The model outlives the task, so that tasks are as cheap as an actor without the seconds that one takes."""
    key = published.hex()
    model = _loaded.pop(key, None)
    if model is None:
        while len(_loaded) >= _KEPT:
            del _loaded[next(iter(_loaded))]
        model = _build(published, device)
    _loaded[key] = model
    return model


def _build(published: ray.ObjectRef, device: torch.device) -> Model:
    sent, is_builder = torch.load(io.BytesIO(ray.get(published)), map_location="cpu", weights_only=False)
    model = sent() if is_builder else sent
    if not callable(model):
        raise TypeError(
            f"The function passed as model takes no arguments, so it is to build one. It returned {type(model)}, "
            "which cannot be called."
        )
    return Model(model, [module.to(device) for module in _modules_in(model)])


def _modules_in(model: Callable[..., Any]) -> list[torch.nn.Module]:
    if isinstance(model, torch.nn.Module):
        return [model]
    found = [value for value, _ in reachable([model]) if issubclass(type(value), torch.nn.Module)]
    inner = {id(child) for module in found for child in module.children()}
    return [module for module in found if id(module) not in inner]


def _is_builder(model: Any, inputs: list[str]) -> bool:
    if not callable(model):
        raise TypeError(f"model must be a callable on a batch, or a function that builds one, not {model!r}.")
    if isinstance(model, torch.nn.Module):
        return False
    try:
        signature = inspect.signature(model)
    except ValueError:  # compiled code, such as torch.flatten
        return False
    builds, runs = _accepts(signature, 0), _accepts(signature, len(inputs)) and not isinstance(model, type)
    if builds and runs and not isinstance(model, functools.partial):
        raise TypeError(
            f"{model!r} can be called with a batch or without, so it may be the model or a function that builds it. "
            "Pass `lambda batch: model(batch)` for the first, or `lambda: model()` for the second."
        )
    if not builds and not runs:
        raise TypeError(
            f"{model!r} takes {signature}. It must take an argument for each of the columns {inputs}, "
            "or none if it builds the model."
        )
    return builds


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
