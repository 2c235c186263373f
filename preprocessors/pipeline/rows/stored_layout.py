"""Programs written for Ray's own class open with a function that expects the cell as it is stored."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from preprocessors.frontends import is_bare_function
from preprocessors.frontends.adapters import Adapter
from preprocessors.ops.steps import Call
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.rows import user_code
from preprocessors.pipeline.rows.groups import Group
from preprocessors.pipeline.rows.samples import is_channels_last, regroup


def applies(plan: Plan, cells: Any, layout: str | None, callable_layout: str | None) -> bool:
    first = plan.steps[0] if plan.steps and not plan.views and callable_layout != "CHW" else None
    if not isinstance(first, Call) or isinstance(first.transform, Adapter):
        return False
    if not (callable_layout or is_bare_function(first.transform)):
        return False
    present = [cell for cell in cells if cell is not None]
    converts = plan.conversion is not None or callable_layout is not None
    return all(isinstance(cell, np.ndarray) for cell in present) and any(
        cell.ndim != 3 or is_channels_last(cell.shape, layout, converts) for cell in present
    )


def run_first(plan: Plan, cells: Any, name: Callable[[int], str], callable_layout: str | None) -> list[Group]:
    """Run the first step as Ray's class would, and return the sources for the other steps."""
    step, rows = plan.calls[0], [row for row, cell in enumerate(cells) if cell is not None]

    def as_ray_does(cell: np.ndarray) -> Any:
        try:
            return step.transform(torch.from_numpy(np.array(cell)))
        except TypeError:  # such as from a ToTensor inside it
            return step.transform(np.array(cell))

    if step.batched:
        batch = [cells[row] for row in rows]
        alike = len({(cell.shape, cell.dtype) for cell in batch}) == 1
        results = list(user_code.call_on_batch(step, np.stack(batch) if alike else batch, as_ray_does))
    else:
        results = [user_code.call(step.name, as_ray_does, cells[row], name, row) for row in rows]
    for i, row in enumerate(rows):
        if _is_still_channels_last(results[i], cells[row]):
            # Before ToTensor an image is never CHW, so there the function cannot have expected that.
            if callable_layout is None and not plan.from_pil:
                raise ValueError(
                    f"The function {step.name} received a channels-last image and returned "
                    f"{user_code.describe(results[i])}, so nobody can tell which layout it expects. "
                    "Pass callable_layout='HWC' or callable_layout='CHW'."
                )
            results[i] = np.asarray(results[i])
        elif plan.after_first_step.steps and isinstance(results[i], torch.Tensor) and results[i].ndim == 2:
            results[i] = results[i].numpy()
    # With no step left, anything but an image keeps the shape that the function gave it.
    images = plan.after_first_step.steps or all(isinstance(each, np.ndarray) and each.ndim == 3 for each in results)
    opened = Group(np.array(rows), results, None)
    return regroup(opened) if images else [opened]


def _is_still_channels_last(result: Any, cell: np.ndarray) -> bool:
    shape = tuple(result.shape) if isinstance(result, torch.Tensor | np.ndarray) else ()
    if len(shape) != 3 or cell.ndim != 3:
        return False
    if (shape[0] <= 4) != (shape[2] <= 4):
        return shape[2] <= 4
    return shape == cell.shape != (cell.shape[2], *cell.shape[:2])
