"""Have the image kernels do the ops that masks and further images owe."""

import functools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import tv_tensors

from preprocessors.errors import BadImage, BadRow
from preprocessors.ops.base import ByType, Form, Kind, Op
from preprocessors.ops.geometry import Filter, Pad, Resample
from preprocessors.ops.rng import RowRng
from preprocessors.ops.steps import Native
from preprocessors.ops.warp import Warp
from preprocessors.pipeline.execution import Execution
from preprocessors.pipeline.planning.draws import Check, Draws
from preprocessors.pipeline.planning.fuse import Node, Run
from preprocessors.pipeline.rows import user_code
from preprocessors.pipeline.rows.groups import Group, in_order
from preprocessors.pipeline.rows.samples import gather
from preprocessors.targets import ExtraImage, Mask
from preprocessors.targets.rasters import PairedImage, PendingRaster, Planes, Raster
from preprocessors.targets.sample import in_column

_NARROWABLE = (torch.int16, torch.int32, torch.int64)


class _KernelFormat(NamedTuple):
    """How planes go through kernels, which read only uint8 and float32."""

    dtype: torch.dtype  # of the result
    way: str  # "byte" for values that fit one, "bytes" for each value's bytes as channels, or "float"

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
        if self.way == "bytes":
            return planes.to(self.dtype).contiguous()[..., None].view(torch.uint8).permute(0, 3, 1, 2)
        return planes[:, None].to(torch.uint8 if self.way == "byte" else torch.float32)

    def unload(self, carried: torch.Tensor) -> torch.Tensor:
        """With any axes before C, H and W."""
        if self.way == "bytes":
            return carried.movedim(-3, -1).contiguous().view(self.dtype)[..., 0]
        if self.way == "float" and not self.dtype.is_floating_point:
            limits = (0, 1) if self.dtype == torch.bool else (torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max)
            carried = carried.round().clamp(*map(float, limits))
        return carried[..., 0, :, :].to(self.dtype)

    def fill(self, value: float) -> Any:
        if self.way != "bytes":
            return value
        return torch.tensor([value], dtype=torch.float64).to(self.dtype).view(torch.uint8).tolist()


def render(execution: Execution, items: list[PendingRaster], final: bool) -> list[BadRow]:
    """Afterwards each raster owes nothing and is not the caller's own. With `final`, it is on the device."""
    bad = _render_planes(execution, [item for item in items if isinstance(item.target, Planes)], final)
    twins: dict[Hashable, list[PendingRaster]] = defaultdict(list)
    for item in items:
        if isinstance(item.target, PairedImage):
            twins[item.name, _ops(item.target)].append(item)
    return bad + [row for alike in twins.values() for row in _render_twins(execution, alike, final)]


def _render_planes(execution: Execution, items: list[PendingRaster], final: bool) -> list[BadRow]:
    bad, opened = [], {}

    def decode(number: int, _: int) -> None:
        item = items[number]
        try:
            with in_column(item.name):
                opened[number] = item.target.planes(item.first_size)
                _check_size(opened[number].shape[-2:], item)
        except BadImage as error:
            opened.pop(number, None)
            bad.append(BadRow(item.row, str(error)))

    execution.cpu.threads.share(decode, len(items), 1)
    batches: dict[Any, list[tuple[PendingRaster, torch.Tensor]]] = defaultdict(list)
    for number, planes in sorted(opened.items()):
        item = items[number]
        target, dtype = item.target, item.target.dtype or planes.dtype
        if not planes.numel():
            target.assign(planes.new_zeros(*planes.shape[:-2], *item.size, dtype=dtype))
        elif not target.pending:
            target.assign(planes.to(dtype, copy=target.is_borrowed))
        else:
            ops = _ops(target)
            carrier = _KernelFormat.of(planes, dtype, _is_exact(target.role), [_fill(op, target.role) for op in ops])
            batches[item.name, ops, target.role, carrier, planes.device].append((item, planes))
    for (_, ops, role, carrier, _), members in batches.items():
        clips = [carrier.load(planes.reshape(-1, *planes.shape[-2:])) for _, planes in members]
        rows = np.array([item.row for item, _ in members])
        group = Group(rows, clips, Form(Kind.TENSOR, clips[0].dtype, clips[0].shape[1]))
        run = _run(tuple(_variant(op, role, carrier) for op in ops))
        (done,) = execution.replay(run, [group], _draws(execution, [item for item, _ in members]), final)
        results = (
            carrier.unload(done.images) if isinstance(done.images, torch.Tensor) else map(carrier.unload, done.images)
        )
        for (item, planes), result in zip(members, results, strict=True):
            item.target.assign(result.reshape(*planes.shape[:-2], *result.shape[-2:]))
    return bad


