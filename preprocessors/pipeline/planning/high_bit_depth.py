"""Take files of over 8 bits to their result without rounding them to uint8 on the way.

A transform is written for uint8 files. For deeper ones, its steps up to the conversion are rewritten for floats.
A grey one that no step scales stays uint16, as it would in torchvision.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import numpy as np
import torch

from preprocessors import codecs, timing
from preprocessors.errors import BadImage, BadRow
from preprocessors.images import Encoded
from preprocessors.ops.base import Form, Op
from preprocessors.ops.convert import Cast, ExpectPIL, ToUnitTensor
from preprocessors.ops.encode import ToFile
from preprocessors.ops.geometry import Filter
from preprocessors.ops.library import Recompress
from preprocessors.ops.unit_floats import on_unit_floats
from preprocessors.ops.warp import Warp
from preprocessors.pipeline.backends.on_cpu import OnCpu
from preprocessors.pipeline.planning.fuse import Chain, Fused, Node, Run, nodes_in
from preprocessors.pipeline.rows.groups import Group

_PIXEL_BYTES = 32  # at the peak of decoding a high-bit-depth file to floats
NO_DRAW = -1  # the salt of the ops that the rewrite adds, for which nobody has parameters to look up


@dataclass(frozen=True, eq=False, kw_only=True)
class _StandIn(Node):
    """A node for floats. The first of those that replace a node has it as `written`."""

    written: Node | None
    written_for: Form


class Opening(Run):
    """A plan's first run, which alone takes high-bit-depth forms."""

    def __init__(self, nodes: tuple[Node, ...]) -> None:
        super().__init__(nodes, copies=True)
        self._for_floats: dict[Form, Run | None] = {}
        self._keeps_numbers: dict[Form, bool] = {}

    def split(self, source: Group, decoding: codecs.Decoding) -> tuple[Group | None, Group | None]:
        """The rows to take as they are, and the high-bit-depth files whose bits this run can keep."""
        if isinstance(source.images, Encoded) and source.form:
            floats = self._rewritten(source.form)
            if floats or self.keeps_numbers(source.form):
                return split(source, decoding, grey=not floats)
        return source, None

    def keeps_numbers(self, form: Form) -> bool:
        """Whether a 16-bit grey file is to be uint16. Otherwise a step scales it to floats, or asks for 8 bits."""
        if form not in self._keeps_numbers:
            step = _first_to_set_the_range(self.nodes, replace(form, dtype=torch.uint16))
            to_bytes = isinstance(step, ToFile) or (isinstance(step, Cast) and step.dtype == torch.uint8)
            narrows = to_bytes or _needs_8_bits(step)
            scales = self._rewritten(form) is not None and not (isinstance(step, Cast) and not step.scale)
            self._keeps_numbers[form] = not (narrows or scales)
        return self._keeps_numbers[form]

    def taking(self, form: Form) -> Run:
        if not form.high_bit_depth:
            return self
        return self._rewritten(replace(form, dtype=torch.uint8, high_bit_depth=False)) or self

    def fused(self, form: Form, kernels: bool = True) -> Fused:
        if form.high_bit_depth:
            return self.taking(form).fused(replace(form, high_bit_depth=False), kernels)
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


def split(group: Group, decoding: codecs.Decoding, grey: bool = False) -> tuple[Group | None, Group | None]:
    """The other files, and the high-bit-depth ones."""
    deep = np.zeros(len(group.rows), bool)
    for row, (file, index) in enumerate(zip(group.images.files, group.images.indexes, strict=True)):
        if index is None and codecs.is_wide(file, decoding, grey):  # only JPEGs have an index
            deep[row] = True
    if not deep.any():
        return group, None
    return None if deep.all() else group.take(np.flatnonzero(~deep)), group.take(np.flatnonzero(deep))


def decoded(group: Group, opening: Opening, cpu: OnCpu, report: Callable[[list[BadRow]], None]) -> list[Group]:
    """High-bit-depth files as sources for `opening`."""
    assert group.form is not None
    images: dict[int, torch.Tensor] = {}
    bad, rows, decoding, keeps_numbers = [], group.rows.tolist(), cpu.decoding, opening.keeps_numbers(group.form)

    def work(start: int, stop: int) -> None:
        for row, file in zip(rows[start:stop], group.images.files[start:stop], strict=True):
            try:
                if keeps_numbers and codecs.is_wide(file, decoding, grey=True):
                    pixels = np.array(codecs.decode_wide(file, decoding, stretch=False))
                else:
                    pixels = np.divide(codecs.decode_wide(file, decoding), 65535, dtype=np.float32)
                images[row] = torch.from_numpy(pixels).permute(2, 0, 1).expand(decoding.channels, -1, -1)
            except BadImage as error:
                bad.append(BadRow(row, str(error)))

    with timing.stage(timing.DECODE):
        cpu.decode_whole(work, group.sizes(decoding), _PIXEL_BYTES)
    report(sorted(bad, key=lambda row: row.position))
    forms = replace(group.form, dtype=torch.float32, high_bit_depth=True), replace(group.form, dtype=torch.uint16)
    members = {form: [row for row in sorted(images) if images[row].dtype == form.dtype] for form in forms}
    return [Group(np.array(kept), [images[row] for row in kept], form) for form, kept in members.items() if kept]


def _needs_8_bits(op: Op | None) -> bool:
    return isinstance(op, Recompress | ExpectPIL) or (isinstance(op, Warp) and op.filter is Filter.BICUBIC)


def _first_to_set_the_range(nodes: tuple[Node, ...], form: Form) -> Op | None:
    """The first op that converts an image of this form, or that only takes 8 bits."""
    for node in nodes:
        for nested in nodes_in([node]):
            if isinstance(nested.op, ToUnitTensor) or _needs_8_bits(nested.op):
                return nested.op
        if isinstance(node.op, ToFile) and not node.op.holds_16_bits:
            return node.op
        try:
            op, form = node.op.on(form)
        except (TypeError, ValueError):  # reported when it runs
            return None
        if isinstance(op, Cast):
            return op
    return None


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
