"""Take one batch through a plan."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from preprocessors import codecs, timing
from preprocessors.devices import index_into, on_host
from preprocessors.errors import BadImage, BadRow, RowsRefused
from preprocessors.frontends.tvprep import encoded
from preprocessors.images import Encoded, Pixels
from preprocessors.ops.alpha import is_pillows
from preprocessors.ops.base import Form, Kind, Op
from preprocessors.ops.encode import ToFile
from preprocessors.ops.mixing import Mix
from preprocessors.ops.pixels import Choose, Fan, PixelOp
from preprocessors.ops.steps import Call, Native
from preprocessors.pipeline.backends.buffers import Images
from preprocessors.pipeline.backends.on_cpu import OnCpu
from preprocessors.pipeline.planning import high_bit_depth
from preprocessors.pipeline.planning.draws import Draws
from preprocessors.pipeline.planning.fuse import Chain, Node, Program, Run, needs_host
from preprocessors.pipeline.planning.job import Job, choices
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.rows import clips, generators, user_code
from preprocessors.pipeline.rows.groups import Group, coalesce, compact, in_order, merge
from preprocessors.pipeline.rows.placement import placed
from preprocessors.pipeline.rows.samples import as_pixels, regroup, stack_tuples
from preprocessors.pipeline.tracking.tracker import TargetTracker, needs_text

_CHUNK_PIXELS = 1 << 24  # of sources at a time, where they are held whole between steps
_COPY = Run((), copies=True)
_STORED = (Kind.FILE, Kind.PACKED, Kind.ARRAY)

T = TypeVar("T")


class Backend(Protocol):
    device: torch.device

    def run(self, images: Encoded | Pixels, job: Job) -> tuple[Images, list[BadRow]]:
        """The result has a place for every row, with garbage in those of the bad ones."""


@dataclass
class Execution:
    plan: Plan
    draws: Draws
    cpu: OnCpu
    backend: Backend
    decoding: codecs.Decoding
    channels_last: bool
    name: Callable[[int], str]
    report: Callable[[list[BadRow]], None]  # raises, unless bad rows are to be skipped
    labels: torch.Tensor | None = None  # one for each position in the batch; a mixing step replaces them
    kernels: bool = True  # without them, every op is left to torchvision's function
    tracker: TargetTracker | None = None  # where there are targets, a hook, or parameters to record or replay

    def begin(self, sources: list[Group]) -> Callable[[], tuple[np.ndarray, Any]]:
        """`start` now. The result does the rest, and gives the rows that were kept and their results."""
        with self.naming_the_largest(sources):
            groups = self.start(sources)
        return self.naming_the_largest(sources)(lambda: self.finish(groups))

    def start(self, sources: list[Group]) -> list[Group]:
        """Everything before the first step that needs a whole batch."""
        groups = []
        with self.cpu.holding_whole_images():
            for source in sources:
                if source.done is None:
                    chain, chunks = self.plan.middle, self.fronts([source])
                else:
                    chain, chunks = self.plan.cut(source.done)[1], iter([[source]])
                groups += [compact(group) for chunk in chunks for group in self._chain(chain, chunk, True)]
        return groups

    def finish(self, groups: list[Group]) -> tuple[np.ndarray, Any]:
        groups = self._chain(self.plan.back, groups, True)
        if self.tracker:
            groups = self.dropping(groups, self.tracker.finish(_rows(groups)))
        return merge(groups, self.backend.device, self.channels_last, self.cpu.pool.take_for_results)

    def replay(self, run: Run, groups: list[Group], draws: Draws, on_device: bool) -> list[Group]:
        """Take other images through `run`, with parameters that are known."""
        execution = replace(self, draws=draws, channels_last=False, kernels=True, tracker=None)
        if not any(isinstance(group.images, Encoded) for group in groups):
            return execution.run(run, groups, on_device)
        opening = high_bit_depth.opening_of(run)
        parts = (part for group in groups for part in self._with_all_bits(opening, group))
        return [done for part in parts for done in execution.run(opening, [part], on_device)]

    def decoded(self, files: Group) -> list[Group]:
        """For views. High-bit-depth files stay as they are, since each view decides how many bits it keeps."""
        others, high_depth_files = high_bit_depth.split(files, self.decoding)
        pixels = replace(self, tracker=None).run(_COPY, [others] if others else [], False)
        return [*pixels, high_depth_files] if high_depth_files else pixels

    def opened(self, source: Group, in_a_sample: bool) -> Group:
        """`source`, in the form in which torchvision would have had it."""
        assert source.form is not None
        form = self.plan.opening_form(source.form)
        if in_a_sample and not self.plan.conversion and source.form.kind in _STORED and form.kind is not Kind.PIL:
            form = replace(form, kind=Kind.IMAGE)  # so that a fill or dtype that is keyed by Image finds it
        return Group(source.rows, source.images, form)

    def chunks(self, source: Group) -> Iterator[Group]:
        """Parts that are small enough to hold whole."""
        numbers = source.sizes(self.decoding).prod(axis=1).cumsum() // _CHUNK_PIXELS
        return map(source.take, np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(numbers)) + 1))

    @contextlib.contextmanager
    def naming_the_largest(self, sources: list[Group]) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(f"{self._too_large(sources)} {error}") from error

    def _too_large(self, sources: list[Group]) -> str:
        sizes = np.zeros((len(self.draws.keys), 2), np.int64)
        for source in sources:
            if source.form is not None:
                sizes[source.rows] = source.sizes(self.decoding)
        row = int(sizes.prod(axis=1).argmax())
        return (
            f"A batch of {len(sizes)} images does not fit in the memory of {self.backend.device}. The largest is "
            f"{self.name(row)}, at {sizes[row, 0]}×{sizes[row, 1]}. Use a smaller batch, or smaller images."
        )

    def fronts(self, sources: list[Group]) -> Iterator[list[Group]]:
        """The sources after the plan's front, a part at a time."""
        for source in sources:
            if source.form is None:
                yield self._chain(self.plan.front, [source], False)
                continue
            source = self.opened(source, self.tracker is not None and self.tracker.has_samples)
            for alike in self._with_all_bits(self.plan.opening, source):
                for part in [alike] if self._is_one_job(alike) else self.chunks(alike):
                    yield self._chain(self.plan.front, [part], False)

    def _with_all_bits(self, opening: high_bit_depth.Opening, source: Group) -> Iterator[Group]:
        """`source`, with its 16-bit files decoded to floats, a few at a time, if `opening` can keep their bits."""
        others, high_depth_files = opening.split(source, self.decoding)
        if others:
            yield others
        for part in self.chunks(high_depth_files) if high_depth_files else ():
            yield from high_bit_depth.decoded(part, opening, self.cpu, self.report)

    def _is_one_job(self, source: Group) -> bool:
        """Whether kernels take each row from its source to its result, with no batch of images in between."""
        if self.plan.front:
            return False
        (run,) = self.plan.middle
        assert isinstance(run, Run) and source.form is not None
        try:
            start, _, rest = run.fused(source.form, self.kernels and suits_kernels(source))
        except BadImage:  # reported when it runs
            return True
        return isinstance(start, list) and rest is None

    def _chain(self, chain: Chain, groups: list[Group], on_device: bool) -> list[Group]:
        for part in chain:
            if not groups:
                break
            if isinstance(part, Call):
                with self._replayable(part):
                    groups = self._call_tracked(part, groups) if self.tracker else [self._call(part, groups)]
            elif isinstance(part, Node) and isinstance(part.op, Mix):
                groups = self._mix(part, groups)
            elif isinstance(part, Node) and isinstance(part.op, Choose):
                groups = self._split(part, groups, on_device)
            else:
                groups = self.run(Run((part,)) if isinstance(part, Node) else part, groups, on_device)
        return groups

    @contextlib.contextmanager
    def _replayable(self, step: Call | Native) -> Iterator[None]:
        """Around a step that runs as written. Its own draws were not recorded, so a replay must see none."""
        if not (self.tracker and self.tracker.replays):
            yield
            return
        held = generators.held_by([step.transform])
        before = generators.snapshot(held)
        yield
        if generators.snapshot(held) != before:
            raise ValueError(
                f"The step {step.name} runs as written and makes draws of its own, so it cannot be replayed. "
                "Register it as an operation with draw=."
            )

    def _call(self, step: Call, groups: list[Group]) -> Group:
        if not step.batched:
            rows, values = in_order(groups, user_code.handing_over_to(step))
            seeds = user_code.row_seeds(step, self.plan.calls, self.draws.keys)
            return Group(rows, user_code.call_step(step, values, self.name, rows, seeds), None)
        rows, batch = merge(groups, self.backend.device, self.channels_last)
        if groups[0].form and groups[0].form.kind is not Kind.PIL and not isinstance(batch, list):
            batch = user_code.hand_over(batch, groups[0].form.kind)
        return Group(rows, user_code.call_on_batch(step, batch, placed(step.transform, self.backend.device)), None)

    def _call_tracked(self, step: Call, groups: list[Group]) -> list[Group]:
        tracker = self.tracker
        assert tracker is not None
        if step.batched or not tracker.has_samples:
            done = self._call(step, groups)
            return self.dropping([done], tracker.called(step, done.rows, done.images))
        groups = self.dropping(groups, tracker.settle(_rows(groups)))
        hand_over = user_code.handing_over_to(step)
        rows, images = in_order(groups, lambda image, kind: hand_over(image, _in_a_sample(kind)))
        images, bad = tracker.call(step, rows, images, user_code.row_seeds(step, self.plan.calls, self.draws.keys))
        return self.dropping([Group(rows, images, None)], bad)

    def _mix(self, node: Node, groups: list[Group]) -> list[Group]:
        groups, _, seeds = self._decide(node, groups)
        if not groups:
            return []
        rows, batch = merge(groups, self.backend.device, self.channels_last)
        user_code.check_is_batch(node.step.name, batch)
        assert isinstance(node.op, Mix) and self.labels is not None
        if any(call.batched for call in self.plan.calls):  # user code may hold the batch
            batch = batch.clone()
        index = index_into(self.labels, rows)
        try:
            mixed = node.op.mix(batch, self.labels[index], int(seeds[0, 0]))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{node.step.name} cannot take the batch: {error}") from None
        self.labels = mixed.new_zeros(len(self.draws.keys), mixed.shape[1])
        self.labels[index] = mixed
        return self._left(node, [Group(rows, batch, groups[0].form)])

    def _decide(self, node: Node, groups: list[Group]) -> tuple[list[Group], np.ndarray, np.ndarray]:
        """Draw an op that needs no sizes: the groups and rows that are left, and their parameters."""
        rows = _rows(groups)
        if self.tracker:
            groups = self.dropping(groups, self.tracker.enter(node, rows))
            rows = _rows(groups)
        sizes = np.zeros((len(rows), 2), np.int64)
        if self.tracker:
            return groups, rows, self.draws.of(node.op, node.salt, rows, sizes)
        return groups, rows, node.op.draw(sizes, node.rng(self.draws.keys[rows]))

    def _left(self, node: Node, groups: list[Group]) -> list[Group]:
        """After a node whose end only this class sees."""
        return self.dropping(groups, self.tracker.leave(node, _rows(groups))) if self.tracker else groups

    def _split(self, node: Node, groups: list[Group], on_device: bool) -> list[Group]:
        """A choice that kernels cannot make alone. It needs no sizes, so it takes whatever user code left."""
        groups, rows, turns = self._decide(node, groups)
        for number, picked in choices(turns) if groups else ():
            taken: list[Group] = []
            left: list[Group] = []
            for group in groups:
                chosen = np.isin(group.rows, rows[picked])
                for side, mask in ((taken, chosen), (left, ~chosen)):
                    if mask.any():
                        side.append(group.take(mask.nonzero()[0]))
            groups = left + self._chain(node.branches[number], taken, on_device)
        return self._left(node, groups)

    def run(self, run: Run, groups: list[Group], on_device: bool) -> list[Group]:
        groups = coalesce([part for group in groups for part in ([group] if group.form else regroup(group))])
        return [done for group in groups for done in self._run_group(run, group, on_device)]

    def _run_group(self, run: Run, group: Group, on_device: bool) -> list[Group]:
        if group.form is None:
            return self._run_on_values(run, group, on_device)
        try:
            start, form, rest = run.fused(group.form, self.kernels and suits_kernels(group))
        except BadImage as error:
            self.report([BadRow(row, str(error)) for row in group.rows.tolist()])
            return []
        group = self._tracked(run, start, rest, group)
        if not len(group.rows):
            return []
        if start and isinstance(start, list):
            resident = isinstance(group.images, Pixels) and group.images.device.type != "cpu"
            backend = self.backend if on_device or resident else self.cpu
            if backend is not self.cpu and needs_host(start):
                backend = self.cpu
            channels_last = not rest and (self.channels_last if on_device else form.kind is Kind.PIL)
            is_for_a_file = rest is not None and isinstance(rest.nodes[0].op, ToFile)  # which has them interleaved
            groups = self._launch(start, form, group, backend, channels_last or is_for_a_file)
        else:
            images = [image.clone() for image in group.images] if run.copies else group.images
            group = Group(group.rows, images, group.form if isinstance(start, Node) else form)
            groups = self._by_reference(start, form, group, on_device) if isinstance(start, Node) else [group]
        return self.run(rest, groups, on_device) if rest else groups

    def _tracked(self, run: Run, start: Program | Node, rest: Run | None, group: Group) -> Group:
        """Draw what is about to run, and take the targets through it. Returns the rows that are left."""
        if self.tracker is None:
            if run.needs and not self.draws.is_given(run.needs.salt):
                raise TypeError(needs_text(run.needs))
            return group
        assert group.form is not None
        nodes, form = high_bit_depth.as_written(run, rest, group.form)
        ahead = None
        if isinstance(start, Node) and start.branches:  # its branches are followed as they run
            nodes, ahead = nodes[:-1], None if isinstance(start.op, Choose) else start
        bad = self.tracker.walk(nodes, form, group.rows, group.sizes(self.decoding))
        if ahead:
            bad += self.tracker.enter(ahead, np.setdiff1d(group.rows, [row.position for row in bad]))
        return next(iter(self.dropping([group], bad)), group.take(group.rows[:0]))

    def _run_on_values(self, run: Run, group: Group, on_device: bool) -> list[Group]:
        """Rows that hold something other than one image."""
        if stacks := stack_tuples(group):  # as from FiveCrop: like the frames of a clip, they share their draws
            return [_as_tuples(done) for done in self.run(run, stacks, on_device)]
        values = group.images  # only torchvision knows what to do with the rest
        for step in {id(node.step): node.step for node in run.nodes}.values():
            for row, value in zip(group.rows.tolist(), values, strict=True):
                if value is None:
                    raise TypeError(f"{self.name(row)}: {step.name} received None. Make the step before it return.")
            with self._replayable(step):
                values = user_code.call_on_rows(step.name, step.transform, values, self.name, group.rows)
            if self.tracker:
                self.tracker.note_call(step.name, group.rows)
        return [Group(group.rows, values, None)]

    def _launch(self, program: Program, form: Form, group: Group, backend: Backend, channels_last: bool) -> list[Group]:
        assert group.form is not None
        forms, of_clips = (group.form, form), group.axes == 4
        group = clips.to_frames(group) if of_clips else group
        if not isinstance(group.images, Encoded | Pixels):
            group = Group(group.rows, as_pixels(_moved(group.images, backend.device)), group.form)
        reads_in_place = backend is self.cpu or backend.device.type == "cuda"  # the others first cut crops out

        def draw(group: Group, sizes: np.ndarray) -> Job:
            in_place = reads_in_place and isinstance(group.images, Pixels) and group.images.is_dense_on(backend.device)
            frames = clips.frame_numbers(group.rows) if of_clips else None

            def params(op: Op, salt: int, picked: Any, sizes: np.ndarray) -> np.ndarray:
                drawn = self.draws.of(op, salt, group.rows[picked], sizes)
                return drawn if frames is None else op.for_frames(drawn, frames[picked])

            return Job(program, forms, sizes, params, in_place, channels_last and not of_clips)

        group, job = self._drawn(group, draw)
        if job is None:
            return []
        results, bad = backend.run(group.images, job)
        group = self._without(Group(group.rows, results, form), bad)
        return [clips.from_frames(group) if of_clips else group] if len(group.rows) else []

    def _by_reference(self, node: Node, form: Form, group: Group, on_device: bool) -> list[Group]:
        op = node.op
        if isinstance(op, Choose):
            return self._split(node, [group], on_device)
        group, params = self._drawn(group, lambda left, sizes: self.draws.of(op, node.salt, left.rows, sizes))
        if params is None:
            return []
        if isinstance(op, ToFile):
            return [Group(group.rows, self._files(group.images, op), None)]
        if not isinstance(op, Fan):
            with timing.stage(timing.KERNELS):
                assert group.form is not None
                images = on_host(group.images) if op.needs_host or is_pillows(group.form) else group.images
                return [Group(group.rows, op.references(images, params), form)]
        convert = (lambda image, _: image) if isinstance(op, PixelOp) else user_code.hand_over
        ends = [in_order(self._chain(chain, [group], on_device), convert) for chain in node.branches]
        results = [dict(zip(rows.tolist(), values, strict=True)) for rows, values in ends]
        kept = [i for i, row in enumerate(group.rows.tolist()) if all(row in result for result in results)]
        values = [
            op.combine(group.images[i], [each[group.rows[i]] for each in results], params[i].tolist()) for i in kept
        ]
        are_images = all(isinstance(value, torch.Tensor) for value in values)
        return self._left(node, [Group(group.rows[kept], values, form if are_images else None)]) if kept else []

    def _files(self, images: Images, op: ToFile) -> list[Any]:
        files = list(on_host(images))

        def encode(row: int, _: int) -> None:
            files[row] = encoded(files[row], op)

        with timing.stage(timing.KERNELS):
            self.cpu.threads.share(encode, len(files), 1)
        return files

    def _drawn(self, group: Group, draw: Callable[[Group, np.ndarray], T]) -> tuple[Group, T | None]:
        while len(group.rows):
            try:
                return group, draw(group, group.sizes(self.decoding))
            except RowsRefused as refused:  # the other rows draw the same again
                bad = [BadRow(row.position, f"The image is refused: {row.cause}") for row in refused.rows]
                group = self._without(group, bad)
        return group, None

    def _without(self, group: Group, bad: list[BadRow]) -> Group:
        if not bad:
            return group
        causes = {int(group.rows[row.position]): row.cause for row in bad}  # a clip's frames are one row
        self.report([BadRow(row, cause) for row, cause in causes.items()])
        return group.take(np.flatnonzero(~np.isin(group.rows, list(causes))))

    def dropping(self, groups: list[Group], bad: list[BadRow]) -> list[Group]:
        """`bad` has positions in the batch."""
        if not bad:
            return groups
        first_causes = {row.position: row for row in reversed(bad)}
        self.report([first_causes[row] for row in sorted(first_causes)])
        return without(groups, list(first_causes))


