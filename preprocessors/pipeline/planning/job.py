"""Draw a program for a batch: which kernels run on which rows, and where the images lie in between."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from preprocessors.errors import BadRow, RowsRefused
from preprocessors.images import ADDRESS, CHANNEL_STRIDE
from preprocessors.jit import brief_kernel
from preprocessors.ops.base import Form, Op
from preprocessors.ops.window import Window
from preprocessors.pipeline.backends.buffers import dense_views
from preprocessors.pipeline.planning.fuse import Apply, Fork, Pass, Program

# An image is its row, its number in the job (the sources come first), its scratch slot and its size.
_ROW, _NUMBER, _SLOT, _SIZE = 0, 1, 2, slice(3, 5)

Allocate = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # rows, slots and bytes to addresses
Draw = Callable[[Op, int, Any, np.ndarray], np.ndarray]  # an op, its salt, an index of rows and sizes to parameters


class Launch(NamedTuple):
    """One kernel on some of the rows."""

    stage: Pass | Apply
    reads: np.ndarray  # image numbers
    makes: np.ndarray  # images, in the order of their rows
    params: np.ndarray  # for a Pass, the table of its Window
    step: int = 0  # it needs only launches of earlier steps, and no other of its own step has any of its rows

    @property
    def rows(self) -> np.ndarray:
        return self.makes[:, _ROW]


class Job:
    """Unless the sources are `in_place` (whole, dense CHW, on the device), the first launch is a Pass on all rows."""

    def __init__(
        self,
        program: Program,
        forms: tuple[Form, Form],
        sizes: np.ndarray,
        draw: Draw,
        in_place: bool,
        channels_last: bool,
    ) -> None:
        self.count = self._images = len(sizes)
        self.form, self.channels_last = forms[1], channels_last
        self.launches: list[Launch] = []
        self._draws, self._step = draw, 0
        first = program[0]
        if in_place and len(program) > 1 and isinstance(first, Pass) and first.is_copy:
            program = program[1:]
        elif not in_place and not isinstance(first, Pass):
            program = [Pass(forms[0]), *program]
        if channels_last and not isinstance(program[-1], Pass):
            program = [*program, Pass(self.form)]
        images = np.full((self.count, 5), -1)
        images[:, _ROW] = images[:, _NUMBER] = np.arange(self.count)
        images[:, _SIZE] = sizes
        images = self._trace(program, images, 0)
        if isinstance(program[-1], Fork) and (untouched := images[:, _NUMBER] < self.count).any():
            images[untouched] = self._trace([Pass(self.form)], images[untouched], 0)
        self._results, self.sizes = images[:, _NUMBER], images[:, _SIZE]

    def wire(self, sources: np.ndarray, targets: np.ndarray, allocate: Allocate) -> list[tuple[np.ndarray, np.ndarray]]:
        """The views that each launch reads and writes. `allocate` is called if any image needs scratch memory."""
        if len(self.launches) == 1 and self.launches[0].reads.ndim == 1:
            return [(_broadcast(self.launches[0], sources), targets)]
        makers = [launch for launch in self.launches if not _edits(launch.stage)]
        made = np.concatenate([launch.makes for launch in makers])
        counts = [len(launch.makes) for launch in makers]
        pixel_bytes = [launch.stage.channels * launch.stage.dtype.itemsize for launch in makers]
        views, _ = dense_views(made[:, _SIZE], 1, 1, False)
        sizes = (views[:, CHANNEL_STRIDE] * np.repeat(pixel_bytes, counts) + 63) & -64
        sizes[self._results - self.count] = 0
        views[:, ADDRESS] = allocate(made[:, _ROW], made[:, _SLOT], sizes)
        views = np.concatenate([sources, views])
        views[self._results] = targets
        wires, end = [], self.count
        for launch in self.launches:
            read = views.take(launch.reads, axis=0)
            written = read.copy() if _edits(launch.stage) else views[end : (end := end + len(read))]
            wires.append((_broadcast(launch, read), written))
        return wires

    def _trace(self, program: Program, images: np.ndarray, floor: int) -> np.ndarray:
        """The images after `program`, which alternates between the slots `floor` and `floor + 1`."""
        for stage in program:
            rows, sizes, reads = images[:, _ROW], images[:, _SIZE], images[:, _NUMBER]
            if isinstance(stage, Fork):
                images = self._fork(stage, images, floor)
                continue
            if isinstance(stage, Pass):
                window = Window(sizes)
                for op, salt in stage.geometry:
                    op.fold(window, self._draw(op, salt, rows, window.sizes))
                params, sizes = window.table, window.sizes
            else:
                params = self._draw(stage.op, stage.salt, rows, sizes)
                if stage.op.in_place:
                    images = self._own(images, stage.source, floor)
                    self._add(stage, images[:, _NUMBER], images, params)
                    continue
                sizes = stage.op.sizes_after(sizes, params)
                if stage.branches:
                    ends = [self._trace(branch, images, floor + 2 + 2 * i) for i, branch in enumerate(stage.branches)]
                    reads = np.stack([reads, *(end[:, _NUMBER] for end in ends)], axis=1)
            images = images.copy()
            _renumber(images, self._images, floor)
            images[:, _SIZE] = sizes
            self._images += len(images)
            self._add(stage, reads, images, params)
        return images

    def _add(self, stage: Pass | Apply, reads: np.ndarray, makes: np.ndarray, params: np.ndarray) -> None:
        self.launches.append(Launch(stage, reads, makes, params, self._step))
        self._step += 1

    def _own(self, images: np.ndarray, form: Form, floor: int) -> np.ndarray:
        """`images`, with copies of those that are the caller's or that other branches read."""
        images, shared = images.copy(), images[:, _SLOT] < floor
        if shared.any():
            images[shared] = self._trace([Pass(form)], images[shared], floor)
        return images

    def _fork(self, fork: Fork, images: np.ndarray, floor: int) -> np.ndarray:
        images = images.copy()
        for turn in self._draw(fork.op, fork.salt, images[:, _ROW], images[:, _SIZE]).T:
            order = turn.argsort(kind="stable")
            ends = np.bincount(turn + 1, minlength=len(fork.branches) + 1).cumsum().tolist()
            before, first, last = images.take(order, axis=0), self._step, self._step
            after = before.copy()
            for branch, (start, stop) in zip(fork.branches, itertools.pairwise(ends), strict=True):
                if branch and start < stop:
                    self._step = first
                    after[start:stop] = self._trace(branch, before[start:stop], floor)
                    last = max(last, self._step)
            images[order], self._step = after, last
        return images

    def _draw(self, op: Op, salt: int, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        try:
            return self._draws(op, salt, rows if len(rows) < self.count else slice(None), sizes)
        except RowsRefused as refused:
            raise RowsRefused([BadRow(int(rows[row.position]), row.cause) for row in refused.rows]) from None


def choices(turns: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """From a `Choose`'s parameters: each branch to run, in order, with the positions that take it."""
    return [(number, (turn == number).nonzero()[0]) for turn in turns.T for number in sorted(set(turn.tolist()) - {-1})]


@brief_kernel
def _renumber(images: np.ndarray, first: int, floor: int) -> None:
    """Make them new images, each in the other slot."""
    for i in range(len(images)):
        images[i, _NUMBER], images[i, _SLOT] = first + i, floor + (images[i, _SLOT] == floor)


def _edits(stage: Pass | Apply) -> bool:
    return isinstance(stage, Apply) and stage.op.in_place


def _broadcast(launch: Launch, sources: np.ndarray) -> np.ndarray:
    """A pass that makes more channels than it reads finds the grey one in each."""
    if isinstance(launch.stage, Pass) and launch.stage.channels != launch.stage.form.channels:
        sources = sources.copy()
        sources[:, CHANNEL_STRIDE] = 0
    return sources
