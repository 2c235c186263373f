"""Run a user's module on the batch's device, and leave their own object where it is."""

import copy
import threading
import weakref
from typing import Any

import torch

_SETTINGS = (bool, int, float, str, tuple, type(None))
_copies: "weakref.WeakKeyDictionary[Any, dict[torch.device, tuple[Any, Any]]]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def placed(transform: Any, device: torch.device) -> Any:
    """`transform`, or a copy on `device` if it is a module with tensors elsewhere. Edits make a new copy."""
    if not isinstance(transform, torch.nn.Module) or device.type == "cpu":
        return transform
    tensors = [*transform.parameters(), *transform.buffers()]
    if all(tensor.device == device for tensor in tensors):
        return transform
    state = (
        [(id(tensor), tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in tensors],
        [(id(module), _settings(module)) for module in transform.modules()],
    )
    with _lock:
        copies = _copies.setdefault(transform, {})
        if device not in copies or copies[device][0] != state:
            copies[device] = state, copy.deepcopy(transform).to(device)
        return copies[device][1]


def _settings(module: torch.nn.Module) -> str:
    return repr([(key, value) for key, value in vars(module).items() if isinstance(value, _SETTINGS)])
