"""Check what a caller passes, and name it in errors."""

import difflib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import PIL.Image
import torch

from preprocessors.files import shown
from preprocessors.pipeline.rows.samples import FILES
from preprocessors.pipeline.rows.user_code import describe

Function = TypeVar("Function", bound=Callable[..., Any])


def explains_keywords(**remedies: str) -> Callable[[Function], Function]:
    """Refuse an unknown keyword with its remedy, which is by default the nearest known one."""

    def decorate(function: Function) -> Function:
        known, name = inspect.signature(function).parameters, function.__qualname__.removesuffix(".__init__")

        @functools.wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            for keyword in keywords:
                if keyword not in known:
                    nearest = difflib.get_close_matches(keyword, known, 1, 0.75)
                    guess = f"Did you mean {nearest[0]}=?" if nearest else f"help({name}) lists its options."
                    raise TypeError(f"{name} has no option {keyword!r}. {remedies.get(keyword, guess)}")
            return function(*arguments, **keywords)

        return cast(Function, checked)

    return decorate


def check_choice(option: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_count(option: str, value: Any) -> None:
    if value is not None and (not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1):
        raise ValueError(f"{option} must be a positive integer, not {value!r}.")


def check_one_each(name: str, values: Any, samples: Any) -> None:
    if values is not None and len(values) != len(samples):
        raise ValueError(f"There are {len(values)} {name}s for {len(samples)} samples. Give one {name} for each.")


def check_is_batch(samples: Any) -> None:
    if isinstance(samples, torch.Tensor):
        single = samples.ndim < 4
    elif isinstance(samples, np.ndarray) and samples.dtype.kind in "biuf":
        single = samples.ndim < 3 or (samples.ndim == 3 and min(samples.shape[0], samples.shape[2]) <= 4)
    else:
        single = isinstance(samples, (*FILES, PIL.Image.Image, dict))
    if single:
        raise TypeError(f"A Pipeline takes a batch, and got {describe(samples)}. Pass a list: pipe([image]).")


def as_labels(labels: Any, count: int) -> torch.Tensor:
    if not isinstance(labels, torch.Tensor):
        values = np.array(list(labels) or np.zeros(0, np.int64))
        if values.dtype.kind not in "iuf" or np.isnan(values).any():
            raise ValueError("Labels must be numbers, with none missing. Encode class names first, and fill in nulls.")
        labels = torch.from_numpy(values)
    if len(labels) != count:
        raise ValueError(f"There are {len(labels)} labels for {count} samples. Give one label for each.")
    return labels


def name_row(name: str, sample: Any) -> str:
    """`name`, with the row's file if it has one."""
    path = sample if isinstance(sample, str | os.PathLike) else getattr(sample, "filename", None)
    return f"{name} ({shown(path)})" if path else name
