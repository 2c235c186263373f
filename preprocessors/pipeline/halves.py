"""One batch in two places: decode and crop where the CPUs are, and finish where the batch is used.

Draws depend only on a row's key and its full size, so the second half draws the same again.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from preprocessors.errors import BadImage, BadRow
from preprocessors.images import Encoded, Pixels
from preprocessors.ops.base import Form, Kind
from preprocessors.pipeline.crops import cut_out
from preprocessors.pipeline.execution import Execution, plain
from preprocessors.pipeline.fuse import Launch, Unfused
from preprocessors.pipeline.on_cpu import OnCpu
from preprocessors.pipeline.samples import Group, as_chw, as_pixels

# Columns of the table: the row's key, how many batch calls are still to come, its place in _KINDS, and its row
# of `Pixels.frames`, which is all zero for an image that travels whole.
KEY, CALLS_LEFT, KIND, FRAME = 0, 1, 2, slice(3, 8)
COLUMNS = 8
_KINDS = (None, *Kind)  # None: only batch calls are left to do, so the value travels as user code gave it
_WHOLE = (0, 0, 0, 0, 0)


class Prepared(NamedTuple):
    crops: list[Any]  # HWC arrays; uint8, unless the source or user code gave something else
    table: np.ndarray  # int64 (len(crops), COLUMNS)
    kept: np.ndarray  # the position in the batch of each of them
    bad: list[BadRow]


class _Piece(NamedTuple):
    value: Any
    frame: Sequence[int]


class FirstHalf(Execution):
    """Runs everything up to the last user code on single rows, and cuts out what the next run reads."""

    def __call__(self, sources: list[Group]) -> tuple[np.ndarray, Any]:
        """The rows that were kept, and their crops and table."""
        found = {}
        for group in self._each_row(sources):
            values: Any = group.images
            kind = _KINDS.index(group.form and group.form.kind)
            for row, value in zip(group.rows.tolist(), values, strict=True):
                value, frame = value if group.form else (_portable(plain(value)), _WHOLE)
                found[row] = value, (self.keys[row], len(self.plan.calls) - self.each_row, kind, *frame)
        rows = sorted(found)
        table = np.array([found[row][1] for row in rows], np.int64).reshape(-1, COLUMNS)
        return np.array(rows, np.int64), ([found[row][0] for row in rows], table)

    def _run(self, run: int, group: Group) -> list[Group]:
        if run < self.each_row or group.form is None:
            return super()._run(run, group)
        try:
            stages = self._fused(run, group).stages
        except BadImage:
            return super()._run(run, group)  # which reports the rows
        if stages and not isinstance(stages[0], Unfused):
            assert isinstance(self.cpu, OnCpu)
            return [self._launch(stages[0], group, _Cutter(self.cpu), False)]
        images: Any = group.images
        pieces = [_Piece(_portable(image.movedim(-3, -1).clone()), _WHOLE) for image in images]
        return [Group(group.rows, pieces, group.form)]


class SecondHalf(Execution):
    """Takes over from `FirstHalf`. `each_row` must be set by `resume_at`."""

    def resume_at(self, table: np.ndarray) -> "SecondHalf":
        """The first half makes one batch call itself where that expects the cells as they are stored."""
        left = set(table[:, CALLS_LEFT].tolist()) or {0}
        if len(left) > 1 or not 0 <= max(left) <= len(self.plan.calls) - self.each_row:
            raise ValueError("These rows were not all prepared with this transform. Use one for both halves.")
        self.each_row = len(self.plan.calls) - left.pop()
        return self

    def _each_row(self, sources: list[Group]) -> list[Group]:
        return [done for group in sources for done in (self._run(self.each_row, group) if group.form else [group])]


def reassemble(crops: Sequence[Any], table: np.ndarray) -> list[Group]:
    """The sources for `SecondHalf`."""
    members: dict[tuple[Any, ...], list[tuple[int, Any]]] = defaultdict(list)
    for row, (crop, kind, whole) in enumerate(zip(crops, table[:, KIND].tolist(), table[:, -1] == 0, strict=True)):
        if not kind:
            members[None, None, True].append((row, crop))
            continue
        image = as_chw(crop, "CHW").movedim(-1, -3)
        members[Form(_KINDS[kind], image.dtype, image.shape[-3]), image.ndim, whole].append((row, image))
    groups = []
    for (form, _, whole), pairs in members.items():
        rows, images = np.array([row for row, _ in pairs]), [image for _, image in pairs]
        groups.append(Group(rows, images if whole else as_pixels(images, table[rows, FRAME]), form))
    return groups


class _Cutter:
    """A back end whose results are the crops that the first launch would read."""

    device = torch.device("cpu")

    def __init__(self, cpu: OnCpu) -> None:
        self.cpu = cpu

    def run(self, images: Encoded | Pixels, launches: list[Launch], channels_last: bool) -> tuple[Any, list[BadRow]]:
        memories = {}

        def take(size: int) -> tuple[np.ndarray, int]:
            memory = np.empty(size, np.uint8)
            memories[memory.ctypes.data] = memory
            return memory, memory.ctypes.data

        crops, bad = cut_out(self.cpu, images, launches[0], take)
        assert crops.frames is not None
        dtype, pieces = np.dtype(np.uint8 if crops.dtype == torch.uint8 else np.float32), []
        for (address, height, width, *steps), frame in zip(crops.views.tolist(), crops.frames.tolist(), strict=True):
            crop = None
            if height:
                base = address if address in memories else next(iter(memories))  # copied crops share one piece
                strides = [step * dtype.itemsize for step in steps]
                crop = np.ndarray((height, width, crops.channels), dtype, memories[base], address - base, strides)
            pieces.append(_Piece(crop, frame))
        return pieces, bad


def _portable(value: Any) -> Any:
    """A tensor as an array, where NumPy has its dtype."""
    if isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16:
        return value.numpy(force=True)
    return value
