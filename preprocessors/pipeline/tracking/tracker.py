"""Draw each op just before its kernels run, to take targets through it and to record or replay its parameters.

The kernels then look these draws up. So the image keeps its fusion, whatever happens to its targets.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torchvision import tv_tensors

from preprocessors import codecs, timing
from preprocessors.errors import BadImage, BadRow, RowsRefused
from preprocessors.frontends.adapters import Adapter
from preprocessors.ops.base import Form, Kind, Op
from preprocessors.ops.iou_crop import CropByOverlap
from preprocessors.ops.pixels import Choose
from preprocessors.ops.scaling import draw_on_grids
from preprocessors.ops.steps import Call
from preprocessors.pipeline.planning.draws import Draws
from preprocessors.pipeline.planning.fuse import Node, Run, specialise
from preprocessors.pipeline.planning.job import choices
from preprocessors.pipeline.rows import user_code
from preprocessors.pipeline.tracking import adapting, hooks, records
from preprocessors.targets import AppliedStep, Sample
from preprocessors.targets.base import Move, Size
from preprocessors.targets.nesting import image_size
from preprocessors.targets.rasters import PendingRaster


@dataclass(slots=True)
class RowState:
    """All that is known of one row apart from its image. It can be pickled, to go on in another process."""

    sample: Sample
    record: records.Record | None  # where one is being made
    replay: dict[str, records.Record] | None  # the steps that are still to come, by place
    open_steps: list[hooks.OpenStep] = field(default_factory=list)


@dataclass
class TargetTracker:
    """Rows are positions in the batch. Methods return the rows that turned out bad, and the caller drops those."""

    states: dict[int, RowState]
    draws: Draws
    decoding: codecs.Decoding
    name: Callable[[int], str]
    render: Callable[[list[PendingRaster], bool], list[BadRow]]  # runs pending ops; True for the final results
    hook: hooks.Hook | None
    has_rules: bool  # whether a target may need a user's rule

    def __post_init__(self) -> None:
        self.has_samples = any(state.sample.image for state in self.states.values())
        self.replays = any(state.replay is not None for state in self.states.values())
        self._watches = self.hook is not None or (self.has_rules and self.has_samples)  # user code wants to see steps
        self._bad: dict[int, str] = {}
        self._reported = 0

    def walk(self, nodes: Sequence[Node], form: Form, rows: np.ndarray, sizes: np.ndarray) -> list[BadRow]:
        """Nodes whose branches all keep the form."""
        for row, size in zip(rows.tolist(), sizes.tolist(), strict=True):
            self.states[row].sample.size = tuple(size)
        with timing.stage(timing.TARGETS):
            form = self._walk(nodes, form, rows.tolist())
        for row in rows.tolist():
            self.states[row].sample.kind = form.kind
        return self._news()

    def enter(self, node: Node, rows: np.ndarray) -> list[BadRow]:
        """A node whose branches the caller runs."""
        self._enter(node, node.op, rows.tolist())
        return self._news()

    def leave(self, node: Node, rows: np.ndarray) -> list[BadRow]:
        self._leave(node, rows.tolist())
        return self._news()

    def settle(self, rows: np.ndarray, final: bool = False) -> list[BadRow]:
        """Make the masks and further images of these rows."""
        rasters = [each for row in rows.tolist() for each in self.states[row].sample.rasters(row)]
        with timing.stage(timing.TARGETS):
            return self.render(rasters, final) if rasters else []

    def finish(self, rows: np.ndarray) -> list[BadRow]:
        for row in rows.tolist():
            if left_over := self.states[row].replay:
                with self._blaming(row):
                    records.check_all_used(left_over)
        return self._news() + self.settle(rows, final=True)

    def call(
        self, step: Call, rows: np.ndarray, images: list[Any], seed_of: Callable[[int], int]
    ) -> tuple[list[Any], list[BadRow]]:
        """Run user code on whole samples, which are settled. Returns the images in its results."""
        for i, row in enumerate(rows.tolist()):
            state = self.states[row]
            with self._blaming(row, f"After the step {step.name}: "):
                function: Callable[[Any], Any]
                if isinstance(step.transform, Adapter):
                    whole, function = images[i], functools.partial(adapting.call, step, state.sample, seed_of(row))
                else:
                    whole = hooks.for_user_code(step, state.sample, images[i])
                    function = hooks.unpacking(step.transform, whole)
                result = user_code.call(step.name, function, whole, self.name, row)
                try:
                    images[i], sample = state.sample.returned(result, self.decoding)
                except TypeError as error:
                    raise TypeError(f"The step {step.name} returned {user_code.describe(result)}. {error}") from None
                sample.size, state.sample = state.sample.size, sample
                if (size := image_size(images[i])) is None:
                    raise TypeError(f"The step {step.name} returned {user_code.describe(images[i])} for the image.")
                sample.check_sizes(size, sample.followers)
        return images, self.called(step, rows, images)

    def called(self, step: Call, rows: np.ndarray, images: Any) -> list[BadRow]:
        """After user code has made these images."""
        self.note_call(step.name, rows)
        for row, image in zip(rows.tolist(), images, strict=True):
            sample = self.states[row].sample
            before, sample.size = sample.size, image_size(image) or sample.size
            sample.kind = Kind(type(image)) if type(image) in _WRAPPED else Kind.TENSOR
            self._call_hook(row, AppliedStep(step.name, step.transform, {}, before, sample.size, None))
        return self._news()

    def note_call(self, name: str, rows: np.ndarray) -> None:
        for row in rows.tolist():
            state = self.states[row]
            if state.record:
                state.record["steps"].append(records.call_entry(name))
            for step in state.open_steps:
                step.matrix = None

    def _walk(self, nodes: Sequence[Node], form: Form, rows: list[int]) -> Form:
        for node in nodes:
            special, form = specialise(node, form)
            rows, params = self._enter(node, special or node.op, self._alive(rows))
            if isinstance(node.op, Choose):
                turns = [(number, [rows[i] for i in picked.tolist()]) for number, picked in choices(params)]
            else:
                turns = [(number, rows) for number in range(len(node.branches))]
            for number, takers in turns if rows else ():
                for run in node.branches[number]:
                    assert isinstance(run, Run)
                    self._walk(run.nodes, form, takers)
            self._leave(node, self._alive(rows))
        return form

    def _enter(self, node: Node, op: Op, rows: list[int]) -> tuple[list[int], np.ndarray]:
        """Draw `op`, which is the node's as it acts on the image. Returns the rows that it takes, and their draws."""
        while rows:
            states = [self.states[row] for row in rows]
            sizes = np.array([state.sample.size for state in states])
            try:
                params = self._draw(node, op, rows, states, sizes)
                break
            except RowsRefused as refused:
                self._bad |= {rows[row.position]: row.cause for row in refused.rows}
                rows = self._alive(rows)
        else:
            return [], np.zeros((0, 0), np.int64)
        self.draws.give(node.salt, rows, params.tolist())
        for row, state, move in zip(rows, states, Move.each(node.op, sizes, params), strict=True):
            if state.record and (entry := records.entry(node.place, op, move.size, move.params)):
                state.record["steps"].append(entry)
            if self._watches:
                state.open_steps += [hooks.OpenStep(move.size)] if node.opens else []
                hooks.extend_steps(state.open_steps, move)
            if self.has_samples and not node.branches:
                with self._blaming(row):
                    state.sample.follow(move)
            if op.moves:
                state.sample.size = move.new_size
        return rows, params

    def _draw(self, node: Node, op: Op, rows: list[int], states: list[RowState], sizes: np.ndarray) -> np.ndarray:
        rng, replays = node.rng(self.draws.keys[rows]), self.replays
        leaders: list[Any] = [state.sample.first(op.needs) for state in states] if op.needs and not replays else []
        if None in leaders:
            raise TypeError(f"{self.name(rows[leaders.index(None)])}: {needs_text(node)}")
        try:
            if isinstance(op, CropByOverlap) and leaders:
                boxes: list[Any] = [state.sample.targets[name] for state, name in zip(states, leaders, strict=True)]
                return op.draw(sizes, rng, [each.corners() for each in boxes])
            grids = [[state.sample.grid] for state in states]
            params = op.draw(sizes, rng) if max(grids) == [1] else draw_on_grids(op, sizes, rng, np.array(grids))
        except RowsRefused as refused:
            raise RowsRefused(
                [BadRow(row.position, f"The image is refused: {row.cause}") for row in refused.rows]
            ) from None
        return _replayed(node.place, op, states, sizes, params) if replays else params

    def _leave(self, node: Node, rows: list[int]) -> None:
        name, transform = node.step.name, node.step.transform
        for row in rows if self._watches and node.closes else ():
            state = self.states[row]
            opened = state.open_steps.pop()
            step = AppliedStep(name, transform, opened.params, opened.size, state.sample.size, opened.matrix)
            if opened.moved:
                with self._blaming(row, f"After the rules for {step.name}: "):
                    hooks.apply_rules(state.sample, step, functools.partial(self._settle_one, row))
            self._call_hook(row, step)

    def _call_hook(self, row: int, step: AppliedStep) -> None:
        if self.hook and row not in self._bad:
            with self._blaming(row, f"After the hook for {step.name}: "):
                hooks.call_hook(self.hook, self.states[row].sample, step, functools.partial(self._settle_one, row))

    def _settle_one(self, row: int, name: str, size: Size) -> None:
        if bad := self.render([PendingRaster(row, name, self.states[row].sample.targets[name], size)], False):
            raise BadImage(bad[0].cause)

    def _alive(self, rows: list[int]) -> list[int]:
        return [row for row in rows if row not in self._bad] if self._bad else rows

    def _news(self) -> list[BadRow]:
        news = [BadRow(row, cause) for row, cause in self._bad.items()][self._reported :]
        self._reported = len(self._bad)
        return news

    @contextmanager
    def _blaming(self, row: int, when: str = "") -> Iterator[None]:
        try:
            yield
        except BadImage as error:
            self._bad[row] = f"{when}{error}"
        except Exception as error:
            if not getattr(error, "__notes__", None):
                error.add_note(f"It arose in {self.name(row)}.")
            raise


_WRAPPED = (tv_tensors.Image, tv_tensors.Video)


def needs_text(node: Node) -> str:
    kind = getattr(node.op.needs, "__name__", "")
    return (
        f"{node.step.name} needs {kind}. Read a source that has them, such as a COCO JSON file, declare their column "
        "with targets=, or pass samples that hold tv_tensors."
    )


def _replayed(place: str, op: Op, states: list[RowState], sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
    """`params` were drawn, and show what the recorded ones must look like."""
    bad = []
    for row, state in enumerate(states):
        try:
            params[row] = records.restored((state.replay or {}).get(place), place, op, sizes[row], params[row])
        except BadImage as error:
            bad.append(BadRow(row, str(error)))
    if bad:
        raise RowsRefused(bad)
    for state in states:
        (state.replay or {}).pop(place, None)
    return params
