"""Take one batch through a plan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import PIL.Image
import torch
from torchvision.transforms.v2 import functional as F

from preprocessors import codecs
from preprocessors.errors import BadImage, BadRow, RowsRefused
from preprocessors.images import Encoded, Pixels
from preprocessors.ops.base import Form, Kind
from preprocessors.ops.dice import Dice
from preprocessors.pipeline import user_code
from preprocessors.pipeline.buffers import Images
from preprocessors.pipeline.fuse import Fused, Launch, Pass, Unfused
from preprocessors.pipeline.placement import placed
from preprocessors.pipeline.plan import Plan
from preprocessors.pipeline.samples import Group, as_pixels, regroup

_CHUNK_PIXELS = 1 << 24  # of sources at a time on their way to user code, which holds them whole


class Backend(Protocol):
    device: torch.device

    def run(
        self, images: Encoded | Pixels, launches: list[Launch], channels_last: bool
    ) -> tuple[Images, list[BadRow]]: ...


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
    each_row: int = field(init=False)  # how many calls come before the first on a whole batch

    def __post_init__(self) -> None:
        self.each_row = sum(not step.batched for step in self.plan.calls)

    def __call__(self, sources: list[Group]) -> tuple[np.ndarray, Any]:
        """The rows that were kept, and their results."""
        try:
            return self._whole_batch(self._each_row(sources))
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

    def _each_row(self, sources: list[Group]) -> list[Group]:
        """Everything before the first call on a whole batch."""
        groups = []
        for source in sources:
            if source.form is not None:
                form = self.plan.opening_form(source.form, isinstance(source.images, Encoded))
                source = Group(source.rows, source.images, form)
            for chunk in self._chunks(source):
                groups += self._through_rows(chunk)
        return groups

    def _whole_batch(self, groups: list[Group]) -> tuple[np.ndarray, Any]:
        for run in range(self.each_row, len(self.plan.calls)):
            if groups:
                kind = Kind.IMAGE if groups[0].form and groups[0].form.kind is Kind.IMAGE else Kind.TENSOR
                rows, batch = self._merge(groups)
                batch = batch if isinstance(batch, list) else user_code.hand_over(batch, kind)
                step = self.plan.calls[run]
                result = user_code.call_on_batch(step, batch, placed(step.transform, self.backend.device))
                groups = self._after_call(run + 1, rows, result)
        return self._merge(groups)

    def _chunks(self, source: Group) -> Iterator[Group]:
        if not self.each_row or source.form is None:
            yield source
            return
        numbers = source.sizes(self.decoding).prod(axis=1).cumsum() // _CHUNK_PIXELS
        for picked in np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(numbers)) + 1):
            yield source.take(picked)

    def _through_rows(self, source: Group) -> list[Group]:
        groups = self._run(0, source)
        for run, step in enumerate(self.plan.calls[: self.each_row], start=1):
            rows, values = _in_order(groups, user_code.hand_over)
            groups = self._after_call(run, rows, self._call(step, rows, values))
        return groups

    def _call(self, step: Any, rows: np.ndarray, values: Any) -> list[Any]:
        return [
            user_code.call(step.name, step.transform, value, self.name, row)
            for row, value in zip(rows.tolist(), values, strict=True)
        ]

    def _after_call(self, run: int, rows: np.ndarray, values: Any) -> list[Group]:
        if not self.plan.runs[run] or not len(rows):
            return [Group(rows, values, None)] if len(rows) else []
        if isinstance(values, torch.Tensor) and values.ndim > 3 and values.numel():
            kind = Kind.TENSOR if type(values) is torch.Tensor else Kind.IMAGE
            groups = [Group(rows, values.as_subclass(torch.Tensor), Form(kind, values.dtype, values.shape[-3]))]
        else:
            groups = regroup(rows.tolist(), values)
        return [done for group in groups for done in self._run(run, group)]

    def _run(self, run: int, group: Group) -> list[Group]:
        """One native run. The list is empty if no row is left."""
        if group.form is None:  # such as the tuple from FiveCrop: only torchvision knows what to do with it
            values: Any = group.images
            for step, _ in self.plan.runs[run]:
                values = self._call(step, group.rows, values)
            return [Group(group.rows, values, None)]
        try:
            stages, form = self._fused(run, group)
        except BadImage as error:
            self.report([BadRow(row, str(error)) for row in group.rows.tolist()])
            return []
        last = run == len(self.plan.calls)
        resident = isinstance(group.images, Pixels) and group.images.device.type != "cpu"
        backend = self.backend if run >= self.each_row or resident else self.cpu
        channels_last = self.channels_last if run >= self.each_row else form.kind is Kind.PIL
        for stage in stages:
            if isinstance(stage, Unfused):
                group = self._apply_reference(stage, group)
            else:
                group = self._launch(stage, group, backend, channels_last and (last or run < self.each_row))
            if not len(group.rows):
                return []
        images: Any = group.images
        if not stages or isinstance(stages[-1], Unfused):  # these may still be views of the caller's data
            images = [image.clone() for image in images]
        return [Group(group.rows, images, form)]

    def _fused(self, run: int, group: Group) -> Fused:
        assert group.form is not None
        return self.plan.fused(run, group.form, _suits_kernels(group.images))

    def _launch(self, passes: list[Pass], group: Group, backend: Backend, channels_last: bool) -> Group:
        def draw(sizes: np.ndarray, keys: np.ndarray) -> list[Launch]:
            launches = []
            for fused in passes:
                launches.append(fused.draw(sizes, keys))
                sizes = launches[-1].window.sizes
            return launches

        group, launches = self._drawn(group, draw)
        if not len(group.rows):
            return group
        images = group.images
        if not isinstance(images, Encoded | Pixels):
            images = as_pixels(_moved(images, backend.device))
        results, bad = backend.run(images, launches, channels_last)
        return self._without(Group(group.rows, results, group.form), bad)

    def _apply_reference(self, stage: Unfused, group: Group) -> Group:
        group, params = self._drawn(group, lambda sizes, keys: stage.op.draw(sizes, Dice(keys, stage.salt)).tolist())
        images: Any = group.images
        return Group(group.rows, list(map(stage.op.reference, images, params)), group.form)

    def _drawn(self, group: Group, draw: Callable[[np.ndarray, np.ndarray], list[Any]]) -> tuple[Group, list[Any]]:
        while len(group.rows):
            try:
                return group, draw(group.sizes(self.decoding), self.keys[group.rows])
            except RowsRefused as refused:  # the other rows draw the same again
                group = self._without(
                    group, [BadRow(r.position, f"The image is refused: {r.cause}") for r in refused.rows]
                )
        return group, []

    def _without(self, group: Group, bad: list[BadRow]) -> Group:
        if not bad:
            return group
        self.report([BadRow(int(group.rows[row.position]), row.cause) for row in bad])
        return group.take(np.delete(np.arange(len(group.rows)), [row.position for row in bad]))

    def _merge(self, groups: list[Group]) -> tuple[np.ndarray, Any]:
        """The rows in order, as one tensor if they are alike."""
        if len(groups) == 1 and isinstance(groups[0].images, torch.Tensor | np.ndarray):
            return groups[0].rows, self._finished(plain(groups[0].images))
        rows, values = _in_order(groups, lambda image, _: image)
        values = [plain(value) for value in values]
        if not all(isinstance(value, torch.Tensor) for value in values):
            return rows, values
        if len({(value.shape, value.dtype) for value in values}) == 1:
            return rows, self._finished(torch.stack([value.to(values[0].device) for value in values]))
        return rows, [value.to(self.backend.device) for value in values]

    def _finished(self, batch: torch.Tensor) -> torch.Tensor:
        last = self.channels_last and batch.ndim == 4
        batch = batch.to(self.backend.device)
        return batch.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)


def _in_order(groups: list[Group], convert: Callable[[torch.Tensor, Kind], Any]) -> tuple[np.ndarray, list[Any]]:
    pairs = []
    for group in groups:
        values: Any = group.images
        if group.form is not None:
            values = [convert(image, group.form.kind) for image in values]
        pairs += zip(group.rows.tolist(), values, strict=True)
    pairs.sort(key=lambda pair: pair[0])
    return np.array([row for row, _ in pairs], np.int64), [value for _, value in pairs]


def plain(value: Any) -> Any:
    """A result of user code as a plain tensor, if it is any kind of array."""
    if isinstance(value, PIL.Image.Image):
        return F.pil_to_tensor(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(np.array(value, order="C"))
    if isinstance(value, torch.Tensor) and type(value) is not torch.Tensor:
        return value.as_subclass(torch.Tensor)
    return value


def _suits_kernels(images: Any) -> bool:
    """Kernels take single images, and would cut the gradient."""
    if isinstance(images, torch.Tensor):
        return images.ndim == 4 and not images.requires_grad
    return not isinstance(images, list) or all(image.ndim == 3 and not image.requires_grad for image in images)


def _moved(images: Images, device: torch.device) -> Images:
    """A backend reads the host's memory or its own device's."""
    first = images if isinstance(images, torch.Tensor) else images[0]
    if first.is_cpu or first.device == device:
        return images
    return images.to(device) if isinstance(images, torch.Tensor) else [image.to(device) for image in images]
