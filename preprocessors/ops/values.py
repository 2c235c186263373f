"""The distributions of an op's settings. Each turns uniform rolls in [0, 1) into values."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Between:
    low: float
    high: float

    def at(self, rolls: np.ndarray) -> np.ndarray:
        return self.low + (self.high - self.low) * rolls


@dataclass(frozen=True)
class AnyOf:
    """Equally likely values. One value is a constant."""

    values: tuple[float, ...]

    def at(self, rolls: np.ndarray) -> np.ndarray:
        return np.array(self.values, np.float64)[(rolls * len(self.values)).astype(np.int64)]


Value = Between | AnyOf
