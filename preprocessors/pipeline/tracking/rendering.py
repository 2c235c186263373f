"""Run the pending ops of masks and further images on the image's own kernels."""

import functools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from preprocessors.errors import BadImage, BadRow
from preprocessors.ops.base import Form, Kind, Op
from preprocessors.ops.rng import RowRng
from preprocessors.ops.scaling import scaled_size
from preprocessors.ops.steps import Native
from preprocessors.pipeline.execution import Execution, without
from preprocessors.pipeline.planning.draws import Check, Draws
from preprocessors.pipeline.planning.fuse import Node, Run
from preprocessors.pipeline.rows import user_code
from preprocessors.pipeline.rows.groups import Group, in_order
from preprocessors.pipeline.rows.samples import gather
from preprocessors.targets.rasters import PairedImage, PendingRaster, Planes, Raster
from preprocessors.targets.sample import in_column

_NARROWABLE = (torch.int16, torch.int32, torch.int64)


class _KernelFormat(NamedTuple):
    """How planes go through kernels, which read only uint8 and float32."""

    dtype: torch.dtype  # of the result
    encoding: str  # "byte" for values that fit one, "bytes" for each value's bytes as channels, or "float"

    @classmethod
    def of(cls, planes: torch.Tensor, dtype: torch.dtype, exact: bool, fills: list[float]) -> "_KernelFormat":
        fits = planes.dtype == torch.uint8 or (exact and planes.dtype == torch.bool)
        if exact and planes.dtype in _NARROWABLE and planes.is_cpu and planes.numel():
            least, most = planes.aminmax()
            fits = bool(least >= 0 and most <= 255)
        if fits and all(fill in range(256) for fill in fills):
            return cls(dtype, "byte")
        return cls(dtype, "bytes" if exact else "float")

    def load(self, planes: torch.Tensor) -> torch.Tensor:
        """From (N, H, W) to (N, C, H, W)."""
        if self.encoding == "bytes":
            return planes.to(self.dtype).contiguous()[..., None].view(torch.uint8).permute(0, 3, 1, 2)
        return planes[:, None].to(torch.uint8 if self.encoding == "byte" else torch.float32)

    def unload(self, result: torch.Tensor) -> torch.Tensor:
        """With any axes before C, H and W."""
        if self.encoding == "bytes":
            return result.movedim(-3, -1).contiguous().view(self.dtype)[..., 0]
        if self.encoding == "float" and not self.dtype.is_floating_point:
            limits = (0, 1) if self.dtype == torch.bool else (torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max)
            result = result.round().clamp(*map(float, limits))
        return result[..., 0, :, :].to(self.dtype)

    def fill(self, value: float) -> Any:
        if self.encoding != "bytes":
            return value
        return torch.tensor([value], dtype=torch.float64).to(self.dtype).view(torch.uint8).tolist()


def render(execution: Execution, items: list[PendingRaster], final: bool) -> list[BadRow]:
    """Afterwards no op is pending, and no memory is shared with the caller. `final` ones are on the device."""
    bad = _render_planes(execution, [item for item in items if isinstance(item.target, Planes)], final)
    paired: dict[Hashable, list[PendingRaster]] = defaultdict(list)
    for item in items:
        if isinstance(item.target, PairedImage):
            paired[item.name, _ops(item.target)].append(item)
    return bad + [row for alike in paired.values() for row in _render_paired(execution, alike, final)]


