"""One batch in two places: decode and crop where the CPUs are, and finish where the batch is used.

Draws depend only on a row's key and its full size, so the second half draws the same again.
Where there are targets, the draws travel with them instead.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from preprocessors.errors import BadImage, BadRow
from preprocessors.images import Encoded, Pixels
from preprocessors.ops.base import Form, Kind
from preprocessors.pipeline.backends.crops import cut_out
from preprocessors.pipeline.backends.on_cpu import OnCpu, reach
from preprocessors.pipeline.execution import Execution, suits_kernels
from preprocessors.pipeline.planning.fuse import Pass, Run
from preprocessors.pipeline.planning.job import Job
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.rows.groups import Group, plain
from preprocessors.pipeline.rows.samples import as_chw, as_pixels, regroup

# Columns of the table: the row's key, how many steps its plan has, its place in _KINDS, `Form.high_bit_depth`,
# `Pixels.resized`, and its row of `Pixels.frames`, which is all zero for an image that travels whole.
KEY, STEPS, KIND, HIGH_BIT_DEPTH, RESIZED, FRAME = 0, 1, 2, 3, 4, slice(5, 10)
COLUMNS = 10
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
    resized: bool = False


class FirstHalf(Execution):
    """Runs the plan's front, and cuts out what its middle reads."""

    resizes = False  # whether to resize here too, where that leaves fewer bytes to travel

    def __call__(self, sources: list[Group]) -> tuple[np.ndarray, Any]:
        """The rows that were kept, and their crops and table."""
        found = {}
        for chunk in self._fronts(sources):
            parts = [
                part for group in chunk for part in (regroup(group) if self.plan.middle and not group.form else [group])
            ]
            for group in [pieces for part in parts for pieces in self._cut(part)]:
                kind, high_depth = (
                    _KINDS.index(group.form and group.form.kind),
                    bool(group.form and group.form.high_bit_depth),
                )
                for row, (value, frame, resized) in zip(group.rows.tolist(), group.images, strict=True):
                    found[row] = value, (self.keys[row], len(self.plan.steps), kind, high_depth, resized, *frame)
        rows = sorted(found)
        table = np.array([found[row][1] for row in rows], np.int64).reshape(-1, COLUMNS)
        return np.array(rows, np.int64), ([found[row][0] for row in rows], table)

    def _cut(self, group: Group) -> list[Group]:
        if group.form is None:
            return [Group(group.rows, [_Piece(_portable(plain(value)), _WHOLE) for value in group.images], None)]
        middle = self.plan.middle[0] if self.plan.middle else None
        if isinstance(middle, Run) and group.axes == 3:
            try:
                start, _, rest = middle.fused(group.form, suits_kernels(group))
            except BadImage:
                return self._run_group(middle, group, False)  # which reports the rows
            if start and isinstance(start, list) and isinstance(start[0], Pass):
                form, group = group.form, self._followed(middle, start, rest, group)
                if self.following:
                    self.following.hold(group.rows)
                geometry = start[0].geometry_alone() if self.resizes else None
                cutter = _Cutter(self.cpu, geometry is not None)
                return self._launch([geometry or start[0]], form, group, cutter, True) if len(group.rows) else []
        pieces = [_Piece(_portable(image.movedim(-3, -1).clone()), _WHOLE) for image in group.images]
        return [Group(group.rows, pieces, group.form)]


class SecondHalf(Execution):
    """Takes over from `FirstHalf`."""

    def _fronts(self, sources: list[Group]) -> Iterator[list[Group]]:
        return ([group] for group in sources)


def plan_left(plan: Plan, table: np.ndarray) -> Plan:
    """The first half runs the first step apart from the plan, where that expects the cells as they are stored."""
    steps = set(table[:, STEPS].tolist()) or {len(plan.steps)}
    if not steps <= {len(plan.steps), len(plan.steps) - 1} or (len(steps) > 1 and not plan.front):
        raise ValueError("These rows were not all prepared with this transform. Use one for both halves.")
    return plan if len(plan.steps) in steps else plan.after_first_step


def reassemble(crops: Sequence[Any], table: np.ndarray) -> list[Group]:
    """The sources for `SecondHalf`."""
    members: dict[tuple[Any, ...], list[tuple[int, Any]]] = defaultdict(list)
    for row, (crop, kind, whole) in enumerate(zip(crops, table[:, KIND].tolist(), table[:, -1] == 0, strict=True)):
        if not kind:
            members[None, None, True, False].append((row, crop))
            continue
        image = as_chw(crop, "CHW").movedim(-1, -3)
        form = Form(_KINDS[kind], image.dtype, image.shape[-3], bool(table[row, HIGH_BIT_DEPTH]))
        members[form, image.ndim, whole, bool(table[row, RESIZED])].append((row, image))
    groups = []
    for (form, _, whole, resized), pairs in members.items():
        rows, images = np.array([row for row, _ in pairs]), [image for _, image in pairs]
        groups.append(
            Group(rows, images if whole else replace(as_pixels(images, table[rows, FRAME]), resized=resized), form)
        )
    return groups


class _Cutter:
    """A back end whose results are the crops that the first launch would read, or its results if they are smaller."""

    device = torch.device("cpu")

    def __init__(self, cpu: OnCpu, may_resize: bool) -> None:
        self.cpu, self.may_resize = cpu, may_resize

    def run(self, images: Encoded | Pixels, job: Job) -> tuple[Any, list[BadRow]]:
        if self.may_resize and job.sizes.prod(axis=1).sum() < reach(job.launches[0])[:, 2:].prod(axis=1).sum():
            results, bad = self.cpu.run(images, job)
            pairs = zip(results, job.source_sizes.tolist(), strict=True)
            return [_Piece(image.movedim(0, -1).numpy(), (*size, 0, 0, 1), True) for image, size in pairs], bad
        memories = {}

        def take(size: int) -> tuple[np.ndarray, int]:
            memory = np.empty(size, np.uint8)
            memories[memory.ctypes.data] = memory
            return memory, memory.ctypes.data

        crops, bad = cut_out(self.cpu, images, job.launches[0], take)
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
