"""What a pipeline gives to the interfaces that are built on it."""

from typing import Any, NamedTuple

import numpy as np
import torch

from preprocessors.errors import BadRow
from preprocessors.pipeline.rows.collation import pick


class Result(NamedTuple):
    images: Any  # one tensor, or a list where the rows differ; for several views, a dict of those
    kept: np.ndarray  # the position in the batch of each of them
    bad: list[BadRow]
    labels: torch.Tensor | None = None  # of the rows kept, where they were given
    # For each row kept, where they were asked for. With several views, `targets` is a dict of such lists.
    targets: Any = None  # a dict by name, with None for the image
    params: list[Any] | None = None

    def only(self, positions: np.ndarray | None) -> Any:
        """The images at these positions in the batch, which are among those kept. None means all."""
        return self.images if positions is None else pick(self.images, self.kept, positions)
