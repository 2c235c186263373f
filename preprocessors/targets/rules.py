"""Users' own rules: how a kind of target follows a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from preprocessors.ops.base import Op
from preprocessors.ops.elastic import Elastic
from preprocessors.ops.geometry import Border, Pad
from preprocessors.ops.matrices import mapped
from preprocessors.ops.mixing import Mix
from preprocessors.ops.pixels import Fan
from preprocessors.ops.registered import Operation, check_signature
from preprocessors.targets.base import CANVASED, Size

BUILT_IN = (tv_tensors.BoundingBoxes, tv_tensors.Mask, tv_tensors.KeyPoints, tv_tensors.Image)
_RULES = "_tvprep_rules"  # on the user's class, so that they travel with it to other processes

Rule = Callable[[Any, "AppliedStep"], Any]


@dataclass(frozen=True)
class AppliedStep:
    """One step as one row took it, for hooks and rules.

    Args:
        name, transform, params: Its class name, the step itself and the row's draws.
        size, new_size: The height and width before and after.
        matrix: 3×3, or None for elastic warps and user code. `map(points)` applies it.
    """

    name: str
    transform: Any
    params: dict[str, Any]
    size: Size  # height and width before the step
    new_size: Size
    matrix: np.ndarray | None  # 3×3, from a point (x, y, 1) before the step to its place after. None if there is none.

    def map(self, points: Any) -> Any:
        """Where an array or tensor of points (..., 2) goes."""
        if self.matrix is None:
            raise ValueError(f"No matrix describes the step {self.name}. Register a rule for that step.")
        if isinstance(points, torch.Tensor):
            return torch.from_numpy(self.map(points.numpy(force=True))).to(points.device)
        points = np.asarray(points)
        moved = mapped(self.matrix[None], points.reshape(1, -1, 2)).reshape(points.shape)
        return moved.astype(points.dtype) if points.dtype.kind == "f" else moved


def rule(kind: type, *steps: Any, inverse: bool = False) -> Callable[[Rule], Rule]:
    """Register `function(target, step)`, which returns the target after that step.

    Args:
        kind: A tv_tensors class, or your own.
        steps: Operations or torchvision classes. With none, every step that has a matrix.
        inverse: The function undoes these operations.

    Notes:
        The rule for an `ExtraImage` or a heat map is registered for `tv_tensors.Image`.
    """
    if not isinstance(kind, type):
        raise TypeError(f"A rule is for a class, such as tv_tensors.BoundingBoxes, not for {kind!r}.")
    if strangers := [step for step in steps if not isinstance(step, Operation | type)]:
        raise TypeError(f"A rule's steps are registered operations or transform classes, not {strangers[0]!r}.")
    if (kind in BUILT_IN or inverse) and not (steps and all(isinstance(step, Operation) for step in steps)):
        raise ValueError("Name registered operations: this rule is built in for torchvision's transforms.")

    def register(function: Rule) -> Rule:
        check_signature(function, "target", "step")
        if kind not in BUILT_IN:
            own = dict.fromkeys([step for step in steps or [None] if not isinstance(step, Operation)], function)
            setattr(kind, _RULES, getattr(kind, _RULES, {}) | own)
        for step in steps:
            if isinstance(step, Operation):
                step.rules[kind, inverse] = function
        return function

    return register


class FullImage:
    """The kind of a further image that takes every step itself, and so needs no rule."""


def is_custom(kind: type) -> bool:
    """An unknown tv_tensor counts too, so that the lack of its rules is an error."""
    return hasattr(kind, _RULES) or (
        issubclass(kind, tv_tensors.TVTensor) and not issubclass(kind, (*BUILT_IN, tv_tensors.Video))
    )


def needs_rule(kind: type, transform: Any) -> bool:
    """Whether only a user's rule takes this kind of target through a step that moves pixels."""
    return kind is not FullImage and (kind not in BUILT_IN or isinstance(transform, Operation))


def find_rule(kind: type, transform: Any, has_matrix: bool, inverse: bool = False) -> Rule | None:
    if isinstance(transform, Operation):
        return next(
            (transform.rules[base, inverse] for base in kind.__mro__ if (base, inverse) in transform.rules), None
        )
    rules = getattr(kind, _RULES, {})
    return (None if inverse else rules.get(type(transform))) or (rules.get(None) if has_matrix else None)


def obstacle(op: Op, transform: Any, kind: type) -> str | None:
    """Why a kind of target cannot follow this op of `transform`, and the remedy. None if it can."""
    if isinstance(op, Fan | Mix):
        return "it makes or blends several pictures, which no one target fits. Use it without targets."
    if isinstance(op, Pad) and op.border != Border.CONSTANT and kind in CANVASED:
        return "its padding would repeat objects that have no target. Use padding_mode='constant'."
    if not op.moves or not needs_rule(kind, transform) or find_rule(kind, transform, not isinstance(op, Elastic)):
        return None
    step = transform.__name__ if isinstance(transform, Operation) else type(transform).__name__
    return f"it moves pixels and has no rule for them. Register one with @rule({kind.__name__}, {step})."
