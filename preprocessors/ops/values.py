"""The distributions of an op's settings. Each turns uniform rolls in [0, 1) into values."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from preprocessors.ops.base import Op
from preprocessors.ops.rng import RowRng


class Value(ABC):
    @property
    @abstractmethod
    def extremes(self) -> tuple[float, ...]: ...

    @abstractmethod
    def at(self, rolls: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Between(Value):
    low: float
    high: float

    @property
    def extremes(self) -> tuple[float, ...]:
        return self.low, self.high

    def at(self, rolls: np.ndarray) -> np.ndarray:
        return self.low + (self.high - self.low) * rolls


@dataclass(frozen=True)
class AnyOf(Value):
    """Equally likely values. One value is a constant."""

    values: tuple[float, ...]

    @property
    def extremes(self) -> tuple[float, ...]:
        return self.values

    def at(self, rolls: np.ndarray) -> np.ndarray:
        return np.array(self.values, np.float64)[(rolls * len(self.values)).astype(np.int64)]


class OutOfRange(ValueError):
    """Raised by an op, which does not know the transform that it comes from."""


class OneValue(Op):
    """An op whose only parameter is drawn from `value`."""

    random = True
    value: Value

    def __post_init__(self) -> None:
        (least, most), name = self.param_limits, f"{type(self).__name__.lower()} {self.param_names[0]}"
        for end in self.value.extremes:
            if not least <= end <= most:
                raise OutOfRange(f"The {name} must be from {least} to {most}, not {end}.")

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return self.value.at(rng.uniform(1))
