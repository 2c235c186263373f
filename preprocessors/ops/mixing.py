"""MixUp and CutMix, which mix each row and its label with another of the batch."""

import math
from typing import Any

import numpy as np
import torch

from preprocessors.devices import moved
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
        _need_floats(batch)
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


class MixMirrored(Mix, kw_only=True):
    """timm's. The first row mixes with the last, and so on. One draw serves a "batch", a "pair" or an "elem"."""

    cut_alpha: float
    cut_sides: tuple[float, ...] | None  # the least and the most share of a side, in place of a drawn area
    chance: float
    cut_chance: float
    by: str
    by_area: bool  # whether labels mix by the box as it is clipped
    smoothing: float
    multi_label: bool

    def probabilities(self, labels: torch.Tensor) -> torch.Tensor:
        if self.multi_label and labels.ndim != 2:
            raise ValueError(f"Mixup with multi_label needs a number for each class, not labels of {labels.shape}.")
        labels = labels.view(-1) if labels.shape[1:] == (1,) != (self.classes,) else labels
        if labels.ndim == 1 and labels.is_floating_point() and not (labels.is_cpu and labels.frac().any()):
            labels = labels.long()  # timm takes those too
        labels = super().probabilities(labels)
        return labels * (1 - self.smoothing) + self.smoothing / (2 if self.multi_label else labels.shape[1])

    def mix(self, batch: torch.Tensor, labels: torch.Tensor, seed: int) -> torch.Tensor:
        generator, count = np.random.default_rng(seed), len(batch)
        whole, kept = self._drawn(generator, batch), np.ones((count, 1), np.float32)
        if self.by not in ("pair", "elem") and not (batch.is_cpu and batch[0].nbytes >= _ROW_BY_ROW_BYTES):
            kept[:] = _mix_into(batch, batch.flip(0)[whole[1] or ...], *whole)
        else:
            for row in range(count // 2):
                first = self._drawn(generator, batch) if self.by in ("pair", "elem") else whole
                second = self._drawn(generator, batch) if self.by == "elem" else first
                spare = batch[row][second[1] or ...].clone() if second[0] < 1 else batch[row]
                kept[row] = _mix_into(batch[row], batch[-1 - row][first[1] or ...], *first)
                kept[-1 - row] = _mix_into(batch[-1 - row], spare, *second)
        return labels.flip(0).lerp(labels, moved(torch.from_numpy(kept).to(labels.dtype), labels.device))

    def _drawn(self, generator: np.random.Generator, batch: torch.Tensor) -> tuple[float, tuple[Any, ...] | None]:
        """The share that a row keeps, and the box that it loses, if it is cut."""
        if generator.random() >= self.chance:
            return 1.0, None
        if self.cut_alpha <= 0 or (self.alpha > 0 and generator.random() >= self.cut_chance):
            _need_floats(batch)
            return float(generator.beta(self.alpha, self.alpha)), None
        share, spans = float(generator.beta(self.cut_alpha, self.cut_alpha)), []
        for side in batch.shape[-2:]:
            if self.cut_sides:
                length = int(generator.integers(int(side * self.cut_sides[0]), int(side * self.cut_sides[1])))
                start = int(generator.integers(side - length + 1))
            else:
                length = int(side * math.sqrt(1 - share))
                start = int(generator.integers(side)) - length // 2
            spans.append(slice(max(start, 0), min(start + length, side)))
        if self.by_area or self.cut_sides:
            share = 1 - math.prod(span.stop - span.start for span in spans) / math.prod(batch.shape[-2:])
        return share, (..., *spans)


def _mix_into(images: torch.Tensor, others: torch.Tensor, share: float, box: tuple[Any, ...] | None) -> float:
    """`others` are cut to the `box` already."""
    if share < 1 and box:
        images[box] = others
    elif share < 1:
        images.lerp_(others, 1 - share)
    return share


def _need_floats(batch: torch.Tensor) -> None:
    if not batch.is_floating_point():
        raise TypeError(f"it needs floats and gets {batch.dtype}. Put ToDtype(torch.float32, scale=True) first.")
