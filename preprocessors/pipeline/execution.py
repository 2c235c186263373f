"""Take one batch through a plan."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from preprocessors import codecs
from preprocessors.errors import BadImage, BadRow, RowsRefused
from preprocessors.images import Encoded, Pixels
from preprocessors.ops.base import Form, Kind
from preprocessors.ops.dice import Dice
from preprocessors.ops.lower import Call
from preprocessors.ops.mixing import Mix
from preprocessors.ops.pixels import Choose, Fan, PixelOp
from preprocessors.pipeline import clips, user_code
from preprocessors.pipeline.buffers import Images
from preprocessors.pipeline.fuse import Chain, Node, Program, Run
from preprocessors.pipeline.groups import Group, coalesce, compact, in_order, merge
from preprocessors.pipeline.job import Job, choices
from preprocessors.pipeline.placement import placed
from preprocessors.pipeline.plan import Plan
from preprocessors.pipeline.samples import as_pixels, regroup, stack_tuples

_CHUNK_PIXELS = 1 << 24  # of sources at a time, where they are held whole between steps
_COPY = Run((), copies=True)

T = TypeVar("T")


class Backend(Protocol):
    device: torch.device

    def run(self, images: Encoded | Pixels, job: Job) -> tuple[Images, list[BadRow]]:
        """The result has a place for every row, with garbage in those of the bad ones."""


@dataclass
class Execution:
    plan: Plan
    keys: np.ndarray
    cpu: Backend
    backend: Backend
    decoding: codecs.Decoding
    channels_last: bool
    name: Callable[[int], str]
    report: Callable[[list[BadRow]], None]  # raises, unless bad rows are to be skipped
    labels: torch.Tensor | None = None  # one for each position in the batch; a mixing step replaces them

    def __call__(self, sources: list[Group]) -> tuple[np.ndarray, Any]:
        """The rows that were kept, and their results."""
        with self.naming_the_largest(sources):
            return self.finish(self.start(sources))

    def start(self, sources: list[Group]) -> list[Group]:
        """Everything before the first step that needs a whole batch."""
        chunks = self._fronts(sources)
        return [compact(done) for chunk in chunks for done in self._chain(self.plan.middle, chunk, True)]

    def finish(self, groups: list[Group]) -> tuple[np.ndarray, Any]:
        return merge(self._chain(self.plan.back, groups, True), self.backend.device, self.channels_last)

    def decoded(self, files: Group) -> list[Group]:
        return self._run(_COPY, [files], False)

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
        sizes = np.zeros((len(self.keys), 2), np.int64)
        for source in sources:
            if source.form is not None:
                sizes[source.rows] = source.sizes(self.decoding)
        row = int(sizes.prod(axis=1).argmax())
        return (
            f"A batch of {len(sizes)} images does not fit in the memory of {self.backend.device}. The largest is "
            f"{self.name(row)}, at {sizes[row, 0]}×{sizes[row, 1]}. Use a smaller batch, or smaller images."
        )

    def _fronts(self, sources: list[Group]) -> Iterator[list[Group]]:
        """The sources after the plan's front, a part at a time."""
        for source in sources:
            if source.form is None:
                yield self._chain(self.plan.front, [source], False)
                continue
            source = Group(source.rows, source.images, self.plan.opening_form(source.form))
            for part in [source] if self._is_one_job(source) else self.chunks(source):
                yield self._chain(self.plan.front, [part], False)

    def _is_one_job(self, source: Group) -> bool:
        """Whether kernels take each row from its source to its result, with no batch of images in between."""
        if self.plan.front:
            return False
        (run,) = self.plan.middle
        assert isinstance(run, Run) and source.form is not None
        try:
            start, _, rest = run.fused(source.form, suits_kernels(source))
        except BadImage:  # reported when it runs
            return True
        return isinstance(start, list) and rest is None

    def _chain(self, chain: Chain, groups: list[Group], on_device: bool) -> list[Group]:
        for part in chain:
            if not groups:
                break
            if isinstance(part, Call):
                groups = [self._call(part, groups)]
            elif isinstance(part, Node) and isinstance(part.op, Mix):
                groups = [self._mix(part, groups)]
            elif isinstance(part, Node) and isinstance(part.op, Choose):
                groups = self._split(part, groups, on_device)
            else:
                groups = self._run(Run((part,)) if isinstance(part, Node) else part, groups, on_device)
        return groups

    def _call(self, step: Call, groups: list[Group]) -> Group:
        if not step.batched:
            rows, values = in_order(groups, user_code.hand_over)
            return Group(rows, user_code.call_on_rows(step.name, step.transform, values, self.name, rows), None)
        rows, batch = merge(groups, self.backend.device, self.channels_last)
        if groups[0].form and groups[0].form.kind is not Kind.PIL and not isinstance(batch, list):
            batch = user_code.hand_over(batch, groups[0].form.kind)
        return Group(rows, user_code.call_on_batch(step, batch, placed(step.transform, self.backend.device)), None)

    def _mix(self, node: Node, groups: list[Group]) -> Group:
        rows, batch = merge(groups, self.backend.device, self.channels_last)
        user_code.check_is_batch(node.step.name, batch)
        assert isinstance(node.op, Mix) and self.labels is not None
        if any(call.batched for call in self.plan.calls):  # user code may hold the batch
            batch = batch.clone()
        rng = np.random.default_rng(int(self._dice(node, rows).uniform(1)[0, 0] * 2**53))
        try:
            mixed = node.op.mix(batch, self.labels[rows], rng)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{node.step.name} cannot take the batch: {error}") from None
        self.labels = mixed.new_zeros(len(self.keys), mixed.shape[1])
        self.labels[rows] = mixed
        return Group(rows, batch, groups[0].form)

    def _dice(self, node: Node, rows: np.ndarray) -> Dice:
        """Where rows are mixed, they all get one key, which depends on each of them."""
        keys = self.keys[rows]
        return Dice(np.full_like(keys, keys.sum()) if node.mixes else keys, node.salt)

    def _split(self, node: Node, groups: list[Group], on_device: bool) -> list[Group]:
        """A choice that kernels cannot make alone. It needs no sizes, so it takes whatever user code left."""
        rows = np.sort(np.concatenate([group.rows for group in groups]))
        for number, picked in choices(node.op.draw(np.zeros((len(rows), 2), np.int64), self._dice(node, rows))):
            taken: list[Group] = []
            left: list[Group] = []
            for group in groups:
                chosen = np.isin(group.rows, rows[picked])
                for side, mask in ((taken, chosen), (left, ~chosen)):
                    if mask.any():
                        side.append(group.take(mask.nonzero()[0]))
            groups = left + self._chain(node.branches[number], taken, on_device)
        return groups

    def _run(self, run: Run, groups: list[Group], on_device: bool) -> list[Group]:
        groups = coalesce([part for group in groups for part in ([group] if group.form else regroup(group))])
        return [done for group in groups for done in self._run_group(run, group, on_device)]

    def _run_group(self, run: Run, group: Group, on_device: bool) -> list[Group]:
        if group.form is None:
            return self._run_on_values(run, group, on_device)
        try:
            start, form, rest = run.fused(group.form, suits_kernels(group))
        except BadImage as error:
            self.report([BadRow(row, str(error)) for row in group.rows.tolist()])
            return []
        if start and isinstance(start, list):
            resident = isinstance(group.images, Pixels) and group.images.device.type != "cpu"
            backend = self.backend if on_device or resident else self.cpu
            channels_last = not rest and (self.channels_last if on_device else form.kind is Kind.PIL)
            groups = self._launch(start, form, group, backend, channels_last)
        else:
            images = [image.clone() for image in group.images] if run.copies else group.images
            group = Group(group.rows, images, group.form if isinstance(start, Node) else form)
            groups = self._by_reference(start, form, group, on_device) if isinstance(start, Node) else [group]
        return self._run(rest, groups, on_device) if rest else groups

    def _run_on_values(self, run: Run, group: Group, on_device: bool) -> list[Group]:
        """Rows that hold something other than one image."""
        if stacks := stack_tuples(group):  # as from FiveCrop: like the frames of a clip, they share their draws
            return [_as_tuples(done) for done in self._run(run, stacks, on_device)]
        values = group.images  # only torchvision knows what to do with the rest
        for step in {id(node.step): node.step for node in run.nodes}.values():
            for row, value in zip(group.rows.tolist(), values, strict=True):
                if value is None:
                    raise TypeError(f"{self.name(row)}: {step.name} received None. Make the step before it return.")
            values = user_code.call_on_rows(step.name, step.transform, values, self.name, group.rows)
        return [Group(group.rows, values, None)]

    def _launch(self, program: Program, form: Form, group: Group, backend: Backend, channels_last: bool) -> list[Group]:
        assert group.form is not None
        forms, of_clips = (group.form, form), group.axes == 4
        group = clips.to_frames(group) if of_clips else group
        if not isinstance(group.images, Encoded | Pixels):
            group = Group(group.rows, as_pixels(_moved(group.images, backend.device)), group.form)
        reads_in_place = backend is self.cpu or backend.device.type == "cuda"  # the others first cut crops out

        def draw(group: Group, sizes: np.ndarray, keys: np.ndarray) -> Job:
            in_place = reads_in_place and isinstance(group.images, Pixels) and group.images.is_dense_on(backend.device)
            dice = Dice(keys, 0, clips.frame_numbers(group.rows) if of_clips else None)
            return Job(program, forms, sizes, dice, in_place, channels_last and not of_clips)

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
        group, params = self._drawn(group, lambda _, sizes, keys: op.draw(sizes, Dice(keys, node.salt)))
        if params is None:
            return []
        if not isinstance(op, Fan):
            return [Group(group.rows, op.references(group.images, params), form)]
        convert = (lambda image, _: image) if isinstance(op, PixelOp) else user_code.hand_over
        ends = [in_order(self._chain(chain, [group], on_device), convert) for chain in node.branches]
        results = [dict(zip(rows.tolist(), values, strict=True)) for rows, values in ends]
        kept = [i for i, row in enumerate(group.rows.tolist()) if all(row in result for result in results)]
        values = [
            op.combine(group.images[i], [each[group.rows[i]] for each in results], params[i].tolist()) for i in kept
        ]
        are_images = all(isinstance(value, torch.Tensor) for value in values)
        return [Group(group.rows[kept], values, form if are_images else None)] if kept else []

    def _drawn(self, group: Group, draw: Callable[[Group, np.ndarray, np.ndarray], T]) -> tuple[Group, T | None]:
        while len(group.rows):
            try:
                return group, draw(group, group.sizes(self.decoding), self.keys[group.rows])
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


def suits_kernels(group: Group) -> bool:
    """Kernels take images and clips, and would cut the gradient."""
    if isinstance(group.images, Encoded | Pixels):
        return True
    tensors = group.images if isinstance(group.images, list) else [group.images]
    return group.axes <= 4 and not any(tensor.requires_grad for tensor in tensors)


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
    return images.to(device) if isinstance(images, torch.Tensor) else [image.to(device) for image in images]
