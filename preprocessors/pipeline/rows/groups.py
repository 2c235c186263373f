"""Rows of a batch that are alike, and how groups of them come together again."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision.transforms.v2 import functional as F

from preprocessors import codecs
from preprocessors.devices import index_into, moved
from preprocessors.images import Encoded, Pixels
from preprocessors.ops.base import Form, Kind

Take = Callable[[int], np.ndarray]  # gives that many bytes


@dataclass(frozen=True)
class Group:
    """Tensors are (..., C, H, W). With no form, `images` is whatever user code returned."""

    rows: np.ndarray  # positions in the batch, ascending
    images: Any  # Encoded, Pixels, one tensor of all rows, or a list
    form: Form | None
    done: int | None = None  # for a source that another process has begun: where it cut the plan

    @classmethod
    def of(cls, images: Encoded | Pixels, rows: np.ndarray, decoding: codecs.Decoding) -> "Group":
        if isinstance(images, Encoded):
            return cls(rows, images, Form(Kind.FILE, torch.uint8, decoding.channels))
        return cls(rows, images, Form(Kind.PACKED, images.dtype, images.channels))

    @property
    def axes(self) -> int:
        """Of one row: 3 for an image and 4 for a clip."""
        if isinstance(self.images, Encoded | Pixels):
            return 3
        return self.images[0].ndim if isinstance(self.images, list) else self.images.ndim - 1

    def take(self, picked: np.ndarray) -> "Group":
        """`picked` ascends."""
        images = self.images
        if isinstance(images, list):
            images = [images[i] for i in picked.tolist()]
        elif isinstance(images, Encoded | Pixels):
            images = images.take(picked)
        else:
            adjacent = len(picked) and picked[-1] - picked[0] + 1 == len(picked)
            images = images[picked[0] : picked[-1] + 1] if adjacent else images[index_into(images, picked)]
        return Group(self.rows[picked], images, self.form, self.done)

    def sizes(self, decoding: codecs.Decoding) -> np.ndarray:
        if isinstance(self.images, Encoded):
            return codecs.upright_sizes(self.images.headers, decoding)
        if isinstance(self.images, Pixels):
            return self.images.sizes
        if isinstance(self.images, torch.Tensor):
            return np.full((len(self.rows), 2), self.images.shape[-2:])
        return np.array([image.shape[-2:] for image in self.images], np.int64)


def by_form(images: Sequence[tuple[int, torch.Tensor, Kind]]) -> list[Group]:
    """Group (row, image, kind) triples."""
    members = defaultdict(list)
    for row, image, kind in images:
        members[kind, image.dtype, image.shape[-3], image.ndim, image.device].append((row, image))
    return [
        Group(np.array([row for row, _ in pairs]), [image for _, image in pairs], Form(kind, dtype, channels))
        for (kind, dtype, channels, _, _), pairs in members.items()
    ]


def coalesce(groups: list[Group]) -> list[Group]:
    """Join the groups that branches left, so that the next kernels write one batch."""
    formed = [group for group in groups if group.form]
    if len(formed) < 2:
        return groups
    rows, triples = in_order(formed, lambda image, kind: (image, kind))
    joined = by_form([(row, *triple) for row, triple in zip(rows.tolist(), triples, strict=True)])
    return joined + [group for group in groups if not group.form]


def compact(group: Group) -> Group:
    """Copy small views out of large buffers, which they would keep alive for the rest of the batch."""
    values = group.images
    if not isinstance(values, list) or not all(getattr(value, "layout", None) is torch.strided for value in values):
        return group
    held = {value.untyped_storage().data_ptr(): value.untyped_storage().nbytes() for value in values}
    if sum(held.values()) <= 2 * sum(value.nbytes for value in values):
        return group
    return Group(group.rows, [value.clone() for value in values], group.form)


def in_order(groups: list[Group], convert: Callable[[torch.Tensor, Kind], Any]) -> tuple[np.ndarray, list[Any]]:
    """The rows and their values. Images of ours go through `convert`."""
    pairs: list[tuple[int, Any]] = []
    for group in groups:
        values = [convert(image, group.form.kind) for image in group.images] if group.form else group.images
        pairs += zip(group.rows.tolist(), values, strict=True)
    pairs.sort(key=lambda pair: pair[0])
    return np.array([row for row, _ in pairs], np.int64), [value for _, value in pairs]


def merge(
    groups: list[Group], device: torch.device, channels_last: bool, take: Take | None = None
) -> tuple[np.ndarray, Any]:
    """The rows in order, as one tensor if they are alike. `take` gives memory for that."""
    if len(groups) == 1 and isinstance(groups[0].images, torch.Tensor | np.ndarray):
        rows, batch = groups[0].rows, plain(groups[0].images)
    else:
        rows, values = in_order(groups, lambda image, _: image)
        batch = stack_if_alike([plain(value) for value in values], device, None if channels_last else take)
        if isinstance(batch, list):
            return rows, batch
    interleaved = channels_last and batch.ndim == 4
    return rows, moved(batch, device).contiguous(
        memory_format=torch.channels_last if interleaved else torch.contiguous_format
    )


def stack_if_alike(values: list[Any], device: torch.device, take: Take | None = None) -> Any:
    if not all(isinstance(value, torch.Tensor) for value in values):
        return values
    if len({(value.shape, value.dtype) for value in values}) != 1:
        return [moved(value, device) for value in values]
    first = values[0]
    are_plain = all(each.is_cpu and each.layout is torch.strided and not each.requires_grad for each in values)
    if take and first.numel() and are_plain:  # Faulting in fresh memory takes several times as long as the copy.
        batch = torch.from_numpy(take(len(values) * first.nbytes)).view(first.dtype).view(-1, *first.shape)
        return moved(torch.stack(values, out=batch), device)
    if len({value.device for value in values}) > 1:
        values = [moved(value, device) for value in values]
    return moved(torch.stack(values), device)


def plain(value: Any) -> Any:
    """A result of user code as a plain tensor, if it is any kind of array."""
    if type(value) is tuple:
        return tuple(map(plain, value))
    if isinstance(value, PIL.Image.Image):
        return F.pil_to_tensor(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(np.array(value, order="C"))
    if isinstance(value, torch.Tensor) and type(value) is not torch.Tensor:
        return value.as_subclass(torch.Tensor)
    return value
