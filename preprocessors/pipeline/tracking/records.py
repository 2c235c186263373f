"""A row's parameters as plain values, and those values as parameters again.

A record is {"size": [height, width], "steps": [...]}. Each step is {"step": its place, "params": {...}}, with the
"size" before it if it moves pixels, or else {"step": its name, "as_written": True}.
"""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from preprocessors.errors import BadImage
from preprocessors.ops.base import Op
from preprocessors.ops.pixels import Fan
from preprocessors.targets.base import Size

Record = dict[str, Any]

_SAME_TRANSFORM = "Use the parameters that this transform returned for it."


def entry(place: str, op: Op, size: Size, params: list[Any]) -> Record | None:
    """None for an op with nothing to say."""
    if not (params or op.moves or isinstance(op, Fan)):
        return None
    return {"step": place, **({"size": list(size)} if op.moves else {}), "params": op.named(params)}


def call_entry(name: str) -> Record:
    return {"step": name, "as_written": True}


def loaded(record: Any) -> Record:
    """From itself or its JSON."""
    return json.loads(record) if isinstance(record, str | bytes) else record


def in_view(records: Iterable[Any], view: str) -> list[Any]:
    """Where there are several views, each row has a dict of records."""
    return [dict(loaded(record) or {}).get(view) for record in records]


def steps_of(record: Any) -> list[Record]:
    record = loaded(record)
    steps = record.get("steps") if isinstance(record, dict) and _is_size(record.get("size")) else None
    if not isinstance(steps, list) or not all(isinstance(step, dict) and "step" in step for step in steps):
        raise TypeError(f"Parameters must be as return_params=True gives them, one dict for each row, not {record!r}.")
    return steps


def restored(step: Record | None, place: str, op: Op, size: np.ndarray, like: np.ndarray) -> np.ndarray:
    """One row of parameters, with the length and dtype of `like`, that is safe for an image of this size."""
    if step is None:
        if like.size:
            raise BadImage(f"The parameters have nothing for the step {place}. {_SAME_TRANSFORM}")
        return like
    if op.moves and step.get("size") != size.tolist():
        raise BadImage(f"{place} was drawn for an image of {step.get('size')}, not {size.tolist()}. {_SAME_TRANSFORM}")
    params = op.unnamed(step.get("params"), like)
    if params is None or not op.allows(size[None], params[None])[0]:
        raise BadImage(f"{place} cannot take {step.get('params')} on an image of {size.tolist()}. {_SAME_TRANSFORM}")
    return params


def check_all_used(left_over: dict[str, Record]) -> None:
    if moving := [place for place, step in left_over.items() if "size" in step]:
        raise BadImage(f"The parameters move pixels in {moving[0]}, which this transform lacks. {_SAME_TRANSFORM}")


def _is_size(size: Any) -> bool:
    return isinstance(size, list) and len(size) == 2 and all(isinstance(side, int) and side > 0 for side in size)
