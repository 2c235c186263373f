"""Rewrite a run of native ops into as few passes over the pixels as the pixel contract allows."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from preprocessors.errors import BadImage
from preprocessors.ops.base import Form, Op
from preprocessors.ops.convert import Broadcast, Cast, Normalize
from preprocessors.ops.geometry import Border, Filter, Geometry, Pad, Resample
from preprocessors.ops.mixing import Mix
from preprocessors.ops.pixels import Choose, PixelOp
from preprocessors.ops.registered import Registered
from preprocessors.ops.rng import RowRng
from preprocessors.ops.steps import Call, Native

READABLE = (torch.uint8, torch.float32)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class Node:
    """An op in its place in the transform."""

    op: Op
    salt: int
    step: Native
    branches: tuple["Chain", ...] = ()
    place: str = ""  # names it in a row's parameters
    opens: bool = False  # whether it is the first op of a step that the user wrote
    closes: bool = False  # or the last

    @functools.cached_property
    def mixes(self) -> Mix | None:
        """The first op here or in a branch that mixes rows."""
        nested = (part.mixes for chain in self.branches for part in chain if isinstance(part, Node))
        return self.op if isinstance(self.op, Mix) else next(filter(None, nested), None)

    def rng(self, keys: np.ndarray) -> RowRng:
        """Where rows are mixed, they all get one key, which depends on each of them."""
        return RowRng(np.full_like(keys, keys.sum()) if self.mixes else keys, self.salt)


class Run:
    """Nodes with no user code among them. With `copies`, the result never shares memory with the source."""

    def __init__(self, nodes: tuple[Node, ...], copies: bool = False) -> None:
        self.nodes, self.copies = nodes, copies
        self._fused: dict[tuple[Form, bool], Fused] = {}

    def fused(self, form: Form, kernels: bool = True) -> "Fused":
        """Without `kernels`, every op is left to its reference."""
        if (form, kernels) not in self._fused:
            self._fused[form, kernels] = _fuse(self, form, kernels)
        return self._fused[form, kernels]

    @functools.cached_property
    def needs(self) -> Node | None:
        """The first node that makes no sense without a target."""
        return next((node for node in nodes_in([self]) if node.op.needs), None)

    def before(self, rest: "Run | None") -> tuple[Node, ...]:
        return self.nodes[: len(self.nodes) - len(rest.nodes if rest else ())]


Chain = tuple[Run | Call | Node, ...]  # a Node here mixes rows, or has user code or mixing in a branch


def nodes_in(chain: Iterable[Run | Call | Node]) -> Iterator[Node]:
    """Those in branches too."""
    for part in chain:
        for node in part.nodes if isinstance(part, Run) else [part] if isinstance(part, Node) else ():
            yield node
            yield from nodes_in(itertools.chain(*node.branches))


class Pass:
    """One call of the resample kernel: a `Window`, then a gain and bias for each channel."""

    def __init__(self, form: Form, source: torch.dtype | None = None) -> None:
        self.source, self.dtype, self.source_channels = source or form.dtype, form.dtype, form.channels
        self.middle = self.source  # between the two filters, and so whether they round
        self.steps: list[Native] = []
        self.geometry: list[tuple[Geometry, int]] = []
        self.resample: Resample | None = None
        self.pad: Pad | None = None
        self.is_copy = True
        self._set_colours(np.array([[1.0], [0.0], [0.0]]).repeat(form.channels, axis=1))

    @property
    def settings(self) -> tuple[int, bool, int]:
        """The filter, whether it antialiases, and the border."""
        border = int(self.pad.border if self.pad else Border.CONSTANT)
        return (int(self.resample.filter), self.resample.antialias, border) if self.resample else (0, False, border)

    def absorb(self, op: Op, salt: int) -> bool:
        """Take `op` into this pass if the pixels stay the same."""
        if isinstance(op, Resample):
            # Filtering commutes with a gain and bias, but not with another filter or a border.
            if self.resample or self.pad:
                return False
            self.resample = op
            if op.filter >= Filter.BILINEAR and (self.dtype != torch.uint8 or op.in_floats):
                self.middle = torch.float32
        elif isinstance(op, Pad):
            if self.pad:
                return False
            self.pad = op
            self._set_colours(np.array([*self._exact[:2], op.fill]))
        elif isinstance(op, Cast) and op.dtype in _FLOATS:
            if self.dtype == torch.uint8 != self.middle:  # the filter's floats have yet to be rounded
                return False
            self._set_colours(self._exact * (1 / 255 if op.scale and self.dtype == torch.uint8 else 1))
            self.dtype = op.dtype
        elif isinstance(op, Normalize):
            self._set_colours((self._exact - np.outer([0, 1, 1], op.mean)) / op.std)
        elif isinstance(op, Broadcast):
            self._set_colours(self._exact.repeat(op.channels, axis=1))
        elif not isinstance(op, Geometry):
            return False
        if isinstance(op, Geometry):
            self.geometry.append((op, salt))
        self.is_copy = False
        return True

    def _set_colours(self, exact: np.ndarray) -> None:
        """The gain, bias and fill of each channel."""
        self._exact, self.colours, self.channels = exact, exact.astype(np.float32), exact.shape[1]


@dataclass(frozen=True)
class Apply:
    """One call of a `PixelOp`'s kernel, after its branches if it is a `Fan`."""

    op: PixelOp
    salt: int
    source: Form
    dtype: torch.dtype
    channels: int
    branches: list["Program"]
    steps: list[Native] = field(default_factory=list)


