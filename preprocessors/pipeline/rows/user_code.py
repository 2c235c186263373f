"""Call the steps that run as written, with what each expects."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch.utils._pytree import tree_leaves

from preprocessors import timing
from preprocessors.frontends.adapters import Adapter
from preprocessors.ops.base import Kind
from preprocessors.ops.rng import digest
from preprocessors.ops.steps import Call
from preprocessors.pipeline.rows.fast_blur import fast_blur


def hand_over(image: torch.Tensor, kind: Kind) -> Any:
    """An image of ours as the type that user code receives."""
    if kind is Kind.PIL:
        image = image[:1] if image.dtype == torch.uint16 else image  # only grey has 16 bits in Pillow
        return PIL.Image.fromarray((image[0] if len(image) == 1 else image.permute(1, 2, 0)).cpu().numpy())
    return kind.value(image) if kind in (Kind.IMAGE, Kind.VIDEO) else image


def handing_over_to(step: Call) -> Callable[[torch.Tensor, Kind], Any]:
    takes_tensors = isinstance(step.transform, Adapter) and not step.transform.takes_pil
    return (lambda image, _: image) if takes_tensors else hand_over


def row_seeds(step: Call, calls: list[Call], keys: np.ndarray) -> Callable[[int], int]:
    """For an adapter among a plan's `calls`, by position in the batch."""
    return lambda row: digest(int(keys[row]), next(i for i, each in enumerate(calls) if each is step)) % 2**64


def call_step(
    step: Call, values: list[Any], name_row: Callable[[int], str], rows: np.ndarray, seed_of: Callable[[int], int]
) -> list[Any]:
    if not (isinstance(step.transform, Adapter) and step.transform.draws):
        return call_on_rows(step.name, step.transform, values, name_row, rows)
    return [
        call(step.name, functools.partial(step.transform, seed=seed_of(row)), value, name_row, row)
        for row, value in zip(rows.tolist(), values, strict=True)
    ]


def call(name: str, function: Callable[[Any], Any], value: Any, name_row: Callable[[int], str], row: int) -> Any:
    """The user's own exception passes through, with a note on where it arose."""
    try:
        with timing.stage(timing.USER_CODE), fast_blur():
            return function(value)
    except Exception as error:
        error.add_note(f"{name_row(row)}: raised in the step {name}, which received {describe(value)}.")
        if any(isinstance(leaf, PIL.Image.Image) for leaf in tree_leaves(value)):
            error.add_note(f"If {name} expects a tensor, put v2.ToImage() before it.")
        raise


def call_on_rows(
    name: str, function: Callable[[Any], Any], values: Any, name_row: Callable[[int], str], rows: np.ndarray
) -> list[Any]:
    return [call(name, function, value, name_row, row) for row, value in zip(rows.tolist(), values, strict=True)]


def check_is_batch(name: str, batch: Any) -> None:
    if isinstance(batch, list):
        kinds = list(dict.fromkeys(map(describe, batch)))
        if other := next((describe(row) for row in batch if not isinstance(row, torch.Tensor | np.ndarray)), None):
            raise ValueError(
                f"The step {name} needs one batch, but a row is {other}. "
                "End `transform` with a step that makes one tensor of each row, such as torch.stack after FiveCrop."
            )
        raise ValueError(
            f"The step {name} needs one batch, but the rows differ: {', '.join(kinds[:3])}. "
            "Resize or crop them to one size first, or run the step on each row."
        )


def call_on_batch(step: Call, batch: Any, function: Callable[[Any], Any] | None = None) -> Any:
    check_is_batch(step.name, batch)
    result = call(
        step.name, step.transform if function is None else function, batch, "A batch of {} rows".format, len(batch)
    )
    if not isinstance(result, torch.Tensor | np.ndarray) or result.shape[:1] != batch.shape[:1]:
        raise ValueError(
            f"The step {step.name} received {len(batch)} rows and returned {describe(result)}. "
            "It must return a tensor with one entry for each row."
        )
    return result


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"a {type(value).__name__} of {str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    if type(value) is tuple and value:
        return f"a tuple that starts with {describe(value[0])}"
    return "a PIL image" if isinstance(value, PIL.Image.Image) else f"a {type(value).__name__}"
