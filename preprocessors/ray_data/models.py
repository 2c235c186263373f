"""Send a model to Ray's workers, and load it once in each."""

import inspect
import io
from collections.abc import Callable
from typing import Any

import cloudpickle
import ray
import torch

_KEPT = 2  # models that a worker holds on to: enough for two `predict` stages that Ray has fused
_loaded: dict[str, torch.nn.Module] = {}


def publish(model: Callable[..., Any]) -> ray.ObjectRef:
    """A snapshot of a module, or of a function that builds one, in the object store."""
    if not isinstance(model, torch.nn.Module) and not _takes_nothing(model):
        raise TypeError(
            f"model must be a torch.nn.Module, or a function that builds one and takes no arguments, not {model!r}."
        )
    buffer = io.BytesIO()
    try:
        torch.save(model, buffer, pickle_module=cloudpickle)  # so that weights on the driver's GPU load anywhere
    except Exception as error:
        raise TypeError(
            f"The model cannot be pickled, so it cannot be sent to Ray's workers: {error}. "
            "Pass a function that builds it there."
        ) from error
    return ray.put(buffer.getvalue())


def load(published: ray.ObjectRef, device: torch.device) -> torch.nn.Module:
    """The model outlives the task, so that tasks are as cheap as an actor without the seconds that one takes."""
    key = published.hex()
    model = _loaded.pop(key, None)
    if model is None:
        if len(_loaded) == _KEPT:
            del _loaded[next(iter(_loaded))]
        model = _build(published).to(device)
    _loaded[key] = model
    return model


def _build(published: ray.ObjectRef) -> torch.nn.Module:
    sent = torch.load(io.BytesIO(ray.get(published)), map_location="cpu", weights_only=False)
    model = sent if isinstance(sent, torch.nn.Module) else sent()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"The function passed as model returned a {type(model).__name__}, not a torch.nn.Module.")
    return model


def _takes_nothing(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True
