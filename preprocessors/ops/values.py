"""The distributions of an op's settings. Each turns uniform rolls in [0, 1) into values."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Between:
    low: float
    high: float

    @property
    def extremes(self) -> tuple[float, ...]:
        return self.low, self.high

    def at(self, rolls: np.ndarray) -> np.ndarray:
        return self.low + (self.high - self.low) * rolls


@dataclass(frozen=True)
class AnyOf:
    """Equally likely values. One value is a constant."""

    values: tuple[float, ...]

    @property
    def extremes(self) -> tuple[float, ...]:
        return self.values

    def at(self, rolls: np.ndarray) -> np.ndarray:
        return np.array(self.values, np.float64)[(rolls * len(self.values)).astype(np.int64)]


Value = Between | AnyOf


def need_within(value: Value, least: float, most: float, name: str) -> None:
    for end in value.extremes:
        if not (least <= end <= most and abs(end) < np.inf):
            raise ValueError(f"{name} must be finite and from {least} to {most}, not {end}.")
