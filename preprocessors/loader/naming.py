"""What a batch's results are called, and what their draws depend on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Naming:
    """The options of a `TorchVisionPreprocessor` that a Loader must follow to give the same pixels."""

    pairs: tuple[tuple[str, str], ...] = ()  # a column, and where its result goes; by default to the same name
    id_column: str | None = None
    epoch: int | None = None
    unwraps: bool = True  # whether nested results are to come as users get them

    def ids(self, rows: np.ndarray, columns: Mapping[str, Any]) -> Any:
        return rows if self.id_column in (None, "row_id") else columns[self.id_column]

    def epoch_or(self, epoch: int) -> int:
        return epoch if self.epoch is None else self.epoch
