"""Ops that have a kernel of their own, and ops that hold other steps."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from preprocessors.ops.base import Form, Op, within
from preprocessors.ops.steps import Step

Branches = tuple[tuple[Step, ...], ...]
Kernel = Callable[[int, int, int], None]  # takes the scratch address, and the start and stop of the rows to do


class PixelOp(Op):
    """An op that runs in the module named `kernel`, in `preprocessors.cpu` and in `preprocessors.gpu`.

    The CPU module has `bind(work) -> Kernel`. The GPU module has `launch(work, queue)`, unless
    `gpu/launches.py` lets several ops share its launch.
    """

    kernel: ClassVar[str]
    in_place: ClassVar[bool] = False  # whether the kernel edits targets that already hold their sources

    def runs_on(self, form: Form) -> bool:
        """Whether the kernels take this form. If not, `reference` does."""
        return form.dtype in (torch.uint8, torch.float32)


class Work(NamedTuple):
    """A kernel's arguments. Images are dense CHW, each read or written exactly within its view.

    On the CPU, an address of zero or less counts from `scratch`. No target overlaps a source,
    unless the op is `in_place`.
    """

    op: Any  # as `on` returned it
    form: Form  # of the sources
    sources: np.ndarray  # views (N, 6); for a Fan (N, 1 + branches, 6), with the input first
    targets: np.ndarray  # views (N, 6)
    params: np.ndarray  # from `draw`


class Choose(Op):
    """Run some of `branches` on each row. Parameters: the branch for each turn, or -1 for none."""

    random = True
    param_names = "branches"
    branches: Branches

    def allows(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        ordered = np.sort(params, axis=1)
        repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
        return within(params, -1, len(self.branches) - 1) & ~repeats.any(axis=1)


class Fan(Op):
    """Run every branch on the same input, then `combine`. One that is also a `PixelOp` combines in its kernel."""

    branches: Branches

    def combine(self, image: torch.Tensor, results: list[Any], params: list[Any]) -> Any:
        raise NotImplementedError
