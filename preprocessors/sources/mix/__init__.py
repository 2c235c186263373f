"""Several sources as one, which draws from each by its weight."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from preprocessors import files


@dataclass(frozen=True)
class Mix:
    sources: tuple[Any, ...]
    weights: tuple[float, ...]  # which add up to 1


def mix(sources: Sequence[Any], weights: Sequence[float]) -> Mix:
    """A source that draws from `sources` in proportion to `weights`.

    Notes:
        An epoch lasts until each source has given all its rows. Those that run out before then start again, with new
        draws. A column that some sources lack has None in their rows. They must have the same targets, and the same
        class names or else `classes=`. With an iterable among them, the mix is an iterable too.
    """
    if not isinstance(sources, list | tuple) or len(sources) != len(weights):
        raise ValueError("mix takes a list of sources and a weight for each: mix([web, curated], [0.8, 0.2]).")
    if (ray_data := sys.modules.get("ray.data")) and any(isinstance(source, ray_data.Dataset) for source in sources):
        raise TypeError("mix takes no Ray Dataset. Pass what it was read from, or use Ray's own Dataset.mix.")
    numbers = [float(weight) if isinstance(weight, Real) else math.nan for weight in weights]
    if not all(0 <= number < math.inf for number in numbers) or not any(numbers):
        raise ValueError(f"The weights must be finite and not negative, and one above zero, not {list(weights)}.")
    used: list[tuple[Any, float]] = []
    for source, number in zip(sources, numbers, strict=True):
        inner = source if isinstance(source, Mix) else Mix((_settled(source),), (1,))
        used += [
            (own, weight * number / sum(numbers))
            for own, weight in zip(inner.sources, inner.weights, strict=True)
            if number
        ]
    return Mix(*map(tuple, zip(*used, strict=True)))


def _settled(source: Any) -> Any:
    """Workers have another working directory, and a URI's secrets are to stay out of messages."""
    return files.absolute(files.mount(source, None)) if isinstance(source, str | os.PathLike) else source
