"""Join the targets of several rows into a column of a batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torchvision import tv_tensors

from preprocessors.targets.base import Size


def rewrapped(plain: Any, like: Any) -> Any:
    """`plain`, with the class and attributes of `like` if that is a tv_tensor."""
    return wrapped(plain, type(like), vars(like)) if isinstance(like, tv_tensors.TVTensor) else plain


def wrapped(plain: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    """Unlike `tv_tensors.wrap`, this also keeps the attributes of users' subclasses."""
    tensor = plain.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def conform_empty(rows: list[Any], shape: tuple[int, ...] | None = None) -> None:
    """A cell such as `[]` says nothing of its dtype and axes, so it takes those of the other rows, or else `shape`."""
    with torch._C.DisableTorchFunctionSubclass():
        empty = [i for i, row in enumerate(rows) if isinstance(row, torch.Tensor) and not row.numel()]
        if not empty:
            return
        like = next((row for row in rows if not isinstance(row, torch.Tensor) or row.numel()), None)
        for i in empty:
            row = rows[i]
            if isinstance(like, list):
                rows[i] = []
            elif isinstance(like, torch.Tensor):
                own = row.shape if row.ndim == like.ndim and all(row.shape[1:]) else (0, *like.shape[1:])
                rows[i] = row if (own, like.dtype) == (row.shape, row.dtype) else rewrapped(like.new_zeros(own), row)
            elif like is None and shape and row.ndim < len(shape):
                rows[i] = rewrapped(row.new_zeros(shape), row)


def stack_padded(rows: Sequence[torch.Tensor], size: Size, fill: float, channels_last: bool = False) -> torch.Tensor:
    """Each row is padded to `size` at the bottom and right."""
    first = rows[0]
    layout = torch.channels_last if channels_last and first.ndim == 3 else torch.contiguous_format
    batch = torch.empty(
        (len(rows), *first.shape[:-2], *size), dtype=first.dtype, device=first.device, memory_format=layout
    )
    for place, row in zip(batch, rows, strict=True):
        height, width = row.shape[-2:]
        place[..., :height, :width] = row.as_subclass(torch.Tensor)
        place[..., :height, width:].fill_(fill)
        place[..., height:, :].fill_(fill)
    return batch
