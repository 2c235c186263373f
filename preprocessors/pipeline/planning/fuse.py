"""Rewrite a run of native ops into as few passes over the pixels as the pixel contract allows."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class Pass:
    """One call of the resample kernel: a `Window`, then a gain and bias for each channel. Without ops, it copies."""

    form: Form  # before its ops
    ops: tuple[tuple[Op, int], ...] = ()  # each with its salt
    steps: tuple[Native, ...] = ()

    def then(self, op: Op, salt: int) -> "Pass | None":
        """One pass that also does `op`, or None if that would change the pixels."""
        if isinstance(op, Resample):  # filtering commutes with a gain and bias, but not with a filter or a border
            fits = not (self.resample or self.pad)
        elif isinstance(op, Pad):
            fits = not self.pad
        elif isinstance(op, Cast):
            awaits_rounding = self.dtype == torch.uint8 and self.middle != torch.uint8
            fits = op.dtype in _FLOATS and not awaits_rounding
        else:
            fits = isinstance(op, Geometry | Normalize | Broadcast)
        return replace(self, ops=(*self.ops, (op, salt))) if fits else None

    @property
    def is_copy(self) -> bool:
        return not self.ops

    @functools.cached_property
    def geometry(self) -> list[tuple[Geometry, int]]:
        return [(op, salt) for op, salt in self.ops if isinstance(op, Geometry)]

    @functools.cached_property
    def resample(self) -> Resample | None:
        return next((op for op, _ in self.ops if isinstance(op, Resample)), None)

    @functools.cached_property
    def pad(self) -> Pad | None:
        return next((op for op, _ in self.ops if isinstance(op, Pad)), None)

    @functools.cached_property
    def settings(self) -> tuple[int, bool, int]:
        """The filter, whether it antialiases, and the border."""
        border = int(self.pad.border if self.pad else Border.CONSTANT)
        return (int(self.resample.filter), self.resample.antialias, border) if self.resample else (0, False, border)

    @property
    def source(self) -> torch.dtype:
        """Kernels read no 16-bit floats, so between passes those stay float32."""
        return torch.uint8 if self.form.dtype == torch.uint8 else torch.float32

    @functools.cached_property
    def middle(self) -> torch.dtype:
        """The dtype between the two filters, and so whether they round."""
        if not self.resample or self.resample.filter < Filter.BILINEAR:
            return self.source
        first = next(op for op, _ in self.ops if isinstance(op, Cast | Resample))
        return torch.float32 if isinstance(first, Cast) or self.resample.in_floats else self.source

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        return next((op.dtype for op, _ in reversed(self.ops) if isinstance(op, Cast)), self.form.dtype)

    @functools.cached_property
    def colours(self) -> np.ndarray:
        """float32 (3, C): the gain, bias and fill of each channel."""
        colours, dtype = np.array([[1.0], [0.0], [0.0]]).repeat(self.form.channels, axis=1), self.form.dtype
        for op, _ in self.ops:
            if isinstance(op, Pad):
                colours = np.array([*colours[:2], op.fill])
            elif isinstance(op, Cast):
                colours, dtype = colours * (1 / 255 if op.scale and dtype == torch.uint8 else 1), op.dtype
            elif isinstance(op, Normalize):
                colours = (colours - np.outer([0, 1, 1], op.mean)) / op.std
            elif isinstance(op, Broadcast):
                colours = colours.repeat(op.channels, axis=1)
        return colours.astype(np.float32)

    @property
    def channels(self) -> int:
        return self.colours.shape[1]


@dataclass(frozen=True)
class Apply:
    """One call of a `PixelOp`'s kernel, after its branches if it is a `Fan`."""

    op: PixelOp
    salt: int
    source: Form
    dtype: torch.dtype
    channels: int
    branches: list["Program"]
    steps: tuple[Native, ...] = ()

    @functools.cached_property
    def needs_host(self) -> bool:
        return isinstance(self.op, Registered) or any(map(needs_host, self.branches))


@dataclass(frozen=True)
class Fork:
    """A choice among programs that all keep the form."""

    op: Choose
    salt: int
    branches: list["Program"]
    steps: tuple[Native, ...] = ()

    @functools.cached_property
    def needs_host(self) -> bool:
        return any(map(needs_host, self.branches))


Program = list[Pass | Apply | Fork]


class Fused(NamedTuple):
    """How a run starts: with kernels, or with one node that they cannot do."""

    start: Program | Node
    form: Form  # after the start; for a node with branches, they decide it
    rest: Run | None


def needs_host(program: Program) -> bool:
    """Whether it calls a registered function, which takes arrays in the CPU's memory."""
    return any(stage.needs_host for stage in program if not isinstance(stage, Pass))


def _fuse(run: Run, form: Form, kernels: bool) -> Fused:
    program: Program = [Pass(form)] if run.copies and kernels and form.dtype in READABLE else []
    for i, general in enumerate(run.nodes):
        op, after = specialise(general, form)
        if op is not None:
            node = replace(general, op=op)
            if longer := kernels and _joined(program, node, form, after):
                program = longer
            elif program:
                return Fused(program, form, Run(run.nodes[i:]))
            else:
                return Fused(node, after, Run(run.nodes[i + 1 :]) if i + 1 < len(run.nodes) else None)
        if program and not any(step is general.step for step in program[-1].steps):
            program[-1] = replace(program[-1], steps=(*program[-1].steps, general.step))
        form = after
    return Fused(program, form, None)


def specialise(node: Node, form: Form) -> tuple[Op | None, Form]:
    try:
        return node.op.on(form)
    except (BadImage, TypeError, ValueError) as error:
        raise type(error)(f"{node.step.name} cannot take the image: {error}") from None


def _joined(program: Program, node: Node, form: Form, after: Form) -> Program | None:
    """With `node` in the last pass, or else as a stage of its own. None if no kernel can do it there."""
    op = node.op
    if isinstance(op, PixelOp | Choose):
        branches = _programs(node, form) if form.dtype in READABLE else None
        if branches is None or (isinstance(op, PixelOp) and not op.runs_on(form)):
            return None
        if isinstance(op, PixelOp):
            return [*program, Apply(op, node.salt, form, after.dtype, after.channels, branches)]
        return [*program, Fork(op, node.salt, branches)]
    if program and isinstance(last := program[-1], Pass):
        if longer := last.then(op, node.salt):
            return [*program[:-1], longer]
        if form.dtype not in READABLE:  # 16-bit floats, which the next pass could not read
            program = [*program[:-1], replace(last, ops=(*last.ops, (Cast(torch.float32, scale=False), 0)))]
    elif form.dtype not in READABLE:
        return None
    fresh = Pass(form).then(op, node.salt)
    return [*program, fresh] if fresh else None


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
