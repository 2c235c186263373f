"""What a model returns for a batch, as Arrow columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from preprocessors.pipeline.rows.user_code import describe
from preprocessors.targets.predictions import ALONE
from tensor_extension import to_arrow


def as_columns(output: Any, count: int) -> dict[str, pa.Array]:
    return {name: _column(name, values, count) for name, values in by_name(output).items()}


def chosen(output: Any, names: Sequence[str]) -> dict[str, Any]:
    outputs = by_name(output)
    if missing := [name for name in names if name not in outputs]:
        got = f"only {list(outputs)}" if outputs.get(ALONE) is not output else f"{describe(output)}, which has no names"
        raise ValueError(f"outputs= names {missing[0]!r}, and the model returned {got}.")
    return {name: outputs[name] for name in names}


def by_name(output: Any) -> dict[str, Any]:
    """A dict or a list of dicts gives a column for each key. Anything else is the column "prediction"."""
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        output = output._asdict()
    elif isinstance(output, list) and output and all(isinstance(row, Mapping) for row in output):
        keys = dict.fromkeys(key for row in output for key in row)
        output = {key: [row.get(key) for row in output] for key in keys}
    if not isinstance(output, Mapping):
        return {ALONE: output}
    return {str(name): values for name, values in output.items() if values is not None}


def check_count(name: str, values: Any, count: int) -> None:
    is_array = isinstance(values, np.ndarray | torch.Tensor) and values.ndim
    length = len(values) if isinstance(values, list) or is_array else 0
    if length != count:
        got = f"a list of {length}" if isinstance(values, list) else describe(values)
        raise ValueError(
            f"The model received {count} rows and returned {got} as {name!r}. It must return a tensor or a list "
            "with one entry for each row, a dict of those, or a list of dicts. To keep only some keys, pass outputs=."
        )


def _column(name: str, values: Any, count: int) -> pa.Array:
    values = _on_host(values)
    check_count(name, values, count)
    if isinstance(values, np.ndarray):
        return pa.array(values) if values.ndim == 1 else to_arrow(values)
    rows = [_on_host(row) for row in values]
    if any(isinstance(row, np.ndarray) and row.ndim for row in rows):
        return to_arrow(rows, ragged=True)  # even if these happen to match, so that every block has one type
    return pa.array([row[()] if isinstance(row, np.ndarray) else row for row in rows])


def _on_host(value: Any) -> Any:
    """A copy, because a model may write its next result into the same memory, and a view would hold all of it."""
    if isinstance(value, torch.Tensor):
        dtype = torch.float32 if value.dtype == torch.bfloat16 else value.dtype
        return value.to("cpu", dtype, copy=True).numpy(force=True)
    return value.copy() if isinstance(value, np.ndarray) else value