def _render_twins(execution: Execution, items: list[PendingRaster], final: bool) -> list[BadRow]:
    """They have one name and owe the same ops."""
    by_row = {item.row: item for item in items}
    groups, unread = gather([item.target.content for item in items], execution.decoding, None, True)
    bad = [
        BadRow(items[row.position].row, f"The column {items[0].name!r} cannot be used: {row.cause}") for row in unread
    ]
    sources = []
    for group in groups:
        valid = []
        for position, (number, size) in enumerate(zip(group.rows, group.sizes(execution.decoding), strict=True)):
            try:
                with in_column(items[number].name):
                    _check_size(size.tolist(), items[number])
                valid.append(position)
            except BadImage as error:
                bad.append(BadRow(items[number].row, str(error)))
        if valid:
            group = execution.opened(group.take(np.array(valid)), True)
            sources.append(Group(np.array([items[number].row for number in group.rows]), group.images, group.form))

    def check(op: Op, sizes: np.ndarray, params: np.ndarray) -> None:
        like = op.draw(sizes, RowRng(np.arange(len(sizes)), 0))
        if params.shape != like.shape or not op.allows(sizes, params).all():
            raise ValueError(
                f"The image {items[0].name!r} cannot take the first one's draws. Give both the same channels."
            )

    def handed_over(image: torch.Tensor, kind: Kind) -> Any:
        return image if final and kind is Kind.PIL else user_code.hand_over(image, kind)

    run, draws = _run(_ops(items[0].target)), _draws(execution, items, check)
    done = [part for source in sources for part in execution.replay(run, [source], draws, final)]
    rows, images = in_order(done, handed_over)
    for row, image in zip(rows.tolist(), images, strict=True):
        by_row.pop(row).target.assign(image)
    known = {row.position for row in bad}
    return bad + [
        BadRow(row, f"The column {item.name!r} cannot be decoded.") for row, item in by_row.items() if row not in known
    ]


def _check_size(size: Any, item: PendingRaster) -> None:
    if tuple(size) != item.first_size:
        raise BadImage("it is {}×{}, and the image is {}×{}. Make them agree.".format(*size, *item.first_size))


def _ops(target: Raster) -> tuple[Op, ...]:
    return tuple(owed.op for owed in target.pending)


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


def _is_exact(role: Mask | ExtraImage) -> bool:
    return isinstance(role, Mask) or role.interpolation == "nearest"


def _fill(op: Op, role: Mask | ExtraImage) -> float:
    """A colour is meant for the image only."""
    if role.fill is not None or not isinstance(op, Pad | Warp):
        return role.fill or 0
    fill = np.ravel(op.fills.for_type(tv_tensors.Mask) or 0).tolist()
    return fill[0] if len(fill) == 1 else 0


@functools.lru_cache(maxsize=256)
def _variant(op: Op, role: Mask | ExtraImage, carrier: _KernelFormat) -> Op:
    """`op`, with the filter and fill for this role."""
    if isinstance(op, Pad | Warp):
        op = replace(op, fills=ByType.of(carrier.fill(_fill(op, role))))
    if not isinstance(op, Resample | Warp):
        return op
    centred = isinstance(op, Resample) and (
        op.filters_masks and op.filter is Filter.NEAREST_EXACT if isinstance(role, Mask) else True
    )
    if _is_exact(role):
        return replace(op, filter=Filter.NEAREST_EXACT if centred else Filter.NEAREST)
    return replace(op, filter=Filter.BILINEAR) if getattr(role, "interpolation", None) else op