def suits_kernels(group: Group) -> bool:
    """Kernels take images and clips, and would cut the gradient."""
    if isinstance(group.images, Encoded | Pixels):
        return True
    tensors = group.images if isinstance(group.images, list) else [group.images]
    return group.axes <= 4 and not any(tensor.requires_grad for tensor in tensors)


def without(groups: list[Group], rows: list[int]) -> list[Group]:
    staying = [(group, np.flatnonzero(~np.isin(group.rows, rows))) for group in groups]
    return [group.take(picked) for group, picked in staying if len(picked)]


def _rows(groups: list[Group]) -> np.ndarray:
    return np.sort(np.concatenate([np.zeros(0, np.int64), *(group.rows for group in groups)]))


def _in_a_sample(kind: Kind) -> Kind:
    """Among targets, a plain tensor would not count as the image."""
    return kind if kind in (Kind.PIL, Kind.VIDEO) else Kind.IMAGE


def _as_tuples(stacks: Group) -> Group:
    if stacks.form is None:
        return stacks
    kind = stacks.form.kind
    values = [tuple(user_code.hand_over(image, kind) for image in stack) for stack in stacks.images]
    return Group(stacks.rows, values, None)


def _moved(images: Images, device: torch.device) -> Images:
    """A backend reads the host's memory or its own device's."""
    first = images if isinstance(images, torch.Tensor) else images[0]
    if first.is_cpu or first.device == device:
        return images
    if device.type == "cpu":
        return on_host(images)
    return images.to(device) if isinstance(images, torch.Tensor) else [image.to(device) for image in images]
