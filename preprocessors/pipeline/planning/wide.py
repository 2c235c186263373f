"""Take files of over 8 bits to a float result without rounding them to uint8 on the way.

A transform is written for uint8 files. For wide ones, its steps up to the conversion are rewritten for floats.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import numpy as np
import torch

from preprocessors import codecs, timing
from preprocessors.errors import BadImage, BadRow
from preprocessors.images import Encoded
from preprocessors.ops.base import Form
from preprocessors.ops.unit_floats import on_unit_floats
from preprocessors.pipeline.backends.on_cpu import OnCpu
from preprocessors.pipeline.planning.fuse import Chain, Fused, Node, Run
from preprocessors.pipeline.rows.groups import Group

NO_DRAW = -1  # the salt of the ops that the rewrite adds, for which nobody has parameters to look up


@dataclass(frozen=True, eq=False, kw_only=True)
class _StandIn(Node):
    """A node for floats. The first of those that replace a node has it as `written`."""

    written: Node | None
    written_for: Form


class Opening(Run):
    """A plan's first run, which alone takes wide forms."""

    def __init__(self, nodes: tuple[Node, ...]) -> None:
        super().__init__(nodes, copies=True)
        self._for_floats: dict[Form, Run | None] = {}

    def split(self, source: Group, decoding: codecs.Decoding) -> tuple[Group | None, Group | None]:
        """The rows to take as they are, and the wide files whose bits this run can keep."""
        keeps_bits = isinstance(source.images, Encoded) and source.form and self._rewritten(source.form)
        return split(source, decoding) if keeps_bits else (source, None)

    def taking(self, form: Form) -> Run:
        return (self._rewritten(replace(form, dtype=torch.uint8, wide=False)) if form.wide else None) or self

    def fused(self, form: Form, kernels: bool = True) -> Fused:
        if form.wide:
            return self.taking(form).fused(replace(form, wide=False), kernels)
        return super().fused(form, kernels)

    def _rewritten(self, form: Form) -> Run | None:
        """None where the result is uint8, or a step before the conversion needs that."""
        if form not in self._for_floats:
            nodes, after = _rewrite(self.nodes, form) or ((), form)
            self._for_floats[form] = None if after.dtype == torch.uint8 else Run(nodes, copies=True)
        return self._for_floats[form]


@functools.lru_cache(maxsize=256)
def opening_of(run: Run) -> Opening:
    return Opening(run.nodes)


def as_written(run: Run, rest: Run | None, form: Form) -> tuple[tuple[Node, ...], Form]:
    """The nodes before `rest` and their opening form, as targets follow them and records name them."""
    nodes = (run.taking(form) if isinstance(run, Opening) else run).before(rest)
    nodes = tuple(node for node in nodes if not isinstance(node, _StandIn) or node.written)
    form = nodes[0].written_for if nodes and isinstance(nodes[0], _StandIn) else form
    return tuple(getattr(node, "written", node) for node in nodes), form


def split(group: Group, decoding: codecs.Decoding) -> tuple[Group | None, Group | None]:
    """The other files, and the wide ones."""
    pairs = zip(group.images.files, group.images.indexes, strict=True)
    wide = [index is None and codecs.is_wide(file, decoding) for file, index in pairs]  # only JPEGs have an index
    if not any(wide):
        return group, None
    return None if all(wide) else group.take(np.flatnonzero(np.logical_not(wide))), group.take(np.flatnonzero(wide))


def decoded(group: Group, cpu: OnCpu, report: Callable[[list[BadRow]], None]) -> list[Group]:
    """Wide files as sources for an `Opening`."""
    images: dict[int, torch.Tensor] = {}
    bad, rows, channels = [], group.rows.tolist(), cpu.decoding.channels

    def work(start: int, stop: int) -> None:
        for i in range(start, stop):
            try:
                pixels = np.divide(codecs.decode_wide(group.images.files[i], cpu.decoding), 65535, dtype=np.float32)
                images[rows[i]] = torch.from_numpy(pixels).permute(2, 0, 1).expand(channels, -1, -1)
            except BadImage as error:
                bad.append(BadRow(rows[i], str(error)))

    with timing.stage(timing.DECODE):
        cpu.threads.share(work, len(rows), 1)
    report(sorted(bad, key=lambda row: row.position))
    assert group.form is not None
    kept, form = sorted(images), replace(group.form, dtype=torch.float32, wide=True)
    return [Group(np.array(kept), [images[row] for row in kept], form)] if kept else []


def _rewrite(nodes: tuple[Node, ...], form: Form) -> tuple[tuple[Node, ...], Form] | None:
    """The nodes for floats, and the form that uint8 has after them, or after the first that converts it."""
    done: list[Node] = []
    for i, node in enumerate(nodes):
        try:
            ops, after = on_unit_floats(node.op, form), node.op.on(form)[1]
        except (TypeError, ValueError):  # the run for uint8 reports it
            return None
        branches = [branch for chain in node.branches if (branch := _branch(chain, form)) is not None]
        if ops is None or len(branches) < len(node.branches):
            return None
        same = {field.name: getattr(node, field.name) for field in fields(node)}
        first = replace(_StandIn(**same, written=node, written_for=form), op=ops[0], branches=tuple(branches))
        done += [first, *(replace(first, op=op, salt=NO_DRAW, written=None) for op in ops[1:])]
        form = after
        if form.dtype != torch.uint8:
            return (*done, *nodes[i + 1 :]), form
    return tuple(done), form


def _branch(chain: Chain, form: Form) -> Chain | None:
    """None unless it keeps the form, since the steps after it are rewritten for that."""
    rewritten = _rewrite(tuple(node for run in chain if isinstance(run, Run) for node in run.nodes), form)
    if rewritten is None or rewritten[1] != form:
        return None
    return (Run(rewritten[0]),) if chain else ()
