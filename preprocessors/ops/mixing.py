"""MixUp and CutMix: one draw for the batch, which mixes each row and its label with the one before."""

import math

import numpy as np
import torch

from preprocessors.ops.base import Op
from preprocessors.ops.rng import RowRng

_ROW_BY_ROW_BYTES = 1 << 16  # from here on, a second copy of the batch costs more than a loop


class Mix(Op):
    """Takes the batch as a whole, through `mix`. So does any choice that holds it."""

    random = True
    param_names = ("seed",)
    param_limits = 0, 2**53
    alpha: float
    classes: int | None

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        return (rng.uniform(1) * 2**53).astype(np.int64)

    def mix(self, batch: torch.Tensor, labels: torch.Tensor, seed: int) -> torch.Tensor:
        """Change `batch` in place, and return the mixed labels."""
        generator = np.random.default_rng(seed)
        kept = self._mix_images(batch, float(generator.beta(self.alpha, self.alpha)), generator)
        return labels.lerp(labels.roll(1, 0), 1 - kept)

    def _mix_images(self, batch: torch.Tensor, share: float, generator: np.random.Generator) -> float:
        """Returns the share of each row that was really kept."""
        raise NotImplementedError

    def probabilities(self, labels: torch.Tensor) -> torch.Tensor:
        """The labels as `mix` takes them: a probability for each class."""
        if labels.ndim == 2 and self.classes in (None, labels.shape[1]):
            return labels if labels.is_floating_point() else labels.float()
        if labels.ndim != 1 or self.classes is None or labels.is_floating_point():
            raise ValueError(
                f"{type(self).__name__} gets {labels.dtype} labels of shape {tuple(labels.shape)} with "
                f"num_classes={self.classes}. Give it class numbers and num_classes, or a probability for each class."
            )
        if labels.is_cpu and len(labels) and not 0 <= labels.min() <= labels.max() < self.classes:
            raise ValueError(f"The labels run from {labels.min()} to {labels.max()}. Check num_classes={self.classes}.")
        return torch.nn.functional.one_hot(labels.long(), self.classes).float()


class MixUp(Mix):
    def _mix_images(self, batch: torch.Tensor, share: float, generator: np.random.Generator) -> float:
        if not batch.is_floating_point():
            raise TypeError(f"it needs floats and gets {batch.dtype}. Put ToDtype(torch.float32, scale=True) first.")
        if batch.is_cpu and batch[0].nbytes >= _ROW_BY_ROW_BYTES:
            last = batch[-1].clone()
            for row in reversed(range(len(batch))):
                batch[row].lerp_(batch[row - 1] if row else last, 1 - share)
        else:
            batch.lerp_(batch.roll(1, 0), 1 - share)
        return share


class CutMix(Mix):
    def _mix_images(self, batch: torch.Tensor, share: float, generator: np.random.Generator) -> float:
        spans = []
        for side in batch.shape[-2:]:
            centre, half = int(generator.integers(side)), int(math.sqrt(1 - share) / 2 * side)
            spans.append(slice(max(centre - half, 0), min(centre + half, side)))
        patches = batch[..., spans[0], spans[1]]
        patches.copy_(patches.roll(1, 0))
        return 1 - math.prod(patches.shape[-2:]) / math.prod(batch.shape[-2:])
