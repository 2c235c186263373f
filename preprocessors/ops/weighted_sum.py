"""The weighted sum that ends AugMix."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch

from preprocessors.images import HEIGHT, WIDTH
from preprocessors.ops.alpha import BLEND_BIAS
from preprocessors.ops.base import Form, Op
from preprocessors.ops.containers import Maybe, branch
from preprocessors.ops.pixels import Fan, PixelOp
from preprocessors.ops.rng import RowRng
from preprocessors.ops.steps import Step

_TRIES = 6  # each succeeds 95 times in 100 or more
GAMMA_ROLLS = 1 + 3 * _TRIES


class WeightedSum(Fan, PixelOp):
    """Mix the input with its branches' results. Parameters: the weight of the input, then of each branch.

    The input's weight is Beta(alpha, alpha), and the branches split the rest by Dirichlet(alpha).
    """

    kernel = "weighted_sum"
    random = True
    param_names = "weights"
    param_limits = 0, 1
    in_turn: ClassVar[bool] = False
    alpha: float

    def on(self, form: Form) -> tuple[Op | None, Form]:
        if not 0 < self.alpha < math.inf:
            raise ValueError(f"alpha must be a positive number, not {self.alpha}.")
        if not self.branches:
            raise ValueError("there is no branch to mix it with.")
        return self, form

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        count = 2 + len(self.branches)
        rolls = rng.uniform(count * GAMMA_ROLLS).reshape(len(sizes), count, GAMMA_ROLLS)
        sides, shares = dirichlet(self.alpha, rolls[:, :2]), dirichlet(self.alpha, rolls[:, 2:])
        return np.concatenate([sides[:, :1], sides[:, 1:] * shares], axis=1)

    def combine(self, image: torch.Tensor, results: list[Any], params: list[Any]) -> Any:
        _check(getattr(result, "shape", None) == image.shape for result in results)
        weights = torch.tensor(params, dtype=torch.float32, device=image.device).view(-1, *[1] * image.ndim)
        total = weights[0] * image
        for weight, result in zip(weights[1:], results, strict=True):
            total = total + weight * result.to(image.device)
        return total.to(image.dtype)


class BlendChain(WeightedSum):
    """The same mix of a uint8 image, by blending each branch into it in turn, which rounds each time.

    Parameters: 1, and then the share of each branch in its blend.
    """

    in_turn = True

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        weights = super().draw(sizes, rng)
        totals = weights.cumsum(axis=1)
        return np.divide(weights, totals, out=np.ones_like(weights), where=totals > 0)

    def combine(self, image: torch.Tensor, results: list[Any], params: list[Any]) -> Any:
        for share, result in zip(params[1:], results, strict=True):
            image = (image + np.float32(share) * (result.to(image.device).float() - image) + BLEND_BIAS).to(image.dtype)
        return image


def chain_of(one: Op, depth: int) -> tuple[Step, ...]:
    """A branch of that many draws of `one`. Without a depth: one, two or three, equally often."""
    if depth > 0:
        return branch("", *[one] * depth)
    return branch("", one, Maybe((branch("", one, Maybe((branch("", one),), 1 / 2)),), 2 / 3))


def check_sizes(sources: np.ndarray) -> None:
    """Before a kernel reads a WeightedSum's `Work.sources`."""
    _check([(sources[:, :, HEIGHT : WIDTH + 1] == sources[:, :1, HEIGHT : WIDTH + 1]).all()])


def _check(alike: Iterable[Any]) -> None:
    if not all(alike):
        raise ValueError("Branches that are mixed must each return a tensor with the shape of their input.")


def dirichlet(alpha: float, rolls: np.ndarray) -> np.ndarray:
    """(N, k) weights that sum to 1, from uniform rolls (N, k, GAMMA_ROLLS)."""
    # Marsaglia and Tsang's Gamma(alpha + 1), up to a factor that all weights share.
    logs, d = np.log1p(-rolls), alpha + 2 / 3
    normal = np.sqrt(-2 * logs[..., 1::3]) * np.cos(2 * np.pi * rolls[..., 2::3])
    root = np.maximum(1 + normal / math.sqrt(9 * d), 1e-100)
    log_gammas = 3 * np.log(root)
    accepted = logs[..., 3::3] < normal * normal / 2 + d * (1 - root * root * root + log_gammas)
    log_gamma = np.take_along_axis(log_gammas, accepted.argmax(axis=-1)[..., None], -1)[..., 0]
    # A uniform to the power 1 / alpha makes it Gamma(alpha). That underflows for small alphas, but not its log.
    log_gamma += logs[..., 0] / max(alpha, 1e-300)
    weights = np.exp(log_gamma - log_gamma.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)