@dataclass(frozen=True)
class Fork:
    """A choice among programs that all keep the form."""

    op: Choose
    salt: int
    branches: list["Program"]
    steps: list[Native] = field(default_factory=list)


Program = list[Pass | Apply | Fork]


class Fused(NamedTuple):
    """How a run starts: with kernels, or with one node that they cannot do."""

    start: Program | Node
    form: Form  # after the start; for a node with branches, they decide it
    rest: Run | None


def needs_host(program: Program) -> bool:
    """Whether it calls a registered function, which takes arrays in the CPU's memory."""
    nested = (stage for stage in program if not isinstance(stage, Pass))
    return any(isinstance(stage.op, Registered) or any(map(needs_host, stage.branches)) for stage in nested)


def _fuse(run: Run, form: Form, kernels: bool) -> Fused:
    program: Program = [Pass(form)] if run.copies and kernels and form.dtype in READABLE else []
    for i, general in enumerate(run.nodes):
        op, after = specialise(general, form)
        if op is not None:
            node = replace(general, op=op)
            if not (kernels and _join(program, node, form, after)):
                rest = run.nodes[i:] if program else run.nodes[i + 1 :]
                return Fused(program or node, form if program else after, Run(rest) if rest else None)
        if program and not (program[-1].steps and program[-1].steps[-1] is general.step):
            program[-1].steps.append(general.step)
        form = after
    return Fused(program, form, None)


def specialise(node: Node, form: Form) -> tuple[Op | None, Form]:
    try:
        return node.op.on(form)
    except (BadImage, TypeError, ValueError) as error:
        raise type(error)(f"{node.step.name} cannot take the image: {error}") from None


def _join(program: Program, node: Node, form: Form, after: Form) -> bool:
    """Add `node` to the program's last pass, or else as a stage of its own."""
    op, last = node.op, program[-1] if program and isinstance(program[-1], Pass) else None
    if isinstance(op, PixelOp | Choose):
        branches = _programs(node, form) if form.dtype in READABLE else None
        if branches is None or (isinstance(op, PixelOp) and not op.runs_on(form)):
            return False
        if isinstance(op, PixelOp):
            program.append(Apply(op, node.salt, form, after.dtype, after.channels, branches))
        else:
            program.append(Fork(op, node.salt, branches))
        return True
    if last and last.absorb(op, node.salt):
        return True
    # Kernels read no 16-bit floats, so between passes those stay float32.
    fresh = Pass(form, torch.float32 if last and form.dtype in _FLOATS else form.dtype)
    if fresh.source not in READABLE or not fresh.absorb(op, node.salt):
        return False
    if last:
        last.dtype = fresh.source
    program.append(fresh)
    return True


def _programs(node: Node, form: Form) -> list[Program] | None:
    """The node's branches, if kernels can do each of them whole and it keeps the form."""
    programs: list[Program] = []
    for chain in node.branches:
        if not all(isinstance(part, Run) for part in chain):
            return None
        start, after, rest = chain[0].fused(form) if chain and isinstance(chain[0], Run) else Fused([], form, None)
        if rest or after != form or not isinstance(start, list):
            return None
        programs.append(start)
    return programs