def _render_planes(execution: Execution, items: list[PendingRaster], final: bool) -> list[BadRow]:
    bad, opened = [], {}

    def decode(number: int, _: int) -> None:
        item = items[number]
        try:
            with in_column(item.name):
                planes = item.target.planes(item.first_size)
                if cause := _misfit(planes.shape[-2:], item):
                    raise BadImage(cause)
            opened[number] = planes
        except BadImage as error:
            bad.append(BadRow(item.row, str(error)))

    execution.cpu.threads.share(decode, len(items), 1)
    batches: dict[Any, list[tuple[PendingRaster, torch.Tensor]]] = defaultdict(list)
    for number, planes in sorted(opened.items()):
        item = items[number]
        target, dtype = item.target, item.target.dtype or planes.dtype
        if not planes.numel():
            target.assign(planes.new_zeros(*planes.shape[:-2], *scaled_size(item.size, target.scale), dtype=dtype))
        elif not target.pending:
            target.assign(planes.to(dtype, copy=target.is_borrowed))
        else:
            ops = _ops(target)
            format = _KernelFormat.of(planes, dtype, target.spec.is_exact, list(map(target.spec.fill_in, ops)))
            batches[item.name, ops, target.spec, format, planes.device].append((item, planes))
    for (_, ops, spec, format, _), members in batches.items():
        clips = [format.load(planes.reshape(-1, *planes.shape[-2:])) for _, planes in members]
        rows = np.array([item.row for item, _ in members])
        group = Group(rows, clips, Form(Kind.TENSOR, clips[0].dtype, clips[0].shape[1]))
        run = _run(tuple(spec.applied_to(op, format.fill(spec.fill_in(op))) for op in ops))
        (done,) = execution.replay(run, [group], _draws(execution, [item for item, _ in members]), final)
        results = (
            format.unload(done.images) if isinstance(done.images, torch.Tensor) else map(format.unload, done.images)
        )
        for (item, planes), result in zip(members, results, strict=True):
            item.target.assign(result.reshape(*planes.shape[:-2], *result.shape[-2:]))
    return bad


def _render_paired(execution: Execution, items: list[PendingRaster], final: bool) -> list[BadRow]:
    """They have one name and the same pending ops."""
    name, rows = items[0].name, np.array([item.row for item in items])
    groups, unread = gather([item.target.content for item in items], execution.decoding, None, True)
    causes = {row.position: row.cause for row in unread}  # by the place in `items`
    for group in groups:
        sizes = zip(group.rows.tolist(), group.sizes(execution.decoding).tolist(), strict=True)
        causes |= {number: cause for number, size in sizes if (cause := _misfit(size, items[number]))}
    sources = [execution.opened(replace(each, rows=rows[each.rows]), True) for each in without(groups, list(causes))]

    def check(op: Op, sizes: np.ndarray, params: np.ndarray) -> None:
        like = params if op.moves else op.draw(sizes, RowRng(np.arange(len(sizes)), 0))
        if params.shape != like.shape or not op.allows(sizes, params).all():
            raise ValueError(f"The image {name!r} cannot take the first one's draws. Give both the same channels.")

    def handed_over(image: torch.Tensor, kind: Kind) -> Any:
        return image if final and kind is Kind.PIL else user_code.hand_over(image, kind)

    run, draws = _run(_ops(items[0].target)), _draws(execution, items, check)
    done = [part for source in sources for part in execution.replay(run, [source], draws, final)]
    images = dict(zip(*in_order(done, handed_over), strict=True))
    bad = []
    for number, item in enumerate(items):
        if item.row in images:
            item.target.assign(images[item.row])
        else:
            bad.append(BadRow(item.row, f"The column {name!r} cannot be used: {causes.get(number, 'it is damaged.')}"))
    return bad


def _misfit(size: Any, item: PendingRaster) -> str | None:
    sizes = *size, *item.first_size
    return None if sizes[:2] == sizes[2:] else "it is {}×{}, and the image is {}×{}. Make them agree.".format(*sizes)


def _ops(target: Raster) -> tuple[Op, ...]:
    return tuple(each.op for each in target.pending)


@functools.lru_cache(maxsize=256)
def _run(ops: tuple[Op, ...]) -> Run:
    """Each op's salt is its number."""
    step = Native("A step for a mask or further image", (), None)
    return Run(tuple(Node(op, number, step) for number, op in enumerate(ops)), copies=True)


def _draws(execution: Execution, items: list[PendingRaster], check: Check | None = None) -> Draws:
    """Those of the ops that are pending, which are the same for all."""
    draws, rows = Draws(execution.draws.keys, check), [item.row for item in items]
    for salt, ops in enumerate(zip(*(item.target.pending for item in items), strict=True)):
        draws.give(salt, rows, [pending.params for pending in ops])
    return draws
