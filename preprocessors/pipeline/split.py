"""One batch in two processes: decode and crop where the CPUs are, and finish where the batch is used.

The plan is cut where the images are smallest. Each row travels with its key and the place of that cut.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from preprocessors.errors import BadImage, BadRow, RowsRefused
from preprocessors.images import Encoded
from preprocessors.ops.base import Form, Kind
from preprocessors.ops.geometry import Flip, Geometry, Pad, Resample
from preprocessors.ops.pixels import Choose, PixelOp
from preprocessors.pipeline.execution import Execution
from preprocessors.pipeline.planning import high_bit_depth
from preprocessors.pipeline.planning.fuse import specialise
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.rows.groups import Group, plain
from preprocessors.pipeline.rows.samples import as_chw, gather, regroup

# The table's columns: the row's key, how many steps its plan has, how many of the middle run's ops are done, and the
# image's place in _KINDS.
KEY, STEPS, DONE, KIND = range(4)
COLUMNS = 4
UNOPENED = -1  # in DONE, for a file that travels as it is
_KINDS = (None, *Kind)  # None for a value that user code returned, and that is no image


class Prepared(NamedTuple):
    crops: list[Any]  # HWC arrays; uint8, unless the source or user code gave something else
    table: np.ndarray  # int64 (len(crops), COLUMNS)
    kept: np.ndarray  # the position in the batch of each of them
    bad: list[BadRow]


def first_half(
    execution: Execution, sources: list[Group], keeps_files: bool
) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """The crops, their table, and their positions in the batch."""
    execution = replace(execution, backend=execution.cpu, channels_last=True)
    found = {}
    for done, group in _up_to_the_cut(execution, sources, keeps_files):
        facts = len(execution.plan.steps), done, _KINDS.index(group.form and group.form.kind)
        for row, crop in zip(group.rows.tolist(), _crops(group), strict=True):
            found[row] = crop, (execution.draws.keys[row], *facts)
    rows = sorted(found)
    table = np.array([found[row][1] for row in rows], np.int64).reshape(-1, COLUMNS)
    return [found[row][0] for row in rows], table, np.array(rows, np.int64)


def plan_left(plan: Plan, table: np.ndarray) -> Plan:
    """The first half runs the first step apart from the plan, where that expects the cells as they are stored."""
    steps = set(table[:, STEPS].tolist()) or {len(plan.steps)}
    if not steps <= {len(plan.steps), len(plan.steps) - 1} or (len(steps) > 1 and not plan.front):
        raise ValueError("These rows were not all prepared with this transform. Use one for both halves.")
    return plan if len(plan.steps) in steps else plan.after_first_step


def reassemble(execution: Execution, crops: Sequence[Any], table: np.ndarray) -> list[Group]:
    """The sources of the second half. Each has the number of ops that are done."""
    members: dict[tuple[int, Form | None, int], dict[int, Any]] = defaultdict(dict)
    for row, (crop, (done, kind)) in enumerate(zip(crops, table[:, [DONE, KIND]].tolist(), strict=True)):
        if done == UNOPENED or not kind:
            members[done, None, 0][row] = crop
        else:
            image = as_chw(crop, "CHW").movedim(-1, -3)
            members[done, Form(_KINDS[kind], image.dtype, image.shape[-3]), image.ndim][row] = image
    groups = []
    for (done, form, _), images in members.items():
        rows, values = np.array(list(images)), list(images.values())
        if done == UNOPENED:
            (files,), _ = gather([file.data for file in values], execution.decoding, None, False)
            groups.append(replace(files, rows=rows))
        else:
            groups.append(Group(rows, values, form, None if execution.plan.views else done))
    return groups


def _up_to_the_cut(execution: Execution, sources: list[Group], keeps_files: bool) -> Iterator[tuple[int, Group]]:
    plan, opened = execution.plan, []
    for source in sources:
        pixels: Group | None = source
        if isinstance(source.images, Encoded) and (keeps_files or plan.views):  # each view decides what bits to keep
            pixels, files = (None, source) if keeps_files else high_bit_depth.split(source, execution.decoding)
            if files:
                yield UNOPENED, files
        if pixels:
            opened.append(pixels)
    for chunk in execution.fronts(opened):
        for result in chunk:
            for group in regroup(result) if plan.middle and not result.form else [result]:
                if plan.middle and group.form:
                    done = _smallest_cut(execution, group)
                    yield from ((done, end) for end in execution.run(plan.cut(done)[0], [group], True))
                else:
                    yield 0, group


def _smallest_cut(execution: Execution, group: Group) -> int:
    """The place among the ops that open the middle run, and only move pixels, where the fewest are left."""
    nodes, form = execution.plan.middle_nodes, group.form
    assert form is not None
    if form.high_bit_depth:  # its ops are rewritten for floats, all together
        return len(nodes)
    sizes, keys, op = [group.sizes(execution.decoding)], execution.draws.keys[group.rows], None
    try:
        for node in nodes:
            op, form = specialise(node, form)
            if not isinstance(op, Geometry | None):
                break
            sizes.append(op.sizes_after(sizes[-1], op.draw(sizes[-1], node.rng(keys))) if op else sizes[-1])
    except (BadImage, RowsRefused):  # that op is to report the rows here
        return len(sizes)
    last, resizes = len(sizes) - 1, [number for number, node in enumerate(nodes) if isinstance(node.op, Resample)]
    if resizes and execution.decoding.draft and isinstance(group.images, Encoded):  # the decoder does a part of it
        return last if resizes[-1] < last else len(nodes)
    # A resize that is left must round as it would uncut: from the same direction, and with no conversion that an
    # earlier pass would have taken.
    converts = resizes and resizes[-1] > last and not isinstance(op, PixelOp | Choose)
    in_the_way = (Flip, Pad, Resample) if converts else Flip
    limit = next((number for number, node in enumerate(nodes) if isinstance(node.op, in_the_way)), last)
    cuts = [
        done
        for done in range(last, -1, -1)
        if done <= limit or not (converts or any(done <= at < last for at in resizes))
    ]
    return min(cuts, key=lambda done: sizes[done].prod(axis=1).sum())


def _crops(group: Group) -> list[Any]:
    """Arrays, where NumPy has the dtype."""
    if isinstance(group.images, Encoded):
        return [np.frombuffer(file, np.uint8) for file in group.images.files]
    values = [image.movedim(-3, -1) if group.form else plain(image) for image in group.images]
    return [
        each.numpy(force=True) if torch.is_tensor(each) and each.dtype != torch.bfloat16 else each for each in values
    ]
